// A chunk of tokens at a time, so that the work on the state is matrix products.
//
// With c[t] the decay from the chunk's start to token t, and d[t][s] that from token s to t:
//   u[t]   = strength[t] * (v[t] - c[t] S^T k[t] - sum(s < t)  d[t][s] (k[t] . k[s]) u[s])
//   out[t] =                       c[t] S^T q[t] + sum(s <= t) d[t][s] (q[t] . k[s]) u[s]
//   S      = c[last] S + sum(s) d[last][s] k[s] u[s]^T
// Decays are products, never quotients, so none overflows. No sum touches a later token, so a NaN
// does not spread backwards. The state's columns are independent, and lie in strips that fit L1.
#pragma once

#include "ops/recurrent/recurrence.h"
#include "shared/csrc/simd/transpose.h"

namespace kl::KL_ISA {

constexpr int kStripVecs = 2, kStrip = kStripVecs * kLanes;
constexpr int kTileRows = kRegisters >= 32 ? 8 : 4;

// to = kept * to + a b, for `rows` rows, rounded up to whole tiles. b and `to` have one stride.
template <int kVecs, int kStride, bool kKeeps = false>
KL_INLINE void multiply(const float* a, int64_t a_stride, const float* b, int64_t rows,
                        int64_t depth, float* to, float kept = 0) {
  for (int64_t row = 0; row < rows; row += kTileRows) {
    Vec sums[kTileRows][kVecs] = {};
    const float* from = a + row * a_stride;
#pragma GCC unroll 4
    for (int64_t i = 0; i < depth; ++i) {
      Vec right[kVecs];
      KL_UNROLL
      for (int v = 0; v < kVecs; ++v) right[v] = load(b + i * kStride + v * kLanes), pin(right[v]);
      KL_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        const Vec left = splat(from[r * a_stride + i]);
        KL_UNROLL
        for (int v = 0; v < kVecs; ++v) sums[r][v] = fma(left, right[v], sums[r][v]);
      }
    }
    KL_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      KL_UNROLL
      for (int v = 0; v < kVecs; ++v) {
        float* at = to + (row + r) * kStride + v * kLanes;
        store(at, kKeeps ? fma(splat(kept), load(at), sums[r][v]) : sums[r][v]);
      }
    }
  }
}

// Element (i, j) goes to (j, i), for a square of kLanes.
KL_INLINE void transpose_square(const float* from, int64_t from_stride, float* to,
                                int64_t to_stride) {
  Vec square[kLanes];
  KL_UNROLL
  for (int i = 0; i < kLanes; ++i) square[i] = load(from + i * from_stride);
  transpose(square);
  KL_UNROLL
  for (int i = 0; i < kLanes; ++i) store(to + i * to_stride, square[i]);
}

template <class Rule>
class Chunks {
 public:
  Chunks(const Recurrence& p, const Rule& rule, int64_t heads, Scratch& scratch)
      : p_(p),
        rule_(rule),
        keys_(round_up(p.key_dim(), greater(kLanes, kTileRows))),
        values_(round_up(p.value_dim(), kStrip)),
        key_stride_(padded_stride(keys_)),
        states_(scratch.take(heads * keys_ * values_)),
        rows_(scratch.take(2 * kChunk * key_stride_)),
        columns_(scratch.take(keys_ * kChunk)),
        v_(scratch.take(kChunk * values_)),
        end_(scratch.take(0)) {}

  void run(const Share& share) {
    const auto [row, all] = share.sequence;
    memset(states_, 0, (end_ - states_) * sizeof(float));
    if (p_.state) exchange_states</*kSaves=*/false>(share);
    for (int64_t first = all.begin; first < all.end; first += kChunk) {
      const Range tokens = all.from(first, kChunk);
      const int count = tokens.size();
      read_keys(share, tokens);
      for (int64_t head = share.heads.begin; head < share.heads.end; ++head) {
        rule_.gates(row, tokens, head, gates_);
        weigh(count);
        for (int t = 0; t < count; ++t) read_head(p_.v, row, first + t, head, v_ + t * values_);
        float* state = states_ + (head - share.heads.begin) * keys_ * values_;
        const float skip = rule_.skip(head);
        for (int64_t column = 0; column < values_; column += kStrip) {
          advance(state + column * keys_, v_ + column, count, skip);
        }
        for (int t = 0; t < count; ++t) {
          write_floats(v_ + t * values_, p_.value_dim(), p_.out.dtype,
                       p_.out.at(row, first + t, head));
        }
      }
    }
    if (p_.state) exchange_states</*kSaves=*/true>(share);
  }

 private:
  static constexpr int kSides = Rule::kCorrects ? 2 : 1;  // queries, and then keys

  template <bool kSaves>
  void exchange_states(const Share& share) const {
    const Tensor& state = p_.state;
    const int64_t keys = p_.key_dim(), values = p_.value_dim();
    const int64_t key_step = state.stride[2], value_step = state.stride[3];
    for (int64_t head = share.heads.begin; head < share.heads.end; ++head) {
      float* strips = states_ + (head - share.heads.begin) * keys_ * values_;
      for (int64_t i = 0; i < keys; i += kLanes) {
        for (int64_t j = 0; j < values; j += kLanes) {
          float* ours = strips + j / kStrip * kStrip * keys_ + i * kStrip + j % kStrip;
          float* theirs = state.at<float>(share.index, head, i, j);
          const int height = lanes_left(keys, i), width = lanes_left(values, j);
          if (key_step == 1 && height == kLanes && width == kLanes) {
            kSaves ? transpose_square(ours, kStrip, theirs, value_step)
                   : transpose_square(theirs, value_step, ours, kStrip);
            continue;
          }
          for (int r = 0; r < height; ++r, ours += kStrip, theirs += key_step) {
            if (value_step == 1 && width == kLanes) {
              kSaves ? store(theirs, load(ours)) : store(ours, load(theirs));
              continue;
            }
            for (int c = 0; c < width; ++c) {
              kSaves ? write(theirs + c * value_step, ours[c])
                     : write(ours + c, read<float>(theirs + c * value_step));
            }
          }
        }
      }
    }
  }

  // Rows past the last token keep what they held. What comes of them is never read.
  void read_keys(const Share& share, Range tokens) {
    float* k = rows_ + kChunk * key_stride_;
    for (int t = 0; t < tokens.size(); ++t) {
      read_query_and_key(p_, share, tokens.begin + t, rows_ + t * key_stride_, k + t * key_stride_);
    }
    for (int t = 0; t < tokens.size(); t += kLanes) {
      for (int64_t i = 0; i < keys_; i += kLanes) {
        transpose_square(k + t * key_stride_ + i, key_stride_, columns_ + i * kChunk + t, kChunk);
      }
    }
    constexpr int kVecs = lesser(kStripVecs, kChunk / kLanes);
    for (int side = 0; side < kSides; ++side) {
      for (int s = 0; s < kChunk; s += kVecs * kLanes) {
        multiply<kVecs, kChunk>(rows_ + side * kChunk * key_stride_, key_stride_, columns_ + s,
                                tokens.size(), p_.key_dim(), dots_[side] + s);
      }
    }
  }

  void weigh(int count) {
    float carried = 1;
    for (int t = 0; t < count; ++t) carried_[t] = carried *= gates_.decay[t];
    for (int s = 0; s < count; s += kLanes) {
      Vec decays = {};
      for (int t = s; t < count; ++t) {
        decays = lane_numbers() == t - s ? splat(1.f) : decays * gates_.decay[t];
        for (int side = 0; side < kSides; ++side) {
          store(weights_[side] + t * kChunk + s, decays * load(dots_[side] + t * kChunk + s));
        }
      }
      store(remaining_ + s, decays);
    }
  }

  // One strip of one head's state. The outputs take the place of the values.
  void advance(float* state, float* v, int count, float skip) const {
    alignas(64) float held[kSides][kChunk * kStrip], u[kChunk * kStrip];
    for (int side = 0; side < kSides; ++side) {
      multiply<kStripVecs, kStrip>(rows_ + side * kChunk * key_stride_, key_stride_, state, count,
                                   p_.key_dim(), held[side]);
    }
    for (int t = 0; t < count; ++t, v += values_) {
      Vec sums[kSides][kStripVecs];
      KL_UNROLL
      for (int side = 0; side < kSides; ++side) {
        KL_UNROLL
        for (int i = 0; i < kStripVecs; ++i) {
          sums[side][i] = carried_[t] * load(held[side] + t * kStrip + i * kLanes);
        }
      }
      for (int s = 0; s < t; ++s) {
        KL_UNROLL
        for (int side = 0; side < kSides; ++side) {
          const Vec weight = splat(weights_[side][t * kChunk + s]);
          KL_UNROLL
          for (int i = 0; i < kStripVecs; ++i) {
            sums[side][i] = fma(weight, load(u + s * kStrip + i * kLanes), sums[side][i]);
          }
        }
      }
      KL_UNROLL
      for (int i = 0; i < kStripVecs; ++i) {
        const Vec value = load(v + i * kLanes);
        const Vec news = Rule::kCorrects ? value - sums[kSides - 1][i] : value;
        const Vec update = gates_.strength[t] * news;
        store(u + t * kStrip + i * kLanes, update);
        const Vec out = fma(splat(weights_[0][t * kChunk + t]), update, sums[0][i]);
        store(v + i * kLanes, skip ? fma(splat(skip), value, out) : out);
      }
    }
    for (int i = 0; i < count * kStrip; i += kLanes) {
      store(u + i, load(u + i) * remaining_[i / kStrip]);
    }
    multiply<kStripVecs, kStrip, true>(columns_, kChunk, u, p_.key_dim(), count, state,
                                       carried_[count - 1]);
  }

  const Recurrence& p_;
  const Rule& rule_;
  const int64_t keys_, values_, key_stride_;  // padded
  float *const states_, *const rows_, *const columns_, *const v_, *const end_;
  Gates gates_;
  alignas(64) float dots_[kSides][kChunk * kChunk], weights_[kSides][kChunk * kChunk];
  float carried_[kChunk], remaining_[kChunk];
};

}  // namespace kl::KL_ISA
