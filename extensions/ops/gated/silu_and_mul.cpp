#include "ops/gated/gated.h"

namespace kl::KL_ISA {

KL_EXPORT(forward, GatedArgs, gated<Silu>)
KL_EXPORT(backward, GatedBackwardArgs, gated_backward<Silu>)

}  // namespace kl::KL_ISA
