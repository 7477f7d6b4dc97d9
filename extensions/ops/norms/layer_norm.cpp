#include "shared/csrc/rows/standardized.h"

namespace kl::KL_ISA {

KL_EXPORT(forward, NormArgs, normalize<Standardized>)
KL_EXPORT(backward, NormBackwardArgs, normalize_backward<Standardized>)

}  // namespace kl::KL_ISA
