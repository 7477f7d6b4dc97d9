// Many tensors in one call: their table, its division among threads, and access to its elements.
#pragma once

#include <type_traits>

#include "shared/csrc/threading.h"
#include "shared/csrc/rows/pair.h"

namespace kl::KL_ISA {

// A run of one tensor's elements. The division does not depend on the number of threads.
struct Piece {
  int64_t number, tensor, begin, count;
};

// An int64 matrix with a column for each tensor, after a first column of dtypes. Its first row
// holds element counts; each further row holds the addresses of one role's contiguous tensors.
class Table {
 public:
  explicit Table(const Tensor& cells) : cells_(cells), first_piece_(8 * (cells.size[1] + 1)) {}

  // Checks the table. `optional` has a bit set for each role that may be absent.
  Error open(int roles, unsigned optional) {
    KL_REQUIRE(cells_.dtype == Dtype::kI64 && cells_.dims == 2 && cells_.size[0] == roles + 1 &&
                   cells_.size[1] > 0,
               "the table of tensors has the wrong shape");
    KL_REQUIRE(first_piece_, kOutOfMemory);
    for (int role = 0; role < roles; ++role) {
      if (!has(role) && optional >> role & 1) continue;
      KL_REQUIRE(dtype(role) >= Dtype::kF32 && dtype(role) <= Dtype::kF16,
                 "a list of float tensors is missing");
      for (int64_t t = 0; t < tensors(); ++t) {
        KL_REQUIRE(address(role, t) || !count(t), "a tensor has no memory");
      }
    }
    int64_t* first = first_piece_.get<int64_t>();
    first[0] = 0;
    for (int64_t t = 0; t < tensors(); ++t) {
      first[t + 1] = first[t] + ceil_div(count(t), kPieceElements);
      elements_ += count(t);
    }
    return nullptr;
  }

  int64_t tensors() const { return cells_.size[1] - 1; }
  int64_t pieces() const { return first_piece(tensors()); }
  int64_t first_piece(int64_t tensor) const { return first_piece_.get<int64_t>()[tensor]; }
  Dtype dtype(int role) const { return Dtype(cells_.index(role + 1, 0)); }
  bool has(int role) const { return dtype(role) != Dtype::kAbsent; }
  char* address(int role, int64_t tensor) const {
    return reinterpret_cast<char*>(cells_.index(role + 1, tensor + 1));
  }
  bool has_one_dtype() const {
    for (int role = 1; role + 1 < cells_.size[0]; ++role) {
      if (has(role) && dtype(role) != dtype(0)) return false;
    }
    return true;
  }

  // Calls `body(piece, T{})`. T is the storage type of every role, or Mixed.
  template <class Body>
  Error for_each_piece(const Runtime& runtime, Body body) const;

 private:
  static constexpr int64_t kPieceElements = 1 << 16;

  int64_t count(int64_t tensor) const { return cells_.index(0, tensor + 1); }
  Piece piece(int64_t number) const {
    int64_t low = 0, high = tensors();
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (first_piece(middle) <= number ? low : high) = middle;
    }
    const int64_t begin = (number - first_piece(low)) * kPieceElements;
    return {number, low, begin, lesser(kPieceElements, count(low) - begin)};
  }

  const Tensor cells_;
  const Buffer first_piece_;
  int64_t elements_ = 0;
};

// A storage type that is looked up at each access. That spares compiling each mix of dtypes, and
// costs little, because a mix includes float32 and so waits for memory.
struct Mixed {};

template <class Body>
Error Table::for_each_piece(const Runtime& runtime, Body body) const {
  auto run = [&](auto type) {
    return parallel_tasks(runtime, pieces(), 4.0 * cells_.size[0] * elements_, 0,
                          [&](int64_t number, char*) { body(piece(number), type); });
  };
  return has_one_dtype() ? with_float_type(dtype(0), run) : run(Mixed{});
}

// One role's elements in one piece, as pairs in the order of T.
template <class T>
class Elements {
 public:
  Elements(const Table& table, int role, const Piece& piece)
      : data_(table.address(role, piece.tensor)), dtype_(table.dtype(role)) {
    if (data_) data_ += piece.begin * (dtype_ == Dtype::kF32 ? 4 : 2);
  }
  explicit operator bool() const { return data_; }

  KL_INLINE Pair get(int64_t i, int count) const {
    return typed([&](auto* data) KL_INLINE_LAMBDA {
      prefetch_pair(data + i + kAhead / sizeof *data);
      if constexpr (kMixed) {
        return Pair{load(data + i, lower(count)), load(data + i + kLanes, upper(count))};
      } else {
        return load_pair(data + i, count);
      }
    });
  }
  KL_INLINE void set(int64_t i, int count, Pair x) const {
    typed([&](auto* data) KL_INLINE_LAMBDA {
      if constexpr (kMixed) {
        store(data + i, x.a, lower(count));
        store(data + i + kLanes, x.b, upper(count));
      } else {
        store_pair<Ties::kEven>(data + i, x, count);
      }
    });
  }
  // What `get` would return after `set`.
  KL_INLINE Vec rounded(Vec x) const {
    if (dtype_ == Dtype::kF32) return x;
    return dtype_ == Dtype::kBf16 ? from_bf16(to_bf16(x)) : from_f16(to_f16(x));
  }

 private:
  static constexpr bool kMixed = std::is_same_v<T, Mixed>;
  static constexpr int64_t kAhead = 256;  // bytes to prefetch by; more was slower

  static constexpr int lower(int count) { return lesser(count, kLanes); }
  static constexpr int upper(int count) { return greater(count - kLanes, 0); }

  template <class Body>
  KL_INLINE auto typed(Body body) const {
    if constexpr (kMixed) {
      return with_float_type(dtype_, [&](auto type) KL_INLINE_LAMBDA {
        return body(reinterpret_cast<decltype(type)*>(data_));
      });
    } else {
      return body(reinterpret_cast<T*>(data_));
    }
  }

  char* data_;
  Dtype dtype_;
};

}  // namespace kl::KL_ISA
