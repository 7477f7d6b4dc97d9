// Sums that stay accurate over many elements.
#pragma once

#include "csrc/simd/vec.h"

namespace kl::KL_ISA {

// Calls `body(index, lanes, sums)`, which adds to kSums vectors; each block's sums go to `totals`.
template <int kSums, class Body>
KL_INLINE void sum_in_blocks(int64_t n, double* totals, Body body) {
  constexpr int64_t kBlock = 32 * kLanes;
  double running[kSums] = {};
  for (int64_t begin = 0; begin < n; begin += kBlock) {
    Vec sums[kSums] = {};
    for_each_vec(lesser(kBlock, n - begin),
                 [&](int64_t i, int lanes) KL_INLINE_LAMBDA { body(begin + i, lanes, sums); });
    for (int s = 0; s < kSums; ++s) running[s] += sum(sums[s]);
  }
  for (int s = 0; s < kSums; ++s) totals[s] = running[s];
}

}  // namespace kl::KL_ISA
