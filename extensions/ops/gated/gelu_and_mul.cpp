#include "ops/gated/gated.h"

namespace kl::KL_ISA {

Error gelu_and_mul(const GatedArgs& args) {
  return args.approximate ? gated<TanhGelu>(args) : gated<Gelu>(args);
}
Error gelu_and_mul_backward(const GatedBackwardArgs& args) {
  return args.approximate ? gated_backward<TanhGelu>(args) : gated_backward<Gelu>(args);
}

KL_EXPORT(forward, GatedArgs, gelu_and_mul)
KL_EXPORT(backward, GatedBackwardArgs, gelu_and_mul_backward)

}  // namespace kl::KL_ISA
