// Unpacking panels to float32, transposed, for the gradient of x.
#include "shared/csrc/threading.h"
#include "shared/blocks/formats.h"

namespace kl::KL_ISA {
namespace {

struct Arguments {
  // `out` is (inputs, outputs), with whole panels of outputs.
  KL_FIELDS(Tensor packed; int64_t format; Tensor out;)
};

template <class Format>
void unpack_group(Blocks blocks, int group, float* to, int64_t stride) {
  const Vec least = Format::kHasLeast ? Format::least(blocks, group) : Vec{};
  for (int quad = 0; quad < kQuads; ++quad) {
    const Vec scale = Format::scale(blocks, group, quad * Format::kScales / kQuads);
    const UVec codes = Format::codes(blocks, group, quad);
    for (int byte = 0; byte < 4; ++byte, to += stride) {
      const IVec code = IVec(codes << (24 - 8 * byte)) >> 24;
      store(to, scale * to_float(code - Format::kOffset) + least);
    }
  }
}

Error dequantize(const Arguments& a) {
  const int64_t inputs = a.out.size[0], outputs = a.out.size[1];
  KL_REQUIRE(a.out.dtype == Dtype::kF32 && a.out.dims == 2 && a.out.is_contiguous() &&
                 outputs % kPanelRows == 0,
             "the output must be a float32 matrix of whole panels");
  return with_format(a.format, [&](auto format) {
    using Format = decltype(format);
    if (Error error = check_packed<Format>(a.packed, outputs, inputs)) return error;
    return parallel_rows(
        a.runtime, outputs ? inputs / kGroup : 0, kGroup * outputs, [&](int64_t group) {
          for (int64_t row = 0; row < outputs; row += kLanes) {
            const Blocks blocks{a.packed.at(row / kPanelRows, group / Format::kGroups),
                                int(row % kPanelRows)};
            unpack_group<Format>(blocks, group % Format::kGroups,
                                 a.out.at<float>(group * kGroup, row), outputs);
          }
        });
  });
}

}  // namespace

KL_EXPORT(dequantize, Arguments, dequantize)

}  // namespace kl::KL_ISA
