// out = normalized(x + residual) * weight + bias, and its gradients, for any kind of normalizing.
//
// `Norm<T>(row, n, eps, wanted)` finds one row's statistics, and meanwhile prefetches the row
// `wanted`, so that memory is never idle. It has:
//   kCentered   whether it subtracts the mean
//   scale       the reciprocal of the deviation
//   (x, count)  the normalized values of a pair
// Backward computes them again, from a row that it must read anyway.
#pragma once

#include "shared/csrc/rows/rows.h"

namespace kl::KL_ISA {

struct NormArgs {
  KL_FIELDS(RowTensor x, out, weight, bias{}, residual{}, sum{}; double eps;)
};

struct NormBackwardArgs {
  KL_FIELDS(RowTensor grad_out, grad_sum{}, x, weight, grad_x, grad_weight, grad_bias{};
            double eps;)
};

inline bool is_absent_or_row(const Tensor& parameter, int64_t n) {
  return !parameter || (has_float_rows(parameter) && parameter.has_shape({n}));
}

// `absent` stands for each element of a parameter that was not given.
template <class T>
void widen_parameter(const Tensor& parameter, float absent, int64_t n, Pair* to) {
  if (parameter) return widen<T>(parameter.data, parameter.dtype, n, to);
  for (int64_t i = 0; i < pairs_in(n); ++i) to[i] = both(absent);
}

template <class T>
KL_INLINE void add_rows(const T* x, const T* residual, T* sum, int64_t n) {
  for_each_pair(n, [&](int64_t i, int count) KL_INLINE_LAMBDA {
    const Pair total = load_pair(x + i, count) + load_pair(residual + i, count);
    store_pair<Ties::kEven>(sum + i, total, count);
  });
}

template <template <class> class Norm, bool kResidual, class T>
void normalize_rows(const NormArgs& args, const Pair* weight, const Pair* bias, int64_t first,
                    int64_t end) {
  const Rows xs(args.x), residuals(args.residual), outs(args.out), sums(args.sum);
  const int64_t n = row_length(args.x);
  for (int64_t row = first; row < end; ++row) {
    const T *x = xs.at<T>(row), *residual = residuals.at<T>(row);
    const T *next = x + xs.step(), *next_residual = residual + residuals.step();
    T* out = outs.at<T>(row);
    if constexpr (kResidual) {
      add_rows(x, residual, sums.at<T>(row), n);
      x = sums.at<T>(row);
    }
    const Norm<T> norm(x, n, args.eps, out);
    for_each_pair(n, [&](int64_t i, int count) KL_INLINE_LAMBDA {
      prefetch_pair(next + i);
      if constexpr (kResidual) prefetch_pair(next_residual + i);
      const Pair normed = norm(load_pair(x + i, count), count), w = pair_at(weight, i);
      store_pair(out + i, norm.kCentered ? fma(normed, w, pair_at(bias, i)) : normed * w, count);
    });
  }
}

template <template <class> class Norm, bool kResidual = false>
Error normalize(const NormArgs& args) {
  constexpr bool kCentered = Norm<float>::kCentered;
  const Tensor& x = args.x;
  KL_REQUIRE(has_float_rows(x) && has_rows_like(args.out, x), "x must be rows of floats");
  KL_REQUIRE(!kResidual || (has_rows_like(args.residual, x) && has_rows_like(args.sum, x)),
             "residual must have the shape and dtype of x");
  const int64_t n = row_length(x);
  KL_REQUIRE(is_absent_or_row(args.weight, n), "weight must have one float for each column of x");
  KL_REQUIRE(is_absent_or_row(args.bias, n), "bias must have one float for each column of x");
  if (!n || !row_count(x)) return nullptr;
  const Buffer parameters((1 + kCentered) * pairs_in(n) * sizeof(Pair));
  KL_REQUIRE(parameters, kOutOfMemory);
  Pair *weight = parameters.get<Pair>(), *bias = weight + pairs_in(n);
  prefer_huge_pages(args.out);
  prefer_huge_pages(args.sum);
  return with_float_type(x.dtype, [&](auto tag) {
    using T = decltype(tag);
    widen_parameter<T>(args.weight, 1, n, weight);
    if (kCentered) widen_parameter<T>(args.bias, 0, n, bias);
    return parallel_runs(args.runtime, row_count(x), n, 0, [&](int64_t first, int64_t end, char*) {
      normalize_rows<Norm, kResidual, T>(args, weight, bias, first, end);
    });
  });
}

// Writes grad_x, and adds the rows' shares of the parameters' gradients to the two arrays.
template <template <class> class Norm, class T>
void backward_rows(const NormBackwardArgs& args, const Pair* weight, Pair* grad_weight,
                   Pair* grad_bias, int64_t first, int64_t end) {
  const Rows grads(args.grad_out), grad_sums(args.grad_sum), xs(args.x), grad_xs(args.grad_x);
  const int64_t n = row_length(args.x);
  const bool has_grad_sum = bool(args.grad_sum);
  for (int64_t row = first; row < end; ++row) {
    const T *x = xs.at<T>(row), *grad = grads.at<T>(row), *grad_sum = grad_sums.at<T>(row);
    T* grad_x = grad_xs.at<T>(row);
    const Norm<T> norm(x, n, args.eps, grad);
    const Sums sums =
        sum_pairs(n, [&](int64_t i, int count, Pair& along, Pair& total) KL_INLINE_LAMBDA {
          prefetch_pair(grad_x + i);
          const Pair normed = norm(load_pair(x + i, count), count), g = load_pair(grad + i, count);
          const Pair weighted = g * pair_at(weight, i);
          along = fma(weighted, normed, along);
          pair_at(grad_weight, i) = fma(g, normed, pair_at(grad_weight, i));
          if constexpr (Norm<T>::kCentered) {
            total = total + weighted;
            pair_at(grad_bias, i) = pair_at(grad_bias, i) + g;
          }
        });
    const Pair against = both(-sums.first / n), mean = both(sums.second / n);
    const T *next = x + xs.step();
    for_each_pair(n, [&](int64_t i, int count) KL_INLINE_LAMBDA {
      prefetch_pair(next + i);
      Pair g = load_pair(grad + i, count) * pair_at(weight, i);
      if constexpr (Norm<T>::kCentered) g = g - mean;
      g = fma(norm(load_pair(x + i, count), count), against, g) * norm.scale;
      store_pair(grad_x + i, has_grad_sum ? g + load_pair(grad_sum + i, count) : g, count);
    });
  }
}

KL_INLINE void add_widened(const float* __restrict from, double* __restrict to) {
  for (int lane = 0; lane < kPairLanes; ++lane) to[lane] += from[lane];
}

// `totals` holds `blocks` arrays, `step` apart and in the order of T; their sum goes to `to`.
template <class T>
void write_total(const double* totals, int64_t blocks, int64_t step, const Tensor& to) {
  if (!to) return;
  for_each_pair(to.size[0], [&](int64_t i, int count) {
    double exact[kPairLanes] = {};
    float rounded[kPairLanes];
    for (int64_t block = 0; block < blocks; ++block) {
      for (int lane = 0; lane < kPairLanes; ++lane) exact[lane] += totals[block * step + i + lane];
    }
    for (int lane = 0; lane < kPairLanes; ++lane) rounded[lane] = float(exact[lane]);
    store_pair(to.at<float>(i), natural<T>(load_pair(rounded)), count);
  });
}

// Rows are split into blocks by their number alone, so no sum depends on the number of threads.
template <template <class> class Norm>
Error normalize_backward(const NormBackwardArgs& args) {
  constexpr int64_t kMostBlocks = 32, kRowsInFloat32 = 32;
  constexpr bool kCentered = Norm<float>::kCentered;
  const Tensor& x = args.x;
  KL_REQUIRE(has_float_rows(x) && has_rows_like(args.grad_x, x), "x must be rows of floats");
  KL_REQUIRE(has_rows_like(args.grad_out, x) &&
                 (!args.grad_sum || has_rows_like(args.grad_sum, x)),
             "the gradient must have the shape and dtype of x");
  const int64_t n = row_length(x), rows = row_count(x), padded = round_up(n, kPairLanes);
  KL_REQUIRE(is_absent_or_row(args.weight, n), "weight must have one float for each column of x");
  KL_REQUIRE(kCentered || !args.grad_bias, "this norm has no bias");
  for (const Tensor* to : {&args.grad_weight, &args.grad_bias}) {
    KL_REQUIRE(!*to || (is_absent_or_row(*to, n) && to->dtype == Dtype::kF32),
               "a parameter's gradient must be a float32 row");
  }
  if (!n) return nullptr;
  if (!rows) {
    for (const Tensor* to : {&args.grad_weight, &args.grad_bias}) {
      if (*to) memset(to->data, 0, n * sizeof(float));
    }
    return nullptr;
  }
  const int64_t block_rows = greater(kRowsInFloat32, ceil_div(rows, kMostBlocks));
  const int64_t blocks = ceil_div(rows, block_rows), step = (1 + kCentered) * padded;
  const Buffer weight(padded * sizeof(float)), totals(blocks * step * sizeof(double));
  KL_REQUIRE(weight && totals, kOutOfMemory);
  prefer_huge_pages(args.grad_x);
  return with_float_type(x.dtype, [&](auto tag) -> Error {
    using T = decltype(tag);
    widen_parameter<T>(args.weight, 1, n, weight.get<Pair>());
    const auto run_block = [&](int64_t block, char* scratch) {
      double* total = totals.get<double>() + block * step;
      const float* recent = reinterpret_cast<float*>(scratch);
      Pair* pairs = reinterpret_cast<Pair*>(scratch);
      memset(total, 0, step * sizeof(double));
      const int64_t end = lesser(rows, (block + 1) * block_rows);
      for (int64_t row = block * block_rows; row < end; row += kRowsInFloat32) {
        memset(scratch, 0, step * sizeof(float));
        backward_rows<Norm, T>(args, weight.get<Pair>(), pairs, pairs + pairs_in(n), row,
                               lesser(end, row + kRowsInFloat32));
        for (int64_t i = 0; i < step; i += kPairLanes) add_widened(recent + i, total + i);
      }
    };
    const double work = 16.0 * rows * n;
    if (Error error = parallel_tasks(args.runtime, blocks, work, step * sizeof(float), run_block)) {
      return error;
    }
    write_total<T>(totals.get<double>(), blocks, step, args.grad_weight);
    write_total<T>(totals.get<double>() + padded, blocks, step, args.grad_bias);
    return nullptr;
  });
}

}  // namespace kl::KL_ISA
