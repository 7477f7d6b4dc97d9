#include "ops/recurrent/tasks.h"

namespace kl::KL_ISA {

struct DeltaArgs {
  KL_FIELDS(Tensor q, k, v, g, beta, state, cu_seqlens, A_log, dt_bias, out; double scale;
            int64_t qk_l2norm, beta_sigmoid;)
};

struct DeltaRule {
  static constexpr bool kCorrects = true;
  const DeltaArgs& args;

  void gates(int64_t row, Range tokens, int64_t head, Gates& to) const {
    read_gate(args.g, row, tokens, head, to.decay);
    read_gate(args.beta, row, tokens, head, to.strength);
    const Vec rate = -exp(splat(element(args.A_log, head)));
    const float bias = element(args.dt_bias, head);
    for (int i = 0; i < tokens.size(); i += kLanes) {
      const Vec g = load(to.decay + i), beta = load(to.strength + i);
      store(to.decay + i, exp(args.A_log ? rate * softplus(g + bias) : g));
      if (args.beta_sigmoid) store(to.strength + i, 1.f / (1.f + exp(-beta)));
    }
  }
  float skip(int64_t) const { return 0; }
};

Error apply_delta_rule(const DeltaArgs& a) {
  const int64_t batch = a.v.size[0], length = a.v.size[1], heads = a.v.size[2];
  KL_REQUIRE(is_floats(a.g, {batch, length, heads}) && is_floats(a.beta, {batch, length, heads}),
             "g and beta must be floats of shape (B, S, H)");
  for (const Tensor* list : {&a.A_log, &a.dt_bias}) {
    KL_REQUIRE(!*list || is_floats(*list, {heads}), "A_log and dt_bias must be (H,)");
  }
  const float scale = a.scale == a.scale ? a.scale : 1 / __builtin_sqrt(double(a.k.size[3]));
  return recur(a.runtime, {a.q, a.k, a.v, a.out, a.state, scale, bool(a.qk_l2norm)}, a.cu_seqlens,
               DeltaRule{a});
}

KL_EXPORT(forward, DeltaArgs, apply_delta_rule)

}  // namespace kl::KL_ISA
