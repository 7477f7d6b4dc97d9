#include "norms/root_mean_square.h"

namespace kl::KL_ISA {

KL_EXPORT(add_rms_norm, NormArgs, (normalize<RootMeanSquare, /*kResidual=*/true>))
KL_EXPORT(add_rms_norm_backward, NormBackwardArgs, normalize_backward<RootMeanSquare>)

}  // namespace kl::KL_ISA
