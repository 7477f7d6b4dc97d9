// A tensor as a list of rows: its last dimension, counted over all the others.
#pragma once

#include "shared/csrc/pages.h"
#include "shared/csrc/threading.h"
#include "shared/csrc/rows/pair.h"

namespace kl::KL_ISA {

KL_INLINE int64_t row_length(const Tensor& x) { return x.size[x.dims - 1]; }

KL_INLINE int64_t row_count(const Tensor& x) {
  int64_t count = 1;
  for (int dim = 0; dim + 1 < x.dims; ++dim) count *= x.size[dim];
  return count;
}

// Whether the elements of each row are adjacent, as they are in a RowTensor.
inline bool has_rows(const Tensor& x) {
  return x.dims > 0 && (x.stride[x.dims - 1] == 1 || row_length(x) <= 1 || !row_count(x));
}
inline bool has_float_rows(const Tensor& x) { return x.is_float() && has_rows(x); }
inline bool has_shape_of(const Tensor& x, const Tensor& model) {
  return x.dims == model.dims && !memcmp(x.size, model.size, sizeof x.size);
}
inline bool has_rows_like(const Tensor& x, const Tensor& model) {
  return x.dtype == model.dtype && has_shape_of(x, model) && has_rows(x);
}

class Rows {
 public:
  explicit Rows(const Tensor& tensor) : tensor_(tensor), item_bytes_(tensor.item_bytes()) {
    int64_t inner = 1;
    for (int dim = tensor.dims - 2; dim >= 0; inner *= tensor.size[dim--]) {
      if (inner == 1) step_ = tensor.stride[dim];
      evenly_spaced_ &= tensor.size[dim] == 1 || tensor.stride[dim] == step_ * inner;
    }
  }

  template <class T>
  KL_INLINE T* at(int64_t row) const {
    const int64_t offset = evenly_spaced_ ? row * step_ : uneven_offset(row);
    return reinterpret_cast<T*>(tensor_.data + offset * item_bytes_);
  }
  int64_t step() const { return step_; }  // from most rows to the next, in elements
  bool are_adjacent() const { return evenly_spaced_ && step_ == row_length(tensor_); }

 private:
  __attribute__((noinline)) int64_t uneven_offset(int64_t row) const {
    int64_t offset = 0;
    for (int dim = tensor_.dims - 2; dim > 0; row /= tensor_.size[dim--]) {
      offset += row % tensor_.size[dim] * tensor_.stride[dim];
    }
    return offset + row * tensor_.stride[0];
  }

  const Tensor& tensor_;
  int64_t item_bytes_, step_ = 0;
  bool evenly_spaced_ = true;
};

// How many elements a thread claims at once. Long runs keep the prefetcher going and give each
// thread its own pages; several runs a thread even out the load.
inline int64_t run_elements(const Runtime& runtime, int64_t elements) {
  return round_up(lesser<int64_t>(elements / (4 * runtime.threads) + 1, 1 << 20), 1 << 13);
}

// Calls `body(first_row, end_row, scratch)` for runs of rows that together are all of them.
template <class Body>
Error parallel_runs(const Runtime& runtime, int64_t rows, int64_t length, int64_t scratch_bytes,
                    Body body) {
  if (!rows || !length) return nullptr;
  const int64_t run = ceil_div(run_elements(runtime, rows * length), length);
  return parallel_tasks(runtime, ceil_div(rows, run), 8.0 * rows * length, scratch_bytes,
                        [&](int64_t task, char* scratch) {
                          body(task * run, lesser(rows, (task + 1) * run), scratch);
                        });
}

KL_INLINE int64_t pairs_in(int64_t n) { return ceil_div(n, kPairLanes); }

// The pair that starts at element `i` of a row that is kept as pairs.
template <class P>
KL_INLINE P& pair_at(P* pairs, int64_t i) {
  return *reinterpret_cast<P*>(reinterpret_cast<uintptr_t>(pairs) + i * sizeof(float));
}

// Copies n values of any float dtype into pairs in the order of T.
template <class T>
void widen(const void* from, Dtype dtype, int64_t n, Pair* to) {
  with_float_type(dtype, [&](auto tag) {
    for_each_pair(n, [&](int64_t i, int count) KL_INLINE_LAMBDA {
      pair_at(to, i) = load_pair_as<T>(static_cast<const decltype(tag)*>(from) + i, count);
    });
  });
}

}  // namespace kl::KL_ISA
