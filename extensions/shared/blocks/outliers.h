// Values of x that are far larger than the rest of their row. One would leave its group's other
// values no bits, so it is taken out before the rounding, and multiplies its weights as a float.
#pragma once

#include "shared/blocks/formats.h"

namespace kl::KL_ISA {

constexpr float kOutlierRatio = 24;  // to the mean size; trained models have a few in a thousand

// A row's list. Its first entry holds the count, in place of a column.
struct Outlier {
  int32_t column;
  float value;
};

constexpr int64_t most_outliers(int64_t inputs) { return inputs / 16; }
constexpr int64_t outlier_entries(int64_t inputs) { return 1 + most_outliers(inputs); }

// Of the sizes up to a limit, leaving out zeros. `beyond` counts the others.
struct Sizes {
  float sum, count, most, beyond;
};

template <bool kHasLimit, class T>
KL_INLINE Sizes sizes_of(const T* from, int64_t stride, int64_t inputs, float limit) {
  Vec sums[2] = {}, most[2] = {};
  IVec count = {}, beyond = {};
  for (int64_t i = 0; i < inputs; i += 2 * kLanes) {
    KL_UNROLL
    for (int v = 0; v < 2; ++v) {
      Vec size = abs(load_strided(from + (i + v * kLanes) * stride, stride));
      if (kHasLimit) beyond -= size > limit, size = size > limit ? Vec{} : size;
      sums[v] += size, most[v] = max(most[v], size), count -= IVec(size) > 0;
    }
  }
  return {sum(sums[0] + sums[1]), sum(to_float(count)), largest(max(most[0], most[1])),
          kHasLimit ? sum(to_float(beyond)) : 0};
}

// The size above which a value is an outlier. No more than `most_outliers` are above it.
template <class T>
KL_INLINE float outlier_limit(const T* from, int64_t stride, int64_t inputs) {
  Sizes sizes = sizes_of<false>(from, stride, inputs, 0);
  float limit = kInfinity;
  for (int step = 0; step < 4; ++step) {  // since large outliers hide lesser ones
    // The mean leaves out the largest. The second term stands for what the sum has lost to it.
    const float mean = (sizes.sum - sizes.most) / (sizes.count - 1) + sizes.most * 0x1p-24f;
    const float lower = kOutlierRatio * mean;
    if (!(sizes.most > lower)) break;  // also for a NaN
    sizes = sizes_of<true>(from, stride, inputs, lower);
    if (sizes.beyond > most_outliers(inputs)) break;
    limit = lower;
  }
  return limit;
}

// Adds the outliers of some rows to their sums with one panel.
template <class Format>
void add_outliers(const char* panel, const Outlier* lists, int64_t rows, int64_t entries,
                  Vec* sums) {
  // Rows mostly have theirs in the same few columns, so unpacked columns are kept.
  constexpr int kPlaces = 64;
  int32_t held[kPlaces];
  Vec weights[kPlaces][kPanelVecs];
  memset(held, -1, sizeof held);
  for (int64_t row = 0; row < rows; ++row, lists += entries, sums += kPanelVecs) {
    const int32_t count = lists->column;
    if (!count) continue;
    Vec more[kPanelVecs] = {};
    for (const Outlier* each = lists + 1; each <= lists + count; ++each) {
      const uint32_t column = each->column, place = column * 0x9e3779b1u >> 26;
      if (held[place] != each->column) {
        held[place] = column;
        const uint32_t group = column / kGroup;
        const char* block = panel + group / Format::kGroups * kPanelBlockBytes<Format>;
        KL_UNROLL
        for (int v = 0; v < kPanelVecs; ++v) {
          weights[place][v] =
              weights_at<Format>({block, v * kLanes}, group % Format::kGroups, column % kGroup);
        }
      }
      KL_UNROLL
      for (int v = 0; v < kPanelVecs; ++v)
        more[v] = fma(weights[place][v], splat(each->value), more[v]);
    }
    KL_UNROLL
    for (int v = 0; v < kPanelVecs; ++v) sums[v] += more[v];
  }
}

}  // namespace kl::KL_ISA
