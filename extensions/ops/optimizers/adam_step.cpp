// Adam and AdamW: one pass over every parameter.
#include "ops/optimizers/step.h"

namespace kl::KL_ISA {

enum { kMeans = kFirstState, kSquares, kPeaks, kRoles };

struct Args : MomentArgs {
  KL_MORE_FIELDS(double coupled_decay, decoupled_decay;)
};

template <class T>
static void update(const Args& a, const Table& table, const Piece piece) {
  const Weights<T> weights(table, piece);
  const Elements<T> grads(table, kGrads, piece), means(table, kMeans, piece);
  const Elements<T> squares(table, kSquares, piece), peaks(table, kPeaks, piece);
  const Moments moments(a);
  const float grad_factor = a.grad_factor, decay = a.coupled_decay;
  const float kept = 1 - a.lr * a.decoupled_decay, rate = -a.lr / a.correction1;
  const bool coupled = decay != 0;
  for_each_pair(piece.count, [&](int64_t i, int count) KL_INLINE_LAMBDA {
    const Pair weight = weights.get(i, count);
    Pair grad = grads.get(i, count) * grad_factor;
    if (coupled) grad = fma(weight, both(decay), grad);
    const Pair mean = moments.mean(means.get(i, count), grad);
    Pair square = moments.square(squares.get(i, count), grad);
    means.set(i, count, mean);
    squares.set(i, count, square);
    if (peaks) {
      const Pair peak = peaks.get(i, count);
      square = {max(peak.a, square.a), max(peak.b, square.b)};
      peaks.set(i, count, square);
    }
    weights.set(i, count, fma(moments.direction(mean, square), both(rate), weight * kept));
  });
}

static Error run(const Args& a) {
  Table table(a.table);
  if (const Error error = table.open(kRoles, 1 << kMasters | 1 << kPeaks)) return error;
  return table.for_each_piece(
      a.runtime, [&](const Piece& piece, auto type) { update<decltype(type)>(a, table, piece); });
}

KL_EXPORT(forward, Args, run)

}  // namespace kl::KL_ISA
