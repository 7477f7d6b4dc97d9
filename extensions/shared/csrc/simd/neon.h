// 64-bit Arm, with the products of bfloat16 pairs and of byte matrices where the build has them.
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

#if defined(__ARM_FEATURE_MATMUL_INT8)
#define KL_BYTE_SQUARES 1
// a and b each hold two rows of eight signed bytes. Lane 2i + j of c gains a's row i times b's j.
KL_INLINE IVec add_byte_square(IVec a, IVec b, IVec c) {
  return IVec(vmmlaq_s32(int32x4_t(c), int8x16_t(a), int8x16_t(b)));
}
#endif

#if defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define KL_BF16_DOT 1
#define KL_CHECKS_ITSELF 1
// As in avx512.h, but that the sums are rounded to odd.
KL_INLINE Vec dot_pairs(Vec a, Vec b, Vec c) {
  return vbfdotq_f32(c, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
}
KL_INLINE Vec pair_neighbours(Vec first, Vec second) {
  return vreinterpretq_f32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second));
}
KL_INLINE Vec pair_lanes(Vec first, Vec second) {
  auto rounded = [](Vec x)
                     KL_INLINE_LAMBDA { return vreinterpretq_u16_bf16(vcvtq_low_bf16_f32(x)); };
  return Vec(vzip1q_u16(rounded(first), rounded(second)));
}
#endif

}  // namespace kl::KL_ISA
