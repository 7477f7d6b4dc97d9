// C is the query, B the key, x the value, and the time step the strength.
#include "ops/recurrent/tasks.h"

namespace kl::KL_ISA {

struct ScanArgs {
  KL_FIELDS(Tensor x, dt, A, B, C, D, state, cu_seqlens, dt_bias, out; double dt_min, dt_max;
            int64_t dt_softplus, A_is_log;)
};

struct Scan {
  static constexpr bool kCorrects = false;
  const ScanArgs& args;

  void gates(int64_t row, Range tokens, int64_t head, Gates& to) const {
    read_gate(args.dt, row, tokens, head, to.strength);
    const Vec given = splat(element(args.A, head)), rate = args.A_is_log ? -exp(given) : given;
    const float bias = element(args.dt_bias, head);
    for (int i = 0; i < tokens.size(); i += kLanes) {
      Vec dt = load(to.strength + i) + bias;
      if (args.dt_softplus) dt = softplus(dt);
      if (args.dt_min == args.dt_min) dt = max(splat(args.dt_min), dt);  // None is NaN
      if (args.dt_max == args.dt_max) dt = min(splat(args.dt_max), dt);
      store(to.strength + i, dt);
      store(to.decay + i, exp(rate * dt));
    }
  }
  float skip(int64_t head) const { return element(args.D, head); }
};

Error scan(const ScanArgs& a) {
  const int64_t heads = a.x.size[2];
  KL_REQUIRE(is_floats(a.dt, {a.x.size[0], a.x.size[1], heads}) && is_floats(a.A, {heads}),
             "dt must be floats of shape (B, S, H), and A of shape (H,)");
  for (const Tensor* list : {&a.D, &a.dt_bias}) {
    KL_REQUIRE(!*list || is_floats(*list, {heads}), "D and dt_bias must be (H,)");
  }
  Tensor state = a.state;
  std::swap(state.size[2], state.size[3]);
  std::swap(state.stride[2], state.stride[3]);
  return recur(a.runtime, {a.C, a.B, a.x, a.out, state, 1, false}, a.cu_seqlens, Scan{a});
}

KL_EXPORT(forward, ScanArgs, scan)

}  // namespace kl::KL_ISA
