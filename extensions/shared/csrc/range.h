// Half-open ranges of indices, and cutting them into parts.
#pragma once

#include "shared/csrc/abi.h"

namespace kl::KL_ISA {

struct Range {
  int64_t begin, end;

  bool empty() const { return begin >= end; }
  int64_t size() const { return end - begin; }
  // At most `count` indices, from `start` on.
  Range from(int64_t start, int64_t count) const { return {start, lesser(start + count, end)}; }
  Range operator&(Range other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }
  Range operator|(Range other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {lesser(begin, other.begin), greater(end, other.end)};
  }
};

// The length of equal parts that cover `total`: a multiple of `unit`, and about `most` at most.
constexpr int64_t even_length(int64_t total, int64_t most, int64_t unit) {
  return round_up(ceil_div(total, ceil_div(total, most)), unit);
}

}  // namespace kl::KL_ISA
