// Rounding x to signed bytes, with one scale for each group of 32.
#pragma once

#include "shared/blocks/outliers.h"

namespace kl::KL_ISA {

struct Rounded {
  int32_t quads[kQuads];
  int32_t starts[2];  // for each scale of the weights: what takes their offset out of the sum
  float scale, sum;
};

// What a format needs to know of the sums.
struct Offsets {
  int offset, scales;
};

template <class Format>
constexpr Offsets offsets_of() {
  return {Format::kOffset + ByteDots<Format::kBits>::kBias, Format::kScales};
}

// A NaN or an infinity makes the scale NaN, and with it every output of the row.
// Returns false, with nothing done, if a value is above the limit.
template <class T>
KL_INLINE bool round_group(const T* from, int64_t stride, float limit, Offsets offsets,
                           Rounded& to) {
  constexpr int kVecs = kGroup / kLanes;
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  // As integers, NaN is the largest.
  auto larger = [](Vec a, Vec b) KL_INLINE_LAMBDA { return IVec(a) > IVec(b) ? a : b; };
  Vec x[kVecs], most = {};
  KL_UNROLL
  for (int v = 0; v < kVecs; ++v) {
    x[v] = load_strided(from + v * kLanes * stride, stride);
    most = larger(most, abs(x[v]));
  }
  const float largest = reduce(most, larger);
  if (largest > limit) return false;
  const bool is_finite = largest < kInfinity;
  to.scale = is_finite ? greater(largest / 127, 0x1p-126f) : __builtin_nanf("");
  const Vec inverse = splat(1 / to.scale);
  Vec halves[2] = {};
  KL_UNROLL
  for (int v = 0; v < kVecs; ++v) {
    const Vec shifted = is_finite ? x[v] * inverse + kRound : splat(kRound);
    write(reinterpret_cast<char*>(to.quads) + v * kLanes, low_bytes(UVec(shifted)));
    halves[2 * v / kVecs] += shifted - kRound;
  }
  const float all = sum(halves[0] + halves[1]), second = offsets.scales == 2 ? sum(halves[1]) : 0;
  to.starts[0] = -offsets.offset * int32_t(all - second);
  to.starts[1] = -offsets.offset * int32_t(second);
  to.sum = all * to.scale;
  return true;
}

// Moves the group's outliers to the list, and rounds the rest.
inline void round_around_outliers(float (&values)[kGroup], int32_t first_column, float limit,
                                  Offsets offsets, Rounded& to, Outlier* list) {
  for (int i = 0; i < kGroup; i += kLanes) {
    const Vec x = load(values + i);
    if (!any(abs(x) > limit)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (__builtin_fabsf(x[lane]) > limit) list[++list->column] = {first_column + i + lane, x[lane]};
    }
    store(values + i, abs(x) > limit ? Vec{} : x);
  }
  round_group(values, 1, kInfinity, offsets, to);
}

// One row of x, whose groups lie `step` apart in `to`.
inline void round_row(const Tensor& x, int64_t row, Offsets offsets, Rounded* to, int64_t step,
                      Outlier* list) {
  with_float_type(x.dtype, [&](auto type) KL_INLINE_LAMBDA {
    const auto* from = x.at<const decltype(type)>(row);
    const int64_t stride = x.stride[1], groups = x.size[1] / kGroup;
    const float limit = outlier_limit(from, stride, x.size[1]);
    list->column = 0;
    for (int64_t group = 0; group < groups; ++group, from += kGroup * stride) {
      if (round_group(from, stride, limit, offsets, to[group * step])) continue;
      float values[kGroup];
      for (int i = 0; i < kGroup; i += kLanes)
        store(values + i, load_strided(from + i * stride, stride));
      round_around_outliers(values, group * kGroup, limit, offsets, to[group * step], list);
    }
  });
}

}  // namespace kl::KL_ISA
