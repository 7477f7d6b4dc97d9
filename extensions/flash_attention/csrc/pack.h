// Copying rows of a tensor, in any dtype and strides, to and from the operands of a product.
#pragma once

#include "csrc/simd/transpose.h"
#include "flash_attention/csrc/tile.h"

namespace kl::KL_ISA {

struct Rows {
  char* const* addresses;
  int64_t count;
  Dtype dtype;
  int64_t length, stride;  // of each row, in elements

  Rows(char* const* addresses, int64_t count, const Tensor& x)
      : addresses(addresses), count(count), dtype(x.dtype), length(x.size[3]), stride(x.stride[3]) {}

  // Calls `body(get)`, where `get(row, column, lanes)` loads from a row; the usual case is fast.
  template <class Body>
  KL_INLINE void with_loader(Body body) const {
    with_float_type(dtype, [&](auto type) KL_INLINE_LAMBDA {
      using T = decltype(type);
      body([step = stride](const char* row, int64_t column, int lanes) KL_INLINE_LAMBDA {
        const T* from = reinterpret_cast<const T*>(row);
        if (__builtin_expect(step == 1 && lanes == kLanes, 1)) return load(from + column);
        return load_awkward(from + column * step, step, lanes);
      });
    });
  }

  template <class T>
  static __attribute__((noinline)) Vec load_awkward(const T* from, int64_t stride, int lanes) {
    return load_strided(from, stride, lanes);
  }
};

KL_INLINE int lanes_left(int64_t total, int64_t done) { return lesser<int64_t>(kLanes, total - done); }

// Each row becomes a column of `to`, which is kWidth wide. Spare columns repeat the last row.
template <class Math>
void pack_columns(Rows rows, float scale, float* to) {
  rows.with_loader([&](auto get) KL_INLINE_LAMBDA {
    for (int64_t first = 0; first < rows.count; first += kLanes) {
      for (int64_t d = 0; d < rows.length; d += kLanes) {
        const int lanes = lanes_left(rows.length, d);
        Vec x[kLanes];
        KL_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          x[i] = get(rows.addresses[lesser(first + i, rows.count - 1)], d, lanes) * scale;
        }
        transpose(x);
        KL_UNROLL
        for (int i = 0; i < kLanes; i += Math::kDepth) {
          store(to + (d + i) / Math::kDepth * kWidth + first, Math::across(x + i));
        }
      }
    }
  });
}
// The floats that `pack_columns` writes for rows of this length, at most.
constexpr int64_t columns_size(int64_t length) { return round_up(length, kLanes) * kWidth; }

// The reverse, from floats, with each column times its factor. A factor of 0 gives exact zeros.
inline void unpack_columns(const float* from, const Vec* factors, Rows rows) {
  with_float_type(rows.dtype, [&](auto type) KL_INLINE_LAMBDA {
    using T = decltype(type);
    for (int64_t first = 0; first < rows.count; first += kLanes) {
      const Vec factor = factors[first / kLanes];
      for (int64_t d = 0; d < rows.length; d += kLanes) {
        Vec x[kLanes];
        KL_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          x[i] = factor == 0 ? Vec{} : load(from + (d + i) * kWidth + first) * factor;
        }
        transpose(x);
        const int lanes = lanes_left(rows.length, d), count = lanes_left(rows.count, first);
        for (int i = 0; i < count; ++i) {
          store(reinterpret_cast<T*>(rows.addresses[first + i]) + d, x[i], lanes);
        }
      }
    }
  });
}

// For a product that sums along each row.
template <class Math>
void pack_along(Rows rows, Matrix to) {
  rows.with_loader([&](auto get) KL_INLINE_LAMBDA {
    for (int64_t i = 0; i < rows.count; ++i) {
      const char* row = rows.addresses[i];
      Vec* words = to.vecs(i);
      for (int64_t d = 0; d < rows.length;) {
        Vec x[Math::kDepth] = {};
        KL_UNROLL
        for (int k = 0; k < Math::kDepth; ++k, d += kLanes) {
          if (d < rows.length) x[k] = get(row, d, lanes_left(rows.length, d));
        }
        *words++ = Math::along(x);
      }
    }
  });
}

// For a product that sums across the rows. With kFiniteOnly, NaN and infinity become 0: they
// have reached the other operand already, unless they were masked and must have no effect.
template <class Math, bool kFiniteOnly = false>
void pack_across(Rows rows, Matrix to) {
  rows.with_loader([&](auto get) KL_INLINE_LAMBDA {
    for (int64_t i = 0; i < rows.count; i += Math::kDepth) {
      Vec* words = to.vecs(i / Math::kDepth);
      for (int64_t d = 0; d < rows.length; d += kLanes) {
        Vec x[Math::kDepth] = {};
        KL_UNROLL
        for (int k = 0; k < Math::kDepth; ++k) {
          if (i + k < rows.count) x[k] = get(rows.addresses[i + k], d, lanes_left(rows.length, d));
          if (kFiniteOnly) x[k] = abs(x[k]) < kInfinity ? x[k] : Vec{};
        }
        *words++ = Math::across(x);
      }
    }
  });
}

}  // namespace kl::KL_ISA
