// The entry points of `linear`, whose gradient is two more such products, of `fused_linear`
// and of `grouped_linear`.
#include "shared/csrc/matmul/first_use.h"
#include "shared/csrc/matmul/grouped.h"
#include "shared/csrc/matmul/product.h"

namespace kl::KL_ISA {
namespace {

struct Arguments {
  KL_FIELDS(MatrixTensor x; Tensor weight, bias; MatrixTensor out;)
};

Error linear(const Runtime& runtime, const Tensor& x, const Tensor& weight, const Output& output) {
  KL_REQUIRE(x.is_float(), "x must be float32, bfloat16 or float16");
  KL_REQUIRE(weight.dtype == x.dtype && weight.has_shape({weight.size[0], x.size[1]}),
             "weight must be (outputs, inputs), with the last size and dtype of x");
  if (Error error = output.check(x.dtype, x.size[0], weight.size[0])) return error;
  return multiply(Product{runtime, x, weight, output});
}

Error forward(const Arguments& a) {
  return linear(a.runtime, a.x, a.weight, {a.out, a.bias, Tensor{}, Activation::kNone});
}

Error multiply_each(const Runtime& runtime, const Tensor& x, const Projection* all, int count) {
  Error error = nullptr;
  for (int i = 0; i < count && !error; ++i)
    error = linear(runtime, x, all[i].weight, all[i].output);
  return error;
}

Error fused(const Fused& a) {
  return a.run([&](const Tensor& x, const Projection* all, int count) {
    return multiply_each(a.runtime, x, all, count);
  });
}

Error grouped(const Grouped& a) { return a.run(0, multiply_each); }

}  // namespace

KL_EXPORT(forward, Arguments, forward)
KL_EXPORT(fused, Fused, fused)
KL_EXPORT(grouped, Grouped, grouped)

}  // namespace kl::KL_ISA
