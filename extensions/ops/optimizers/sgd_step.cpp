// Stochastic gradient descent: one pass over every parameter.
#include "ops/optimizers/step.h"

namespace kl::KL_ISA {

enum { kBuffers = kFirstState, kRoles };

struct Args {
  KL_FIELDS(Tensor table; double grad_factor, lr, weight_decay, momentum, dampening;
            int64_t nesterov;)
};

template <class T>
static void update(const Args& a, const Table& table, const Piece piece) {
  const Weights<T> weights(table, piece);
  const Elements<T> grads(table, kGrads, piece), buffers(table, kBuffers, piece);
  const float grad_factor = a.grad_factor, rate = -a.lr, decay = a.weight_decay;
  const float momentum = a.momentum, undamped = 1 - a.dampening;
  const bool decays = decay != 0, nesterov = a.nesterov != 0;
  for_each_pair(piece.count, [&](int64_t i, int count) KL_INLINE_LAMBDA {
    const Pair weight = weights.get(i, count);
    Pair grad = grads.get(i, count) * grad_factor;
    if (decays) grad = fma(weight, both(decay), grad);
    if (buffers) {
      const Pair velocity = fma(buffers.get(i, count), both(momentum), grad * undamped);
      buffers.set(i, count, velocity);
      grad = nesterov ? fma(velocity, both(momentum), grad) : velocity;
    }
    weights.set(i, count, fma(grad, both(rate), weight));
  });
}

static Error run(const Args& a) {
  Table table(a.table);
  if (const Error error = table.open(kRoles, 1 << kMasters | 1 << kBuffers)) return error;
  return table.for_each_piece(
      a.runtime, [&](const Piece& piece, auto type) { update<decltype(type)>(a, table, piece); });
}

KL_EXPORT(forward, Args, run)

}  // namespace kl::KL_ISA
