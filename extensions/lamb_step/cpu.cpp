// LAMB: Adam's move, scaled for each tensor by the ratio of the weights' norm to the move's.
// The first pass only measures. The second computes the move again, so that it is never stored.
#include "optimizer_step/step.h"
#include "optimizer_step/sums.h"

namespace kl::KL_ISA {

enum { kMeans = kFirstState, kSquares, kRoles };

struct Args {
  Runtime runtime;
  Tensor table;
  double grad_factor, lr, weight_decay;
  MomentSettings moments;
};

template <class T>
class Mover {
 public:
  Mover(const Args& a, const Table& table, const Piece& piece)
      : weights_(table, piece),
        grads_(table, kGrads, piece),
        means_(table, kMeans, piece),
        squares_(table, kSquares, piece),
        moments_(a.moments),
        count_(piece.count),
        grad_factor_(a.grad_factor),
        decay_(a.weight_decay),
        unbias_(1 / a.moments.correction1) {}

  // The squared norms of the weights and of the move.
  KL_INLINE void measure(double* norms) const {
    sum_in_blocks<2>(count_, norms, [&](int64_t i, int lanes, Vec* sums) KL_INLINE_LAMBDA {
      const Next next = at(i, lanes);
      const Vec move = lane_numbers() < lanes ? next.move : Vec{};  // 0 / 0 there, if eps is 0
      sums[0] = fma(next.weight, next.weight, sums[0]);
      sums[1] = fma(move, move, sums[1]);
    });
  }

  KL_INLINE void apply(float rate) const {
    for_each_vec(count_, [&](int64_t i, int lanes) KL_INLINE_LAMBDA {
      const Next next = at(i, lanes);
      means_.set(i, lanes, next.mean);
      squares_.set(i, lanes, next.square);
      weights_.set(i, lanes, fma(next.move, splat(rate), next.weight));
    });
  }

 private:
  struct Next {
    Vec weight, mean, square, move;
  };

  KL_INLINE Next at(int64_t i, int lanes) const {
    const Vec weight = weights_.get(i, lanes), grad = grads_.get(i, lanes) * grad_factor_;
    const Vec mean = moments_.mean(means_.get(i, lanes), grad);
    const Vec square = moments_.square(squares_.get(i, lanes), grad);
    const Vec direction = moments_.direction(mean, square);
    return {weight, mean, square, fma(direction, splat(unbias_), weight * decay_)};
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
  const Buffer buffer((2 * table.pieces() + table.tensors()) * sizeof(double));
  KL_REQUIRE(buffer, kOutOfMemory);
  double *norms = buffer.get<double>(), *trust = norms + 2 * table.pieces();
  const Error error = table.for_each_piece(a.runtime, [&](const Piece& piece, auto type) {
    Mover<decltype(type)>(a, table, piece).measure(norms + 2 * piece.number);
  });
  if (error) return error;
  for (int64_t t = 0; t < table.tensors(); ++t) {
    double weights = 0, move = 0;
    for (int64_t p = table.first_piece(t); p < table.first_piece(t + 1); ++p) {
      weights += norms[2 * p];
      move += norms[2 * p + 1];
    }
    trust[t] = weights == 0 || move == 0 ? 1 : __builtin_sqrt(weights / move);
  }
  return table.for_each_piece(a.runtime, [&](const Piece& piece, auto type) {
    Mover<decltype(type)>(a, table, piece).apply(-a.lr * trust[piece.tensor]);
  });
}

KL_EXPORT(lamb_step, Args, run)

}  // namespace kl::KL_ISA
