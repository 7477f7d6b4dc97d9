// The first-use check of bfloat16 products, in builds that our tests have seen only in emulation.
// One source of a library includes this.
#pragma once

#include "shared/csrc/first_use.h"
#include "shared/csrc/matmul/matrix_units.h"

#if defined(KL_CHECKS_ITSELF) && defined(KL_BF16_DOT)
namespace kl::KL_ISA {

// Small whole numbers, so that nothing is rounded. Each size leaves a part of a tile.
template <class Math>
bool multiplies_pairs() {
  constexpr int kRows = 53, kVecs = 3, kDepth = 37;
  constexpr int kWords = round_up(kDepth, kLanes);
  auto left = [](int row, int k) { return float(scrambled(row * 256 + k) % 15) - 7; };
  auto right = [](int k, int column) { return float(scrambled(~(column * 256 + k)) % 15) - 7; };
  Vec a[kRows][kWords / kLanes], b[kDepth][kVecs], c[kRows][kVecs], x[2];
  for (int row = 0; row < kRows; ++row) {
    for (int v = 0; v < kWords / kLanes; ++v) {
      for (int i = 0; i < 2 * kLanes; ++i)
        x[i / kLanes][i % kLanes] = left(row, 2 * v * kLanes + i);
      a[row][v] = Math::along(x);
    }
  }
  for (int k = 0; k < kDepth; ++k) {
    for (int v = 0; v < kVecs; ++v) {
      for (int i = 0; i < 2 * kLanes; ++i)
        x[i % 2][i / 2] = right(2 * k + i % 2, v * kLanes + i / 2);
      b[k][v] = Math::across(x);
    }
  }
  struct {
    void step() {}
  } nothing;
  auto matrix = [](auto& rows) {
    return Matrix{reinterpret_cast<float*>(rows), sizeof rows[0] / 4};
  };
  [[maybe_unused]] const typename Math::Scope scope;
  multiply<Math>(matrix(a), matrix(b), matrix(c), kRows, kVecs, kDepth, Assign{}, nothing);
  for (int row = 0; row < kRows; ++row) {
    for (int column = 0; column < kVecs * kLanes; ++column) {
      float sum = 0;
      for (int k = 0; k < 2 * kDepth; ++k) sum += left(row, k) * right(k, column);
      if (sum != matrix(c).row(row)[column]) return false;
    }
  }
  return true;
}

#ifdef KL_TILES
KL_FIRST_USE_CHECK(multiplies_pairs<TileMath>())
#else
KL_FIRST_USE_CHECK(multiplies_pairs<PairMath>())
#endif

}  // namespace kl::KL_ISA
#endif
