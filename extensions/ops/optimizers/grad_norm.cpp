// The Euclidean norm of many tensors.
#include "ops/optimizers/table.h"

namespace kl::KL_ISA {

struct Args {
  KL_FIELDS(Tensor table, norm;)
};

static Error run(const Args& a) {
  KL_REQUIRE(a.norm.dtype == Dtype::kF32 && a.norm.dims == 0, "norm must be one float32");
  Table table(a.table);
  if (const Error error = table.open(1, 0)) return error;
  const Buffer buffer(table.pieces() * sizeof(double));
  KL_REQUIRE(buffer, kOutOfMemory);
  double* squares = buffer.get<double>();
  const Error error = table.for_each_piece(a.runtime, [&](const Piece& piece, auto type) {
    const Elements<decltype(type)> grads(table, 0, piece);
    auto add = [&](int64_t i, int count, Pair& total, Pair&) KL_INLINE_LAMBDA {
      const Pair grad = grads.get(i, count);
      total = fma(grad, grad, total);
    };
    squares[piece.number] = sum_pairs(piece.count, add).first;
  });
  if (error) return error;
  double total = 0;
  for (int64_t piece = 0; piece < table.pieces(); ++piece) total += squares[piece];
  write(a.norm.data, float(__builtin_sqrt(total)));
  return nullptr;
}

KL_EXPORT(forward, Args, run)

}  // namespace kl::KL_ISA
