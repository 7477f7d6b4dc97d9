// Elementary functions, to about two units in float32's last place. NaN passes through.
#pragma once

#include "csrc/simd/vec.h"

namespace kl::KL_ISA {

// e^x for x <= 88. Exactly 1 at 0, and exactly 0 below -87.7, so that a masked score weighs nothing.
// The relative error grows by 1e-8 per unit of |x| (5e-8 with no FMA): less than the rounding of x.
KL_INLINE Vec exp_bounded(Vec x) {
  constexpr float kLog2E = 1.44269504f;
  // Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
  constexpr float kRound = 0x1.8p23f + 127;
  x = max(splat(-88.f), x);
  const Vec shifted = fma(x, splat(kLog2E), splat(kRound));
  const Vec f = fma(x, splat(kLog2E), kRound - shifted);
  Vec p = fma(splat(0.00132647423f), f, splat(0.00967151798f));  // 2^f on [-1/2, 1/2]
  p = fma(p, f, splat(0.0555073376f));
  p = fma(p, f, splat(0.24022242f));
  p = fma(p, f, splat(0.693146978f));
  return fma(p, f, splat(1.f)) * Vec(UVec(shifted) << 23);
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
