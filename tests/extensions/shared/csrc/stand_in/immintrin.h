// Stands in for the AVX-512 intrinsics that csrc/simd/avx512.h uses, on any CPU, with clang.
//
// Each follows the instruction's description in Intel's manual, with its rules for NaN, denormals
// and masked-out memory. test_simd.py holds it and real hardware to the same values.
#pragma once

#include <stdint.h>
#include <string.h>

#define VECTOR_TYPE(name, element, bytes) typedef element name __attribute__((vector_size(bytes)))
#define OUT_OF_LINE __attribute__((noinline)) inline  // keeps the build short

VECTOR_TYPE(__m512, float, 64);
VECTOR_TYPE(__m512i, long long, 64);
VECTOR_TYPE(__m512bh, short, 64);
VECTOR_TYPE(__m256i, long long, 32);
VECTOR_TYPE(__m128, float, 16);
VECTOR_TYPE(__m128i, long long, 16);
typedef uint16_t __mmask16;
constexpr int _MM_FROUND_TO_NEAREST_INT = 0, _MM_FROUND_TO_NEG_INF = 1;

namespace stand_in {

VECTOR_TYPE(U8x16, uint8_t, 16);
VECTOR_TYPE(U16x16, uint16_t, 32);
VECTOR_TYPE(U16x32, uint16_t, 64);
VECTOR_TYPE(U32x16, uint32_t, 64);

template <int kItemBytes>
inline void copy_selected(void* to, const void* from, __mmask16 mask) {
  for (int i = 0; i < 16; ++i) {
    const int at = i * kItemBytes;
    if (mask >> i & 1) memcpy((char*)to + at, (const char*)from + at, kItemBytes);
  }
}

inline U32x16 without_denormals(U32x16 bits) {
  return (bits & 0x7f800000u) == 0u ? bits & 0x80000000u : bits;
}

inline U32x16 to_bf16(__m512 x) {
  const U32x16 bits = without_denormals(U32x16(x));
  return x == x ? (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16 : bits >> 16 | 0x40u;
}

inline int dot_bytes(const __m512i& a, const __m512i& b, int first, int count) {
  int sum = 0;
  for (int i = first; i < first + count; ++i) sum += ((const uint8_t*)&a)[i] * ((const int8_t*)&b)[i];
  return sum;
}

}  // namespace stand_in

inline __m512 _mm512_set1_ps(float x) {
  return __m512{x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x};
}
inline __m512 _mm512_broadcast_f32x4(__m128 x) {
  return __builtin_shufflevector(x, x, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3);
}
inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
#pragma clang fp contract(on)  // the build enables FMA, so this rounds once
  return a * b + c;
}
inline __m512 _mm512_max_ps(__m512 a, __m512 b) { return a > b ? a : b; }
inline __m512 _mm512_min_ps(__m512 a, __m512 b) { return a < b ? a : b; }
inline __m512 _mm512_sqrt_ps(__m512 x) {
  for (int i = 0; i < 16; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}
// What is left after rounding down; zero for an infinity.
OUT_OF_LINE __m512 _mm512_reduce_ps(__m512 x, int /* down */) {
  for (int i = 0; i < 16; ++i) x[i] = __builtin_isinf(x[i]) ? 0 : x[i] - __builtin_floorf(x[i]);
  return x;
}
// x times two to the power that is rounded down.
OUT_OF_LINE __m512 _mm512_scalef_ps(__m512 x, __m512 power) {
  for (int i = 0; i < 16; ++i) x[i] *= __builtin_exp2f(__builtin_floorf(power[i]));
  return x;
}
inline __mmask16 _mm512_movepi32_mask(__m512i x) {
  unsigned mask = 0;
  for (int i = 0; i < 16; ++i) mask |= stand_in::U32x16(x)[i] >> 31 << i;
  return mask;
}

inline __m512i _mm512_cvtepu8_epi32(__m128i x) {
  return __m512i(__builtin_convertvector(stand_in::U8x16(x), stand_in::U32x16));
}
inline __m128i _mm512_cvtepi32_epi8(__m512i x) {
  return __m128i(__builtin_convertvector(stand_in::U32x16(x), stand_in::U8x16));
}
inline __m512i _mm512_cvtepu16_epi32(__m256i x) {
  return __m512i(__builtin_convertvector(stand_in::U16x16(x), stand_in::U32x16));
}
inline __m256i _mm512_cvtepi32_epi16(__m512i x) {
  return __m256i(__builtin_convertvector(stand_in::U32x16(x), stand_in::U16x16));
}
OUT_OF_LINE __m512 _mm512_cvtph_ps(__m256i x) {
  __fp16 halves[16];
  memcpy(halves, &x, sizeof x);
  __m512 result;
  for (int i = 0; i < 16; ++i) result[i] = halves[i];
  return result;
}
OUT_OF_LINE __m256i _mm512_cvtps_ph(__m512 x, int /* to nearest */) {
  __fp16 halves[16];
  for (int i = 0; i < 16; ++i) halves[i] = x[i];
  __m256i result;
  memcpy(&result, halves, sizeof result);
  return result;
}

OUT_OF_LINE __m512 _mm512_maskz_loadu_ps(__mmask16 mask, const void* from) {
  __m512 result = {};
  stand_in::copy_selected<4>(&result, from, mask);
  return result;
}
OUT_OF_LINE void _mm512_mask_storeu_ps(void* to, __mmask16 mask, __m512 x) {
  stand_in::copy_selected<4>(to, &x, mask);
}
OUT_OF_LINE __m256i _mm256_maskz_loadu_epi16(__mmask16 mask, const void* from) {
  __m256i result = {};
  stand_in::copy_selected<2>(&result, from, mask);
  return result;
}
OUT_OF_LINE void _mm256_mask_storeu_epi16(void* to, __mmask16 mask, __m256i x) {
  stand_in::copy_selected<2>(to, &x, mask);
}

// The first operand's bytes are unsigned. Each sum of two products saturates.
OUT_OF_LINE __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  stand_in::U16x32 result;
  for (int i = 0; i < 32; ++i) {
    const int sum = stand_in::dot_bytes(a, b, 2 * i, 2);
    result[i] = sum > 32767 ? 32767 : sum < -32768 ? -32768 : sum;
  }
  return __m512i(result);
}
OUT_OF_LINE __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  stand_in::U32x16 result = {};
  for (int i = 0; i < 32; ++i) result[i / 2] += __m512bh(a)[i] * __m512bh(b)[i];
  return __m512i(result);
}
OUT_OF_LINE __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  stand_in::U32x16 result = stand_in::U32x16(sum);
  for (int i = 0; i < 16; ++i) result[i] += stand_in::dot_bytes(a, b, 4 * i, 4);
  return __m512i(result);
}

// Within each 16 bytes. An index with its top bit set gives zero.
OUT_OF_LINE __m512i _mm512_shuffle_epi8(__m512i x, __m512i order) {
  __m512i result;
  for (int i = 0; i < 64; ++i) {
    const uint8_t index = ((const uint8_t*)&order)[i];
    ((uint8_t*)&result)[i] = index & 128 ? 0 : ((const uint8_t*)&x)[i / 16 * 16 + index % 16];
  }
  return result;
}
// The order comes first, then the values.
OUT_OF_LINE __m512i _mm512_permutexvar_epi16(__m512i order, __m512i x) {
  stand_in::U16x32 result;
  for (int i = 0; i < 32; ++i) result[i] = stand_in::U16x32(x)[stand_in::U16x32(order)[i] & 31];
  return __m512i(result);
}
// The second operand fills the lower half.
OUT_OF_LINE __m512bh _mm512_cvtne2ps_pbh(__m512 upper, __m512 lower) {
  const __m256i halves[2] = {_mm512_cvtepi32_epi16(__m512i(stand_in::to_bf16(lower))),
                             _mm512_cvtepi32_epi16(__m512i(stand_in::to_bf16(upper)))};
  __m512bh result;
  memcpy(&result, halves, sizeof result);
  return result;
}
// The sum comes first. Each lane adds the product of its upper values, then that of its lower.
OUT_OF_LINE __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  using stand_in::U32x16;
  auto flushed = [](auto x) { return __m512(stand_in::without_denormals(U32x16(x))); };
  const U32x16 x = U32x16(a), y = U32x16(b);
  sum = _mm512_fmadd_ps(flushed(x & 0xffff0000u), flushed(y & 0xffff0000u), flushed(sum));
  return flushed(_mm512_fmadd_ps(flushed(x << 16), flushed(y << 16), flushed(sum)));
}

#include "tiles.h"
