// out = activation(gate) * up, and its gradients.
#pragma once

#include "shared/csrc/rows/rows.h"
#include "shared/csrc/simd/activations.h"

namespace kl::KL_ISA {

struct GatedArgs {
  KL_FIELDS(RowTensor gate, up, out; int64_t approximate{};)
};

struct GatedBackwardArgs {
  KL_FIELDS(RowTensor grad_out, gate, up, grad_gate, grad_up; int64_t approximate{};)
};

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

// Calls `finish(index, count, x, F(x))` for each pair of `gate`, having prefetched `wanted`.
// One loop would be a chain of dependent steps too long for the CPU to overlap its turns, so
// three short loops take each block in turn.
template <class Activation, class T, class Finish, class... Wanted>
KL_INLINE void for_each_fraction(const T* gate, int64_t n, Finish finish, const Wanted*... wanted) {
  constexpr int64_t kBlock = 512;
  Vec memory[kBlock / kLanes];
  Pair* block = reinterpret_cast<Pair*>(memory);
  for (int64_t start = 0; start < n; start += kBlock) {
    const int64_t length = lesser(kBlock, n - start);
    for_each_pair(length, [&](int64_t i, int count) KL_INLINE_LAMBDA {
      const Pair x = load_pair(gate + start + i, count);
      pair_at(block, i) = {Activation::exponent(x.a), Activation::exponent(x.b)};
    });
    for (int64_t i = 0; i < length; i += kPairLanes) {
      prefetch_pair(gate + start + kBlock + i);
      (prefetch_pair(wanted + start + i), ...);
      pair_at(block, i) = {exp_bounded(pair_at(block, i).a), exp_bounded(pair_at(block, i).b)};
    }
    for_each_pair(length, [&](int64_t i, int count) KL_INLINE_LAMBDA {
      const Pair x = load_pair(gate + start + i, count), power = pair_at(block, i);
      finish(start + i, count, x,
             Pair{Activation::fraction(x.a, power.a), Activation::fraction(x.b, power.b)});
    });
  }
}

template <class Activation, class T>
__attribute__((noinline)) void gate_span(const T* gate, const T* up, T* out, int64_t n) {
  const auto finish = [&](int64_t i, int count, Pair x, Pair fraction) KL_INLINE_LAMBDA {
    store_pair(out + i, x * fraction * load_pair(up + i, count), count);
  };
  for_each_fraction<Activation>(gate, n, finish, up, out);
}

template <class Activation, class T>
__attribute__((noinline)) void gate_span_backward(const T* grad, const T* gate, const T* up,
                                                  T* grad_gate, T* grad_up, int64_t n) {
  const auto finish = [&](int64_t i, int count, Pair x, Pair fraction) KL_INLINE_LAMBDA {
    const Pair g = load_pair(grad + i, count);
    const Pair slope = {Activation::slope(x.a, fraction.a), Activation::slope(x.b, fraction.b)};
    store_pair(grad_gate + i, g * load_pair(up + i, count) * fma(x, slope, fraction), count);
    store_pair(grad_up + i, x * fraction * g, count);
  };
  for_each_fraction<Activation>(gate, n, finish, up, grad);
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
  for (const Tensor* tensor : {&args.grad_out, &x, &args.up, &args.grad_gate, &args.grad_up}) {
    KL_REQUIRE(has_rows_like(*tensor, x), "up and grad must have the shape and dtype of gate");
    adjacent &= Rows(*tensor).are_adjacent();
  }
  const Rows grad(args.grad_out), gate(x), up(args.up);
  const Rows to_gate(args.grad_gate), to_up(args.grad_up);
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
