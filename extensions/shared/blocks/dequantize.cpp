// Unpacking to floats: whole panels, transposed, for torch's products; or an embedding's rows.
#include "shared/csrc/threading.h"
#include "shared/blocks/floats.h"

namespace kl::KL_ISA {
namespace {

struct Arguments {
  // `out` is (inputs, outputs), with whole panels of outputs.
  KL_FIELDS(Tensor packed; int64_t format; Tensor out;)
};

struct Lookup {
  KL_FIELDS(FlatTensor ids; Tensor packed; int64_t format, count; MatrixTensor out;)
};

Error dequantize(const Arguments& a) {
  const int64_t inputs = a.out.size[0], outputs = a.out.size[1];
  const bool is_half = a.out.dtype == Dtype::kBf16;
  KL_REQUIRE((is_half || a.out.dtype == Dtype::kF32) && a.out.dims == 2 && a.out.is_contiguous() &&
                 outputs % kPanelRows == 0,
             "the output must be a float32 or bfloat16 matrix of whole panels");
  return with_format(a.format, [&](auto format) {
    using Format = decltype(format);
    if (Error error = check_packed<Format>(a.packed, outputs, inputs)) return error;
    return parallel_rows(
        a.runtime, outputs ? inputs / kGroup : 0, kGroup * outputs, [&](int64_t group) {
          for (int64_t row = 0; row < outputs; row += kLanes) {
            const Blocks blocks{a.packed.at(row / kPanelRows, group / Format::kGroups),
                                int(row % kPanelRows)};
            auto unpack_to = [&](auto type) KL_INLINE_LAMBDA {
              unpack_group<Format>(blocks, group % Format::kGroups,
                                   a.out.at<decltype(type)>(group * kGroup, row), outputs);
            };
            is_half ? unpack_to(Bf16{}) : unpack_to(float{});
          }
        });
  });
}

template <class Format>
void unpack_row(const Tensor& packed, int64_t row, float* to) {
  const int lane = row % kLanes, first = row % kPanelRows - lane;
  for (int64_t group = 0; group < packed.size[1] * Format::kGroups; ++group) {
    float values[kGroup][kLanes];
    unpack_group<Format>({packed.at(row / kPanelRows, group / Format::kGroups), first},
                         group % Format::kGroups, values[0], kLanes);
    for (int i = 0; i < kGroup; ++i) write(to + group * kGroup + i, values[i][lane]);
  }
}

Error look_up(const Lookup& a) {
  const int64_t rows = a.ids.size[0], width = a.out.size[1];
  KL_REQUIRE(a.ids.is_index() && a.out.dtype == Dtype::kF32 && a.out.size[0] == rows &&
                 a.out.is_contiguous(),
             "ids must be integers, each with a float32 row in the output");
  for (int64_t i = 0; i < rows; ++i) {
    KL_REQUIRE(a.ids.index(i) >= 0 && a.ids.index(i) < a.count,
               "ids holds an index that is out of range for weight");
  }
  return with_format(a.format, [&](auto format) {
    using Format = decltype(format);
    if (Error error = check_packed<Format>(a.packed, a.count, width)) return error;
    return parallel_rows(a.runtime, rows, width, [&](int64_t i) {
      unpack_row<Format>(a.packed, a.ids.index(i), a.out.at<float>(i));
    });
  });
}

}  // namespace

KL_EXPORT(dequantize, Arguments, dequantize)
KL_EXPORT(look_up, Lookup, look_up)

}  // namespace kl::KL_ISA
