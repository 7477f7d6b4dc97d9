// The weighted sum of each token's rows, and its gradients.
#include "ops/experts/transfer.h"

namespace kl::KL_ISA {

// The tokens' gradient is read, and the rows' written.
struct Backward : Transfer {
  KL_MORE_FIELDS(Tensor values;         // forward's rows; absent if the weights need no gradient
                 Tensor grad_weights;)  // (tokens, choices) float32, zeroed
};

template <class T>
static float dot(const T* a, int64_t a_stride, const T* b, int64_t b_stride, int64_t n) {
  Vec totals[4] = {};  // taken in turn, so that no addition waits for the one before
  for_each_vec(n, [&](int64_t i, int lanes) KL_INLINE_LAMBDA {
    const Vec total = fma(load_strided(a + i * a_stride, a_stride, lanes),
                          load_strided(b + i * b_stride, b_stride, lanes), totals[0]);
    totals[0] = totals[1], totals[1] = totals[2], totals[2] = totals[3], totals[3] = total;
  });
  return sum((totals[0] + totals[1]) + (totals[2] + totals[3]));
}

static Error backward(const Backward& a) {
  KL_REQUIRE(!a.values || (a.values.dtype == a.rows.dtype &&
                           a.values.has_shape({a.rows.size[0], a.width()}) &&
                           a.has_one_per_slot(a.grad_weights)),
             "rows and weights must have the dtypes and shapes of their gradients");
  return spread(a, [&](int64_t token, int64_t choice, int64_t row, auto type) {
    using T = decltype(type);
    if (!a.values) return;
    const float product = dot(a.tokens.at<T>(token), a.tokens.stride[1], a.values.at<T>(row),
                              a.values.stride[1], a.width());
    write(a.grad_weights.at(token, choice), product);
  });
}

KL_EXPORT(forward, Transfer, gather)
KL_EXPORT(backward, Backward, backward)

}  // namespace kl::KL_ISA
