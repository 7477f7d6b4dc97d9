// The product of packed operands, behind attention and `linear`: scalars times rows of vectors.
//
// A Prefetcher has a `step()`, which is called before each tile.
#pragma once

#include "shared/csrc/simd/math.h"

namespace kl::KL_ISA {

constexpr int kTileRows = 6;
constexpr int kTileVecs = kRegisters / 8;  // leaves registers for one row of B and a broadcast
constexpr int kWidth = kTileVecs * kLanes;

struct VectorMath {
  static constexpr bool kOnTiles = false;
  static constexpr int kRowUnit = 2 * kTileRows;  // blocks are best made of multiples of this
  struct Scope {};                                // what a thread holds while it multiplies
};

// A product's operands are 32-bit words, each holding kDepth values along the summed dimension.
struct FloatMath : VectorMath {
  static constexpr int kDepth = 1;
  static KL_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return fma(a, b, c); }
  // Words from kDepth vectors: of the same lane of each, or of neighbours along their lanes.
  static KL_INLINE Vec across(const Vec* x) { return x[0]; }
  static KL_INLINE Vec along(const Vec* x) { return x[0]; }
  // As exactly as a word can hold the results.
  template <int kCount>
  static KL_INLINE void exponentiate(Vec (&x)[kCount]) {
    exp_bounded(x);
  }
};

#ifdef KL_BF16_DOT
struct PairMath : VectorMath {
  static constexpr int kDepth = 2;
  static KL_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return dot_pairs(a, b, c); }
  static KL_INLINE Vec across(const Vec* x) { return pair_lanes(x[0], x[1]); }
  static KL_INLINE Vec along(const Vec* x) { return pair_neighbours(x[0], x[1]); }
  template <int kCount>
  static KL_INLINE void exponentiate(Vec (&x)[kCount]) {
#ifdef KL_ROUGH_EXP
    KL_UNROLL
    for (Vec& each : x) each = rough_exp(each);
#else
    exp_bounded(x);
#endif
  }
};
#endif

// Calls `body(Math{})` with the fastest arithmetic for inputs of this dtype.
template <class Body>
auto with_math([[maybe_unused]] Dtype dtype, Body body) {
#ifdef KL_BF16_DOT
  if (dtype == Dtype::kBf16) return body(PairMath{});
#endif
  return body(FloatMath{});
}

struct Matrix {
  float* data;
  int64_t stride;

  float* row(int64_t i) const { return data + i * stride; }
  Vec* vecs(int64_t i) const { return reinterpret_cast<Vec*>(row(i)); }
  Matrix from(int64_t i, int64_t column = 0) const { return {row(i) + column, stride}; }
};

// What becomes of a finished sum. Adding it last, not first, also keeps long sums accurate.
struct Assign {
  KL_INLINE void operator()(Vec& c, Vec sum, int) const { c = sum; }
};
struct AssignScaled {
  float scale;
  KL_INLINE void operator()(Vec& c, Vec sum, int) const { c = sum * scale; }
};
struct Add {
  KL_INLINE void operator()(Vec& c, Vec sum, int) const { c += sum; }
};
struct RescaleAndAdd {
  const Vec* factors;
  KL_INLINE void operator()(Vec& c, Vec sum, int v) const { c = fma(c, factors[v], sum); }
};

template <class Math, int kRows, int kVecs, class Finish>
KL_INLINE void multiply_tile(Matrix a, Matrix b, Matrix c, int64_t depth, Finish finish) {
  Vec sums[kRows][kVecs] = {};
  const float* scalars = a.data;
  const float* vectors = b.data;
  _Pragma("GCC unroll 4")
  for (int64_t k = 0; k < depth; ++k) {
    Vec row[kVecs];
    KL_UNROLL
    for (int v = 0; v < kVecs; ++v) row[v] = load(vectors + v * kLanes);
    KL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec scalar = splat(scalars[r * a.stride]);
      KL_UNROLL
      for (int v = 0; v < kVecs; ++v) sums[r][v] = Math::multiply_add(scalar, row[v], sums[r][v]);
    }
    ++scalars;
    vectors += b.stride;
  }
  KL_UNROLL
  for (int r = 0; r < kRows; ++r) {
    KL_UNROLL
    for (int v = 0; v < kVecs; ++v) finish(c.vecs(r)[v], sums[r][v], v);
  }
}

// Covers the rows with tiles of nearly equal height: a low one could not hide the adder's latency.
template <class Math, int kVecs, int kRows = kTileRows, class Finish, class Prefetcher>
KL_INLINE void multiply_rows(Matrix a, Matrix b, Matrix c, int64_t rows, int64_t tiles,
                             int64_t depth, Finish finish, Prefetcher& prefetcher) {
  for (; rows > (kRows - 1) * tiles; rows -= kRows, --tiles) {
    prefetcher.step();
    multiply_tile<Math, kRows, kVecs>(a, b, c, depth, finish);
    a = a.from(kRows);
    c = c.from(kRows);
  }
  if constexpr (kRows > 1) {
    if (rows)
      multiply_rows<Math, kVecs, kRows - 1>(a, b, c, rows, tiles, depth, finish, prefetcher);
  }
}

// C (rows by vecs) from A (rows by depth) times B (depth by vecs), in words.
template <class Math, int kVecs = kTileVecs, class Finish, class Prefetcher>
__attribute__((noinline)) void multiply(Matrix a, Matrix b, Matrix c, int64_t rows, int vecs,
                                        int64_t depth, Finish finish, Prefetcher& prefetcher) {
  if constexpr (Math::kOnTiles) {
    Math::multiply(a, b, c, rows, vecs, depth, finish, prefetcher);
  } else {
    if constexpr (kVecs > 1) {
      if (vecs < kVecs)
        return multiply<Math, kVecs - 1>(a, b, c, rows, vecs, depth, finish, prefetcher);
    }
    multiply_rows<Math, kVecs>(a, b, c, rows, ceil_div(rows, kTileRows), depth, finish, prefetcher);
  }
}

// As `multiply` with Assign, but adding up runs of the depth separately, which loses fewer bits.
template <class Math, class Prefetcher>
void multiply_in_runs(Matrix a, Matrix b, Matrix c, int64_t rows, int vecs, int64_t depth,
                      int64_t run, Prefetcher& prefetcher) {
  multiply<Math>(a, b, c, rows, vecs, lesser(run, depth), Assign{}, prefetcher);
  for (int64_t k = run; k < depth; k += run) {
    multiply<Math>(a.from(0, k), b.from(k), c, rows, vecs, lesser(run, depth - k), Add{},
                   prefetcher);
  }
}

}  // namespace kl::KL_ISA
