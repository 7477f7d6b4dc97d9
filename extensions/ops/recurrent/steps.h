// Token by token, on the state where it lies. Memory sets the pace, so it is read in address order.
#pragma once

#include "ops/recurrent/recurrence.h"

namespace kl::KL_ISA {

template <class Rule>
class Steps {
 public:
  // Each rule's usual layout: the delta rule keeps a row for each key, the scan for each value.
  static bool suits(const Tensor& state) {
    return state && state.stride[Rule::kCorrects ? 3 : 2] == 1;
  }

  Steps(const Recurrence& p, const Rule& rule, Scratch& scratch)
      : p_(p),
        rule_(rule),
        q_(scratch.take(round_up(p.key_dim(), kLanes))),
        k_(scratch.take(round_up(p.key_dim(), kLanes))),
        u_(scratch.take(round_up(p.value_dim(), kLanes))),
        out_(scratch.take(round_up(p.value_dim(), kLanes))) {}

  void run(const Share& share) const {
    const auto [row, tokens] = share.sequence;
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      read_query_and_key(p_, share, token, q_, k_);
      for (int64_t head = share.heads.begin; head < share.heads.end; ++head) {
        Gates gates;
        rule_.gates(row, {token, token + 1}, head, gates);
        read_head(p_.v, row, token, head, u_);
        float* state = p_.state.at<float>(share.index, head);
        if constexpr (Rule::kCorrects) {
          correct(state, gates.decay[0], gates.strength[0]);
        } else {
          accumulate(state, gates.decay[0], gates.strength[0], rule_.skip(head));
        }
        write_floats(out_, p_.value_dim(), p_.out.dtype, p_.out.at(row, token, head));
      }
    }
  }

 private:
  static constexpr int kRows = 4;
  template <int kCount>
  using Count = std::integral_constant<int, kCount>;

  template <class Body>
  static KL_INLINE void for_rows(int64_t rows, Body body) {
    int64_t i = 0;
    for (; i + kRows <= rows; i += kRows) body(i, Count<kRows>{});
    for (; i < rows; ++i) body(i, Count<1>{});
  }

  // One pass finds what the state holds for k; the second, from the cache, updates and reads it.
  void correct(float* state, float decay, float strength) const {
    const int64_t keys = p_.key_dim(), values = p_.value_dim(), stride = p_.state.stride[2];
    const int64_t bytes = round_up(values, kLanes) * sizeof(float);
    float *const u = u_, *const out = out_;
    memset(out, 0, bytes);
    for_rows(keys, [&](int64_t first, auto count) KL_INLINE_LAMBDA {
      constexpr int kCount = decltype(count)::value;
      Vec k[kCount];
      KL_UNROLL
      for (int r = 0; r < kCount; ++r) k[r] = splat(k_[first + r]);
      for_each_vec(values, [&](int64_t i, int lanes) KL_INLINE_LAMBDA {
        Vec held = {};
        KL_UNROLL
        for (int r = 0; r < kCount; ++r) {
          held = fma(k[r], load(state + (first + r) * stride + i, lanes), held);
        }
        store(out + i, load(out + i) + held);
      });
    });
    for (int64_t i = 0; i < values; i += kLanes) {
      store(u + i, strength * fma(splat(-decay), load(out + i), load(u + i)));
    }
    memset(out, 0, bytes);
    for_rows(keys, [&](int64_t first, auto count) KL_INLINE_LAMBDA {
      constexpr int kCount = decltype(count)::value;
      Vec q[kCount], k[kCount];
      KL_UNROLL
      for (int r = 0; r < kCount; ++r) q[r] = splat(q_[first + r]), k[r] = splat(k_[first + r]);
      for_each_vec(values, [&](int64_t i, int lanes) KL_INLINE_LAMBDA {
        const Vec update = load(u + i);
        Vec found = {};
        KL_UNROLL
        for (int r = 0; r < kCount; ++r) {
          float* at = state + (first + r) * stride + i;
          const Vec now = fma(k[r], update, load(at, lanes) * decay);
          store(at, now, lanes);
          found = fma(q[r], now, found);
        }
        store(out + i, load(out + i) + found);
      });
    });
  }

  void accumulate(float* state, float decay, float strength, float skip) const {
    const int64_t keys = p_.key_dim(), stride = p_.state.stride[3];
    const float *const q = q_, *const k = k_, *const v = u_;
    float* const out = out_;
    for (int64_t row = 0; row < p_.value_dim(); ++row, state += stride) {
      const Vec u = splat(strength * v[row]);
      Vec found = {};
      for_each_vec(keys, [&](int64_t i, int lanes) KL_INLINE_LAMBDA {
        Vec now = fma(load(k + i), u, load(state + i, lanes) * decay);
        store(state + i, now, lanes);
        if (lanes < kLanes) now = lane_numbers() < lanes ? now : Vec{};  // u may be infinite
        found = fma(load(q + i), now, found);
      });
      out[row] = skip ? sum(found) + skip * v[row] : sum(found);
    }
    for (int64_t row = p_.value_dim(); row % kLanes; ++row) out[row] = 0;
  }

  const Recurrence& p_;
  const Rule& rule_;
  float *const q_, *const k_, *const u_, *const out_;
};

}  // namespace kl::KL_ISA
