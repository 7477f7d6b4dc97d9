// (x - mean) / sqrt(variance + eps), as a Norm of norm.h.
#pragma once

#include "shared/csrc/rows/norm.h"

namespace kl::KL_ISA {

// The mean is kept in two parts, its nearest float32 and the rest, so that a mean far larger than
// the deviation costs no accuracy.
template <class T>
struct Standardized {
  static constexpr bool kCentered = true;
  float center, shift, scale;

  KL_INLINE Standardized(const T* row, int64_t n, double eps, const T* wanted) {
    double offset, variance;  // the mean is center + offset
    const auto measure = [&](auto value_at) KL_INLINE_LAMBDA {
      const Sums sums =
          sum_pairs(n, [&](int64_t i, int count, Pair& total, Pair& squares) KL_INLINE_LAMBDA {
            const Pair x = value_at(i, count);
            total = total + x;
            squares = fma(x, x, squares);
          });
      offset = sums.first / n;
      variance = sums.second / n - offset * offset;
    };
    center = 0;
    measure([&](int64_t i, int count) KL_INLINE_LAMBDA {
      prefetch_pair(wanted + i);
      return load_pair(row + i, count);
    });
    // Most rows have a small mean. In the others the variance has cancelled or overflowed.
    if (!(4 * offset * offset <= variance && variance < kInfinity)) {
      center = float(offset);
      measure([&](int64_t i, int count) KL_INLINE_LAMBDA {
        return centered(load_pair(row + i, count), count);
      });
    }
    const double mean = center + offset;
    center = float(mean);
    scale = 1 / __builtin_sqrtf(float(greater(variance, 0.0) + eps));
    shift = float(center - mean) * scale;
  }
  KL_INLINE Pair centered(Pair x, int count) const {
    return keep_first<T>(x - both(center), count);
  }
  KL_INLINE Pair operator()(Pair x, int count) const {
    return fma(centered(x, count), both(scale), both(shift));
  }
};

}  // namespace kl::KL_ISA
