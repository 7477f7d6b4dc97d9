// Elementary functions, to about two units in float32's last place. NaN passes through.
#pragma once

#include "shared/csrc/simd/vec.h"

namespace kl::KL_ISA {

// e^x for x <= 88. Exactly 1 at 0, and exactly 0 below -87.7, so that a masked score weighs
// nothing. The relative error grows by 1e-8 per unit of |x| (5e-8 with no FMA): less than the
// rounding of x. Several vectors go step by step together: one alone is a chain too long for the
// CPU to overlap.
template <int kCount>
KL_INLINE void exp_bounded(Vec (&x)[kCount]) {
  constexpr float kLog2E = 1.44269504f;
  // Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
  constexpr float kRound = 0x1.8p23f + 127;
  // 2^f on [-1/2, 1/2], from the highest power down.
  constexpr float kPolynomial[] = {0.00132647423f, 0.00967151798f, 0.0555073376f,
                                   0.24022242f,    0.693146978f,   1.f};
  Vec shifted[kCount], f[kCount];
  auto each = [](Vec* results, auto step) KL_INLINE_LAMBDA {
    KL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      results[i] = step(i);
      if (kCount > 1) pin(results[i]);
    }
  };
  each(x, [&](int i) KL_INLINE_LAMBDA { return max(splat(-88.f), x[i]); });
  each(shifted, [&](int i) KL_INLINE_LAMBDA { return fma(x[i], splat(kLog2E), splat(kRound)); });
  each(f, [&](int i) KL_INLINE_LAMBDA { return fma(x[i], splat(kLog2E), kRound - shifted[i]); });
  KL_UNROLL
  for (int power = 1; power < 6; ++power) {
    each(x, [&](int i) KL_INLINE_LAMBDA {
      return fma(power == 1 ? splat(kPolynomial[0]) : x[i], f[i], splat(kPolynomial[power]));
    });
  }
  each(x, [&](int i) KL_INLINE_LAMBDA { return x[i] * Vec(UVec(shifted[i]) << 23); });
}
KL_INLINE Vec exp_bounded(Vec x) {
  Vec one[1] = {x};
  exp_bounded(one);
  return one[0];
}

// e^x for any x; infinite above 88.4.
KL_INLINE Vec exp(Vec x) { return exp_bounded(min(splat(88.7f), x)); }

KL_INLINE Vec tanh(Vec x) {
  // Near 0 the exponential form cancels, so an odd polynomial takes over.
  const Vec square = x * x;
  Vec p = fma(splat(-0.00570493351f), square, splat(0.0206390415f));
  p = fma(p, square, splat(-0.0537397017f));
  p = fma(p, square, splat(0.13331442f));
  p = fma(p, square, splat(-0.333332819f));
  const Vec near = fma(p * square, x, x);
  const IVec is_far = square >= 0.390625f;
  if (!any(is_far)) return near;
  const Vec e = exp_bounded(-2.f * abs(x));
  const Vec far = Vec(UVec((1.f - e) / (1.f + e)) | (UVec(x) & 0x80000000u));
  return is_far ? far : near;
}

}  // namespace kl::KL_ISA
