// What `fused_linear` does around its products, whichever kind of weight they read.
#pragma once

#include "shared/csrc/matmul/output.h"
#include "shared/csrc/rows/root_mean_square.h"
#include "shared/csrc/rows/standardized.h"

namespace kl::KL_ISA {

enum class Norm : int64_t { kNone, kRms, kLayer };

// One weight, and where its sums go. Quantized weights have a format.
struct Projection {
  const Tensor& weight;
  int64_t format;
  Output output;
};

struct Fused {
  // If `gated`, the second product multiplies the first, and both have one output. The activation
  // and the residual belong to the first.
  // clang-format off
  KL_FIELDS(
    MatrixTensor x, residual; RowTensor norm_weight, norm_bias; int64_t norm; double eps;
    int64_t activation, gated;
    Tensor weight, bias; int64_t format; MatrixTensor out;
    Tensor weight_2, bias_2; int64_t format_2; MatrixTensor out_2;
    Tensor weight_3, bias_3; int64_t format_3; MatrixTensor out_3;)
  // clang-format on

  // Calls `multiply(x, projections, count)`, with x as the norm leaves it.
  template <class Multiply>
  Error run(Multiply multiply) const {
    KL_REQUIRE(x.is_float(), "x must be float32, bfloat16 or float16");
    const Tensor none{};
    const Projection all[] = {
        {weight, format, {out, bias, residual, Activation(activation)}},
        {weight_2, format_2, {gated ? out : out_2, bias_2, gated ? out : none, {}, gated != 0}},
        {weight_3, format_3, {out_3, bias_3, none, {}}}};
    const int count = !weight_2 ? 1 : weight_3 ? 3 : 2;
    if (Norm(norm) == Norm::kNone || !x.count()) return multiply(x, all, count);
    const Buffer memory(x.count() * x.item_bytes());
    KL_REQUIRE(memory, kOutOfMemory);
    const Tensor normed{memory.get(), x.dtype, 2, {x.size[0], x.size[1]}, {x.size[1], 1}};
    if (Error error = normalize_to(normed)) return error;
    return multiply(normed, all, count);
  }

 private:
  Error normalize_to(const Tensor& normed) const {
    const bool is_scattered = !has_rows(x);
    for (int64_t row = 0; is_scattered && row < x.size[0]; ++row) {
      for (int64_t i = 0; i < x.size[1]; ++i)
        memcpy(normed.at(row, i), x.at(row, i), x.item_bytes());
    }
    const NormArgs args{runtime, is_scattered ? normed : x, normed, norm_weight, norm_bias, {}, {},
                        eps};
    if (Norm(norm) == Norm::kRms) return normalize<RootMeanSquare>(args);
    KL_REQUIRE(Norm(norm) == Norm::kLayer, "norm is unknown");
    return normalize<Standardized>(args);
  }
};

}  // namespace kl::KL_ISA
