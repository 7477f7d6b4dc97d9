// Up to three projections of one input in one call, for the layers of patched models.
#pragma once

#include "shared/csrc/matmul/output.h"

namespace kl::KL_ISA {

struct Projections {
  // If `gated`, the second product multiplies the first, and both have one output. The activation
  // and the residual belong to the first. Quantized weights have a format.
  // clang-format off
  KL_FIELDS(
    MatrixTensor x, residual; int64_t activation, gated;
    Tensor weight, bias; int64_t format; MatrixTensor out;
    Tensor weight_2{}, bias_2{}; int64_t format_2{}; MatrixTensor out_2{};
    Tensor weight_3{}, bias_3{}; int64_t format_3{}; MatrixTensor out_3{};)
  // clang-format on

  // Calls `product(weight, format, output)` for each.
  template <class Product>
  Error each(Product product) const {
    const Tensor none{};
    Error error = product(weight, format, Output{out, bias, residual, Activation(activation)});
    Output second{gated ? out : out_2, bias_2, gated ? out : none, Activation::kNone};
    second.multiplies = gated;
    if (!error && weight_2) error = product(weight_2, format_2, second);
    if (!error && weight_3) {
      error = product(weight_3, format_3, Output{out_3, bias_3, none, Activation::kNone});
    }
    return error;
  }
};

}  // namespace kl::KL_ISA
