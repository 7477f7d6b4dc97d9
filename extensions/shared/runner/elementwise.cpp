// Those of torch's small operators whose result is exactly rounded, so that ours has the same bits.
#include "shared/csrc/simd/vec.h"
#include "shared/csrc/threading.h"

namespace kl::KL_ISA {
namespace {

enum class Operation : int64_t { kCopy, kAdd, kSubtract, kMultiply, kDivide };

struct Operands {
  // All have four dimensions and one shape; the last of `out` is adjacent. `number` stands for an
  // absent `b`.
  KL_FIELDS(int64_t operation; Tensor a, b; double number; Tensor out;)
};

struct Lookup {
  KL_FIELDS(Tensor table; FlatTensor indices; MatrixTensor out;)
};

constexpr int64_t kRun = 256;  // elements that are widened at once

void widen(const Tensor& x, const char* from, int64_t count, float* to) {
  const int64_t stride = x.stride[3];
  if (x.dtype == Dtype::kI64) {
    for (int64_t i = 0; i < count; ++i) to[i] = read<int64_t>(from + 8 * i * stride);
    return;
  }
  with_float_type(x.dtype, [&](auto type) KL_INLINE_LAMBDA {
    const auto* values = reinterpret_cast<const decltype(type)*>(from);
    for_each_vec(count, [&](int64_t i, int lanes) KL_INLINE_LAMBDA {
      const auto* next = values + i * stride;
      store(to + i, stride ? load_strided(next, stride, lanes) : splat(load_one(next)));
    });
  });
}

void compute(const Operands& o, const char* a, const char* b, char* out, int64_t count) {
  float first[kRun], second[kRun];
  widen(o.a, a, count, first);
  if (o.b) widen(o.b, b, count, second);
  auto apply = [&](auto function) KL_INLINE_LAMBDA {
    for (int64_t i = 0; i < count; i += kLanes)
      store(first + i, function(load(first + i), o.b ? load(second + i) : splat(o.number)));
  };
  const Operation operation = Operation(o.operation);
  if (operation == Operation::kAdd) apply([](Vec x, Vec y) { return x + y; });
  if (operation == Operation::kSubtract) apply([](Vec x, Vec y) { return x - y; });
  if (operation == Operation::kMultiply) apply([](Vec x, Vec y) { return x * y; });
  if (operation == Operation::kDivide) apply([](Vec x, Vec y) { return x / y; });
  with_float_type(o.out.dtype, [&](auto type) KL_INLINE_LAMBDA {
    for_each_vec(count, [&](int64_t i, int lanes) KL_INLINE_LAMBDA {
      store(reinterpret_cast<decltype(type)*>(out) + i, load(first + i), lanes);
    });
  });
}

void copy(const Tensor& x, const char* from, char* to, int64_t count) {
  const int64_t bytes = x.item_bytes();
  if (x.stride[3] == 1) return void(memmove(to, from, count * bytes));
  for (int64_t i = 0; i < count; ++i) memcpy(to + i * bytes, from + i * x.stride[3] * bytes, bytes);
}

Error combine(const Operands& o) {
  const Tensor &a = o.a, &out = o.out;
  const bool copies = Operation(o.operation) == Operation::kCopy && a.dtype == out.dtype;
  KL_REQUIRE(out.dims == 4 && out.stride[3] == 1 && !memcmp(a.size, out.size, sizeof a.size) &&
                 (!o.b || !memcmp(o.b.size, out.size, sizeof a.size)),
             "the operands must have the four sizes of the output");
  KL_REQUIRE(copies || (out.is_float() && (a.is_float() || a.dtype == Dtype::kI64) &&
                        (!o.b || o.b.is_float())),
             "the operands must be floats");
  const int64_t runs = ceil_div(out.size[3], kRun), rows = out.size[0] * out.size[1] * out.size[2];
  return parallel_rows(o.runtime, rows * runs, lesser(out.size[3], kRun), [&](int64_t task) {
    const int64_t row = task / runs, l = task % runs * kRun, k = row % out.size[2];
    const int64_t j = row / out.size[2] % out.size[1], i = row / out.size[2] / out.size[1];
    const int64_t count = lesser(kRun, out.size[3] - l);
    if (copies) return copy(a, a.at(i, j, k, l), out.at(i, j, k, l), count);
    compute(o, a.at(i, j, k, l), o.b.at(i, j, k, l), out.at(i, j, k, l), count);
  });
}

Error look_up(const Lookup& a) {
  const int64_t count = a.indices.size[0], width = a.out.size[1];
  KL_REQUIRE(a.indices.is_index() && a.table.dims == 2 && a.table.stride[1] == 1 &&
                 a.out.dtype == a.table.dtype && a.out.has_shape({count, a.table.size[1]}) &&
                 a.out.is_contiguous(),
             "the output must have a row of the table for each index");
  for (int64_t i = 0; i < count; ++i) {
    KL_REQUIRE(a.indices.index(i) >= 0 && a.indices.index(i) < a.table.size[0],
               "an index is outside the table");
  }
  return parallel_rows(a.runtime, count, width, [&](int64_t i) {
    memcpy(a.out.at(i), a.table.at(a.indices.index(i)), width * a.out.item_bytes());
  });
}

}  // namespace

KL_EXPORT(combine, Operands, combine)
KL_EXPORT(look_up, Lookup, look_up)

}  // namespace kl::KL_ISA
