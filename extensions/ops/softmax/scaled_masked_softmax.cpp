// softmax(scale * x + mask) along each row, and its gradient. A row with nothing left is zero.
#include "shared/csrc/simd/math.h"
#include "shared/csrc/rows/rows.h"

namespace kl::KL_ISA {

struct SoftmaxArgs {
  KL_FIELDS(RowTensor x, mask, out; double scale; int64_t causal;)
};

struct SoftmaxBackwardArgs {
  KL_FIELDS(RowTensor grad_out, out, grad_x; double scale;)
};

struct NoMask {};

// A bool mask selects rather than adds, so that a NaN under it has no effect.
template <class T, class Mask>
KL_INLINE Pair masked(Pair scores, const Mask* row, int64_t i, int count) {
  if constexpr (std::is_same_v<Mask, NoMask>) {
    return scores;
  } else if constexpr (std::is_same_v<Mask, char>) {
    char some[kPairLanes] = {};
    const char* mask = row + i;
    if (count != kPairLanes) mask = static_cast<const char*>(memcpy(some, mask, count));
    const UVec two = zero_extend(read<HalfBits>(mask));
    const IVec a = kEvenThenOdd<T> ? (two & 0xffu) == 0 : load_bytes(mask) == 0;
    const IVec b = kEvenThenOdd<T> ? two >> 8 == 0 : load_bytes(mask + kLanes) == 0;
    return {a ? splat(-kInfinity) : scores.a, b ? splat(-kInfinity) : scores.b};
  } else {
    return scores + load_pair_as<T>(row + i, count);
  }
}

// Writes the first n scores, and returns the largest.
template <class T, class Mask>
float score_row(const T* x, const void* mask, float scale, int64_t n, Pair* scores) {
  Pair top = both(-kInfinity);
  for_each_pair(n, [&](int64_t i, int count) KL_INLINE_LAMBDA {
    Pair s = masked<T>(load_pair(x + i, count) * scale, static_cast<const Mask*>(mask), i, count);
    s = keep_first<T>(s, count, -kInfinity);
    pair_at(scores, i) = s;
    top = {max(s.a, top.a), max(s.b, top.b)};
  });
  return largest(max(top.a, top.b));
}

template <class T>
void softmax_rows(const SoftmaxArgs& args, int64_t first, int64_t end, Pair* scores) {
  const Rows xs(args.x), masks(args.mask), outs(args.out);
  const int64_t n = row_length(args.x);
  const auto score = !args.mask                        ? score_row<T, NoMask>
                     : args.mask.dtype == Dtype::kBool ? score_row<T, char>
                     : args.mask.dtype == Dtype::kF32  ? score_row<T, float>
                                                       : score_row<T, T>;
  const int64_t queries = args.causal ? args.x.size[args.x.dims - 2] : 0;
  for (int64_t row = first; row < end; ++row) {
    const int64_t seen = queries ? greater<int64_t>(0, n - (queries - 1 - row % queries)) : n;
    const T *x = xs.at<T>(row), *next = x + xs.step();
    T* out = outs.at<T>(row);
    const float top = score(x, masks.at<char>(row), float(args.scale), seen, scores);
    const Pair shift = both(top == -kInfinity ? 0 : top);
    const auto exponentiate = [&](int64_t i, int, Pair& total, Pair&) KL_INLINE_LAMBDA {
      prefetch_pair(next + i);
      prefetch_pair(out + i);
      const Pair s = pair_at(scores, i) - shift;
      pair_at(scores, i) = {exp_bounded(s.a), exp_bounded(s.b)};
      total = total + pair_at(scores, i);
    };
    const double total = sum_pairs(round_up(seen, kPairLanes), exponentiate).first;
    const float share = total == 0 ? 0 : float(1 / total);
    const int64_t written = lesser(n, round_up(seen, kPairLanes));
    for_each_pair(written, [&](int64_t i, int count) KL_INLINE_LAMBDA {
      store_pair(out + i, pair_at(scores, i) * share, count);
    });
    for_each_pair(n - written, [&](int64_t i, int count) KL_INLINE_LAMBDA {
      store_pair(out + written + i, both(0 * share), count);  // a NaN fills its row, as in torch
    });
  }
}

Error softmax(const SoftmaxArgs& args) {
  const Tensor &x = args.x, &mask = args.mask;
  KL_REQUIRE(has_float_rows(x) && has_rows_like(args.out, x), "x must be rows of floats");
  KL_REQUIRE(!args.causal || x.dims > 1, "x needs two dimensions to be causal");
  KL_REQUIRE(!mask || (has_shape_of(mask, x) && has_rows(mask)), "mask must broadcast to x");
  const Dtype kind = mask.dtype;
  KL_REQUIRE(!mask || kind == Dtype::kBool || kind == Dtype::kF32 || kind == x.dtype,
             "mask must be bool, float32 or of the dtype of x");
  const int64_t n = row_length(x);
  prefer_huge_pages(args.out);
  return with_float_type(x.dtype, [&](auto tag) {
    return parallel_runs(args.runtime, row_count(x), n, pairs_in(n) * sizeof(Pair),
                         [&](int64_t first, int64_t end, char* scratch) {
                           softmax_rows<decltype(tag)>(args, first, end,
                                                       reinterpret_cast<Pair*>(scratch));
                         });
  });
}

template <class T>
__attribute__((noinline)) bool is_all_zero(const T* row, int64_t n) {
  IVec nonzero{};
  for_each_vec(n, [&](int64_t i, int lanes) { nonzero |= load(row + i, lanes) != 0; });
  return !any(nonzero);
}

template <class T>
void softmax_backward_rows(const SoftmaxBackwardArgs& args, int64_t first, int64_t end) {
  const Rows grads(args.grad_out), outs(args.out), grad_xs(args.grad_x);
  const int64_t n = row_length(args.out);
  const float scale = float(args.scale);
  for (int64_t row = first; row < end; ++row) {
    const T *grad = grads.at<T>(row), *out = outs.at<T>(row);
    const T *next_grad = grad + grads.step(), *next_out = out + outs.step();
    T* grad_x = grad_xs.at<T>(row);
    const Sums sums = sum_pairs(n, [&](int64_t i, int count, Pair& dot, Pair&) KL_INLINE_LAMBDA {
      dot = fma(load_pair(grad + i, count), load_pair(out + i, count), dot);
    });
    if (!__builtin_isfinite(sums.first) && is_all_zero(out, n)) {  // a row with nothing left
      memset(grad_x, 0, n * sizeof(T));
      continue;
    }
    const Pair expected = both(float(sums.first));
    for_each_pair(n, [&](int64_t i, int count) KL_INLINE_LAMBDA {
      prefetch_pair(next_grad + i);
      prefetch_pair(next_out + i);
      const Pair excess = load_pair(grad + i, count) - expected;
      store_pair(grad_x + i, excess * load_pair(out + i, count) * scale, count);
    });
  }
}

Error softmax_backward(const SoftmaxBackwardArgs& args) {
  const Tensor& out = args.out;
  KL_REQUIRE(has_float_rows(out), "the output must be rows of floats");
  KL_REQUIRE(has_rows_like(args.grad_out, out) && has_rows_like(args.grad_x, out),
             "the gradient must have the shape and dtype of the output");
  prefer_huge_pages(args.grad_x);
  return with_float_type(out.dtype, [&](auto tag) {
    return parallel_runs(args.runtime, row_count(out), row_length(out), 0,
                         [&](int64_t first, int64_t end, char*) {
                           softmax_backward_rows<decltype(tag)>(args, first, end);
                         });
  });
}

KL_EXPORT(forward, SoftmaxArgs, softmax)
KL_EXPORT(backward, SoftmaxBackwardArgs, softmax_backward)

}  // namespace kl::KL_ISA
