// Decode's two products. The head dimension runs along the lanes, and K and V are read where they
// lie. Memory sets the pace, so each prefetches as much as it reads.
#pragma once

#include <type_traits>

#include "shared/csrc/simd/transpose.h"

namespace kl::KL_ISA {

constexpr int kDecodeRows = 4;     // rows that share one pass over a block
constexpr int kDecodeBlock = 32;   // keys
constexpr int kStep = 2 * kLanes;  // elements
constexpr int kDecodeSums = kRegisters / 2;

// The rows of one head: each is `offset` bytes past its address.
struct HeadRows {
  char* const* addresses;
  int64_t offset;

  template <class T>
  KL_INLINE const T* row(int64_t j) const {
    return reinterpret_cast<const T*>(addresses[j] + offset);
  }
};

// How rows are read in steps. The last step moves back to end with the row, so none is partial.
struct Steps {
  int64_t padded;  // the length of a row of floats with every step in it
  int64_t last;

  explicit Steps(int64_t length)
      : padded(round_up(length, kStep)), last(greater<int64_t>(length - kStep, 0)) {}
  KL_INLINE int64_t column(int64_t d) const { return lesser(d, last); }
  // How many columns the last step shares with the one before.
  KL_INLINE int repeated() const { return padded - kStep - last; }
};

// Zeros in place of the first `count` values of what `load_two` gave for that storage type.
template <class T>
KL_INLINE TwoVecs without_first(TwoVecs x, int count) {
  constexpr bool kEvenThenOdd = std::is_same_v<T, Bf16>;
  const IVec first = kEvenThenOdd ? 2 * lane_numbers() : lane_numbers();
  const IVec second = first + (kEvenThenOdd ? 1 : kLanes);
  return {Vec(IVec(x.first) & (first >= count)), Vec(IVec(x.second) & (second >= count))};
}

// Runs through the next block's K and V by turns, in address order, as fast as this block is read.
struct Streams {
  uintptr_t now, other;

  template <int kBytes>
  KL_INLINE void advance() {
    KL_UNROLL
    for (int byte = 0; byte < kBytes; byte += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(now + byte), 0, 2);
    }
    *this = {other, now + kBytes};
  }
};

// products[r * kDecodeBlock + j] gets lanes that add up to row r of `queries` times key j.
// It rounds `count` up to whole vectors, for which the rows must exist.
template <class T, int kRows>
void dot_keys(const float* queries, Steps steps, HeadRows keys, Streams& upcoming, int count,
              Vec* products) {
  Streams streams = upcoming;
  constexpr int kKeys = lesser(4, kDecodeSums / (kRows == 3 ? 4 : kRows));
  const int repeated = steps.repeated();
  const int64_t plain = steps.padded - (repeated ? kStep : 0);
  for (int j = 0; j < count; j += kKeys) {
    Vec sums[kRows][kKeys] = {};
    const T* key[kKeys];
    KL_UNROLL
    for (int t = 0; t < kKeys; ++t) key[t] = keys.row<T>(j + t);
    auto step = [&](int64_t d, auto load_key) KL_INLINE_LAMBDA {
      TwoVecs x[kKeys];
      KL_UNROLL
      for (int t = 0; t < kKeys; ++t) x[t] = load_key(key[t]);
      streams.advance<kKeys * kStep * sizeof(T)>();
      KL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        TwoVecs query = load_two(queries + r * steps.padded + d);
        pin(query.first), pin(query.second);
        KL_UNROLL
        for (int t = 0; t < kKeys; ++t) {
          sums[r][t] = fma(query.second, x[t].second, fma(query.first, x[t].first, sums[r][t]));
        }
      }
    };
    for (int64_t d = 0; d < plain; d += kStep) {
      step(d, [d](const T* row) KL_INLINE_LAMBDA { return load_two(row + d); });
    }
    if (repeated) {  // the query's zeros there would not cancel an infinity
      step(plain, [&](const T* row) KL_INLINE_LAMBDA {
        return without_first<T>(load_two(row + steps.last), repeated);
      });
    }
    KL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      KL_UNROLL
      for (int t = 0; t < kKeys; ++t) products[r * kDecodeBlock + j + t] = sums[r][t];
    }
  }
  upcoming = streams;
}

// Adds to row r of `outputs`, from column `d` on, the sum of weights[r * kDecodeBlock + j] * value
// j.
template <class T, int kRows, int kSteps = lesser(4, kDecodeSums / 2 / kRows)>
__attribute__((noinline)) void add_values(const float* weights, HeadRows values, Streams streams,
                                          int count, float* outputs, Steps steps, int64_t d = 0) {
  const int64_t length = steps.padded;
  for (; d + kSteps * kStep <= length; d += kSteps * kStep) {
    TwoVecs sums[kRows][kSteps] = {};
    _Pragma("GCC unroll 2")
    for (int j = 0; j < count; ++j) {
      streams.advance<kSteps * kStep * sizeof(T)>();
      KL_UNROLL
      for (int s = 0; s < kSteps; ++s) {
        const TwoVecs x = load_two(values.row<T>(j) + steps.column(d + s * kStep));
        KL_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Vec weight = splat(weights[r * kDecodeBlock + j]);
          sums[r][s] = {fma(weight, x.first, sums[r][s].first),
                        fma(weight, x.second, sums[r][s].second)};
        }
      }
    }
    KL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      KL_UNROLL
      for (int s = 0; s < kSteps; ++s) {
        Vec* to = reinterpret_cast<Vec*>(outputs + r * length + d + s * kStep);
        to[0] += sums[r][s].first, to[1] += sums[r][s].second;
      }
    }
  }
  if constexpr (kSteps > 1) {
    if (d < length)
      add_values<T, kRows, kSteps / 2>(weights, values, streams, count, outputs, steps, d);
  }
}

}  // namespace kl::KL_ISA
