// Copying rows of a tensor, in any dtype and strides, to and from the operands of a product.
#pragma once

#include "shared/csrc/matmul/tile.h"
#include "shared/csrc/simd/transpose.h"
#include "ops/attention/cpu/prefetch.h"

namespace kl::KL_ISA {

struct Rows {
  char* const* addresses;
  int64_t count;
  Dtype dtype;
  int64_t length, stride;  // of each row, in elements

  Rows(char* const* addresses, int64_t count, const Tensor& x)
      : addresses(addresses),
        count(count),
        dtype(x.dtype),
        length(x.size[3]),
        stride(x.stride[3]) {}

  // Calls `body(columns, get)` for the whole steps of contiguous rows, and again for all that is
  // left. `get(row, column)` loads a vector, with zeros past the row's end.
  template <int kStep = kLanes, class Body>
  KL_INLINE void with_loaders(Body body) const {
    const int64_t whole = stride == 1 ? length / kStep * kStep : 0;
    with_float_type(dtype, [&](auto type) KL_INLINE_LAMBDA {
      if (whole == 0) return;
      body(Range{0, whole}, [](const char* row, int64_t column) KL_INLINE_LAMBDA {
        return load(reinterpret_cast<const decltype(type)*>(row) + column);
      });
    });
    if (whole == length) return;
    body(Range{whole, length}, [this](const char* row, int64_t column)
                                   KL_INLINE_LAMBDA { return load_anyhow(row, column); });
  }

  __attribute__((noinline)) Vec load_anyhow(const char* row, int64_t column) const {
    if (column >= length) return Vec{};
    return with_float_type(dtype, [&](auto type) KL_INLINE_LAMBDA {
      const auto* from = reinterpret_cast<const decltype(type)*>(row) + column * stride;
      return load_strided(from, stride, lesser<int64_t>(kLanes, length - column));
    });
  }
};

// NaN and infinity become 0. In backward they have reached a product's other operand already,
// unless they were masked and must have no effect.
struct FinitePart {
  KL_INLINE Vec operator()(Vec x) const { return abs(x) < kInfinity ? x : Vec{}; }
};
struct Scaled {
  float scale;
  KL_INLINE Vec operator()(Vec x) const { return x * scale; }
};
struct Unchanged {
  KL_INLINE Vec operator()(Vec x) const { return x; }
};

// Which way a product will sum: along each of the rows, or across them.
enum class Sum { kAlong, kAcross };

// Each row becomes a column of `to`. Spare columns, up to a whole vector, repeat the last row; a
// sum across the rows never reaches them, and finds zeros in the rest of the last row's word.
template <class Math, Sum kSum, class Change = Unchanged>
void pack_columns(Rows rows, Matrix to, Change change = {}) {
  constexpr int kMerged = kSum == Sum::kAcross ? Math::kDepth : 1;  // rows to a column
  constexpr int kFolded = Math::kDepth / kMerged;                   // elements to a row of `to`
  rows.with_loaders([=](Range columns, auto get) KL_INLINE_LAMBDA {
    for (int64_t first = 0; first < rows.count; first += kMerged * kLanes) {
      const char* from[kMerged * kLanes];
      KL_UNROLL
      for (int i = 0; i < kMerged * kLanes; ++i) {
        from[i] = rows.addresses[lesser(first + i, rows.count - 1)];
      }
      for (int64_t d = columns.begin; d < columns.end; d += kLanes) {
        Vec x[kLanes];
        KL_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          Vec merged[Math::kDepth];
          KL_UNROLL
          for (int k = 0; k < kMerged; ++k) merged[k] = change(get(from[i * kMerged + k], d));
          x[i] = kMerged > 1 ? Math::across(merged) : merged[0];
        }
        transpose(x);
        const Matrix words = to.from(d / kFolded, first / kMerged);
        KL_UNROLL
        for (int i = 0; i < kLanes; i += kFolded) {
          *words.vecs(i / kFolded) = kFolded > 1 ? Math::across(x + i) : x[i];
        }
      }
    }
  });
  // A weight of 0 would not cancel a repeated infinity.
  if (const int used = rows.count % kMerged) {
    const uint32_t kept = (1u << 32 / kMerged * used) - 1;
    for (int64_t d = 0; d < rows.length; ++d) {
      float* word = to.row(d) + rows.count / kMerged;
      write(word, read<uint32_t>(word) & kept);
    }
  }
}
// The floats that a panel needs for rows of this length, packed as columns.
constexpr int64_t columns_size(int64_t length) { return round_up(length, kLanes) * kWidth; }

// The reverse, from floats, with each column times its factor. A factor of 0 gives exact zeros.
inline void unpack_columns(const float* from, const Vec* factors, Rows rows) {
  with_float_type(rows.dtype, [=](auto type) KL_INLINE_LAMBDA {
    using T = decltype(type);
    for (int64_t first = 0; first < rows.count; first += kLanes) {
      const Vec factor = factors[first / kLanes];
      const int count = lanes_left(rows.count, first);
      for_each_vec(rows.length, [&](int64_t d, int lanes) KL_INLINE_LAMBDA {
        Vec x[kLanes];
        KL_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          x[i] = Vec(IVec(load(from + (d + i) * kWidth + first) * factor) & (factor != 0));
        }
        transpose(x);
        auto put = [&](int i) KL_INLINE_LAMBDA {
          store(reinterpret_cast<T*>(rows.addresses[first + i]) + d, x[i], lanes);
        };
        if (count == kLanes && lanes == kLanes) {
          KL_UNROLL
          for (int i = 0; i < kLanes; ++i) put(i);
        } else {
          for (int i = 0; i < count; ++i) put(i);
        }
      });
    }
  });
}

// For a product that sums along each row.
template <class Math>
void pack_along(Rows rows, Matrix to) {
  constexpr int kStep = Math::kDepth * kLanes;
  rows.with_loaders<kStep>([=](Range columns, auto get) KL_INLINE_LAMBDA {
    for (int64_t i = 0; i < rows.count; ++i) {
      const char* row = rows.addresses[i];
      Vec* words = to.vecs(i) + columns.begin / kStep;
      _Pragma("GCC unroll 4")
      for (int64_t d = columns.begin; d < columns.end; d += kStep) {
        Vec x[Math::kDepth];
        KL_UNROLL
        for (int k = 0; k < Math::kDepth; ++k) x[k] = get(row, d + k * kLanes);
        *words++ = Math::along(x);
      }
    }
  });
}

// For a product that sums across the rows.
template <class Math, class Change = Unchanged>
void pack_across(Rows rows, Matrix to, Change change = {}) {
  rows.with_loaders([=](Range columns, auto get) KL_INLINE_LAMBDA {
    for (int64_t i = 0; i < rows.count; i += Math::kDepth) {
      const char* from[Math::kDepth];
      for (int k = 0; k < Math::kDepth; ++k)
        from[k] = rows.addresses[lesser(i + k, rows.count - 1)];
      Vec* words = to.vecs(i / Math::kDepth) + columns.begin / kLanes;
      for (int64_t d = columns.begin; d < columns.end; d += kLanes) {
        Vec x[Math::kDepth];
        KL_UNROLL
        for (int k = 0; k < Math::kDepth; ++k) {
          x[k] = i + k < rows.count ? change(get(from[k], d)) : Vec{};
        }
        *words++ = Math::across(x);
      }
    }
  });
}

}  // namespace kl::KL_ISA
