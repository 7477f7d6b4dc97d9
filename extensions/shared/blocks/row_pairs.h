// `multiply_panels` on Arm's i8mm, with the same sums. One instruction multiplies two rows of x
// with two rows of weights, so the sums are kept as such squares until the end.
#pragma once

#include "shared/blocks/panel.h"

namespace kl::KL_ISA {

constexpr int kMatrixRows = 2, kLeastMatrixRows = 4;

// The lower or upper halves of two vectors. It turns two squares into two rows, and back.
template <int kUpper>
KL_INLINE Vec halves(Vec a, Vec b) {
  return shuffle<RunPattern<2, kUpper>>(a, b);
}

// A group of two rows of x.
struct RowPair {
  IVec octets[kQuads / 2];  // eight bytes of the first row, then of the second
  Vec scale, sum;

  KL_INLINE void set(const Rounded* x) {
    KL_UNROLL
    for (int quad = 0; quad < kQuads; quad += kLanes) {
      const Vec first = read<Vec>(x[0].quads + quad), second = read<Vec>(x[1].quads + quad);
      octets[quad / 2] = IVec(halves<0>(first, second));
      octets[quad / 2 + 1] = IVec(halves<1>(first, second));
    }
    scale = Vec{x[0].scale, x[0].scale, x[1].scale, x[1].scale};
    sum = Vec{x[0].sum, x[0].sum, x[1].sum, x[1].sum};
  }
};

// A group of kVecs vectors of weights, in registers.
template <class Format, int kVecs>
class WeightPairs {
  static constexpr int kSquares = 2 * kVecs, kOctets = kQuads / 2;
  static constexpr int kSteps = kOctets / Format::kScales;

 public:
  KL_INLINE WeightPairs(const char* block, int first_vec, int group) {
    KL_UNROLL
    for (int i = 0; i < kSquares; i += 2) {
      const Blocks blocks{block, (first_vec + i / 2) * kLanes};
      KL_UNROLL
      for (int octet = 0; octet < kOctets; ++octet) {
        const Vec even = Vec(signed_codes<Format>(blocks, group, 2 * octet));
        const Vec odd = Vec(signed_codes<Format>(blocks, group, 2 * octet + 1));
        octets_[octet][i] = IVec(shuffle<ZipPattern<0>>(even, odd));
        octets_[octet][i + 1] = IVec(shuffle<ZipPattern<1>>(even, odd));
      }
      KL_UNROLL
      for (int part = 0; part < Format::kScales; ++part)
        spread(Format::scale(blocks, group, part), scales_[part] + i);
      if (Format::kHasLeast) spread(Format::least(blocks, group), least_ + i);
    }
  }

  KL_INLINE void add(const RowPair& x, Vec* squares) const {
    Vec sums[kSquares];
    KL_UNROLL
    for (int i = 0; i < kSquares; ++i) sums[i] = squares[i];
    KL_UNROLL
    for (int part = 0; part < Format::kScales; ++part) {
      IVec dots[kSquares] = {};
      KL_UNROLL
      for (int octet = part * kSteps; octet < (part + 1) * kSteps; ++octet) {
        KL_UNROLL
        for (int i = 0; i < kSquares; ++i)
          dots[i] = add_byte_square(x.octets[octet], octets_[octet][i], dots[i]);
      }
      KL_UNROLL
      for (int i = 0; i < kSquares; ++i) {
        sums[i] = fma(to_float(dots[i]), scales_[part][i] * x.scale, sums[i]);
        if (Format::kHasLeast) sums[i] = fma(least_[i], x.sum, sums[i]);
      }
    }
    KL_UNROLL
    for (int i = 0; i < kSquares; ++i) squares[i] = sums[i];
  }

 private:
  static KL_INLINE void spread(Vec x, Vec* squares) {
    squares[0] = halves<0>(x, x), squares[1] = halves<1>(x, x);
  }

  IVec octets_[kOctets][kSquares];
  Vec scales_[Format::kScales][kSquares], least_[kSquares];
};

// The rows are even, and at most kBandRows. The sums start as zeros.
template <class Format>
void multiply_matrices(const Pass& given) {
  constexpr int64_t kBytes = kPanelBlockBytes<Format>, kGroupBytes = kBytes / Format::kGroups;
  constexpr int64_t kLead = kBytes + 3584;  // as in panel.h
  constexpr int kVecs = 2, kSquares = 2 * kPanelVecs;
  constexpr int64_t kShare = round_up(kGroupBytes * kVecs / kPanelVecs, kLineBytes);
  const Pass pass = given;  // the sums cannot alias a copy
  const int64_t pairs = pass.rows / 2;
  RowPair x[kBandRows / 2];
  for (int64_t group = 0; group < pass.blocks * Format::kGroups; ++group) {
    for (int64_t pair = 0; pair < pairs; ++pair) x[pair].set(pass.x + group * pass.rows + 2 * pair);
    for (int64_t i = 0; i < pass.count; ++i) {
      _Pragma("GCC unroll 1")
      for (int v = 0; v < kPanelVecs; v += kVecs) {
        for (int64_t at = 0; at < kShare; at += kLineBytes)
          prefetch(pass.panels[i], group * kGroupBytes + v / kVecs * kShare + at + kLead);
        const char* block = pass.panels[i] + group / Format::kGroups * kBytes;
        const WeightPairs<Format, kVecs> weights(block, v, group % Format::kGroups);
        Vec* squares = pass.sums + i * pairs * kSquares + 2 * v;
        for (int64_t pair = 0; pair < pairs; ++pair)
          weights.add(x[pair], squares + pair * kSquares);
      }
    }
  }
  for (Vec* rows = pass.sums; rows != pass.sums + pass.count * pairs * kSquares; rows += kSquares) {
    Vec squares[kSquares];
    memcpy(squares, rows, sizeof squares);
    for (int v = 0; v < kPanelVecs; ++v) {
      rows[v] = halves<0>(squares[2 * v], squares[2 * v + 1]);
      rows[kPanelVecs + v] = halves<1>(squares[2 * v], squares[2 * v + 1]);
    }
  }
}

}  // namespace kl::KL_ISA
