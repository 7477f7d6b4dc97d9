// Any CPU: four lanes with no intrinsics, which the compiler maps to what the baseline has.
#pragma once

#include "shared/csrc/simd/four_lanes.h"

namespace kl::KL_ISA {

constexpr int kRegisters = 16;

KL_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
KL_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
KL_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
KL_INLINE bool any(IVec mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
KL_INLINE Vec sqrt(Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

constexpr uint32_t kF16Rebias = (127u - 15u) << 23;

KL_INLINE Vec from_f16(HalfBits x) {
  const UVec bits = zero_extend(x), magnitude = bits & 0x7fffu;
  const UVec normal = (magnitude << 13) + kF16Rebias;
  const UVec subnormal = UVec(__builtin_convertvector(IVec(magnitude), Vec) * 0x1p-24f);
  const UVec finite = IVec(magnitude) < 0x400 ? subnormal : normal;
  return Vec((IVec(magnitude) >= 0x7c00 ? normal + kF16Rebias : finite) | (bits & 0x8000u) << 16);
}

KL_INLINE HalfBits to_f16(Vec x) {
  const UVec magnitude = UVec(x) & 0x7fffffffu;
  const UVec normal = (magnitude - kF16Rebias + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  // Adding a half leaves the value, in units of 2^-24, in the low bits.
  const UVec subnormal = UVec(Vec(magnitude) + 0.5f) - 0x3f000000u;
  const UVec finite = Vec(magnitude) < 0x1p-14f ? subnormal : normal;
  const UVec special = x == x ? UVec{} + 0x7c00u : UVec{} + 0x7e00u;
  return truncate((Vec(magnitude) < 0x1p16f ? finite : special) | (UVec(x) >> 16 & 0x8000u));
}

}  // namespace kl::KL_ISA
