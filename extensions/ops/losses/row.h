// The cross-entropy of one row of logits, and its gradient.
#pragma once

#include <type_traits>

#include "shared/csrc/simd/math.h"

namespace kl::KL_ISA {

// The softmax of the row is exp(x - max) / sum. Kept apart, they lose nothing to large logits.
struct Softmax {
  float max, sum;
};

// Calls `body(std::true_type)` if the stride is 1, so that the common loops have no test in them.
template <class Body>
KL_INLINE auto with_unit_stride(int64_t stride, Body body) {
  return stride == 1 ? body(std::true_type{}) : body(std::false_type{});
}

template <class T, bool kUnitStride>
class LogitRow {
 public:
  LogitRow(const T* data, int64_t stride, int64_t classes)
      : data_(data), stride_(kUnitStride ? 1 : stride), classes_(classes) {}

  // Reads memory once: each block is still in the nearest cache for its second pass.
  double loss(int64_t target, double smoothing, Softmax& softmax) const {
    float top = -kInfinity;
    double sum = 0, below_top = 0;  // the sums of exp(x - top) and of top - x
    for (int64_t begin = 0; begin < classes_; begin += kBlock) {
      const int64_t count = lesser(kBlock, classes_ - begin);
      if (const float block_top = block_max(begin, count); block_top > top) {
        sum *= __builtin_exp(double(top) - block_top);
        if (begin) below_top += begin * (double(block_top) - top);
        top = block_top;
      }
      const float shift = top == -kInfinity ? 0 : top;  // later blocks may yet be finite
      sum += block_sum(begin, count, [&](Vec x) KL_INLINE_LAMBDA { return exp_bounded(x - shift); });
      if (smoothing > 0) {
        below_top += block_sum(begin, count, [&](Vec x) KL_INLINE_LAMBDA { return shift - x; });
      }
    }
    softmax = {top, float(sum)};
    const double log_sum = __builtin_log(sum);
    const double of_target = log_sum + (double(top) - load_one(data_ + target * stride_));
    if (smoothing == 0) return of_target;
    return (1 - smoothing) * of_target + smoothing * (log_sum + below_top / classes_);
  }

  // Writes `scale` times the loss's gradient. `out` is contiguous, and may be the row itself.
  void gradient(int64_t target, double smoothing, Softmax softmax, float scale, T* out) const {
    gradient(target, smoothing, softmax, scale, out, [](Vec) KL_INLINE_LAMBDA { return splat(1.f); });
  }

  // The same, through a function that made each logit x, and has `slope(x)` there.
  template <class Out, class Slope>
  void gradient(int64_t target, double smoothing, Softmax softmax, float scale, Out* out,
                Slope slope) const {
    const Vec factor = splat(scale / softmax.sum), floor = splat(-scale * smoothing / classes_);
    const Vec top = splat(softmax.max);
    const Vec of_target = splat(load_one(data_ + target * stride_));
    const float chosen = exp_bounded(of_target - top)[0];
    for_each_vec(classes_, [&](int64_t i, int lanes) KL_INLINE_LAMBDA {
      const Vec x = at(i, lanes);
      store(out + i, fma(exp_bounded(x - top), factor, floor) * slope(x), lanes);
    });
    const double wanted = 1 - smoothing + smoothing / classes_;
    store(out + target, splat(scale * (double(chosen) / softmax.sum - wanted)) * slope(of_target), 1);
  }

 private:
  static constexpr int64_t kBlock = 1024;

  KL_INLINE Vec at(int64_t i, int lanes) const {
    return kUnitStride ? load(data_ + i, lanes) : load_strided(data_ + i * stride_, stride_, lanes);
  }

  // A NaN may be dropped here: the exponential carries it.
  KL_INLINE float block_max(int64_t begin, int64_t count) const {
    Vec even = splat(-kInfinity), odd = even;
    int64_t i = 0;
    for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
      even = max(at(begin + i, kLanes), even);
      odd = max(at(begin + i + kLanes, kLanes), odd);
    }
    for_each_vec(count - i, [&](int64_t j, int lanes) KL_INLINE_LAMBDA {
      even = lane_numbers() < lanes ? max(at(begin + i + j, lanes), even) : even;
    });
    return largest(max(even, odd));
  }

  template <class Term>
  KL_INLINE float block_sum(int64_t begin, int64_t count, Term term) const {
    Vec total = {};
    for_each_vec(count, [&](int64_t i, int lanes) KL_INLINE_LAMBDA {
      if (kUnitStride) __builtin_prefetch(data_ + begin + i + kBlock);
      const Vec terms = term(at(begin + i, lanes));
      total += lanes == kLanes ? terms : lane_numbers() < lanes ? terms : Vec{};
    });
    return sum(total);
  }

  const T* data_;
  int64_t stride_, classes_;
};

constexpr Error kTargetOutOfRange = "target holds a class that is out of range";

}  // namespace kl::KL_ISA
