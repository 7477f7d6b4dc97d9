// What `grouped_linear` does around its products, whichever kind of weight they read: each thread
// takes whole products, so that all the experts share one parallel part.
#pragma once

#include "shared/csrc/matmul/fused.h"
#include "shared/csrc/pages.h"

namespace kl::KL_ISA {

struct Grouped {
  // `weight` is (experts, outputs, inputs), or the panels of all experts in turn. If `gated`, the
  // second half of an expert's outputs multiplies the first.
  KL_FIELDS(Tensor x, weight, offsets, bias; int64_t format, activation, gated; Tensor out;)

  // Calls `multiply(runtime, x, projections, count)`. `panel_rows` is 0 for float weights.
  template <class Multiply>
  Error run(int64_t panel_rows, Multiply multiply) const {
    if (Error error = check(panel_rows)) return error;
    if (!out.count()) return nullptr;
    const int64_t rows = offsets.index(experts()), columns = out.size[1];
    memset(out.at(rows), 0, (x.size[0] - rows) * columns * out.item_bytes());
    if (!rows) return nullptr;
    const Buffer memory((experts() + rows / kBandRows) * sizeof(Band));
    KL_REQUIRE(memory, kOutOfMemory);
    Band* const bands = memory.get<Band>();
    const int64_t count = list_bands(bands);
    // The order of a float product's sums follows its shape, which the threads must not decide.
    const int64_t wanted = kTasksEach * runtime.threads;
    const int64_t width = panel_rows && runtime.threads > 1
                              ? round_up(ceil_div(columns, ceil_div(wanted, count)), panel_rows)
                              : columns;
    const int64_t parts = ceil_div(columns, width);
    auto run_task = [&](const Runtime& threads, int64_t task) {
      return multiply_part(threads, bands[task / parts],
                           Range{0, columns}.from(task % parts * width, width), panel_rows,
                           multiply);
    };

    prefer_huge_pages(out);
    // A task that would keep the other threads waiting is shared by all of them.
    int64_t first = 0, left = (rows + kRowsForReading * count) * parts;
    for (; first < count * parts; ++first) {
      const int64_t cost = bands[first / parts].rows.size() + kRowsForReading;
      if (2 * cost * runtime.threads <= left) break;
      if (Error error = run_task(runtime, first)) return error;
      left -= cost;
    }
    const Runtime alone{nullptr, nullptr, 1};
    const double work = double(left) * outputs() / parts * x.size[1] / 4;
    Error failure = nullptr;
    const Error error =
        parallel_tasks(runtime, count * parts - first, work, 0, [&](int64_t task, char*) {
          if (Error found = run_task(alone, first + task))
            __atomic_store_n(&failure, found, __ATOMIC_RELAXED);
        });
    return error ? error : failure;
  }

 private:
  static constexpr int64_t kBandRows = 384;
  static constexpr int64_t kRowsForReading = 4;  // that cost as much as reading their weight
  static constexpr int64_t kTasksEach = 4;       // for a thread, at least

  struct Band {
    int64_t expert;
    Range rows;
  };

  int64_t experts() const { return offsets.size[0] - 1; }
  int halves() const { return gated ? 2 : 1; }
  int64_t outputs() const { return halves() * out.size[1]; }

  Error check(int64_t panel_rows) const {
    KL_REQUIRE(x.is_float() && x.dims == 2, "x must be a float32, bfloat16 or float16 matrix");
    KL_REQUIRE(offsets.is_index() && offsets.dims == 1 && experts() > 0,
               "offsets must be (experts + 1,) integers");
    KL_REQUIRE(out.dtype == x.dtype && out.has_shape({x.size[0], out.size[1]}) &&
                   out.is_contiguous(),
               "the output does not match x");
    const bool fits = panel_rows ? weight.dims == 3 && out.size[1] % panel_rows == 0 &&
                                       weight.size[0] == outputs() / panel_rows * experts()
                                 : weight.has_shape({experts(), outputs(), x.size[1]});
    KL_REQUIRE(fits, "weight must have a matrix for each expert, with the last size of x");
    KL_REQUIRE(!bias || bias.has_shape({experts(), outputs()}), "bias must be (experts, outputs)");
    bool rises = offsets.index(0) == 0 && offsets.index(experts()) <= x.size[0];
    for (int64_t i = 0; i < experts(); ++i) rises &= offsets.index(i) <= offsets.index(i + 1);
    KL_REQUIRE(rises, "offsets must rise from 0 to at most the number of rows of x");
    return nullptr;
  }

  // The longest come first, so that the threads end together.
  int64_t list_bands(Band* bands) const {
    int64_t count = 0;
    for (int64_t expert = 0; expert < experts(); ++expert) {
      const Range rows{offsets.index(expert), offsets.index(expert + 1)};
      const int64_t height = rows.empty() ? 0 : even_length(rows.size(), kBandRows, 1);
      for (int64_t row = rows.begin; row < rows.end; row += height)
        bands[count++] = {expert, rows.from(row, height)};
    }
    qsort(bands, count, sizeof(Band), [](const void* a, const void* b) {
      return int(read<Band>(b).rows.size() - read<Band>(a).rows.size());
    });
    return count;
  }

  template <class Multiply>
  Error multiply_part(const Runtime& threads, Band band, Range columns, int64_t panel_rows,
                      Multiply multiply) const {
    const Tensor none{}, rows = cut(x, 0, band.rows), to = cut(cut(out, 0, band.rows), 1, columns);
    Tensor weights[2] = {}, biases[2] = {};
    for (int half = 0; half < halves(); ++half) {
      const Range own{half * out.size[1] + columns.begin, half * out.size[1] + columns.end};
      const int64_t start = band.expert * outputs();
      weights[half] = panel_rows ? cut(weight, 0,
                                       {(start + own.begin) / panel_rows,
                                        (start + own.end) / panel_rows})
                                 : cut(item(weight, band.expert), 0, own);
      if (bias) biases[half] = cut(item(bias, band.expert), 0, own);
    }
    const Projection all[] = {{weights[0], format, {to, biases[0], none, Activation(activation)}},
                              {weights[1], format, {to, biases[1], to, {}, true}}};
    return multiply(threads, rows, all, halves());
  }

  static Tensor cut(Tensor whole, int dim, Range part) {
    whole.data = dim ? whole.at(0, part.begin) : whole.at(part.begin);
    whole.size[dim] = part.size();
    return whole;
  }

  static Tensor item(const Tensor& t, int64_t i) {
    return {t.at(i), t.dtype, t.dims - 1, {t.size[1], t.size[2]}, {t.stride[1], t.stride[2]}};
  }
};

}  // namespace kl::KL_ISA
