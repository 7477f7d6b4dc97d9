// What the optimizers' kernels share.
#pragma once

#include "ops/optimizers/table.h"

namespace kl::KL_ISA {

enum Role { kParams, kGrads, kMasters, kFirstState };

// The parameters, seen through their float32 masters if they have any.
template <class T>
class Weights {
 public:
  Weights(const Table& table, const Piece& piece)
      : params_(table, kParams, piece), masters_(table, kMasters, piece) {}

  KL_INLINE Pair get(int64_t i, int count) const {
    const Pair param = params_.get(i, count);
    if (!has_masters()) return param;
    // A weight that was changed since the last step overrules its master.
    const Pair master = masters_.get(i, count);
    return {params_.rounded(master.a) == param.a ? master.a : param.a,
            params_.rounded(master.b) == param.b ? master.b : param.b};
  }
  KL_INLINE void set(int64_t i, int count, Pair x) const {
    params_.set(i, count, x);
    if (has_masters()) masters_.set(i, count, x);
  }

 private:
  KL_INLINE bool has_masters() const { return std::is_same_v<T, Mixed> && masters_; }

  const Elements<T> params_, masters_;
};

// Each correction is 1 - beta^step.
struct MomentArgs {
  KL_FIELDS(Tensor table; double grad_factor, lr, beta1, beta2, eps, correction1, correction2;)
};

// Adam's running means of the gradient and of its square.
class Moments {
 public:
  explicit Moments(const MomentArgs& s)
      : beta1_(s.beta1),
        beta2_(s.beta2),
        rest1_(1 - s.beta1),
        rest2_(1 - s.beta2),
        eps_(s.eps),
        inverse_root_(1 / __builtin_sqrt(s.correction2)) {}

  KL_INLINE Pair mean(Pair old, Pair grad) const { return fma(grad, both(rest1_), old * beta1_); }
  KL_INLINE Pair square(Pair old, Pair grad) const {
    return fma(grad * rest2_, grad, old * beta2_);
  }
  // Still to be divided by correction1.
  KL_INLINE Pair direction(Pair mean, Pair square) const {
    const Pair root = fma({sqrt(square.a), sqrt(square.b)}, both(inverse_root_), both(eps_));
    return {mean.a / root.a, mean.b / root.b};
  }

 private:
  float beta1_, beta2_, rest1_, rest2_, eps_, inverse_root_;
};

}  // namespace kl::KL_ISA
