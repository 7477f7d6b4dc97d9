#include <kernel_loader.h>

#include "formula.h"

struct Forward {
  KL_FIELDS(kl::FlatTensor x, out;)
};

static kl::Error forward(const Forward& a) {
  return kl::with_float_type(a.x.dtype, [&](auto type) {
    using T = decltype(type);
    const T* x = a.x.values<T>();
    T* out = a.out.values<T>();
    return kl::parallel_ranges(a.runtime, a.x.count(), [=](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        out[i] = kl::narrow<T>(squared_relu_of(kl::widen(x[i])));
      }
    });
  });
}

struct Backward {
  KL_FIELDS(kl::FlatTensor x, grad_out, grad_x;)
};

static kl::Error backward(const Backward& a) {
  return kl::with_float_type(a.x.dtype, [&](auto type) {
    using T = decltype(type);
    const T *x = a.x.values<T>(), *grad_out = a.grad_out.values<T>();
    T* grad_x = a.grad_x.values<T>();
    return kl::parallel_ranges(a.runtime, a.x.count(), [=](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        grad_x[i] = kl::narrow<T>(gradient_of(kl::widen(x[i]), kl::widen(grad_out[i])));
      }
    });
  });
}

KL_EXPORT(forward, Forward, forward)
KL_EXPORT(backward, Backward, backward)
