#include <kernel_loader.h>
#include <math.h>

// `peak` is written, so it is a plain Tensor: it is never copied, and may have any stride.
struct Forward {
  KL_FIELDS(kl::RowTensor x; kl::Tensor peak;)
};

static kl::Error forward(const Forward& a) {
  KL_REQUIRE(a.x.dims == 2 && a.x.is_float(), "x must be a floating matrix");
  KL_REQUIRE(a.peak.has_shape({a.x.size[1]}) && a.peak.dtype == kl::Dtype::kF32,
             "peak must be float32, with one element for each column of x");
  return kl::with_float_type(a.x.dtype, [&](auto type) {
    const int64_t rows = a.x.size[0], step = a.peak.stride[0];
    float* peak = a.peak.values<float>();
    return kl::parallel_ranges(a.runtime, a.x.size[1], [&](int64_t begin, int64_t end) {
      for (int64_t row = 0; row < rows; ++row) {
        const auto* x = a.x.at<decltype(type)>(row);
        for (int64_t i = begin; i < end; ++i) {
          const float size = fabsf(kl::widen(x[i])), old = peak[i * step];
          peak[i * step] = (size > old) | (size != size) ? size : old;  // a NaN stays
        }
      }
    });
  });
}

KL_EXPORT(forward, Forward, forward)
