// Reading the caller's mask where it lies, and finding the keys that need no work.
#pragma once

#include "ops/attention/cpu/problem.h"

namespace kl::KL_ISA {

// The mask's rows for some queries.
struct MaskRows {
  const Sequence& sequence;
  char* const* rows;
  int64_t count;

  // As numbers to add to the scores of keys from `key` on; -infinity hides a key.
  KL_INLINE Vec bias(int64_t row, int64_t key, int lanes) const {
    const Tensor& mask = sequence.p.mask;
    const char* from = rows[row];
    if (__builtin_expect(lanes != kLanes || !contiguous(), 0)) return gather(from, key, lanes);
    if (mask.dtype == Dtype::kBool) return load_bools(from + key) ? Vec{} : splat(-kInfinity);
    return with_float_type(mask.dtype, [&](auto type) KL_INLINE_LAMBDA {
      return load(reinterpret_cast<const decltype(type)*>(from) + key);
    });
  }

  struct Scan {
    Range visible;   // outside it, every row hides the key
    Range changing;  // outside it, no row changes the score
  };

  Scan scan(Range keys) const {
    if (sequence.p.mask.dtype == Dtype::kBool && contiguous() && keys.size() >= kBytes) {
      return scan_bools(keys);
    }
    Scan found{};
    for (int64_t j = keys.begin; j < keys.end; j += kLanes) {
      const int lanes = lesser<int64_t>(kLanes, keys.end - j);
      IVec visible{}, changing{};
      for_each_distinct([&](int64_t row) KL_INLINE_LAMBDA {
        const Vec values = bias(row, j, lanes);
        visible |= values != -kInfinity;
        changing |= values != 0;
      });
      const IVec used = lane_numbers() < lanes;
      found.visible = found.visible | nonzero<int32_t>(visible & used, j);
      found.changing = found.changing | nonzero<int32_t>(changing & used, j);
    }
    return found;
  }

 private:
  static constexpr int kBytes = sizeof(Vec);
  typedef char Bytes __attribute__((vector_size(kBytes)));

  bool contiguous() const { return sequence.p.mask.stride[3] == 1 && !sequence.keys.indices; }

  template <class Body>  // a broadcast mask repeats its rows
  KL_INLINE void for_each_distinct(Body body) const {
    for (int64_t row = 0; row < count; ++row) {
      if (row == 0 || rows[row] != rows[row - 1]) body(row);
    }
  }

  Scan scan_bools(Range keys) const {
    Scan found{};
    for (int64_t j = keys.begin; j < keys.end; j += kBytes) {
      const int64_t first = lesser(j, keys.end - kBytes);  // the last load overlaps
      Bytes some{}, all = ~some;
      for_each_distinct([&](int64_t row) KL_INLINE_LAMBDA {
        const Bytes values = read<Bytes>(rows[row] + first);
        some |= values;
        all &= values;
      });
      found.visible = found.visible | nonzero<char>(IVec(some), first);
      found.changing = found.changing | nonzero<char>(IVec(all == 0), first);
    }
    return found;
  }

  // From the first to the last nonzero element, when the first element stands for key `first`.
  template <class Element>
  static KL_INLINE Range nonzero(IVec flags, int64_t first) {
    if (!any(flags != 0)) return {};
    Element each[kBytes / sizeof(Element)];
    memcpy(each, &flags, kBytes);
    int begin = 0, end = kBytes / sizeof(Element);
    while (!each[begin]) ++begin;
    while (!each[end - 1]) --end;
    return {first + begin, first + end};
  }

  __attribute__((noinline)) Vec gather(const char* row, int64_t key, int lanes) const {
    const Tensor& mask = sequence.p.mask;
    auto element = [&](int lane) { return sequence.keys.position(key + lane) * mask.stride[3]; };
    if (mask.dtype == Dtype::kBool) {
      char values[kLanes] = {};
      for (int lane = 0; lane < lanes; ++lane) values[lane] = row[element(lane)];
      return load_bools(values) ? Vec{} : splat(-kInfinity);
    }
    return with_float_type(mask.dtype, [&](auto type) {
      using T = decltype(type);
      T values[kLanes] = {};
      for (int lane = 0; lane < lanes; ++lane)
        values[lane] = read<T>(row + element(lane) * sizeof(T));
      return load(values);
    });
  }
};

// Selects rather than adds where a key is hidden, so that a NaN there has no effect.
KL_INLINE Vec masked(Vec score, Vec bias) { return bias == -kInfinity ? bias : score + bias; }

// `distance` is the query's diagonal minus the key.
KL_INLINE Vec banded(Vec score, IVec distance, int32_t left, int32_t right) {
  return (distance > left) | (distance < -right) ? splat(-kInfinity) : score;
}
KL_INLINE Vec with_alibi(Vec score, IVec distance, Vec slope) {
  return fma(abs(to_float(distance)), -slope, score);
}

}  // namespace kl::KL_ISA
