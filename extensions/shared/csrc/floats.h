// Single bfloat16 and float16 values, for other packages' kernels. With no branches, so that
// compilers turn a loop over them into vector code.
#pragma once

#include "abi.h"

namespace kl::KL_ISA {
namespace bits {

KL_INLINE uint32_t of(float x) { return read<uint32_t>(&x); }
KL_INLINE float as_float(uint32_t x) { return read<float>(&x); }
KL_INLINE uint32_t choose(bool first, uint32_t a, uint32_t b) {
  return b ^ ((a ^ b) & -int(first));
}

constexpr int32_t kInfinity = 0x7f800000;
constexpr uint32_t kRebias = (127 - 15) << 23;  // between the exponents of float32 and float16

}  // namespace bits

KL_INLINE float widen(float x) { return x; }
KL_INLINE float widen(Bf16 x) { return bits::as_float(uint32_t{x.bits} << 16); }
KL_INLINE float widen(F16 x) {
  const int32_t magnitude = x.bits & 0x7fff;
  uint32_t wide = (magnitude << 13) + bits::kRebias;
  wide = bits::choose(magnitude >= 0x7c00, wide | bits::kInfinity, wide);
  wide = bits::choose(magnitude < 0x400, bits::of(magnitude * 0x1p-24f), wide);
  return bits::as_float(wide | uint32_t(x.bits & 0x8000) << 16);
}

// To nearest, with ties to even, as torch rounds.
template <class T>
T narrow(float x);
template <>
KL_INLINE float narrow<float>(float x) {
  return x;
}
template <>
KL_INLINE Bf16 narrow<Bf16>(float x) {
  const uint32_t wide = bits::of(x), rounded = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  return {uint16_t(bits::choose(int32_t(wide & 0x7fffffff) > bits::kInfinity, 0x7fc0, rounded))};
}
template <>
KL_INLINE F16 narrow<F16>(float x) {
  const int32_t magnitude = bits::of(x) & 0x7fffffff;
  uint32_t half = (magnitude - bits::kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Beside 0.5, a float32 has the spacing of float16's subnormals, so the sum does the rounding.
  const uint32_t subnormal = bits::of(bits::as_float(magnitude) + 0.5f) - bits::of(0.5f);
  half = bits::choose(magnitude < 0x38800000, subnormal, half);  // 2^-14
  half = bits::choose(magnitude >= 0x47800000, 0x7c00, half);    // 2^16
  half = bits::choose(magnitude > bits::kInfinity, 0x7e00, half);
  return {uint16_t(half | (bits::of(x) >> 16 & 0x8000))};
}

}  // namespace kl::KL_ISA
