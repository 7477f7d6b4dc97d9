// `multiply_matrices`, for instruction sets that multiply matrices of bytes, and its first-use
// check. One source of a library includes this.
#pragma once

#include "shared/csrc/first_use.h"
#include "shared/blocks/panel.h"

#if defined(KL_TILES)
#include "shared/blocks/tiles.h"
#define KL_MATRICES 1
#elif defined(KL_BYTE_SQUARES)
#include "shared/blocks/row_pairs.h"
#define KL_MATRICES 1
#endif

#ifdef KL_MATRICES
namespace kl::KL_ISA {

// Whether it gives the very bits of the vector code.
template <class Format>
bool multiplies_matrices() {
  constexpr int kBlocks = ceil_div(5, Format::kGroups), kGroups = kBlocks * Format::kGroups;
  constexpr int kRows = 2 * kMatrixRows;
  char panels[kStreams][kBlocks * kPanelBlockBytes<Format>];
  Rounded x[kGroups * kRows];
  uint32_t drawn = 0;
  for (auto& panel : panels) {
    for (char& byte : panel) byte = scrambled(++drawn) & 0xbf;  // so that each scale is finite
  }
  for (Rounded& each : x) {
    float values[kGroup];
    for (float& value : values) value = scrambled(++drawn) % 201 - 100.f;
    round_group(values, 1, kInfinity, offsets_of<Format>(), each);
  }
  Vec sums[2][kStreams * kRows * kPanelVecs] = {};
  multiply_matrices<Format>({{panels[0], panels[1]}, kStreams, kBlocks, x, kRows, sums[0]});
  multiply_panels<Format, 1>({{panels[0], panels[1]}, kStreams, kBlocks, x, kRows, sums[1]});
  return !memcmp(sums[0], sums[1], sizeof sums[0]);
}

KL_FIRST_USE_CHECK(multiplies_matrices<Q8_0>() && multiplies_matrices<SuperBlock<4>>() &&
                   multiplies_matrices<Q6_K>())

}  // namespace kl::KL_ISA
#endif
