// The weighted sum of each token's rows, and its gradients.
#include "moe/transfer.h"

namespace kl::KL_ISA {

struct Backward {
  Transfer grads;       // the tokens' gradient is read, and the rows' written
  Tensor rows;          // forward's; absent if the weights need no gradient
  Tensor grad_weights;  // (tokens, choices) float32, zeroed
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
  const Transfer& grads = a.grads;
  KL_REQUIRE(!a.rows || (a.rows.dtype == grads.rows.dtype &&
                         a.rows.has_shape({grads.rows.size[0], grads.width()}) &&
                         grads.has_one_per_slot(a.grad_weights)),
             "rows and weights must have the dtypes and shapes of their gradients");
  return spread(grads, [&](int64_t token, int64_t choice, int64_t row, auto type) {
    using T = decltype(type);
    if (!a.rows) return;
    const float product = dot(grads.tokens.at<T>(token), grads.tokens.stride[1], a.rows.at<T>(row),
                              a.rows.stride[1], grads.width());
    write(a.grad_weights.at(token, choice), product);
  });
}

KL_EXPORT(moe_combine_forward, Transfer, gather)
KL_EXPORT(moe_combine_backward, Backward, backward)

}  // namespace kl::KL_ISA
