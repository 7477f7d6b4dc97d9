// The product of tile.h on AMX. Where there is none, `with_matrix_math` is `with_math`.
#pragma once

#include <type_traits>

#include "shared/csrc/matmul/tile.h"

namespace kl::KL_ISA {

#ifdef KL_TILES
// Up to two tiles of A times up to two of B, over the whole depth. Tiles have one shape, so an
// operand's edge goes through a copy that is padded with zeros.
class TileSquares {
 public:
  static constexpr int kSide = 2 * kTileSide;

  TileSquares(Matrix b, int vecs, int64_t depth)
      : b_(b), whole_(depth / kTileSide * kTileSide), rest_(depth - whole_) {
    for (int k = 0; k < kTileSide && rest_; ++k) {
      for (int v = 0; v < vecs; ++v) b_edge_[k][v] = k < rest_ ? b.vecs(whole_ + k)[v] : Vec{};
    }
  }

  // `rows` rows of A times B's vector `v`, and the next if `wide`. `to` gets whole tiles.
  __attribute__((noinline)) void multiply(Matrix a, int rows, int v, bool wide, Matrix to) {
    const bool tall = rows > kTileSide;
    const Matrix b = b_.from(0, v * kLanes);
    zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
    if (rows == kSide && wide) {
      for (int64_t k = 0; k < whole_; k += kTileSide) add(a.from(0, k), b.from(k), true, true);
    } else {
      for (int64_t k = 0; k < whole_; k += kTileSide) {
        const Matrix part = a.from(0, k);
        add(rows % kTileSide ? padded(part, rows, kTileSide) : part, b.from(k), tall, wide);
      }
    }
    if (rest_) {
      const Matrix edge{reinterpret_cast<float*>(b_edge_[0] + v), kWidth};
      add(padded(a.from(0, whole_), rows, rest_), edge, tall, wide);
    }
    store_tile<0>(to.data, 4 * to.stride);
    if (wide) store_tile<1>(to.data + kLanes, 4 * to.stride);
    if (tall) store_tile<2>(to.row(kTileSide), 4 * to.stride);
    if (tall && wide) store_tile<3>(to.row(kTileSide) + kLanes, 4 * to.stride);
  }

 private:
  static KL_INLINE void add(Matrix a, Matrix b, bool tall, bool wide) {
    load_tile<4>(a.data, 4 * a.stride), load_tile<6>(b.data, 4 * b.stride), add_pair_products<0>();
    if (wide) load_tile<7>(b.data + kLanes, 4 * b.stride), add_pair_products<1>();
    if (tall) load_tile<5>(a.row(kTileSide), 4 * a.stride), add_pair_products<2>();
    if (tall && wide) add_pair_products<3>();
  }

  Matrix padded(Matrix a, int rows, int words) {
    for (int i = 0; i < round_up(rows, kTileSide); ++i)
      a_edge_[i] = i < rows ? load(a.row(i), words) : Vec{};
    return {reinterpret_cast<float*>(a_edge_), kLanes};
  }

  const Matrix b_;
  const int64_t whole_, rest_;
  Vec a_edge_[kSide], b_edge_[kTileSide][kTileVecs];
};

struct TileMath : PairMath {
  static constexpr bool kOnTiles = true;
  static constexpr int kRowUnit = TileSquares::kSide;
  using Scope = Tiles<kTileSide>;

  // A square is finished after the next has been started, so the two kinds of work overlap.
  template <class Finish, class Prefetcher>
  static KL_INLINE void multiply(Matrix a, Matrix b, Matrix c, int64_t rows, int vecs,
                                 int64_t depth, Finish finish, Prefetcher& prefetcher) {
    constexpr int kSide = TileSquares::kSide;
    struct Square {
      int64_t row;
      int rows, v;
    } waiting{};
    TileSquares squares(b, vecs, depth);
    Vec sums[2][kSide][2];
    int turn = 0;
    auto finish_waiting = [&]() KL_INLINE_LAMBDA {
      for (int v = waiting.v; v < lesser(waiting.v + 2, vecs); ++v) {
        _Pragma("GCC unroll 4")
        for (int i = 0; i < waiting.rows; ++i)
          finish(c.vecs(waiting.row + i)[v], sums[!turn][i][v % 2], v);
      }
    };
    for (int64_t row = 0; row < rows; row += kSide) {
      const int height = lesser<int64_t>(kSide, rows - row);
      const bool in_place = std::is_same_v<Finish, Assign> && height % kTileSide == 0;
      for (int v = 0; v < vecs; v += 2, turn = !turn) {
        // As many steps in all as the vector code would take.
        for (int i = 0; i < height; i += vecs > 2 ? 2 * kTileRows : kTileRows) prefetcher.step();
        const Matrix held{reinterpret_cast<float*>(sums[turn]), 2 * kLanes};
        squares.multiply(a.from(row), height, v, v + 1 < vecs,
                         in_place ? c.from(row, v * kLanes) : held);
        finish_waiting();
        waiting = {row, in_place ? 0 : height, v};
      }
    }
    finish_waiting();
  }
};
#endif

// As `with_math`, for kernels that hold a `Math::Scope` on each thread while they multiply.
template <class Body>
auto with_matrix_math(Dtype dtype, Body body) {
#ifdef KL_TILES
  return dtype == Dtype::kBf16 ? body(TileMath{}) : body(FloatMath{});
#else
  return with_math(dtype, body);
#endif
}

}  // namespace kl::KL_ISA
