// x / sqrt(mean(x^2) + eps), as a Norm of norm.h.
#pragma once

#include "shared/csrc/rows/norm.h"

namespace kl::KL_ISA {

template <class T>
struct RootMeanSquare {
  static constexpr bool kCentered = false;
  float scale;

  KL_INLINE RootMeanSquare(const T* row, int64_t n, double eps, const T* wanted) {
    const auto add_squares = [&](int64_t i, int count, Pair& squares, Pair&) KL_INLINE_LAMBDA {
      prefetch_pair(wanted + i);
      const Pair x = load_pair(row + i, count);
      squares = fma(x, x, squares);
    };
    scale = 1 / __builtin_sqrtf(float(sum_pairs(n, add_squares).first / n + eps));
  }
  KL_INLINE Pair operator()(Pair x, int) const { return x * scale; }
};

}  // namespace kl::KL_ISA
