// AVX-512 F, BW, DQ and VL, with the bfloat16 dot products where the build has them.
#pragma once

#include <immintrin.h>

namespace kl::KL_ISA {
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
}  // namespace kl::KL_ISA

#include "shared/csrc/simd/types.h"

namespace kl::KL_ISA {

KL_INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
KL_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
KL_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
KL_INLINE Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
KL_INLINE Vec sqrt(Vec x) { return _mm512_sqrt_ps(x); }
KL_INLINE bool any(IVec mask) { return _mm512_movepi32_mask(__m512i(mask)); }

KL_INLINE UVec zero_extend(HalfBits x) { return UVec(_mm512_cvtepu16_epi32(__m256i(x))); }
KL_INLINE HalfBits truncate(UVec x) { return HalfBits(_mm512_cvtepi32_epi16(__m512i(x))); }
KL_INLINE Vec from_f16(HalfBits x) { return _mm512_cvtph_ps(__m256i(x)); }
KL_INLINE HalfBits to_f16(Vec x) { return HalfBits(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
KL_INLINE Bytes low_bytes(UVec x) { return Bytes(_mm512_cvtepi32_epi8(__m512i(x))); }
KL_INLINE IVec load_bytes(const char* from) {
  return IVec(_mm512_cvtepu8_epi32(read<__m128i>(from)));
}

KL_INLINE Vec repeat_four(const void* from) { return _mm512_broadcast_f32x4(read<__m128>(from)); }

KL_INLINE __mmask16 first_lanes(int lanes) { return (1u << lanes) - 1; }
KL_INLINE Vec load_first(const float* from, int lanes) {
  return _mm512_maskz_loadu_ps(first_lanes(lanes), from);
}
KL_INLINE void store_first(float* to, Vec x, int lanes) {
  _mm512_mask_storeu_ps(to, first_lanes(lanes), x);
}
KL_INLINE HalfBits load_first_halves(const void* from, int lanes) {
  return HalfBits(_mm256_maskz_loadu_epi16(first_lanes(lanes), from));
}
KL_INLINE void store_first_halves(void* to, HalfBits x, int lanes) {
  _mm256_mask_storeu_epi16(to, first_lanes(lanes), __m256i(x));
}

// Unsigned bytes times signed ones, and signed 16-bit values times others; neighbours are added.
KL_INLINE IVec multiply_byte_pairs(IVec a, IVec b) {
  return IVec(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}
KL_INLINE IVec multiply_short_pairs(IVec a, IVec b) {
  return IVec(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}
#if defined(__AVX512VNNI__)
// c plus, in each lane, the dot product of a's four unsigned bytes and b's four signed ones.
KL_INLINE IVec dot_bytes(IVec a, IVec b, IVec c) {
  return IVec(_mm512_dpbusd_epi32(__m512i(c), __m512i(a), __m512i(b)));
}
#endif

#if defined(__AVX512BF16__)
#define KL_BF16_DOT 1
#define KL_ROUGH_EXP 1
// In these, each lane of a "pairs" vector holds two bfloat16 values, the first in its low half.

// c plus, in each lane, the dot product of a's pair and b's pair.
KL_INLINE Vec dot_pairs(Vec a, Vec b, Vec c) {
  return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b));
}
// e^x to within 9e-5 of itself, which is plenty for a bfloat16. Exactly 1 at 0, and 0 at -infinity.
KL_INLINE Vec rough_exp(Vec x) {
  const Vec power = x * 1.44269504f, f = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF);
  const Vec rest = fma(fma(splat(0.07706795f), f, splat(0.22764400f)), f, splat(0.69511701f));
  return _mm512_scalef_ps(fma(rest, f, splat(1)), power);
}
// The 32 values of `first` then `second`, rounded, as 16 pairs of neighbours.
KL_INLINE Vec pair_neighbours(Vec first, Vec second) {
  return Vec(_mm512_cvtne2ps_pbh(second, first));
}
// Lane i pairs first[i] with second[i].
KL_INLINE Vec pair_lanes(Vec first, Vec second) {
  const IVec lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const __m512i order = __m512i(lane | (lane + 16) << 16);
  return Vec(_mm512_permutexvar_epi16(order, __m512i(pair_neighbours(first, second))));
}
#endif

}  // namespace kl::KL_ISA

#if defined(__AMX_TILE__) || defined(__AMXTILE__)  // the second is older clang's
#include "shared/csrc/simd/amx.h"
#endif
