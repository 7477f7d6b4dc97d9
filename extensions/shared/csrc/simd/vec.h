// One vector type for every instruction set. Intrinsics and ISA tests stay in this folder.
//
// Vec (float), IVec and UVec are the compiler's own vector types, so arithmetic, comparisons and
// `mask ? a : b` work on them. Each instruction set supplies the few operations that have none:
//   splat, fma, sqrt, any; max and min, which return NaN if their second operand is NaN;
//   load_first, store_first and repeat_four; zero_extend, truncate, low_bytes, from_f16 and to_f16.
#pragma once

#include <utility>

#include "shared/csrc/abi.h"

#if defined(KL_GENERIC)
#include "shared/csrc/simd/generic.h"
#elif defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && \
    defined(__AVX512VL__)
#include "shared/csrc/simd/avx512.h"
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include "shared/csrc/simd/avx2.h"
#elif defined(__aarch64__)
#include "shared/csrc/simd/neon.h"
#else
#include "shared/csrc/simd/generic.h"
#endif

namespace kl::KL_ISA {

constexpr float kInfinity = __builtin_inff();

// Computes x here, into a register. Otherwise g++ runs independent chains one after another, and
// loads a value again at each use.
KL_INLINE void pin([[maybe_unused]] Vec& x) {
#if defined(__x86_64__) && !defined(__clang__)
  if constexpr (sizeof(Vec) <= __BIGGEST_ALIGNMENT__) asm volatile("" : "+v"(x));
#endif
}

// For sums that fill AVX2's registers: clang would load the next operands early, and spill them.
KL_INLINE void settle([[maybe_unused]] Vec& x) {
#if defined(__clang__) && defined(__AVX2__) && !defined(__AVX512F__)
  asm volatile("" : "+x"(x));
#endif
}

KL_INLINE Vec to_float(IVec x) { return __builtin_convertvector(x, Vec); }
KL_INLINE Vec abs(Vec x) { return Vec(UVec(x) & 0x7fffffffu); }

// Lane i of the result is lane Pattern::at(i) of a followed by b.
template <class Pattern, int... kLane>
KL_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::at(kLane)...);
#else
  return __builtin_shuffle(a, b, IVec{Pattern::at(kLane)...});
#endif
}
template <class Pattern>
KL_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int... kLane>
KL_INLINE IVec lane_numbers(std::integer_sequence<int, kLane...>) {
  return IVec{kLane...};
}
KL_INLINE IVec lane_numbers() { return lane_numbers(std::make_integer_sequence<int, kLanes>{}); }

template <int kDistance>
struct SwapPattern {
  static constexpr int at(int lane) { return lane ^ kDistance; }
};
template <int kDistance = kLanes / 2, class Combine>
KL_INLINE float reduce(Vec x, Combine combine) {
  x = combine(x, shuffle<SwapPattern<kDistance>>(x, x));
  if constexpr (kDistance == 1) {
    return x[0];
  } else {
    return reduce<kDistance / 2>(x, combine);
  }
}
KL_INLINE float sum(Vec x) {
  return reduce(x, [](Vec a, Vec b) KL_INLINE_LAMBDA { return a + b; });
}
KL_INLINE float largest(Vec x) {  // may drop a NaN
  return reduce(x, [](Vec a, Vec b) KL_INLINE_LAMBDA { return max(a, b); });
}

KL_INLINE Vec from_bf16(HalfBits x) { return Vec(zero_extend(x) << 16); }
KL_INLINE HalfBits to_bf16(Vec x) {  // to nearest, ties to even
  const UVec bits = UVec(x), rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
  return truncate(x == x ? rounded : UVec{} + 0x7fc0u);
}

// Loads widen to float32 and zero the unused lanes; stores round. Any alignment will do.
KL_INLINE HalfBits load_halves(const void* from, int lanes) {
  return lanes == kLanes ? read<HalfBits>(from) : load_first_halves(from, lanes);
}
KL_INLINE void store_halves(void* to, HalfBits x, int lanes) {
  lanes == kLanes ? write(to, x) : store_first_halves(to, x, lanes);
}
KL_INLINE Vec load(const float* from, int lanes = kLanes) {
  return lanes == kLanes ? read<Vec>(from) : load_first(from, lanes);
}
KL_INLINE Vec load(const Bf16* from, int lanes = kLanes) {
  return from_bf16(load_halves(from, lanes));
}
KL_INLINE Vec load(const F16* from, int lanes = kLanes) {
  return from_f16(load_halves(from, lanes));
}
KL_INLINE void store(float* to, Vec x, int lanes = kLanes) {
  lanes == kLanes ? write(to, x) : store_first(to, x, lanes);
}
KL_INLINE void store(Bf16* to, Vec x, int lanes = kLanes) { store_halves(to, to_bf16(x), lanes); }
KL_INLINE void store(F16* to, Vec x, int lanes = kLanes) { store_halves(to, to_f16(x), lanes); }

// All ones in each lane whose bool is true; zero in the others and in unused lanes.
KL_INLINE IVec load_bools(const char* from, int lanes = kLanes) {
  char some[kLanes] = {};
  if (lanes != kLanes) from = static_cast<const char*>(memcpy(some, from, lanes));
  return load_bytes(from) != 0;
}

template <class T>
KL_INLINE float load_one(const T* from) {
  return load(from, 1)[0];
}
KL_INLINE float load_one(const float* from) { return read<float>(from); }

// As load, for elements that lie `stride` apart.
template <class T>
KL_INLINE Vec load_strided(const T* from, int64_t stride, int lanes = kLanes) {
  if (__builtin_expect(stride == 1, 1)) return load(from, lanes);
  T gathered[kLanes] = {};
  for (int lane = 0; lane < lanes; ++lane) gathered[lane] = read<T>(from + lane * stride);
  return load(gathered);
}

KL_INLINE int lanes_left(int64_t total, int64_t done) {
  return lesser<int64_t>(kLanes, total - done);
}

// Calls `body(index, lanes)` for each whole vector of n elements, then for a partial one.
template <class Body>
KL_INLINE void for_each_vec(int64_t n, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, kLanes);
  if (i < n) body(i, int(n - i) & (kLanes - 1));
}

}  // namespace kl::KL_ISA
