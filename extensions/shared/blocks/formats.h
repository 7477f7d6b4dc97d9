// GGUF's block formats, as formats.py packs them: 32 rows form a panel, and each field of a block
// is followed by the same field of the panel's other rows. So a vector's lanes are rows.
//
// A format gives one group of 32 weights at a time: weight = scale * (code - kOffset) + least.
#pragma once

#include "shared/csrc/simd/bytes.h"

namespace kl::KL_ISA {

constexpr int kPanelRows = 32, kPanelVecs = kPanelRows / kLanes;
constexpr int kGroup = 32, kQuads = kGroup / 4;

// One block of kLanes rows, whose fields are named by their offsets in a GGUF block.
struct Blocks {
  const char* panel;
  int first_row;

  KL_INLINE UVec word(int offset) const {
    return read<UVec>(panel + kPanelRows * offset + 4 * first_row);
  }
  KL_INLINE Vec half(int offset) const {
    return from_f16(read<HalfBits>(panel + kPanelRows * offset + 2 * first_row));
  }
};

// `kCount` bits from each byte, starting at bit `shift`.
template <int kCount>
KL_INLINE UVec bits_of_bytes(UVec word, int shift) {
  return word >> shift & ((1u << kCount) - 1) * 0x01010101u;
}

struct PlainFormat {
  static constexpr int kGroups = 1;  // in a block
  static constexpr int kScales = 1;  // in a group
  static constexpr int kOffset = 0;
  static constexpr bool kHasLeast = false;

  static KL_INLINE Vec scale(Blocks blocks, int /* group */, int /* which */) {
    return blocks.half(0);
  }
  static KL_INLINE Vec least(Blocks blocks, int /* group */) { return blocks.half(2); }
};

struct Q8_0 : PlainFormat {
  static constexpr int kBytes = 34, kBits = 8;
  static KL_INLINE UVec codes(Blocks blocks, int, int quad) { return blocks.word(2 + 4 * quad); }
};

// q4_0, q4_1, q5_0 and q5_1. Sixteen bytes hold the low bits, first in their lower halves.
template <int kWidth, bool kWithLeast>
struct Nibbles : PlainFormat {
  static constexpr int kBits = kWidth, kOffset = kWithLeast ? 0 : 1 << (kBits - 1);
  static constexpr bool kHasLeast = kWithLeast;
  static constexpr int kFifthBits = kWithLeast ? 4 : 2, kLowBits = kFifthBits + 4 * (kBits - 4);
  static constexpr int kBytes = kLowBits + 16;

  static KL_INLINE UVec codes(Blocks blocks, int, int quad) {
    const UVec low = bits_of_bytes<4>(blocks.word(kLowBits + quad % 4 * 4), quad / 4 * 4);
    if (kBits == 4) return low;
    // The factor moves four neighbouring bits to bit 4 of four bytes.
    return low | ((blocks.word(kFifthBits) >> 4 * quad & 15u) * 0x02040810u & 0x10101010u);
  }
};

// q4_k and q5_k: eight groups, each with six bits of scale and six of least.
template <int kWidth>
struct SuperBlock : PlainFormat {
  static constexpr int kBits = kWidth, kGroups = 8;
  static constexpr bool kHasLeast = true;
  static constexpr int kLowBits = 16 + 32 * (kBits - 4), kBytes = kLowBits + 128;

  static KL_INLINE UVec codes(Blocks blocks, int group, int quad) {
    const UVec low =
        bits_of_bytes<4>(blocks.word(kLowBits + group / 2 * 32 + 4 * quad), group % 2 * 4);
    return kBits == 4 ? low : low | bits_of_bytes<1>(blocks.word(16 + 4 * quad), group) << 4;
  }
  static KL_INLINE Vec scale(Blocks blocks, int group, int) {
    return blocks.half(0) * factor(blocks, group, 0);
  }
  static KL_INLINE Vec least(Blocks blocks, int group) {
    return -blocks.half(2) * factor(blocks, group, 1);
  }

 private:
  static KL_INLINE Vec factor(Blocks blocks, int group, int which) {
    const int shift = group % 4 * 8;
    const UVec own = blocks.word(4 + 4 * which) >> shift;
    if (group < 4) return to_float(IVec(own & 63u));
    return to_float(IVec((blocks.word(12) >> (shift + 4 * which) & 15u) | (own >> 2 & 48u)));
  }
};

struct Q6_K : PlainFormat {
  static constexpr int kBytes = 210, kBits = 6, kGroups = 8, kScales = 2, kOffset = 32;

  static KL_INLINE UVec codes(Blocks blocks, int group, int quad) {
    const int half = group / 4, place = group % 4;
    const UVec low =
        bits_of_bytes<4>(blocks.word(half * 64 + place % 2 * 32 + 4 * quad), place / 2 * 4);
    return low | bits_of_bytes<2>(blocks.word(128 + half * 32 + 4 * quad), 2 * place) << 4;
  }
  static KL_INLINE Vec scale(Blocks blocks, int group, int which) {
    const int byte = group % 2 * 2 + which;
    return blocks.half(208) *
           to_float(IVec(blocks.word(192 + group / 2 * 4) << (24 - 8 * byte)) >> 24);
  }
};

// A power of two, and floats of four bits, which a table makes whole and positive.
struct Mxfp4 : PlainFormat {
  static constexpr int kBytes = 17, kBits = 5, kOffset = 12;

  static KL_INLINE UVec codes(Blocks blocks, int, int quad) {
    static constexpr uint8_t kCodes[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return look_up_bytes(kCodes, bits_of_bytes<4>(blocks.word(1 + quad % 4 * 4), quad / 4 * 4));
  }
  // The least exponent gives 0, and not 2^-128.
  static KL_INLINE Vec scale(Blocks blocks, int, int) {
    return Vec((load_bytes(blocks.panel + blocks.first_row) & 255) << 23) * 0.5f;
  }
};

// The codes less their offset.
template <class Format>
KL_INLINE IVec signed_codes(Blocks blocks, int group, int quad) {
  typedef uint8_t Codes __attribute__((vector_size(sizeof(Vec))));
  return IVec(Codes(Format::codes(blocks, group, quad)) - uint8_t(Format::kOffset));
}

// The values of one of a group's 32 columns.
template <class Format>
KL_INLINE Vec weights_at(Blocks blocks, int group, int column) {
  const int quad = column / 4;
  const IVec code = IVec(Format::codes(blocks, group, quad) << (24 - column % 4 * 8)) >> 24;
  const Vec scale = Format::scale(blocks, group, quad * Format::kScales / kQuads);
  const Vec scaled = scale * to_float(code - Format::kOffset);
  return Format::kHasLeast ? scaled + Format::least(blocks, group) : scaled;
}

// Calls `body(Format{})`. The numbers are the positions in `Name` of formats.py.
template <class Body>
Error with_format(int64_t number, Body body) {
  switch (number) {
    case 0:
      return body(Q8_0{});
    case 1:
      return body(Nibbles<4, false>{});
    case 2:
      return body(Nibbles<4, true>{});
    case 3:
      return body(Nibbles<5, false>{});
    case 4:
      return body(Nibbles<5, true>{});
    case 5:
      return body(SuperBlock<4>{});
    case 6:
      return body(SuperBlock<5>{});
    case 7:
      return body(Q6_K{});
    case 8:
      return body(Mxfp4{});
    default:
      return "format is unknown";
  }
}

template <class Format>
constexpr int64_t kPanelBlockBytes = kPanelRows * Format::kBytes;

template <class Format>
Error check_packed(const Tensor& packed, int64_t outputs, int64_t inputs) {
  constexpr int64_t kValues = Format::kGroups * kGroup;
  KL_REQUIRE(packed.dtype == Dtype::kU8 && packed.is_contiguous() && inputs % kValues == 0 &&
                 packed.has_shape(
                     {ceil_div(outputs, kPanelRows), inputs / kValues, kPanelBlockBytes<Format>}),
             "weight does not have as many inputs as the last size of x");
  return nullptr;
}

}  // namespace kl::KL_ISA
