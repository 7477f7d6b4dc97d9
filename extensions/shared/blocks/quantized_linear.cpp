// The products on quantized weights: rounds x, and shares out the weights' panels.
#include "shared/csrc/matmul/grouped.h"
#include "shared/csrc/pages.h"
#include "shared/blocks/matrices.h"
#include "shared/blocks/widened.h"

namespace kl::KL_ISA {
namespace {

struct Arguments {
  KL_FIELDS(MatrixTensor x; Tensor packed, bias; int64_t format; MatrixTensor out;)
};

struct Operands {
  const Runtime& runtime;
  const Tensor& x;
  const Projection* projections;  // of one format, so that they share the rounded x
  int count;
};

// All that depends on the format.
struct Method {
  void (*multiply)(const Pass&);
  decltype(&KL_ISA::add_outliers<Q8_0>) add_outliers;
  int64_t rows_at_once;
  Offsets offsets;
};

class Job {
 public:
  Job(const Operands& a, Method method)
      : a_(a),
        method_(method),
        groups_(a.x.size[1] / kGroup),
        entries_(outlier_entries(a.x.size[1])),
        height_(even_length(a.x.size[0], kBandRows, method.rows_at_once)) {}

  // Bands are rounded a few at a time, which bounds the memory and keeps it in the cache.
  Error run() const {
    const Range all{0, a_.x.size[0]};
    const int64_t bands =
        lesser(ceil_div(all.end, height_), greater<int64_t>(2, a_.runtime.threads));
    const Buffer memory(bands * height_ * (groups_ * sizeof(Rounded) + entries_ * sizeof(Outlier)));
    if (!memory) return kOutOfMemory;
    Rounded* const groups = memory.get<Rounded>();
    const Bands rounded{groups, reinterpret_cast<Outlier*>(groups + bands * height_ * groups_)};
    for (int64_t row = 0; row < all.end; row += bands * height_) {
      const Range rows = all.from(row, bands * height_);
      if (Error error = round(rows, rounded)) return error;
      if (Error error = multiply(rows, rounded)) return error;
    }
    return nullptr;
  }

 private:
  struct Bands {
    Rounded* groups;    // by band, then group, then row
    Outlier* outliers;  // by row
  };

  Bands from_band(Bands all, int64_t number) const {
    return {all.groups + number * height_ * groups_, all.outliers + number * height_ * entries_};
  }
  Range band(Range rows, int64_t number) const {
    return rows.from(rows.begin + number * height_, height_);
  }
  int64_t padded(Range band) const { return round_up(band.size(), method_.rows_at_once); }

  Error round(Range rows, Bands rounded) const {
    return parallel_rows(a_.runtime, padded(rows), a_.x.size[1], [&](int64_t i) {
      Rounded* to = from_band(rounded, i / height_).groups + i % height_;
      round_row(a_.x, lesser(rows.begin + i, rows.end - 1), method_.offsets, to,
                padded(band(rows, i / height_)), rounded.outliers + i * entries_);
    });
  }

  Error multiply(Range rows, Bands rounded) const {
    // The panels of all weights are counted on. A gate's task also takes those that multiply it.
    Range panels{}, own[3];
    double work = 0;
    for (int i = 0; i < a_.count; ++i) {
      const Projection& each = a_.projections[i];
      const int64_t first = i && each.output.multiplies ? own[i - 1].begin : panels.end;
      own[i] = {first, panels.end = first + each.weight.size[0]};
      work += double(rows.size() + 4) * each.weight.count() / 4;
    }
    if (panels.empty()) return nullptr;
    const int64_t bands = ceil_div(rows.size(), height_), threads = a_.runtime.threads;
    const int64_t tasks =
        threads == 1 ? 1 : threads * (work > 16.0 * threads * kLeastParallelWork ? 4 : 1);
    const int64_t width = ceil_div(panels.end, ceil_div(tasks, bands)),
                  parts = ceil_div(panels.end, width);
    const int64_t scratch_bytes = kStreams * height_ * kPanelRows * sizeof(float);
    return parallel_tasks(
        a_.runtime, bands * parts, work, scratch_bytes, [&](int64_t task, char* scratch) {
          for (int i = 0; i < a_.count; ++i) {
            const Range some = panels.from(task % parts * width, width) & own[i];
            if (some.empty()) continue;
            multiply_band(a_.projections[i], band(rows, task / parts),
                          from_band(rounded, task / parts),
                          {some.begin - own[i].begin, some.end - own[i].begin},
                          reinterpret_cast<float*>(scratch));
          }
        });
  }

  void multiply_band(const Projection& projection, Range rows, Bands x, Range panels,
                     float* sums) const {
    const Tensor& packed = projection.weight;
    const Output& output = projection.output;
    const int64_t length = ceil_div(panels.size(), kStreams), floats = padded(rows) * kPanelRows;
    const Range columns{0, output.out.size[1]};
    bool has_outliers = false;
    for (int64_t i = 0; i < rows.size(); ++i) has_outliers |= x.outliers[i * entries_].column > 0;
    for (int64_t first = panels.begin; first < panels.begin + length; ++first) {
      const int64_t count = first + length < panels.end ? 2 : 1;
      memset(sums, 0, count * floats * sizeof(float));
      method_.multiply({{packed.at(first), packed.at(first + (count - 1) * length)},
                        count,
                        packed.size[1],
                        x.groups,
                        padded(rows),
                        reinterpret_cast<Vec*>(sums)});
      for (int64_t i = 0; i < count; ++i) {
        if (has_outliers) {
          method_.add_outliers(packed.at(first + i * length), x.outliers, rows.size(), entries_,
                               reinterpret_cast<Vec*>(sums + i * floats));
        }
        output.store(rows, columns.from((first + i * length) * kPanelRows, kPanelRows),
                      {sums + i * floats, kPanelRows});
      }
    }
  }

  const Operands& a_;
  const Method method_;
  const int64_t groups_, entries_, height_;
};

Error multiply_alike(const Operands& a) {
  const int64_t rows = a.x.size[0];
  Method method;
  const Error error = with_format(a.projections->format, [&](auto format) -> Error {
    using Format = decltype(format);
    const Offsets offsets = offsets_of<Format>();
    method = {multiply_panels<Format, 1>, add_outliers<Format>, 1, offsets};
    if (rows >= 32 || rows % kRowsAtOnce == 0)
      method = {multiply_panels<Format, kRowsAtOnce>, add_outliers<Format>, kRowsAtOnce, offsets};
    if constexpr (kWidens<ByteDots<Format::kBits>>) {
      if (rows >= kLeastWidenedRows)
        method.multiply = multiply_widened_panels<Format, kBandRows>, method.rows_at_once = kWidenedRows;
    }
#ifdef KL_MATRICES
    if (rows >= kLeastMatrixRows)
      method.multiply = multiply_matrices<Format>, method.rows_at_once = kMatrixRows;
#endif
    for (const Projection* each = a.projections; each != a.projections + a.count; ++each) {
      const int64_t columns = each->output.out.size[1];
      if (Error error = each->output.check(a.x.dtype, rows, columns)) return error;
      if (Error error = check_packed<Format>(each->weight, columns, a.x.size[1])) return error;
      prefer_huge_pages(each->output.out);
    }
    return nullptr;
  });
  return error || !rows ? error : Job(a, method).run();
}

Error forward(const Arguments& a) {
  KL_REQUIRE(a.x.is_float(), "x must be float32, bfloat16 or float16");
  const Tensor none{};
  const Projection only{a.packed, a.format, {a.out, a.bias, none, Activation::kNone}};
  return multiply_alike({a.runtime, a.x, &only, 1});
}

Error fused(const Fused& a) {
  return a.run([&](const Tensor& x, const Projection* all, int count) {
    Error error = nullptr;
    for (int first = 0, end = 0; first < count && !error; first = end) {
      while (end < count && all[end].format == all[first].format) ++end;
      error = multiply_alike({a.runtime, x, all + first, end - first});
    }
    return error;
  });
}

Error grouped(const Grouped& a) {
  return a.run(kPanelRows,
               [](const Runtime& runtime, const Tensor& x, const Projection* all, int count) {
                 return multiply_alike({runtime, x, all, count});
               });
}

}  // namespace

KL_EXPORT(forward, Arguments, forward)
KL_EXPORT(fused, Fused, fused)
KL_EXPORT(grouped, Grouped, grouped)

}  // namespace kl::KL_ISA
