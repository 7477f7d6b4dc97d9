// 64-bit Arm.
#pragma once

#include <arm_neon.h>

#include "shared/csrc/simd/four_lanes.h"

namespace kl::KL_ISA {

constexpr int kRegisters = 32;

KL_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
KL_INLINE Vec max(Vec a, Vec b) { return vmaxq_f32(a, b); }
KL_INLINE Vec min(Vec a, Vec b) { return vminq_f32(a, b); }
KL_INLINE Vec sqrt(Vec x) { return vsqrtq_f32(x); }
KL_INLINE bool any(IVec mask) { return vmaxvq_u32(uint32x4_t(mask)); }
KL_INLINE Vec from_f16(HalfBits x) { return vcvt_f32_f16(float16x4_t(x)); }
KL_INLINE HalfBits to_f16(Vec x) { return HalfBits(vcvt_f16_f32(x)); }

}  // namespace kl::KL_ISA
