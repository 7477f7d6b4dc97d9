#include "norms/norm.h"

namespace kl::KL_ISA {

// (x - mean) / sqrt(variance + eps). The mean is kept in two parts, a float32 estimate and what
// that missed, so that a mean far larger than the deviation costs no accuracy.
template <class T>
struct Standardized {
  static constexpr bool kCentered = true;
  float estimate, shift, scale;

  KL_INLINE Standardized(const T* row, int64_t n, double eps, const T* wanted) {
    const Sums raw = sum_pairs(n, [&](int64_t i, int count, Pair& total, Pair&) KL_INLINE_LAMBDA {
      total = total + load_pair(row + i, count);
    });
    estimate = float(raw.first / n);
    const Sums sums =
        sum_pairs(n, [&](int64_t i, int count, Pair& total, Pair& squares) KL_INLINE_LAMBDA {
          prefetch_pair(wanted + i);
          const Pair x = centered(load_pair(row + i, count), count);
          total = total + x;
          squares = fma(x, x, squares);
        });
    const double missed = sums.first / n;
    const double variance = greater(sums.second / n - missed * missed, 0.0);
    scale = 1 / __builtin_sqrtf(float(variance + eps));
    shift = -float(missed);
  }
  KL_INLINE Pair centered(Pair x, int count) const {
    return keep_first<T>(x - both(estimate), count);
  }
  KL_INLINE Pair operator()(Pair x, int count) const {
    return (centered(x, count) + both(shift)) * scale;
  }
};

KL_EXPORT(layer_norm, NormArgs, normalize<Standardized>)
KL_EXPORT(layer_norm_backward, NormBackwardArgs, normalize_backward<Standardized>)

}  // namespace kl::KL_ISA
