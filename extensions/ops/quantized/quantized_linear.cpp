// The entry point of `quantized_linear`: rounds x, and shares out the panels of the weight.
#include "shared/csrc/matmul/projections.h"
#include "shared/csrc/pages.h"
#include "shared/blocks/panel.h"

namespace kl::KL_ISA {
namespace {

struct Arguments {
  KL_FIELDS(MatrixTensor x; Tensor packed, bias; int64_t format; MatrixTensor out;)
};

struct Operands {
  const Runtime& runtime;
  const Tensor &x, &packed;
};

// All that depends on the format.
struct Method {
  void (*multiply)(const Pass&);
  int64_t rows_at_once;
  Offsets offsets;
};

constexpr int64_t kBandRows = 96;  // whose sums stay in the first cache

class Job {
 public:
  Job(const Operands& a, const Output& output, Method method)
      : a_(a),
        output_(output),
        method_(method),
        groups_(a.x.size[1] / kGroup),
        height_(even_length(a.x.size[0], kBandRows, method.rows_at_once)) {}

  // Bands are rounded a few at a time, which bounds the memory and keeps it in the cache.
  Error run() const {
    const Range all{0, a_.x.size[0]};
    const int64_t bands =
        lesser(ceil_div(all.end, height_), greater<int64_t>(2, a_.runtime.threads));
    const Buffer rounded(bands * height_ * groups_ * sizeof(Rounded));
    if (!rounded) return kOutOfMemory;
    for (int64_t row = 0; row < all.end; row += bands * height_) {
      const Range rows = all.from(row, bands * height_);
      if (Error error = round(rows, rounded.get<Rounded>())) return error;
      if (Error error = multiply(rows, rounded.get<Rounded>())) return error;
    }
    return nullptr;
  }

 private:
  Range band(Range rows, int64_t number) const {
    return rows.from(rows.begin + number * height_, height_);
  }
  int64_t padded(Range band) const { return round_up(band.size(), method_.rows_at_once); }

  Error round(Range rows, Rounded* rounded) const {
    return parallel_rows(a_.runtime, padded(rows), a_.x.size[1], [&](int64_t i) {
      Rounded* to = rounded + i / height_ * height_ * groups_ + i % height_;
      round_row(a_.x, lesser(rows.begin + i, rows.end - 1), method_.offsets, to,
                padded(band(rows, i / height_)));
    });
  }

  Error multiply(Range rows, const Rounded* rounded) const {
    const Range panels{0, a_.packed.size[0]};
    const double work = double(rows.size() + 4) * a_.packed.count() / 4;
    const int64_t bands = ceil_div(rows.size(), height_), threads = a_.runtime.threads;
    const int64_t tasks =
        threads == 1 ? 1 : threads * (work > 16.0 * threads * kLeastParallelWork ? 4 : 1);
    const int64_t width = ceil_div(panels.end, ceil_div(tasks, bands)),
                  parts = ceil_div(panels.end, width);
    const int64_t scratch_bytes = kStreams * height_ * kPanelRows * sizeof(float);
    return parallel_tasks(
        a_.runtime, bands * parts, work, scratch_bytes, [&](int64_t task, char* scratch) {
          multiply_band(band(rows, task / parts), rounded + task / parts * height_ * groups_,
                        panels.from(task % parts * width, width),
                        reinterpret_cast<float*>(scratch));
        });
  }

  void multiply_band(Range rows, const Rounded* x, Range panels, float* sums) const {
    const int64_t length = ceil_div(panels.size(), kStreams), floats = padded(rows) * kPanelRows;
    const Range columns{0, output_.out.size[1]};
    for (int64_t first = panels.begin; first < panels.begin + length; ++first) {
      const int64_t count = first + length < panels.end ? 2 : 1;
      memset(sums, 0, count * floats * sizeof(float));
      method_.multiply({{a_.packed.at(first), a_.packed.at(first + (count - 1) * length)},
                        count,
                        a_.packed.size[1],
                        x,
                        padded(rows),
                        reinterpret_cast<Vec*>(sums)});
      for (int64_t i = 0; i < count; ++i) {
        output_.store(rows, columns.from((first + i * length) * kPanelRows, kPanelRows),
                      {sums + i * floats, kPanelRows});
      }
    }
  }

  const Operands& a_;
  const Output& output_;
  const Method method_;
  const int64_t groups_, height_;
};

Error quantized_linear(const Operands& a, int64_t number, const Output& output) {
  const int64_t rows = a.x.size[0], columns = output.out.size[1];
  KL_REQUIRE(a.x.is_float(), "x must be float32, bfloat16 or float16");
  if (Error error = output.check(a.x.dtype, rows, columns)) return error;
  Method method;
  const Error error = with_format(number, [&](auto format) {
    using Format = decltype(format);
    const Offsets offsets{Format::kOffset + ByteDots<Format::kBits>::kBias, Format::kScales};
    method = {multiply_panels<Format, 1>, 1, offsets};
    if (rows >= 32 || rows % kRowsAtOnce == 0)
      method = {multiply_panels<Format, kRowsAtOnce>, kRowsAtOnce, offsets};
    return check_packed<Format>(a.packed, columns, a.x.size[1]);
  });
  if (error || !rows || !columns) return error;
  prefer_huge_pages(output.out);
  return Job(a, output, method).run();
}

Error forward(const Arguments& a) {
  return quantized_linear({a.runtime, a.x, a.packed}, a.format,
                          {a.out, a.bias, Tensor{}, Activation::kNone});
}

Error project(const Projections& a) {
  return a.each([&](const Tensor& packed, int64_t format, const Output& output) {
    return quantized_linear({a.runtime, a.x, packed}, format, output);
  });
}

}  // namespace

KL_EXPORT(forward, Arguments, forward)
KL_EXPORT(project, Projections, project)

}  // namespace kl::KL_ISA
