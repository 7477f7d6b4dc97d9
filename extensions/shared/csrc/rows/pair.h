// Two vectors' worth of a row, in the order that is cheapest for its storage type.
//
// Two bfloat16 values share a 32-bit lane, so a shift and a mask part the even elements from the
// odd ones with no shuffle. Other types keep their natural order. Elementwise arithmetic and sums
// do not mind which, as long as every operand is in the order of the same type.
#pragma once

#include <type_traits>

#include "shared/csrc/simd/vec.h"

namespace kl::KL_ISA {

constexpr int kPairLanes = 2 * kLanes;

struct Pair {
  Vec a, b;

  KL_INLINE Pair() : a{}, b{} {}
  KL_INLINE Pair(Vec first, Vec second) : a(first), b(second) {}
  // Spelled out, because GCC copies a plain struct through the stack in 16-byte pieces.
  KL_INLINE Pair(const Pair& other) : a(other.a), b(other.b) {}
  KL_INLINE void operator=(const Pair& other) { a = other.a, b = other.b; }
};

KL_INLINE Pair both(float x) { return {splat(x), splat(x)}; }
KL_INLINE Pair operator+(Pair x, Pair y) { return {x.a + y.a, x.b + y.b}; }
KL_INLINE Pair operator-(Pair x, Pair y) { return {x.a - y.a, x.b - y.b}; }
KL_INLINE Pair operator*(Pair x, Pair y) { return {x.a * y.a, x.b * y.b}; }
KL_INLINE Pair operator*(Pair x, float y) { return {x.a * y, x.b * y}; }
KL_INLINE Pair fma(Pair x, Pair y, Pair z) { return {fma(x.a, y.a, z.a), fma(x.b, y.b, z.b)}; }

template <class T>
constexpr bool kEvenThenOdd = std::is_same_v<T, Bf16>;

template <int kFirst>
struct EveryOtherPattern {
  static constexpr int at(int lane) { return 2 * lane + kFirst; }
};
template <int kFirst>
struct AlternatePattern {
  static constexpr int at(int lane) { return kFirst + lane / 2 + lane % 2 * kLanes; }
};
KL_INLINE Pair unzip(Pair x) {
  return {shuffle<EveryOtherPattern<0>>(x.a, x.b), shuffle<EveryOtherPattern<1>>(x.a, x.b)};
}
KL_INLINE Pair zip(Pair x) {
  return {shuffle<AlternatePattern<0>>(x.a, x.b), shuffle<AlternatePattern<kLanes / 2>>(x.a, x.b)};
}

// From the natural order to that of T, and back.
template <class T>
KL_INLINE Pair arranged(Pair x) {
  return kEvenThenOdd<T> ? unzip(x) : x;
}
template <class T>
KL_INLINE Pair natural(Pair x) {
  return kEvenThenOdd<T> ? zip(x) : x;
}

// `x`, in the order of T, with `fill` in place of all but the first `count` elements.
template <class T>
KL_INLINE Pair keep_first(Pair x, int count, float fill = 0) {
  if (count == kPairLanes) return x;
  const IVec a = kEvenThenOdd<T> ? 2 * lane_numbers() : lane_numbers();
  const IVec b = a + (kEvenThenOdd<T> ? 1 : kLanes);
  return {a < count ? x.a : splat(fill), b < count ? x.b : splat(fill)};
}

// Elements past `count` are zero.
template <class T>
KL_INLINE Pair load_pair(const T* from, int count = kPairLanes) {
  T some[kPairLanes];
  if (count != kPairLanes) {
    memset(some, 0, sizeof some);
    from = static_cast<const T*>(memcpy(some, from, count * sizeof(T)));
  }
  if constexpr (kEvenThenOdd<T>) {
    const UVec bits = read<UVec>(from);
    return {Vec(bits << 16), Vec(bits & 0xffff0000u)};
  } else {
    return {load(from), load(from + kLanes)};
  }
}

// Loads another type in the order of T. A NaN loses its payload, as `store_pair` needs.
template <class T, class Other>
KL_INLINE Pair load_pair_as(const Other* from, int count = kPairLanes) {
  Pair x = load_pair(from, count);
  if constexpr (kEvenThenOdd<T> == kEvenThenOdd<Other>) return x;
  if constexpr (kEvenThenOdd<Other>) return zip(x);
  const Vec nan = splat(__builtin_nanf(""));
  return unzip({x.a == x.a ? x.a : nan, x.b == x.b ? x.b : nan});
}

// Both round to nearest. Sums of bfloat16 values often tie, and need kEven to stay unbiased;
// a result that has all 24 bits ties once in 65,536 times, so the cheaper kAway does.
enum class Ties { kEven, kAway };

// Rounding to bfloat16 could carry out of a NaN whose low 16 bits are set. Arithmetic on what
// `load_pair` and `load_pair_as` return makes no such NaN.
template <Ties kTies = Ties::kAway, class T>
KL_INLINE void store_pair(T* to, Pair x, int count = kPairLanes) {
  T some[kPairLanes];
  T* whole = count == kPairLanes ? to : some;
  if constexpr (kEvenThenOdd<T>) {
    const auto round = [](UVec bits) KL_INLINE_LAMBDA {
      return kTies == Ties::kEven ? bits + 0x7fffu + (bits >> 16 & 1u) : bits + 0x8000u;
    };
    write(whole, round(UVec(x.a)) >> 16 | (round(UVec(x.b)) & 0xffff0000u));
  } else {
    store(whole, x.a);
    store(whole + kLanes, x.b);
  }
  if (count != kPairLanes) memcpy(to, some, count * sizeof(T));
}

template <class T>
KL_INLINE void prefetch_pair(const T* from) {
  for (size_t byte = 0; byte < kPairLanes * sizeof(T); byte += 64) {
    __builtin_prefetch(reinterpret_cast<const char*>(from) + byte);
  }
}

// Calls `body(index, count)` for each whole pair of n elements, then for a partial one.
template <class Body>
KL_INLINE void for_each_pair(int64_t n, Body body) {
  int64_t i = 0;
  for (; i + kPairLanes <= n; i += kPairLanes) body(i, kPairLanes);
  if (i < n) body(i, int(n - i) & (kPairLanes - 1));
}

struct Sums {
  double first, second;
};

// As `for_each_pair`; `body(index, count, first, second)` adds to two running sums.
// They move into float64 every few steps, so that their error does not grow with the row.
template <class Body>
KL_INLINE Sums sum_pairs(int64_t n, Body body) {
  constexpr int64_t kRun = 64 * kPairLanes;
  Sums sums = {};
  for (int64_t i = 0; i < n;) {
    const int64_t end = lesser(n, i + kRun);
    Pair first, second, other_first, other_second;
    for (; i + 2 * kPairLanes <= end; i += 2 * kPairLanes) {
      body(i, kPairLanes, first, second);
      body(i + kPairLanes, kPairLanes, other_first, other_second);
    }
    for_each_pair(end - i, [&](int64_t j, int count) KL_INLINE_LAMBDA {
      body(i + j, count, first, second);
    });
    i = end;
    first = first + other_first;
    second = second + other_second;
    sums.first += sum(first.a + first.b);
    sums.second += sum(second.a + second.b);
  }
  return sums;
}

}  // namespace kl::KL_ISA
