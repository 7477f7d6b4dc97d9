// Cross-entropy, forward and backward. One thread owns each row.
#include "shared/csrc/pages.h"
#include "shared/csrc/threading.h"
#include "ops/losses/row.h"

namespace kl::KL_ISA {

enum class Reduction : int64_t { kMean, kSum, kNone };  // as in contract.py

struct Args {
  KL_FIELDS(Tensor logits;    // (batch, length, classes)
            Tensor target;    // (batch, length)
            Tensor softmax;   // (rows, 2): forward writes it, and backward reads it
            FlatTensor loss;  // (rows,), or (1,) if reduced; in backward, its gradient
            Tensor grad{};    // backward only: as logits, contiguous
            int64_t ignore_index, reduction; double smoothing;)

  bool reduces_by(Reduction kind) const { return Reduction(reduction) == kind; }
  int64_t rows() const { return logits.size[0] * logits.size[1]; }
  int64_t classes() const { return logits.size[2]; }
  int64_t target_of(int64_t row) const {
    return target.index(row / logits.size[1], row % logits.size[1]);
  }
};

// Also counts the rows that are not ignored.
static Error check(const Args& a, int64_t& counted) {
  KL_REQUIRE(a.logits.is_float() && a.logits.dims == 3, "logits must be float and 3-D");
  KL_REQUIRE(a.target.is_index() && a.target.has_shape({a.logits.size[0], a.logits.size[1]}),
             "target must hold one integer for each row of logits");
  KL_REQUIRE(a.softmax.dtype == Dtype::kF32 && a.softmax.has_shape({a.rows(), 2}) &&
                 (a.softmax.stride[1] == 1 || !a.rows()),
             "softmax must be float32, (rows, 2) and contiguous");
  KL_REQUIRE(a.loss.dtype == Dtype::kF32 &&
                 a.loss.has_shape({a.reduces_by(Reduction::kNone) ? a.rows() : 1}),
             "the loss must be float32, with the shape that reduction gives");
  counted = 0;
  for (int64_t row = 0; row < a.rows(); ++row) {
    const int64_t target = a.target_of(row);
    if (target == a.ignore_index) continue;
    KL_REQUIRE(target >= 0 && target < a.classes(), kTargetOutOfRange);
    ++counted;
  }
  return nullptr;
}

// Calls `body(index, row, target, T{})` for each row of logits.
template <class Body>
static Error for_each_row(const Args& a, Body body) {
  return with_float_type(a.logits.dtype, [&](auto type) {
    return with_unit_stride(a.logits.stride[2], [&](auto unit) {
      using T = decltype(type);
      return parallel_rows(a.runtime, a.rows(), a.classes(), [&](int64_t i) {
        const T* data = a.logits.at<T>(i / a.logits.size[1], i % a.logits.size[1]);
        const LogitRow<T, decltype(unit)::value> row(data, a.logits.stride[2], a.classes());
        body(i, row, a.target_of(i), type);
      });
    });
  });
}

static Error forward(const Args& a) {
  int64_t counted;
  if (const Error error = check(a, counted)) return error;
  const Buffer buffer(a.rows() * sizeof(double));
  KL_REQUIRE(buffer, kOutOfMemory);
  double* losses = buffer.get<double>();
  const Error error = for_each_row(a, [&](int64_t i, const auto& row, int64_t target, auto) {
    Softmax softmax = {};
    losses[i] = target == a.ignore_index ? 0 : row.loss(target, a.smoothing, softmax);
    write(a.softmax.at(i), softmax);
  });
  if (error) return error;
  double total = 0;
  for (int64_t i = 0; i < a.rows(); ++i) {
    total += losses[i];
    if (a.reduces_by(Reduction::kNone)) write(a.loss.at(i), float(losses[i]));
  }
  if (a.reduces_by(Reduction::kMean)) total /= counted;  // NaN if there is no row, as in torch
  if (!a.reduces_by(Reduction::kNone)) write(a.loss.data, float(total));
  return nullptr;
}

static Error backward(const Args& a) {
  int64_t counted;
  if (const Error error = check(a, counted)) return error;
  KL_REQUIRE(a.grad.dtype == a.logits.dtype &&
                 a.grad.has_shape({a.logits.size[0], a.logits.size[1], a.classes()}),
             "grad must have the dtype and shape of logits");
  prefer_huge_pages(a.grad);
  return for_each_row(a, [&](int64_t i, const auto& row, int64_t target, auto type) {
    auto* out = reinterpret_cast<decltype(type)*>(a.grad.data) + i * a.classes();
    if (target == a.ignore_index) return void(memset(out, 0, a.classes() * sizeof type));
    float scale = read<float>(a.loss.at(a.reduces_by(Reduction::kNone) ? i : 0));
    if (a.reduces_by(Reduction::kMean)) scale /= counted;
    row.gradient(target, a.smoothing, read<Softmax>(a.softmax.at(i)), scale, out);
  });
}

KL_EXPORT(forward, Args, forward)
KL_EXPORT(backward, Args, backward)

}  // namespace kl::KL_ISA
