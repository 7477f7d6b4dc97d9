// LAMB: Adam's move, scaled for each tensor by the ratio of the weights' norm to the move's.
// The first pass only measures. The second computes the move again, so that it is never stored.
#include "ops/optimizers/step.h"

namespace kl::KL_ISA {

enum { kMeans = kFirstState, kSquares, kRoles };

struct Args : MomentArgs {
  KL_MORE_FIELDS(double weight_decay;)
};

template <class T>
class Mover {
 public:
  Mover(const Args& a, const Table& table, const Piece& piece)
      : weights_(table, piece),
        grads_(table, kGrads, piece),
        means_(table, kMeans, piece),
        squares_(table, kSquares, piece),
        moments_(a),
        count_(piece.count),
        grad_factor_(a.grad_factor),
        decay_(a.weight_decay),
        unbias_(1 / a.correction1) {}

  // The squared norms of the weights and of the move.
  KL_INLINE Sums measure() const {
    return sum_pairs(count_, [&](int64_t i, int count, Pair& size, Pair& length) KL_INLINE_LAMBDA {
      const Next next = at(i, count);
      const Pair move = keep_first<T>(next.move, count);  // the rest is 0 / 0, if eps is 0
      size = fma(next.weight, next.weight, size);
      length = fma(move, move, length);
    });
  }

  KL_INLINE void apply(float rate) const {
    for_each_pair(count_, [&](int64_t i, int count) KL_INLINE_LAMBDA {
      const Next next = at(i, count);
      means_.set(i, count, next.mean);
      squares_.set(i, count, next.square);
      weights_.set(i, count, fma(next.move, both(rate), next.weight));
    });
  }

 private:
  struct Next {
    Pair weight, mean, square, move;
  };

  KL_INLINE Next at(int64_t i, int count) const {
    const Pair weight = weights_.get(i, count), grad = grads_.get(i, count) * grad_factor_;
    const Pair mean = moments_.mean(means_.get(i, count), grad);
    const Pair square = moments_.square(squares_.get(i, count), grad);
    const Pair direction = moments_.direction(mean, square);
    return {weight, mean, square, fma(direction, both(unbias_), weight * decay_)};
  }

  const Weights<T> weights_;
  const Elements<T> grads_, means_, squares_;
  const Moments moments_;
  const int64_t count_;
  const float grad_factor_, decay_, unbias_;
};

static Error run(const Args& a) {
  Table table(a.table);
  if (const Error error = table.open(kRoles, 1 << kMasters)) return error;
  const Buffer buffer(table.pieces() * sizeof(Sums) + table.tensors() * sizeof(double));
  KL_REQUIRE(buffer, kOutOfMemory);
  Sums* norms = buffer.get<Sums>();
  double* trust = reinterpret_cast<double*>(norms + table.pieces());
  const Error error = table.for_each_piece(a.runtime, [&](const Piece& piece, auto type) {
    norms[piece.number] = Mover<decltype(type)>(a, table, piece).measure();
  });
  if (error) return error;
  for (int64_t t = 0; t < table.tensors(); ++t) {
    double weights = 0, move = 0;
    for (int64_t p = table.first_piece(t); p < table.first_piece(t + 1); ++p) {
      weights += norms[p].first;
      move += norms[p].second;
    }
    trust[t] = weights == 0 || move == 0 ? 1 : __builtin_sqrt(weights / move);
  }
  return table.for_each_piece(a.runtime, [&](const Piece& piece, auto type) {
    Mover<decltype(type)>(a, table, piece).apply(-a.lr * trust[piece.tensor]);
  });
}

KL_EXPORT(forward, Args, run)

}  // namespace kl::KL_ISA
