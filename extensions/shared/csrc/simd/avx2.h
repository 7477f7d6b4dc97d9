// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

namespace kl::KL_ISA {
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
}  // namespace kl::KL_ISA

#include "shared/csrc/simd/types.h"

namespace kl::KL_ISA {

KL_INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
KL_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
KL_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
KL_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
KL_INLINE Vec sqrt(Vec x) { return _mm256_sqrt_ps(x); }
KL_INLINE bool any(IVec mask) { return _mm256_movemask_ps(Vec(mask)); }

KL_INLINE UVec zero_extend(HalfBits x) { return UVec(_mm256_cvtepu16_epi32(__m128i(x))); }
KL_INLINE HalfBits truncate(UVec x) {  // each lane is below 2^16
  const __m256i both = __m256i(x);
  return HalfBits(
      _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
}
KL_INLINE Vec from_f16(HalfBits x) { return _mm256_cvtph_ps(__m128i(x)); }
KL_INLINE HalfBits to_f16(Vec x) { return HalfBits(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
KL_INLINE Bytes low_bytes(UVec x) {
  const __m128i halves = __m128i(truncate(x & 255u));
  return Bytes(_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
}
KL_INLINE IVec load_bytes(const char* from) {
  return IVec(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
}

KL_INLINE Vec repeat_four(const void* from) {
  return _mm256_broadcast_ps(static_cast<const __m128*>(from));  // needs no alignment
}

// Each byte of `a` times the sign of that of `b`. AVX-512 has no such instruction.
#define KL_BYTE_SIGNS 1
KL_INLINE IVec with_byte_signs(IVec a, IVec b) {
  return IVec(_mm256_sign_epi8(__m256i(a), __m256i(b)));
}

// As in avx512.h.
KL_INLINE IVec multiply_byte_pairs(IVec a, IVec b) {
  return IVec(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}
KL_INLINE IVec multiply_short_pairs(IVec a, IVec b) {
  return IVec(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}
#if defined(__AVXVNNI__)
KL_INLINE IVec dot_bytes(IVec a, IVec b, IVec c) {
  return IVec(_mm256_dpbusd_avx_epi32(__m256i(c), __m256i(a), __m256i(b)));
}
#endif

// No masked moves: the stores are very slow on AMD, and emulators fault on the unused lanes.
KL_INLINE Vec load_first(const float* from, int lanes) {
  return copy_first<Vec, float>(from, lanes);
}
KL_INLINE void store_first(float* to, Vec x, int lanes) { paste_first(to, x, lanes); }
KL_INLINE HalfBits load_first_halves(const void* from, int lanes) {
  return copy_first<HalfBits, uint16_t>(from, lanes);
}
KL_INLINE void store_first_halves(void* to, HalfBits x, int lanes) { paste_first(to, x, lanes); }

}  // namespace kl::KL_ISA
