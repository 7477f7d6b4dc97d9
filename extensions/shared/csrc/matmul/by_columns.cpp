// A product with few rows and a transposed weight: each of its rows in memory is added, scaled, to
// the sums. Threads share out slabs of the depth, so that each reads memory in address order.
#include "shared/csrc/matmul/product.h"
#include "shared/csrc/scratch.h"

namespace kl::KL_ISA {
namespace {

constexpr int kStreams = 4;
constexpr int kPassRows = kRegisters == 32 ? 4 : 2;
constexpr int64_t kSumFloats = 65536;  // that stay in the second cache

// `factors` has kStreams values for each row of x.
template <class T, int kRows>
void add_streams(const float* factors, const T* const* starts, int64_t columns, int64_t ahead,
                 Matrix sums) {
  const T* from[kStreams];
  Vec scales[kRows][kStreams];
  KL_UNROLL
  for (int stream = 0; stream < kStreams; ++stream) {
    from[stream] = starts[stream];
    KL_UNROLL
    for (int row = 0; row < kRows; ++row)
      scales[row][stream] = splat(factors[row * kStreams + stream]);
  }
  for_each_vec(columns, [&](int64_t j, int lanes) KL_INLINE_LAMBDA {
    Vec weights[kStreams];
    KL_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      if (ahead) prefetch(from[stream] + j, ahead);
      weights[stream] = load(from[stream] + j, lanes);
    }
    KL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Vec sum = load(sums.row(row) + j);
      KL_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) {
        sum = fma(scales[row][stream], weights[stream], sum);
      }
      store(sums.row(row) + j, sum);
    }
  });
}

template <class T>
void multiply_slab(const Product& p, Range depth, Range columns, Matrix sums) {
  static T zeros[kSumFloats];  // for a stream that has ended; as a constant it would swell the file
  for (int64_t row = 0; row < p.rows(); ++row) {
    memset(sums.row(row), 0, round_up(columns.size(), kLanes) * sizeof(float));
  }
  const int64_t length = ceil_div(depth.size(), kStreams), step = p.weight.stride[1];
  const int64_t ahead = step == columns.size() ? kAhead : step * sizeof(T);
  for (int64_t i = 0; i < length; ++i) {
    const T* from[kStreams];
    for (int stream = 0; stream < kStreams; ++stream) {
      const int64_t k = depth.begin + stream * length + i;
      from[stream] = k < depth.end ? p.weight.values<T>() + k * step + columns.begin : zeros;
    }
    for (int64_t first = 0; first < p.rows(); first += kPassRows) {
      const int64_t rows = lesser<int64_t>(kPassRows, p.rows() - first);
      float factors[kPassRows * kStreams];
      for (int64_t row = 0; row < rows; ++row) {
        const T* x = p.x.values<T>() + (first + row) * p.x.stride[0];
        for (int stream = 0; stream < kStreams; ++stream) {
          const int64_t k = depth.begin + stream * length + i;
          factors[row * kStreams + stream] = k < depth.end ? load_one(x + k * p.x.stride[1]) : 0;
        }
      }
      const auto add = rows == 1   ? add_streams<T, 1>
                       : rows == 2 ? add_streams<T, 2>
                       : rows == 3 ? add_streams<T, lesser(3, kPassRows)>
                                   : add_streams<T, kPassRows>;
      add(factors, from, columns.size(), first ? 0 : ahead, sums.from(first));
    }
  }
}

}  // namespace

Error multiply_by_columns(const Product& p) {
  const Range depth{0, p.depth()}, columns{0, p.columns()}, rows{0, p.rows()};
  // The sums of all slabs take a small fraction of the weight's memory.
  const int64_t slab = even_length(p.depth(), 128 * p.rows(), kStreams),
                slabs = ceil_div(p.depth(), slab);
  const int64_t share = slabs >= 4 * p.threads() || slabs % p.threads() == 0
                            ? p.columns()
                            : ceil_div(p.columns(), p.threads());
  const int64_t width = even_length(p.columns(), lesser(share, kSumFloats / p.rows()), kLanes);
  const int64_t parts = ceil_div(p.columns(), width), stride = padded_stride(width);
  const int64_t task_floats = p.rows() * stride;
  const Buffer memory(parts * slabs * task_floats * sizeof(float));
  if (!memory) return kOutOfMemory;
  auto sums_of = [&](int64_t task) {
    return Matrix{memory.get<float>() + task * task_floats, stride};
  };

  const Error error =
      parallel_tasks(p.runtime, parts * slabs, p.work(), 0, [&](int64_t task, char*) {
        with_float_type(p.x.dtype, [&](auto type) {
          multiply_slab<decltype(type)>(p, depth.from(task % slabs * slab, slab),
                                        columns.from(task / slabs * width, width), sums_of(task));
        });
      });
  if (error) return error;
  return parallel_tasks(p.runtime, parts, 2.0 * parts * slabs * task_floats, 0,
                        [&](int64_t part, char*) {
                          const Range found = columns.from(part * width, width);
                          const Matrix total = sums_of(part * slabs);
                          for (int64_t i = 1; i < slabs; ++i) {
                            for (int64_t row = 0; row < p.rows(); ++row) {
                              const Vec* more = sums_of(part * slabs + i).vecs(row);
                              for (int64_t v = 0; v * kLanes < found.size(); ++v)
                                total.vecs(row)[v] += more[v];
                            }
                          }
                          p.output.store(rows, found, total);
                        });
}

}  // namespace kl::KL_ISA
