// The last step of every product: from float sums to the output, with what is applied on the way.
#pragma once

#include <type_traits>

#include "shared/csrc/matmul/tile.h"
#include "shared/csrc/range.h"
#include "shared/csrc/simd/activations.h"
#include "shared/csrc/simd/transpose.h"

namespace kl::KL_ISA {

enum class Activation : int64_t { kNone, kRelu, kSilu, kGelu, kTanhGelu };

// out = activation(sums + bias) + residual, rounded once.
struct Output {
  const Tensor &out, &bias, &residual;
  Activation activation;
  bool multiplies = false;  // by the residual, in place of adding it
  bool is_swapped = false;  // the product was made with x and the weight in each other's place

  Error check(Dtype dtype, int64_t rows, int64_t columns) const {
    const bool has_rows = out.is_contiguous() || (out.stride[1] == 1 && out.stride[0] >= columns);
    KL_REQUIRE(out.dtype == dtype && out.has_shape({rows, columns}) && has_rows,
               "the output does not match x and weight");
    KL_REQUIRE(!bias || (bias.dtype == dtype && bias.has_shape({columns})),
               "bias must be (outputs,), with the dtype of x");
    KL_REQUIRE(!residual || (residual.dtype == dtype && residual.has_shape({rows, columns})),
               "residual must have the shape and dtype of the output");
    KL_REQUIRE(activation >= Activation::kNone && activation <= Activation::kTanhGelu,
               "activation is unknown");
    return nullptr;
  }

  // `sums` starts at the first of these rows and columns, and has room for whole vectors.
  __attribute__((noinline)) void store(Range rows, Range columns, Matrix sums) const {
    if (is_swapped) return store_transposed(rows, columns, sums);
    with_float_type(out.dtype, [&](auto type) KL_INLINE_LAMBDA {
      using T = decltype(type);
      if (activation != Activation::kNone || residual)
        return store_in_steps<T>(rows, columns, sums);
      T* const to = out.at<T>(rows.begin, columns.begin);
      const int64_t stride = out.stride[0];
      // A stretch of each row at a time, so that the bias stays in registers.
      auto stretch = [&](auto vecs, int64_t j, int lanes) KL_INLINE_LAMBDA {
        constexpr int kVecs = decltype(vecs)::value;
        Vec added[kVecs] = {};
        for (int v = 0; v < kVecs && bias; ++v)
          added[v] = bias_at<T>(columns.begin + j + v * kLanes, lanes);
        for (int64_t i = 0; i < rows.size(); ++i) {
          KL_UNROLL
          for (int v = 0; v < kVecs; ++v) {
            store_rounded(to + i * stride + j + v * kLanes,
                          load(sums.row(i) + j + v * kLanes) + added[v], lanes);
          }
        }
      };
      int64_t j = 0;
      for (; j + kWidth <= columns.size(); j += kWidth) stretch(Count<kTileVecs>{}, j, kLanes);
      for_each_vec(columns.size() - j, [&](int64_t more, int lanes) KL_INLINE_LAMBDA {
        stretch(Count<1>{}, j + more, lanes);
      });
    });
  }

  // For a product over nothing.
  void store_zero_sums() const {
    for (int64_t row = 0; row < out.size[0]; ++row) {
      for (int64_t column = 0; column < out.size[1]; column += kWidth) {
        float zeros[kWidth] = {};
        store({row, row + 1}, Range{0, out.size[1]}.from(column, kWidth), {zeros, 0});
      }
    }
  }

 private:
  template <int kValue>
  using Count = std::integral_constant<int, kValue>;

  template <class T>
  __attribute__((noinline)) Vec bias_at(int64_t column, int lanes) const {
    return load_strided(bias.at<T>(column), bias.stride[0], lanes);
  }

  template <class T>
  static KL_INLINE void store_rounded(T* to, Vec x, int lanes) {
#ifdef KL_BF16_DOT  // which takes denormals for zero, as its dot products do
    if constexpr (std::is_same_v<T, Bf16>) {
      const Vec pairs = pair_neighbours(x, x);
      return store_halves(to, read<HalfBits>(&pairs), lanes);
    }
#endif
    KL_ISA::store(to, x, lanes);
  }

  void store_transposed(Range rows, Range columns, Matrix sums) const {
    const Output plain{out, bias, residual, activation, multiplies};
    for (int64_t i = 0; i < rows.size(); i += kLanes) {
      for (int64_t j = 0; j < columns.size(); j += kLanes) {
        Vec square[kLanes];
        KL_UNROLL
        for (int lane = 0; lane < kLanes; ++lane)
          square[lane] = load(sums.row(lesser(i + lane, rows.size() - 1)) + j);
        transpose(square);
        plain.store(columns.from(columns.begin + j, kLanes), rows.from(rows.begin + i, kLanes),
                    {reinterpret_cast<float*>(square), kLanes});
      }
    }
  }

  template <class T>
  void store_in_steps(Range rows, Range columns, Matrix sums) const {
    for (int64_t j = 0; j < columns.size() && bias; j += kLanes) {
      const Vec added = bias_at<T>(columns.begin + j, lanes_left(columns.size(), j));
      for (int64_t i = 0; i < rows.size(); ++i)
        KL_ISA::store(sums.row(i) + j, load(sums.row(i) + j) + added);
    }
    for (int64_t i = 0; i < rows.size(); ++i) {
      activate(sums.row(i), columns.size());
      T* const to = out.at<T>(rows.begin + i, columns.begin);
      for_each_vec(columns.size(), [&](int64_t j, int lanes) KL_INLINE_LAMBDA {
        Vec value = load(sums.row(i) + j);
        if (residual) {
          const T* from = residual.at<T>(rows.begin + i, columns.begin + j);
          const Vec other = load_strided(from, residual.stride[1], lanes);
          value = multiplies ? value * other : value + other;
        }
        store_rounded(to + j, value, lanes);
      });
    }
  }

  __attribute__((noinline)) void activate(float* sums, int64_t count) const {
    auto apply = [&](auto function) KL_INLINE_LAMBDA {
      for (int64_t j = 0; j < count; j += kLanes) KL_ISA::store(sums + j, function(load(sums + j)));
    };
    if (activation == Activation::kRelu) apply([](Vec x) { return max(Vec{}, x); });
    if (activation == Activation::kSilu) apply([](Vec x) { return activated<Silu>(x); });
    if (activation == Activation::kGelu) apply([](Vec x) { return activated<Gelu>(x); });
    if (activation == Activation::kTanhGelu) apply([](Vec x) { return activated<TanhGelu>(x); });
  }
};

}  // namespace kl::KL_ISA
