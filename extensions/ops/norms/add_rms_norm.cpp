#include "shared/csrc/rows/root_mean_square.h"

namespace kl::KL_ISA {

KL_EXPORT(forward, NormArgs, (normalize<RootMeanSquare, /*kResidual=*/true>))
KL_EXPORT(backward, NormBackwardArgs, normalize_backward<RootMeanSquare>)

}  // namespace kl::KL_ISA
