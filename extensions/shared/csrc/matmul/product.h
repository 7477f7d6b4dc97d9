// out = x @ weight.T, for operands that lie anywhere, with any strides.
//
// Each of the three methods adds up in an order that the shapes alone decide, never the threads.
#pragma once

#include "shared/csrc/matmul/output.h"
#include "shared/csrc/threading.h"

namespace kl::KL_ISA {

constexpr int64_t kLineBytes = 64;
// How far ahead a stream is prefetched, in bytes. Rows often lie whole pages apart, and half a page
// keeps the lines that come out of the cache sets of those in use.
constexpr int64_t kAhead = 2048;
constexpr int64_t kMostRowsByColumns = 32;

struct Product {
  const Runtime& runtime;
  const Tensor &x, &weight;  // (rows, depth) and (columns, depth), of one float dtype
  Output output;

  int64_t rows() const { return x.size[0]; }
  int64_t columns() const { return weight.size[0]; }
  int64_t depth() const { return x.size[1]; }
  // As `parallel_tasks` counts it. Reading a weight costs as much as several rows.
  double work() const { return double(rows() + 4) * columns() * depth() / 2; }
  int64_t threads() const { return work() < kLeastParallelWork ? 1 : runtime.threads; }
};

// For few rows: each reads the weight once, where it lies. The first needs adjacent elements along
// the depth, and the second along the columns.
Error multiply_by_rows(const Product& p);
Error multiply_by_columns(const Product& p);
// For many rows, or any other layout: copies blocks of both operands into the cache.
Error multiply_packed(const Product& p);

// By whichever method is fastest.
Error multiply(const Product& p);

// Any address will do, even one outside the tensor.
template <int kLocality = 3>
KL_INLINE void prefetch(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(base) + offset), 0,
                     kLocality);
}

}  // namespace kl::KL_ISA
