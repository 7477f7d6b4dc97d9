// Integer dot products. Each lane holds four bytes, and gains their products with four others.
//
// ByteDots<kBits> multiplies weights of that many bits with signed bytes from -127 to 127. Weights
// of eight bits are signed, and narrower ones are not.
//   kBias                     what `prepare` adds to each weight; the caller takes it out again
//   prepare(weights)          is done once for many `add`
//   start(sums), finish(sum)  enclose at most eight `add(sum, prepared, x, how many came before)`
#pragma once

#include "shared/csrc/simd/vec.h"

#if !defined(KL_GENERIC) && defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define KL_X86_BYTES 1
#elif !defined(KL_GENERIC) && defined(__aarch64__)
#define KL_ARM_BYTES 1
#endif

namespace kl::KL_ISA {

typedef int16_t Shorts __attribute__((vector_size(sizeof(Vec))));

KL_INLINE void pin(IVec& x) {
  Vec same = Vec(x);
  pin(same);
  x = IVec(same);
}

// Each byte of `places`, which is below 16, gives way to that entry of the table.
KL_INLINE UVec look_up_bytes(const uint8_t (&table)[16], UVec places) {
#if defined(KL_X86_BYTES) && defined(KL_BYTE_SIGNS)
  return UVec(_mm256_shuffle_epi8(__m256i(repeat_four(table)), __m256i(places)));
#elif defined(KL_X86_BYTES)
  return UVec(_mm512_shuffle_epi8(__m512i(repeat_four(table)), __m512i(places)));
#elif defined(KL_ARM_BYTES)
  return UVec(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(places)));
#else
  uint8_t bytes[sizeof places];
  write(bytes, places);
  for (uint8_t& byte : bytes) byte = table[byte];
  return read<UVec>(bytes);
#endif
}

#if defined(KL_X86_BYTES) && \
    (defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__)))

template <int kBits>
struct ByteDots {
  using Weights = IVec;
  using Sum = IVec;
  static constexpr int kBias = kBits == 8 ? 128 : 0;

  static KL_INLINE Weights prepare(UVec weights) { return IVec(weights ^ kBias * 0x01010101u); }
  static KL_INLINE Sum start(IVec sums) { return sums; }
  static KL_INLINE void add(Sum& sum, Weights weights, IVec x, int) {
    sum = dot_bytes(weights, x, sum);
    pin(sum);
  }
  static KL_INLINE IVec finish(Sum sum) { return sum; }
};

#elif defined(KL_X86_BYTES)

// Sums stay in 16 bits for as long as they fit. Eight bits never do, and go as two of four.
template <int kBits>
struct ByteDots {
  struct Weights {
    IVec low, high;
  };
  struct Sum {
    IVec wide;
    Shorts low, high;
  };
  static constexpr int kBias = kBits == 8 ? 128 : 0;
  static constexpr int kRun = kBits == 8 ? 8 : 128 >> kBits;

  static KL_INLINE Weights prepare(UVec weights) {
    if (kBits < 8) return {IVec(weights), IVec{}};
    return {IVec(weights & 0x0f0f0f0fu), IVec((weights >> 4 & 0x0f0f0f0fu) ^ 0x08080808u)};
  }
  static KL_INLINE Sum start(IVec sums) { return {sums, Shorts{}, Shorts{}}; }
  static KL_INLINE void add(Sum& sum, const Weights& weights, IVec x, int step) {
    if (step && step % kRun == 0) sum = start(finish(sum));
    sum.low = added(sum.low, multiply_byte_pairs(weights.low, x));
    if (kBits == 8) sum.high = added(sum.high, multiply_byte_pairs(weights.high, x));
  }
  static KL_INLINE IVec finish(const Sum& sum) {
    const IVec low = sum.wide + multiply_short_pairs(IVec(sum.low), IVec{} + 0x10001);
    return kBits < 8 ? low : low + multiply_short_pairs(IVec(sum.high), IVec{} + 0x100010);
  }

 private:
  static KL_INLINE Shorts added(Shorts sum, IVec more) {
    IVec both = IVec(sum + Shorts(more));
    pin(both);
    return Shorts(both);
  }
};

#if defined(KL_BYTE_SIGNS)
// AVX2 alone can move a weight's sign to x, which leaves fewer sums to keep and to finish.
template <>
struct ByteDots<8> {
  struct Weights {
    IVec sizes, signs;
  };
  using Sum = IVec;
  static constexpr int kBias = 0;

  static KL_INLINE Weights prepare(UVec weights) {
    return {with_byte_signs(IVec(weights), IVec(weights)), IVec(weights)};
  }
  static KL_INLINE Sum start(IVec sums) { return sums; }
  static KL_INLINE void add(Sum& sum, const Weights& weights, IVec x, int) {
    const IVec pairs = multiply_byte_pairs(weights.sizes, with_byte_signs(x, weights.signs));
    sum += multiply_short_pairs(pairs, IVec{} + 0x10001);
    pin(sum);
  }
  static KL_INLINE IVec finish(Sum sum) { return sum; }
  static KL_INLINE IVec multiply_widened(IVec a, IVec b) { return multiply_short_pairs(a, b); }
};
#endif

#elif defined(KL_ARM_BYTES) && defined(__ARM_FEATURE_DOTPROD)

template <int kBits>
struct ByteDots {
  using Weights = int8x16_t;
  using Sum = int32x4_t;
  static constexpr int kBias = 0;

  static KL_INLINE Weights prepare(UVec weights) { return Weights(weights); }
  static KL_INLINE Sum start(IVec sums) { return Sum(sums); }
  static KL_INLINE void add(Sum& sum, Weights weights, IVec x, int) {
    sum = vdotq_s32(sum, weights, int8x16_t(x));
  }
  static KL_INLINE IVec finish(Sum sum) { return IVec(sum); }
};

#elif defined(KL_ARM_BYTES)

template <int kBits>
struct ByteDots {
  using Weights = int8x16_t;
  struct Sum {
    int32x4_t low, high;  // two parts of each lane's sum
  };
  static constexpr int kBias = 0;

  static KL_INLINE Weights prepare(UVec weights) { return Weights(weights); }
  static KL_INLINE Sum start(IVec sums) {
    const int32x4_t zeros = vdupq_n_s32(0);
    return {vzip1q_s32(int32x4_t(sums), zeros), vzip2q_s32(int32x4_t(sums), zeros)};
  }
  static KL_INLINE void add(Sum& sum, Weights weights, IVec x, int) {
    sum.low = vpadalq_s16(sum.low, vmull_s8(vget_low_s8(weights), vget_low_s8(int8x16_t(x))));
    sum.high = vpadalq_s16(sum.high, vmull_high_s8(weights, int8x16_t(x)));
  }
  static KL_INLINE IVec finish(const Sum& sum) { return IVec(vpaddq_s32(sum.low, sum.high)); }
};

#else

template <int kBits>
struct ByteDots {
  struct Weights {
    Shorts even, odd;
  };
  using Sum = IVec;
  static constexpr int kBias = 0;

  static KL_INLINE Weights prepare(UVec bytes) {
    return {Shorts(bytes << 8) >> 8, Shorts(bytes) >> 8};
  }
  static KL_INLINE Sum start(IVec sums) { return sums; }
  static KL_INLINE void add(Sum& sum, const Weights& weights, IVec x, int) {
    const Weights inputs = prepare(UVec(x));
    const UVec pairs = UVec(weights.even * inputs.even + weights.odd * inputs.odd);
    sum += (IVec(pairs << 16) >> 16) + (IVec(pairs) >> 16);
  }
  static KL_INLINE IVec finish(Sum sum) { return sum; }
};

#endif

// Whether the dots have `multiply_widened`, on pairs of 16-bit integers, which is then the faster.
template <class Dots, class = void>
constexpr bool kWidens = false;
template <class Dots>
constexpr bool kWidens<Dots, decltype(void(&Dots::multiply_widened))> = true;

}  // namespace kl::KL_ISA
