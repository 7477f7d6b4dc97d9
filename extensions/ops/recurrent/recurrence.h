// The recurrence that the delta rule and Mamba 2's scan share. A head's state S is (K, V):
//
//   S = decay * S;  u = strength * (v - S^T k);  S = S + k u^T;  out = S^T q
//
// A Rule says whether it `kCorrects`, that is subtracts S^T k. It gives the `gates` of some tokens,
// and the `skip` by which a head adds v to its output.
#pragma once

#include "ops/recurrent/sequences.h"
#include "shared/csrc/simd/math.h"

namespace kl::KL_ISA {

constexpr int kChunk = 16;  // tokens for each pass over the state

struct Recurrence {
  Tensor q, k, v, out;
  Tensor state;  // (N, H, K, V)
  float scale;
  bool normalizes;

  int64_t key_dim() const { return k.size[3]; }
  int64_t value_dim() const { return v.size[3]; }
};

// Some heads of one sequence, which share their queries and keys.
struct Share {
  int64_t index;
  Sequence sequence;
  int64_t group;
  Range heads;
};

struct Gates {
  float decay[kChunk], strength[kChunk];
};

KL_INLINE Vec softplus(Vec x) {
  // log(1 + e) is 2 atanh(s), and s is at most a third.
  const Vec e = exp_bounded(-abs(x)), s = e / (2.f + e), square = s * s;
  Vec series = splat(2.f / 15);
  KL_UNROLL
  for (int odd = 13; odd > 0; odd -= 2) series = fma(series, square, splat(2.f / odd));
  return fma(series, s, max(Vec{}, x));
}

// One number for each token, from a tensor of shape (B, S, H).
inline void read_gate(const Tensor& gate, int64_t row, Range tokens, int64_t head, float* to) {
  read_floats(gate.at(row, tokens.begin, head), gate.dtype, gate.stride[1], tokens.size(), to);
}

inline void read_head(const Tensor& x, int64_t row, int64_t token, int64_t head, float* to) {
  read_floats(x.at(row, token, head), x.dtype, x.stride[3], x.size[3], to);
}

inline void read_key(const Tensor& x, int64_t row, int64_t token, int64_t group, bool normalizes,
                     float scale, float* to) {
  read_head(x, row, token, group, to);
  if (normalizes) {
    Vec squares = {};
    for (int64_t i = 0; i < x.size[3]; i += kLanes) {
      squares = fma(load(to + i), load(to + i), squares);
    }
    scale /= __builtin_sqrtf(sum(squares) + 1e-6f);
  }
  for (int64_t i = 0; scale != 1 && i < x.size[3]; i += kLanes) store(to + i, load(to + i) * scale);
}

inline void read_query_and_key(const Recurrence& p, const Share& share, int64_t token, float* q,
                               float* k) {
  read_key(p.q, share.sequence.row, token, share.group, p.normalizes, p.scale, q);
  read_key(p.k, share.sequence.row, token, share.group, p.normalizes, 1, k);
}

}  // namespace kl::KL_ISA
