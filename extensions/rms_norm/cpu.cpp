#include "norms/root_mean_square.h"

namespace kl::KL_ISA {

KL_EXPORT(rms_norm, NormArgs, normalize<RootMeanSquare>)
KL_EXPORT(rms_norm_backward, NormBackwardArgs, normalize_backward<RootMeanSquare>)

}  // namespace kl::KL_ISA
