// q8_0 as in encoding.py. It needs no search, so torch's passes over the weights would be its cost.
#include "shared/blocks/formats.h"
#include "shared/csrc/threading.h"

namespace kl::KL_ISA {
namespace {

struct Encode {
  KL_FIELDS(FlatTensor groups, blocks;)
};

KL_INLINE void encode_group(const float* from, char* to) {
  Vec most = {};
  for (int i = 0; i < kGroup; i += kLanes) most = max(most, abs(load(from + i)));
  const float scale = largest(most) / 127, inverse = 1 / scale;
  write(to, uint16_t(to_f16(splat(scale))[0]));
  for (int i = 0; i < kGroup; i += kLanes) {
    const Vec scaled = load(from + i) * (inverse < kInfinity ? inverse : 0);
    const Vec almost_half = Vec((UVec(scaled) & 0x80000000u) | UVec(splat(0.5f - 0x1p-25f)));
    write(to + 2 + i, low_bytes(UVec(__builtin_convertvector(scaled + almost_half, IVec))));
  }
}

Error encode_q8_0(const Encode& a) {
  const int64_t count = a.groups.count() / kGroup;
  KL_REQUIRE(a.groups.dtype == Dtype::kF32 && a.blocks.dtype == Dtype::kU8 &&
                 a.blocks.count() == count * Q8_0::kBytes,
             "each 32 float32 values need a block of bytes");
  const float* const groups = a.groups.values<float>();
  char* const blocks = a.blocks.data;
  return parallel_rows(a.runtime, count, kGroup, [=](int64_t i) {
    encode_group(groups + i * kGroup, blocks + i * Q8_0::kBytes);
  });
}

}  // namespace

KL_EXPORT(encode_q8_0, Encode, encode_q8_0)

}  // namespace kl::KL_ISA
