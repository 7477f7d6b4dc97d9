// out = activation(gate) * up, and its gradients, for activations of the form x * F(x).
//
// An Activation has `fraction(x)`, which is F, and `slope(x, fraction)`, its derivative.
#pragma once

#include "csrc/simd/math.h"
#include "rowwise/rows.h"

namespace kl::KL_ISA {

struct GatedArgs {
  Runtime runtime;
  Tensor gate, up, out;
  int64_t variant;  // of the activation
};

struct GatedBackwardArgs {
  Runtime runtime;
  Tensor grad, gate, up, grad_gate, grad_up;
  int64_t variant;
};

KL_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

// Calls `body(row, start, length)` for spans that cover `x`. If the rows of every tensor are
// adjacent, they count as one long row.
template <class Body>
Error parallel_spans(const Runtime& runtime, const Tensor& x, bool adjacent, Body body) {
  const int64_t rows = row_count(x), n = row_length(x);
  if (adjacent || rows == 1) {
    return parallel_runs(runtime, rows * n, 1, 0,
                         [&](int64_t first, int64_t end, char*) { body(0, first, end - first); });
  }
  return parallel_runs(runtime, rows, n, 0, [&](int64_t first, int64_t end, char*) {
    for (int64_t row = first; row < end; ++row) body(row, 0, n);
  });
}

template <class Activation, class T>
__attribute__((noinline)) void gate_span(const T* gate, const T* up, T* out, int64_t n) {
  for_each_pair(n, [&](int64_t i, int count) KL_INLINE_LAMBDA {
    const Pair x = load_pair(gate + i, count);
    const Pair fraction = {Activation::fraction(x.a), Activation::fraction(x.b)};
    store_pair(out + i, x * fraction * load_pair(up + i, count), count);
  });
}

template <class Activation, class T>
__attribute__((noinline)) void gate_span_backward(const T* grad, const T* gate, const T* up,
                                                  T* grad_gate, T* grad_up, int64_t n) {
  for_each_pair(n, [&](int64_t i, int count) KL_INLINE_LAMBDA {
    const Pair x = load_pair(gate + i, count), g = load_pair(grad + i, count);
    const Pair fraction = {Activation::fraction(x.a), Activation::fraction(x.b)};
    const Pair slope = {Activation::slope(x.a, fraction.a), Activation::slope(x.b, fraction.b)};
    store_pair(grad_gate + i, g * load_pair(up + i, count) * fma(x, slope, fraction), count);
    store_pair(grad_up + i, x * fraction * g, count);
  });
}

template <class Activation>
Error gated(const GatedArgs& args) {
  const Tensor& x = args.gate;
  KL_REQUIRE(has_float_rows(x) && has_rows_like(args.out, x), "gate must be rows of floats");
  KL_REQUIRE(has_rows_like(args.up, x), "up must have the shape and dtype of gate");
  const Rows gate(x), up(args.up), out(args.out);
  const bool adjacent = gate.are_adjacent() && up.are_adjacent() && out.are_adjacent();
  prefer_huge_pages(args.out);
  return with_float_type(x.dtype, [&](auto tag) {
    using T = decltype(tag);
    return parallel_spans(args.runtime, x, adjacent, [&](int64_t row, int64_t i, int64_t n) {
      gate_span<Activation>(gate.at<T>(row) + i, up.at<T>(row) + i, out.at<T>(row) + i, n);
    });
  });
}

template <class Activation>
Error gated_backward(const GatedBackwardArgs& args) {
  const Tensor& x = args.gate;
  KL_REQUIRE(has_float_rows(x), "gate must be rows of floats");
  bool adjacent = true;
  for (const Tensor* tensor : {&args.grad, &x, &args.up, &args.grad_gate, &args.grad_up}) {
    KL_REQUIRE(has_rows_like(*tensor, x), "up and grad must have the shape and dtype of gate");
    adjacent &= Rows(*tensor).are_adjacent();
  }
  const Rows grad(args.grad), gate(x), up(args.up), to_gate(args.grad_gate), to_up(args.grad_up);
  prefer_huge_pages(args.grad_gate);
  prefer_huge_pages(args.grad_up);
  return with_float_type(x.dtype, [&](auto tag) {
    using T = decltype(tag);
    return parallel_spans(args.runtime, x, adjacent, [&](int64_t row, int64_t i, int64_t n) {
      gate_span_backward<Activation>(grad.at<T>(row) + i, gate.at<T>(row) + i, up.at<T>(row) + i,
                                     to_gate.at<T>(row) + i, to_up.at<T>(row) + i, n);
    });
  });
}

}  // namespace kl::KL_ISA
