#include "gated/gated.h"

namespace kl::KL_ISA {

struct Silu {
  static KL_INLINE Vec fraction(Vec x) { return sigmoid(x); }
  static KL_INLINE Vec slope(Vec, Vec fraction) { return fraction * (1.f - fraction); }
};

KL_EXPORT(silu_and_mul, GatedArgs, gated<Silu>)
KL_EXPORT(silu_and_mul_backward, GatedBackwardArgs, gated_backward<Silu>)

}  // namespace kl::KL_ISA
