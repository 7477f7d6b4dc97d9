// `multiply_panels` for many rows of 8-bit weights, where bytes take more steps to multiply
// than 16-bit integers do. A group is widened once for all the rows. The sums are the same.
#pragma once

#include "shared/blocks/panel.h"

namespace kl::KL_ISA {

constexpr int kWidenedRows = 2;        // at once
constexpr int kLeastWidenedRows = 8;   // that pay for the widening

template <class Format>
class WidenedGroup {
  using Dots = ByteDots<Format::kBits>;
  static_assert(Format::kGroups == 1 && Format::kScales == 1 && !Format::kOffset);

 public:
  // The even bytes of each quad, then the odd ones.
  using Pairs = int32_t[2][kQuads];

  static KL_INLINE void widen(const Rounded& x, Pairs& to) {
    for (int quad = 0; quad < kQuads; quad += kLanes) {
      const UVec bytes = read<UVec>(x.quads + quad);
      write(to[0] + quad, even(bytes)), write(to[1] + quad, odd(bytes));
    }
  }

  KL_INLINE void widen(const char* block) {
    KL_UNROLL
    for (int v = 0; v < kPanelVecs; ++v) {
      const Blocks blocks{block, v * kLanes};
      scales_[v] = Format::scale(blocks, 0, 0);
      KL_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        const UVec bytes = Format::codes(blocks, 0, quad);
        pairs_[0][quad][v] = even(bytes), pairs_[1][quad][v] = odd(bytes);
      }
    }
  }

  KL_INLINE void add_rows(const Rounded* x, const Pairs* pairs, Vec* sums) const {
    asm volatile("" ::: "memory");  // or the compiler keeps copies of the weights, and spills them
    IVec dots[kWidenedRows][kPanelVecs];
    KL_UNROLL
    for (int step = 0; step < 2 * kQuads; ++step) {
      IVec weights[kPanelVecs];
      KL_UNROLL
      for (int v = 0; v < kPanelVecs; ++v) weights[v] = pairs_[step % 2][step / 2][v];
      KL_UNROLL
      for (int r = 0; r < kWidenedRows; ++r) {
        const IVec inputs = IVec{} + pairs[r][step % 2][step / 2];
        KL_UNROLL
        for (int v = 0; v < kPanelVecs; ++v) {
          const IVec products = Dots::multiply_widened(weights[v], inputs);
          dots[r][v] = step ? dots[r][v] + products : products;
          pin(dots[r][v]);
        }
      }
    }
    KL_UNROLL
    for (int r = 0; r < kWidenedRows; ++r) {
      KL_UNROLL
      for (int v = 0; v < kPanelVecs; ++v) {
        Vec& sum = sums[r * kPanelVecs + v];
        sum = fma(to_float(dots[r][v]), scales_[v] * x[r].scale, sum);
      }
    }
  }

 private:
  static KL_INLINE IVec even(UVec bytes) { return odd(bytes << 8); }
  static KL_INLINE IVec odd(UVec bytes) { return IVec(Shorts(bytes) >> 8); }

  IVec pairs_[2][kQuads][kPanelVecs];
  Vec scales_[kPanelVecs];
};

// The rows are a multiple of kWidenedRows, and at most kMostRows.
template <class Format, int64_t kMostRows>
void multiply_widened_panels(const Pass& given) {
  using Group = WidenedGroup<Format>;
  constexpr int64_t kBytes = kPanelBlockBytes<Format>, kLead = 3 * kBytes;
  // The prefetches are spread over the first rows, since a burst of them would stall.
  constexpr int64_t kShare = round_up(kBytes * kWidenedRows / kLeastWidenedRows, kLineBytes);
  const Pass pass = given;  // the sums cannot alias a copy
  Group weights;
  alignas(kLineBytes) typename Group::Pairs pairs[kMostRows];
  for (int64_t block = 0; block < pass.blocks; ++block) {
    const Rounded* x = pass.x + block * pass.rows;
    for (int64_t row = 0; row < pass.rows; ++row) Group::widen(x[row], pairs[row]);
    for (int64_t i = 0; i < pass.count; ++i) {
      const char* own = pass.panels[i] + block * kBytes;
      weights.widen(own);
      for (int64_t row = 0, ahead = 0; row < pass.rows; row += kWidenedRows, ahead += kShare) {
        for (int64_t at = 0; ahead < kBytes && at < kShare; at += kLineBytes)
          prefetch(own, kLead + ahead + at);
        weights.add_rows(x + row, pairs + row, pass.sums + (i * pass.rows + row) * kPanelVecs);
      }
    }
  }
}

}  // namespace kl::KL_ISA
