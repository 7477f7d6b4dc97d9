// Dropout as a hash of the seed and the position: backward recomputes it, on any thread.
#pragma once

#include "shared/csrc/simd/vec.h"

namespace kl::KL_ISA {

// 64 well-mixed bits for one row of the scores. The constants are those of SplitMix64.
inline uint64_t dropout_row_key(uint64_t seed, uint64_t row) {
  uint64_t x = seed + (row + 1) * 0x9e3779b97f4a7c15u;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

// Decides for one row in each lane.
struct Dropout {
  UVec key_low, key_high;
  int32_t threshold;

  static int32_t threshold_for(double probability) {
    return int32_t(lesser(probability * 0x1p32 - 0x1p31, 0x1p31 - 1));
  }

  KL_INLINE Vec apply(Vec value, int64_t key) const {
    uint32_t column = uint32_t(key) * 0x9e3779b1u;
    column ^= column >> 15;
    UVec x = (key_low ^ column) * 0x7feb352du;
    x = (x ^ x >> 15 ^ key_high) * 0x846ca68bu;
    return IVec(x) < threshold ? Vec{} : value;
  }
};

}  // namespace kl::KL_ISA
