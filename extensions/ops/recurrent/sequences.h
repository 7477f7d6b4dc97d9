// What the three kernels share: where each sequence lies, and rows of any float dtype.
#pragma once

#include "shared/csrc/pages.h"
#include "shared/csrc/range.h"
#include "shared/csrc/scratch.h"
#include "shared/csrc/simd/vec.h"
#include "shared/csrc/threading.h"

namespace kl::KL_ISA {

struct Sequence {
  int64_t row;
  Range tokens;
};

// The rows of a batch, or the parts into which `bounds` cuts its only row.
struct Sequences {
  const Tensor& bounds;
  int64_t batch, length;

  int64_t count() const { return bounds ? bounds.size[0] - 1 : batch; }
  Sequence at(int64_t i) const {
    return bounds ? Sequence{0, {bounds.index(i), bounds.index(i + 1)}} : Sequence{i, {0, length}};
  }
  Error check() const {
    if (!bounds) return nullptr;
    KL_REQUIRE(bounds.is_index() && bounds.dims == 1 && bounds.size[0] > 0 && batch == 1,
               "cu_seqlens must be a list of integers, for a batch of one");
    bool rises = bounds.index(0) == 0 && bounds.index(count()) == length;
    for (int64_t i = 0; i < count(); ++i) rises &= bounds.index(i) <= bounds.index(i + 1);
    KL_REQUIRE(rises, "cu_seqlens must start at 0, never fall, and end at the number of tokens");
    return nullptr;
  }
};

inline bool is_floats(const Tensor& x, std::initializer_list<int64_t> shape) {
  return x.is_float() && x.has_shape(shape);
}

// Widens n values that lie `stride` apart, and fills the last vector with zeros.
inline void read_floats(const void* from, Dtype dtype, int64_t stride, int64_t n, float* to) {
  with_float_type(dtype, [&](auto tag) {
    const auto* values = static_cast<const decltype(tag)*>(from);
    for_each_vec(n, [&](int64_t i, int lanes) KL_INLINE_LAMBDA {
      store(to + i, load_strided(values + i * stride, stride, lanes));
    });
  });
}

inline void write_floats(const float* from, int64_t n, Dtype dtype, void* to) {
  with_float_type(dtype, [&](auto tag) {
    for_each_vec(n, [&](int64_t i, int lanes) KL_INLINE_LAMBDA {
      store(static_cast<decltype(tag)*>(to) + i, load(from + i), lanes);
    });
  });
}

// An element of a list, or 0 if there is no list.
inline float element(const Tensor& list, int64_t i) {
  if (!list) return 0;
  return with_float_type(list.dtype, [&](auto tag) { return load_one(list.at<decltype(tag)>(i)); });
}

// Rows that lie far apart are too short for the CPU's own prefetcher.
KL_INLINE void fetch_bytes(const char* from, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(from + i, 0, 2);
}

}  // namespace kl::KL_ISA
