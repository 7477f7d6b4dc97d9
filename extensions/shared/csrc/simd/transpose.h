// Moving data between lanes and vectors.
#pragma once

#include "shared/csrc/simd/vec.h"

namespace kl::KL_ISA {

// Within each group of four lanes, interleaves the lower or upper halves of two vectors.
template <int kUpper>
struct ZipPattern {
  static constexpr int at(int lane) {
    return (lane & ~3) + 2 * kUpper + (lane & 3) / 2 + (lane & 1) * kLanes;
  }
};
// Takes the even or odd runs of kRun lanes, from the two vectors by turns.
template <int kRun, int kOdd>
struct RunPattern {
  static constexpr int at(int lane) {
    return (lane & ~kRun) + kOdd * kRun + (lane & kRun ? kLanes : 0);
  }
};

template <int kRun>
KL_INLINE void swap_runs(Vec (&x)[kLanes]) {
  if constexpr (kRun < kLanes) {
    KL_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & kRun) continue;
      const Vec a = x[i], b = x[i + kRun];
      x[i] = shuffle<RunPattern<kRun, 0>>(a, b);
      x[i + kRun] = shuffle<RunPattern<kRun, 1>>(a, b);
    }
    swap_runs<2 * kRun>(x);
  }
}

KL_INLINE void transpose(Vec (&x)[kLanes]) {
  using Lower = ZipPattern<0>;
  using Upper = ZipPattern<1>;
  KL_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const Vec a = shuffle<Lower>(x[i], x[i + 2]), b = shuffle<Lower>(x[i + 1], x[i + 3]);
    const Vec c = shuffle<Upper>(x[i], x[i + 2]), d = shuffle<Upper>(x[i + 1], x[i + 3]);
    x[i] = shuffle<Lower>(a, b);
    x[i + 1] = shuffle<Upper>(a, b);
    x[i + 2] = shuffle<Lower>(c, d);
    x[i + 3] = shuffle<Upper>(c, d);
  }
  swap_runs<4>(x);
}

// Lane i of the result is the sum of the lanes of x[i], for kLanes vectors.
template <int kCount = kLanes>
KL_INLINE Vec sum_each(const Vec* x) {
  if constexpr (kCount == 4) {
    auto fold = [](Vec a, Vec b) KL_INLINE_LAMBDA {
      return shuffle<ZipPattern<0>>(a, b) + shuffle<ZipPattern<1>>(a, b);
    };
    return fold(fold(x[0], x[2]), fold(x[1], x[3]));
  } else {
    constexpr int kHalf = kCount / 2;
    const Vec a = sum_each<kHalf>(x), b = sum_each<kHalf>(x + kHalf);
    return shuffle<RunPattern<kHalf, 0>>(a, b) + shuffle<RunPattern<kHalf, 1>>(a, b);
  }
}

// Widens 2 * kLanes values in whichever order is cheapest.
struct TwoVecs {
  Vec first, second;
};
template <class T>
KL_INLINE TwoVecs load_two(const T* from) {
  return {load(from), load(from + kLanes)};
}
KL_INLINE TwoVecs load_two(const Bf16* from) {
  const UVec pairs = read<UVec>(from);
  return {Vec(pairs << 16), Vec(pairs & 0xffff0000u)};
}

template <int kUpper>
struct InterleavePattern {
  static constexpr int at(int lane) { return kUpper * kLanes / 2 + lane / 2 + (lane & 1) * kLanes; }
};
// Undoes the order of `load_two` for that storage type.
template <class T>
KL_INLINE TwoVecs in_memory_order(TwoVecs x, T) {
  return x;
}
KL_INLINE TwoVecs in_memory_order(TwoVecs x, Bf16) {
  return {shuffle<InterleavePattern<0>>(x.first, x.second),
          shuffle<InterleavePattern<1>>(x.first, x.second)};
}

}  // namespace kl::KL_ISA
