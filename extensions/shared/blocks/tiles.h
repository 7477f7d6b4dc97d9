// `multiply_panels` on AMX, with the same sums. Each scale of the weights needs an integer product
// of its own, so the tiles only feed the vector code that scales them, and run ahead of it.
#pragma once

#include "shared/blocks/panel.h"

namespace kl::KL_ISA {

constexpr int kMatrixRows = kTileSide, kLeastMatrixRows = kTileSide;

// A stretch of the inputs of two panels, unpacked. A slot holds the weights that share a scale.
template <int kScales, bool kHasLeast>
class Stretch {
  static constexpr int kSlots = 4;  // one for each tile of sums

 public:
  static constexpr int kDepth = kQuads / kScales, kGroups = kSlots / kScales;

  // Which bytes of both panels to ask for meanwhile.
  struct Ahead {
    int64_t offset, bytes;
  };

  template <class Format>
  KL_INLINE void unpack(const Pass& pass, int64_t first, int groups) {
    for (int vec = 0; vec < pass.count * kPanelVecs; ++vec) {
      for (int i = 0; i < groups; ++i) {
        const int64_t block = (first + i) / Format::kGroups;
        const int group = (first + i) % Format::kGroups;
        const Blocks blocks{pass.panels[vec / kPanelVecs] + block * kPanelBlockBytes<Format>,
                            vec % kPanelVecs * kLanes};
        Slot* slots = slots_[vec] + i * kScales;
        KL_UNROLL
        for (int quad = 0; quad < kQuads; ++quad)
          slots[quad / kDepth].codes[quad % kDepth] = signed_codes<Format>(blocks, group, quad);
        KL_UNROLL
        for (int part = 0; part < kScales; ++part) {
          slots[part].scale = Format::scale(blocks, group, part);
          if (kHasLeast) slots[part].least = Format::least(blocks, group);
        }
      }
    }
  }

  // A unit is 16 rows of x with one vector of weights. While one is scaled, the next is multiplied.
  __attribute__((noinline)) void multiply(const Pass& given, int64_t first, int groups,
                                          Ahead ahead) {
    const Pass pass = given;  // the sums cannot alias a copy
    const int vecs = pass.count * kPanelVecs, slots = groups * kScales;
    const int64_t units = pass.rows / kTileSide * vecs;
    const int64_t share = round_up(ceil_div(ahead.bytes, units), kLineBytes);
    const Rounded* x = pass.x + first * pass.rows;
    Unit next{0, 0}, last = next;
    for (int64_t unit = 0; unit <= units; ++unit) {
      for (int64_t at = unit * share; at < lesser((unit + 1) * share, ahead.bytes);
           at += kLineBytes)
        prefetch<2>(pass.panels[0], ahead.offset + at),
            prefetch<2>(pass.panels[1], ahead.offset + at);
      Vec* to = pass.sums + (last.vec / kPanelVecs * pass.rows + last.row) * kPanelVecs +
                last.vec % kPanelVecs;
      Vec sums[kTileSide];
      KL_UNROLL
      for (int r = 0; r < kTileSide; ++r) sums[r] = to[r * kPanelVecs];
      auto step = [&](auto number) KL_INLINE_LAMBDA {
        constexpr int kSlot = decltype(number)::value, kDone = (kSlot + 2) % kSlots;
        const int64_t group = kSlot / kScales * pass.rows;
        if (unit < units && kSlot < slots)
          start<kSlot>(x + group + next.row, slots_[next.vec][kSlot]);
        store_tile<kDone>(dots_[kDone], sizeof(IVec));
        if (unit && kSlot < slots)
          add_scaled(dots_[kSlot], x + group + last.row, slots_[last.vec][kSlot], sums);
      };
      step(Number<0>{}), step(Number<1>{}), step(Number<2>{}), step(Number<3>{});
      KL_UNROLL
      for (int r = 0; r < kTileSide; ++r) to[r * kPanelVecs] = sums[r];
      last = next;
      if (++next.vec == vecs) next = {next.row + kTileSide, 0};
    }
  }

 private:
  template <int kValue>
  using Number = std::integral_constant<int, kValue>;
  struct Slot {
    IVec codes[kDepth];
    Vec scale, least;
  };
  struct Unit {
    int64_t row;
    int vec;
  };

  template <int kSlot>
  static KL_INLINE void start(const Rounded* x, const Slot& weights) {
    load_tile<4 + kSlot % 2>(x->quads + kSlot % kScales * kDepth, sizeof(Rounded));
    load_tile<6 + kSlot % 2>(weights.codes, sizeof(IVec));
    zero_tile<kSlot>();
    add_byte_products<kSlot>();
  }

  static KL_INLINE void add_scaled(const IVec* dots, const Rounded* x, const Slot& weights,
                                   Vec (&sums)[kTileSide]) {
    KL_UNROLL
    for (int r = 0; r < kTileSide; ++r) {
      sums[r] = fma(to_float(dots[r]), weights.scale * x[r].scale, sums[r]);
      if (kHasLeast) sums[r] = fma(weights.least, splat(x[r].sum), sums[r]);
    }
  }

  Slot slots_[kStreams * kPanelVecs][kSlots];
  IVec dots_[kSlots][kTileSide];
};

// The rows are a multiple of kMatrixRows.
template <class Format>
void multiply_matrices(const Pass& pass) {
  using Weights = Stretch<Format::kScales, Format::kHasLeast>;
  constexpr int64_t kGroupBytes = kPanelBlockBytes<Format> / Format::kGroups;
  // A block is not read in address order, so all of the next one must be on its way.
  constexpr int64_t kLead = kPanelBlockBytes<Format> + Weights::kGroups * kGroupBytes;
  const Tiles<Weights::kDepth> tiles;
  Weights weights;
  const int64_t total = pass.blocks * Format::kGroups;
  for (int64_t first = 0; first < total; first += Weights::kGroups) {
    const int groups = lesser<int64_t>(Weights::kGroups, total - first);
    weights.template unpack<Format>(pass, first, groups);
    weights.multiply(pass, first, groups, {first * kGroupBytes + kLead, groups * kGroupBytes});
  }
}

}  // namespace kl::KL_ISA
