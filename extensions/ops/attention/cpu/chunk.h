// A chunk: the rows of one unit that one task takes through the keys, block by block.
#pragma once

#include "shared/csrc/matmul/matrix_units.h"
#include "ops/attention/cpu/prefetch.h"

namespace kl::KL_ISA {

struct Chunk {
  Sequence sequence;
  int64_t kv_head;
  Range rows;

  // The `index`th run of `panels` panels. It may be empty, where sequences differ in length.
  Chunk(const Problem& p, int64_t unit, int64_t index, int64_t panels)
      : sequence(p, unit / p.kv_heads()),
        kv_head(unit % p.kv_heads()),
        rows(Range{index * panels * kWidth, (index + 1) * panels * kWidth} &
             Range{0, sequence.rows()}) {}

  int64_t panels() const { return ceil_div(rows.size(), kWidth); }
  Range panel(int64_t i) const {
    return Range{rows.begin + i * kWidth, rows.begin + (i + 1) * kWidth} & rows;
  }

  // The block of keys that follows `previous`, or the first; empty after the last. Blocks are of
  // even length, and their borders depend on the sequence alone: the thread count changes no bit.
  // `longest` is a multiple of the Math's unit.
  template <class Math>
  Range block(int64_t longest, Range previous = {}) const {
    Range keys = rows.empty() ? Range{} : sequence.band(rows);
    if (keys.empty() || previous.end >= keys.end) return {};
    keys.begin = greater(keys.begin - keys.begin % 2, previous.end);
    const int64_t total = sequence.keys.count;
    const int64_t length = round_up(ceil_div(total, ceil_div(total, longest)), Math::kRowUnit);
    return keys & Range{0, (keys.begin / length + 1) * length};
  }

  void prefetch_keys(Prefetcher& prefetcher, Range keys) const {
    prefetcher.add_keys(sequence, sequence.p.k, kv_head, keys);
    prefetcher.add_keys(sequence, sequence.p.v, kv_head, keys);
  }
};

}  // namespace kl::KL_ISA
