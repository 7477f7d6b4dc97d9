// Multiplying a block of a panel with rounded rows of x. A group of weights is unpacked into
// registers once, and all the rows pass by it.
#pragma once

#include "shared/csrc/matmul/product.h"
#include "shared/csrc/simd/bytes.h"
#include "shared/blocks/rounding.h"

namespace kl::KL_ISA {

template <class Format, int kVecs>
class Group {
  using Dots = ByteDots<Format::kBits>;
  static constexpr int kSteps = kQuads / Format::kScales;

 public:
  KL_INLINE Group(const char* panel, int first_vec, int group) {
    KL_UNROLL
    for (int v = 0; v < kVecs; ++v) {
      const Blocks blocks{panel, (first_vec + v) * kLanes};
      KL_UNROLL
      for (int quad = 0; quad < kQuads; ++quad)
        weights_[quad][v] = Dots::prepare(Format::codes(blocks, group, quad));
      KL_UNROLL
      for (int i = 0; i < Format::kScales; ++i) scales_[i][v] = Format::scale(blocks, group, i);
      if (Format::kHasLeast) least_[v] = Format::least(blocks, group);
    }
  }

  // A row of `sums` has kPanelVecs vectors.
  template <int kRows>
  KL_INLINE void add_rows(const Rounded* x, Vec* sums) const {
    KL_UNROLL
    for (int part = 0; part < Format::kScales; ++part) {
      typename Dots::Sum dots[kRows][kVecs];
      each<kRows>([&](int r, int v)
                      KL_INLINE_LAMBDA { dots[r][v] = Dots::start(IVec{} + x[r].starts[part]); });
      KL_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int quad = part * kSteps + step;
        each<kRows>([&](int r, int v) KL_INLINE_LAMBDA {
          Dots::add(dots[r][v], weights_[quad][v], IVec{} + x[r].quads[quad], step);
        });
      }
      each<kRows>([&](int r, int v) KL_INLINE_LAMBDA {
        Vec& sum = sums[r * kPanelVecs + v];
        Vec found = fma(to_float(Dots::finish(dots[r][v])), scales_[part][v] * x[r].scale, sum);
        if (Format::kHasLeast) found = fma(least_[v], splat(x[r].sum), found);
        sum = found;
      });
    }
  }

 private:
  template <int kRows, class Body>
  static KL_INLINE void each(Body body) {
    KL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      KL_UNROLL
      for (int v = 0; v < kVecs; ++v) body(r, v);
    }
  }

  typename Dots::Weights weights_[kQuads][kVecs];
  Vec scales_[Format::kScales][kVecs], least_[kVecs];
};

// Memory delivers most to one core from two streams far apart, asked for line by line in turn.
constexpr int kStreams = 2;

constexpr int64_t kBandRows = 96;  // whose sums stay in the first cache

// A band of rows, with one panel from each stream.
struct Pass {
  const char* panels[kStreams];
  int64_t count, blocks;  // a stream that has ended repeats the other, and is not counted
  const Rounded* x;       // by group, then row
  int64_t rows;
  Vec* sums;  // by panel, then row
};

constexpr int kGroupVecs = kRegisters / 16;
constexpr int kRowsAtOnce = kRegisters == 32 ? 4 : 3;

template <class Format, int kRows>
KL_INLINE void multiply_group(const Pass& pass, int64_t block, int group) {
  constexpr int64_t kBytes = kPanelBlockBytes<Format>, kGroupBytes = kBytes / Format::kGroups;
  // A block is not read in address order, so all of the next one must be on its way.
  constexpr int64_t kLead = kBytes + 3584;
  constexpr int64_t kShare = round_up(kGroupBytes / kStreams, kLineBytes);
  const Rounded* x = pass.x + (block * Format::kGroups + group) * pass.rows;
  _Pragma("GCC unroll 1")
  for (int64_t i = 0; i < pass.count; ++i) {
    KL_UNROLL
    for (int64_t at = 0; at < kShare; at += kLineBytes) {
      const int64_t offset = block * kBytes + group * kGroupBytes + i * kShare + at + kLead;
      prefetch(pass.panels[0], offset), prefetch(pass.panels[1], offset);
    }
    _Pragma("GCC unroll 1")
    for (int v = 0; v < kPanelVecs; v += kGroupVecs) {
      const Group<Format, kGroupVecs> weights(pass.panels[i] + block * kBytes, v, group);
      Vec* sums = pass.sums + i * pass.rows * kPanelVecs + v;
      int64_t row = 0;
      do {
        weights.template add_rows<kRows>(x + row, sums + row * kPanelVecs);
      } while ((row += kRows) < pass.rows);
    }
  }
}

// The rows are a multiple of kRows.
template <class Format, int kRows>
void multiply_panels(const Pass& given) {
  const Pass pass = given;  // the sums cannot alias a copy
  for (int64_t block = 0; block < pass.blocks; ++block) {
    if constexpr (kRows == 1) {  // unpacking sets the pace, and gains from constant shifts
      KL_UNROLL
      for (int group = 0; group < Format::kGroups; ++group)
        multiply_group<Format, 1>(pass, block, group);
    } else {
      for (int group = 0; group < Format::kGroups; ++group)
        multiply_group<Format, kRows>(pass, block, group);
    }
  }
}

}  // namespace kl::KL_ISA
