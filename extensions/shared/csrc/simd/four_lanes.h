// What the 128-bit instruction sets share: operations that the compiler already does well.
#pragma once

namespace kl::KL_ISA {
constexpr int kLanes = 4;
}

#include "shared/csrc/simd/types.h"

namespace kl::KL_ISA {

KL_INLINE Vec splat(float x) { return Vec{x, x, x, x}; }
KL_INLINE UVec zero_extend(HalfBits x) { return __builtin_convertvector(x, UVec); }
KL_INLINE HalfBits truncate(UVec x) { return __builtin_convertvector(x, HalfBits); }
KL_INLINE Bytes low_bytes(UVec x) { return __builtin_convertvector(x, Bytes); }
KL_INLINE IVec load_bytes(const char* from) { return IVec{from[0], from[1], from[2], from[3]}; }
KL_INLINE Vec repeat_four(const void* from) { return read<Vec>(from); }

KL_INLINE Vec load_first(const float* from, int lanes) {
  return copy_first<Vec, float>(from, lanes);
}
KL_INLINE void store_first(float* to, Vec x, int lanes) { paste_first(to, x, lanes); }
KL_INLINE HalfBits load_first_halves(const void* from, int lanes) {
  return copy_first<HalfBits, uint16_t>(from, lanes);
}
KL_INLINE void store_first_halves(void* to, HalfBits x, int lanes) { paste_first(to, x, lanes); }

}  // namespace kl::KL_ISA
