// Finding a place in the sorted order of a row's scores, without sorting them.
#pragma once

#include "shared/csrc/simd/vec.h"

namespace kl::KL_ISA {

// Weights are added in float32 within a block, and in float64 across blocks.
constexpr int kBlock = 16 * kLanes;

// Calls `body(i)` in order for each score from `low` to `high`. The range is of whole vectors.
template <class Body>
KL_INLINE void for_each_within(const float* scores, int64_t begin, int64_t end, float low,
                               float high, Body body) {
  for (int64_t i = begin; i < end; i += kLanes) {
    const Vec some = load(scores + i);
    if (!any((some >= low) & (some <= high))) continue;
    _Pragma("GCC unroll 1") for (int64_t at = i; at < i + kLanes; ++at) {
      if ((scores[at] >= low) & (scores[at] <= high)) body(at);
    }
  }
}

struct Split {
  int64_t count;  // of the scores up to the pivot
  double mass;    // their weights, or their count
  float under, over;  // the nearest score on each side
};

inline Split split_at(const float* scores, const float* weights, int64_t n, float pivot) {
  Vec under = splat(-kInfinity), over = splat(kInfinity);
  IVec counts{};
  double mass = 0;
  for (int64_t start = 0; start < n; start += kBlock) {
    // Each block has its own chains, which the CPU can then overlap.
    Vec masses{}, low = splat(-kInfinity), high = splat(kInfinity);
    for (int64_t i = start; i < lesser(n, start + kBlock); i += kLanes) {
      const Vec some = load(scores + i);
      const IVec is_under = some <= pivot;
      counts -= is_under;
      low = max(low, is_under ? some : splat(-kInfinity));
      high = min(high, is_under ? splat(kInfinity) : some);
      if (weights) masses += Vec(IVec(load(weights + i)) & is_under);
    }
    under = max(under, low), over = min(over, high);
    if (weights) mass += sum(masses);
  }
  int64_t count = 0;
  for (int lane = 0; lane < kLanes; ++lane) count += counts[lane];
  return {count, weights ? mass : double(count), largest(under), -largest(-over)};
}

// Turns a float's bits into an integer of the same order, and back.
KL_INLINE int32_t ordered(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

// From `low` to just below `high`. Halving by value suits real logits. Halving by bits then ends
// any search within 32 more passes.
inline float pivot_between(float low, float high, int pass) {
  float pivot = low == -kInfinity ? high - 12 : low / 2 + high / 2;
  if (pass >= 16) {
    const int64_t both = int64_t(ordered(read<int32_t>(&low))) + ordered(read<int32_t>(&high));
    write(&pivot, ordered(int32_t(both >> 1)));
  }
  return pivot >= low && pivot < high ? pivot : low;
}

struct Level {
  float score;
  double mass_under;  // of the lower scores
  int64_t ties;       // how many have this score
};

// Once so few of the scores are still in question, the search copies them and leaves the others.
constexpr int kThinning = 32;
constexpr int64_t spare_floats(int64_t n) { return 2 * (n / kThinning + kLanes); }

// Adds up weights from the lowest score on, and returns the score at which they pass `limit`, or
// else `top`, the highest. With no weights, each score counts as 1. `n` is whole vectors.
__attribute__((noinline)) inline Level find_level(const float* scores, const float* weights,
                                                  int64_t n, float top, double limit,
                                                  float* spare) {
  float *few_scores = spare, *few_weights = spare + spare_floats(n) / 2;
  float low = -kInfinity, high = top;
  int64_t first = 0, end = n;  // the ranks of the scores from low to high
  double mass_under = 0, mass_left_out = 0;
  for (int pass = 0; low < high; ++pass) {
    if ((end - first) * kThinning <= n) {
      int64_t kept = 0;
      for_each_within(scores, 0, n, low, high, [&](int64_t i) {
        if (weights) few_weights[kept] = weights[i];
        few_scores[kept++] = scores[i];
      });
      store(few_scores + kept, splat(kInfinity));
      store(few_weights + kept, Vec{});
      scores = few_scores, weights = weights ? few_weights : nullptr;
      n = round_up(kept, kLanes), first = 0, end = kept, mass_left_out = mass_under;
    }
    const Split split = split_at(scores, weights, n, pivot_between(low, high, pass));
    if (mass_left_out + split.mass > limit) {
      high = split.under, end = split.count;
    } else {
      low = split.over, first = split.count, mass_under = mass_left_out + split.mass;
    }
  }
  return {high, mass_under, end - first};
}

// A place in the order of a stable sort: by score, then by position.
struct Cut {
  float score;
  int32_t position;

  KL_INLINE IVec is_reached_by(Vec scores, int64_t first) const {
    return (scores > score) | ((scores == score) & (lane_numbers() + int32_t(first) >= position));
  }
};

// The first of a level's ties, each of this weight, at which the mass passes `limit`; or the last.
inline Cut cut_in(const Level& level, const float* scores, int64_t n, double limit, double weight) {
  Cut cut{level.score, 0};
  int64_t skipped = int64_t(lesser<double>(level.ties - 1, (limit - level.mass_under) / weight));
  if (skipped <= 0) return cut;
  for_each_within(scores, 0, n, level.score, level.score, [&](int64_t i) {
    if (skipped-- == 0) cut.position = int32_t(i);
  });
  return cut;
}

}  // namespace kl::KL_ISA
