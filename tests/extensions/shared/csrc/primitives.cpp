// Applies one operation of csrc/simd to whole arrays, for test_simd.py.
#include "shared/csrc/simd/math.h"
#include "shared/csrc/threading.h"

namespace kl::KL_ISA {

struct Args {
  KL_FIELDS(Tensor out, a, b{}, c{}; int64_t operation;)
};

Error apply(int64_t operation, Vec a, Vec b, Vec c, Vec& result) {
  switch (operation) {
    case 0: result = a; break;
    case 1: result = fma(a, b, c); break;
    case 2: result = max(a, b); break;
    case 3: result = min(a, b); break;
    case 4: result = sqrt(a); break;
    case 5: result = exp(a); break;
    case 6: result = tanh(a); break;
    case 7: result = splat(sum(a)); break;
    case 8: result = splat(any(a > 0.f)); break;
    case 9: result = splat(kLanes); break;
#if defined(KL_BF16_DOT)
    case 10: result = dot_pairs(a, b, c); break;
    case 11: result = pair_neighbours(a, b); break;
    case 12: result = pair_lanes(a, b); break;
#endif
    default: return "no such operation in this instruction set";
  }
  return nullptr;
}

Error primitive(const Args& args) {
  Error error = nullptr;
  for_each_vec(args.out.size[0], [&](int64_t i, int lanes) {
    auto operand = [&](const Tensor& tensor) {
      if (!tensor) return Vec{};
      if (tensor.dtype == Dtype::kBool) return -to_float(load_bools(tensor.at(i), lanes));
      return with_float_type(tensor.dtype, [&](auto type) {
        return load(tensor.at<decltype(type)>(i), lanes);
      });
    };
    Vec result = {};
    error = apply(args.operation, operand(args.a), operand(args.b), operand(args.c), result);
    with_float_type(args.out.dtype,
                    [&](auto type) { store(args.out.at<decltype(type)>(i), result, lanes); });
  });
  return error;
}

KL_EXPORT(primitive, Args, primitive)

}  // namespace kl::KL_ISA
