// The loss of one chunk of logits, which their gradient then replaces.
#include "shared/csrc/threading.h"
#include "ops/losses/row.h"

namespace kl::KL_ISA {

struct Args {
  KL_FIELDS(Tensor logits;  // (rows, classes)
            Tensor target;  // (rows,), none of them ignored
            Tensor losses;  // (rows,)
            Tensor scales;  // (rows,), the gradient of each loss; if absent, the logits are kept
            double smoothing, logit_scale;
            double softcap;)  // 0 for none
};

// Scales and caps each row into float32: a half dtype would lose the slope of a logit near the cap.
template <class T>
static Error score_scaled_and_capped(const Args& a) {
  const int64_t rows = a.logits.size[0], classes = a.logits.size[1];
  const float scale = a.logit_scale, cap = a.softcap;
  const auto slope = [=](Vec x) KL_INLINE_LAMBDA {
    return cap ? (1.f - x / cap) * (1.f + x / cap) : splat(1.f);
  };
  const auto score = [&](int64_t i, char* scratch) {
    T* data = a.logits.at<T>(i);
    float* capped = reinterpret_cast<float*>(scratch);
    for_each_vec(classes, [&](int64_t j, int lanes) KL_INLINE_LAMBDA {
      const Vec x = load(data + j, lanes) * scale;
      store(capped + j, cap ? tanh(x / cap) * cap : x, lanes);
    });
    const LogitRow<float, true> row(capped, 1, classes);
    const int64_t target = a.target.index(i);
    Softmax softmax;
    write(a.losses.at(i), float(row.loss(target, a.smoothing, softmax)));
    if (!a.scales) return;
    row.gradient(target, a.smoothing, softmax, read<float>(a.scales.at(i)) * scale, data, slope);
  };
  return parallel_tasks(a.runtime, rows, 16.0 * rows * classes, classes * sizeof(float), score);
}

static Error run(const Args& a) {
  const int64_t rows = a.logits.size[0], classes = a.logits.size[1];
  KL_REQUIRE(a.logits.is_float() && a.logits.dims == 2 && (a.logits.stride[1] == 1 || classes == 1),
             "logits must be a float matrix with contiguous rows");
  KL_REQUIRE(a.target.is_index() && a.target.has_shape({rows}), "target must be (rows,) integers");
  KL_REQUIRE(a.losses.dtype == Dtype::kF32 && a.losses.has_shape({rows}),
             "losses must be (rows,) float32");
  KL_REQUIRE(!a.scales || (a.scales.dtype == Dtype::kF32 && a.scales.has_shape({rows})),
             "scales must be (rows,) float32");
  for (int64_t i = 0; i < rows; ++i) {
    KL_REQUIRE(a.target.index(i) >= 0 && a.target.index(i) < classes, kTargetOutOfRange);
  }
  return with_float_type(a.logits.dtype, [&](auto type) {
    using T = decltype(type);
    if (a.softcap != 0 || a.logit_scale != 1) return score_scaled_and_capped<T>(a);
    return parallel_rows(a.runtime, rows, classes, [&](int64_t i) {
      T* data = a.logits.at<T>(i);
      const LogitRow<T, true> row(data, 1, classes);
      const int64_t target = a.target.index(i);
      Softmax softmax;
      write(a.losses.at(i), float(row.loss(target, a.smoothing, softmax)));
      if (a.scales) row.gradient(target, a.smoothing, softmax, read<float>(a.scales.at(i)), data);
    });
  });
}

KL_EXPORT(chunk, Args, run)

}  // namespace kl::KL_ISA
