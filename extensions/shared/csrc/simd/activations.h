// Activations of the form x * F(x).
//
// F is built on one exponential. An Activation has:
//   exponent(x)         that exponential's argument, at most kLargestExponent
//   fraction(x, power)  F, given the exponential
//   slope(x, fraction)  the derivative of F
#pragma once

#include "shared/csrc/simd/math.h"

namespace kl::KL_ISA {

constexpr float kLargestExponent = 88.7f;  // `exp_bounded` is infinite here, and wrong beyond

struct Silu {
  static KL_INLINE Vec exponent(Vec x) { return min(splat(kLargestExponent), -x); }
  static KL_INLINE Vec fraction(Vec, Vec power) { return 1.f / (1.f + power); }
  static KL_INLINE Vec slope(Vec, Vec fraction) { return fraction * (1.f - fraction); }
};

// F is the normal distribution function.
struct Gelu {
  // The tail F(-t) is the exponential of a polynomial: a minimax fit to within 8e-8, weighted so
  // that small tails keep some relative accuracy, which 1 + erf loses. It falls without bound.
  static KL_INLINE Vec exponent(Vec x) {
    const Vec t = abs(x);
    Vec p = fma(splat(-3.44997481e-7f), t, splat(7.28103516e-6f));
    p = fma(p, t, splat(-3.26187725e-5f));
    p = fma(p, t, splat(-0.000326454747f));
    p = fma(p, t, splat(0.0051889958f));
    p = fma(p, t, splat(-0.0365769936f));
    p = fma(p, t, splat(-0.318243727f));
    p = fma(p, t, splat(-0.797890454f));
    return fma(p, t, splat(-0.693147181f));
  }
  static KL_INLINE Vec fraction(Vec x, Vec tail) { return x > 0.f ? 1.f - tail : tail; }
  static KL_INLINE Vec slope(Vec x, Vec) { return 0.39894228f * exp_bounded(-0.5f * x * x); }
};

// F is (1 + tanh(u)) / 2, which is sigmoid(2u), with u = sqrt(2 / pi) * (x + 0.044715 x^3).
struct TanhGelu {
  static constexpr float kLinear = 1.59576912f, kCubic = 0.0713548163f;

  static KL_INLINE Vec exponent(Vec x) {
    return min(splat(kLargestExponent), x * fma(x * x, splat(-kCubic), splat(-kLinear)));
  }
  static KL_INLINE Vec fraction(Vec, Vec power) { return 1.f / (1.f + power); }
  static KL_INLINE Vec slope(Vec x, Vec fraction) {
    const Vec square = min(splat(1e4f), x * x);  // F is flat by then, and 0 * infinity is NaN
    return fraction * (1.f - fraction) * fma(square, splat(3 * kCubic), splat(kLinear));
  }
};

template <class Activation>
KL_INLINE Vec activated(Vec x) {
  return x * Activation::fraction(x, exp_bounded(Activation::exponent(x)));
}

}  // namespace kl::KL_ISA
