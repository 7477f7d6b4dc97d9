// A product with few rows, as dot products with the rows of the weight, which stream past.
//
// A vector holds a run of neighbours along the depth. With very few rows of x the run fills it.
// With more, it holds runs of four from several rows, and the weight's run is repeated across it:
// that leaves less to add up across lanes, and less of x to load for each multiplication.
#include "shared/csrc/matmul/product.h"
#include "shared/csrc/scratch.h"
#include "shared/csrc/simd/transpose.h"

namespace kl::KL_ISA {
namespace {

constexpr int64_t kMostRows = 64;  // that are packed at once
constexpr int64_t kBlock = 16;     // rows of each stream that share one part of x in the cache

template <int kRun>
KL_INLINE Vec repeat_words(const char* from) {
  return kRun == kLanes ? read<Vec>(from) : repeat_four(from);
}

// A Reader turns a cache line into `kWords` words for its Math; `get` gives one run of them.
// Up to `kMostWholeRows` rows of x, runs fill the vector, so that each word is widened only once.
template <class WordMath>
struct Words {
  using Math = WordMath;
  static constexpr int kWords = 16, kMostWholeRows = 1;
  template <int kRun>
  static KL_INLINE Vec get(const char* line, int run) {
    return repeat_words<kRun>(line + 4 * kRun * run);
  }
};
#ifdef KL_BF16_DOT
using Bf16Reader = Words<PairMath>;
#else
struct Bf16Reader {
  using Math = FloatMath;
  static constexpr int kWords = 32, kMostWholeRows = 2;
  template <int kRun>
  static KL_INLINE Vec get(const char* line, int run) {
    const UVec pairs = UVec(repeat_words<kRun>(line + 4 * kRun * (run / 2)));
    return Vec(run % 2 ? pairs & 0xffff0000u : pairs << 16);
  }
};
#endif
struct WidenedF16 {
  using Math = FloatMath;
  static constexpr int kWords = 32, kMostWholeRows = kRegisters == 32 ? 4 : 3;
  template <int kRun>
  static KL_INLINE Vec get(const char* line, int run) {
    typedef uint64_t Runs __attribute__((vector_size(sizeof(HalfBits))));
    const char* from = line + 2 * kRun * run;
    return from_f16(kRun == kLanes ? read<HalfBits>(from)
                                   : HalfBits(Runs{} + read<uint64_t>(from)));
  }
};

// Where to prefetch, from the start of each stream's row, and how far that moves with each line.
struct Ahead {
  int64_t offset, step;
};

template <class Reader, int kRun, int kStreams, int kMostVecs>
class Streams {
  static constexpr int kRowsInVec = kLanes / kRun;
  static constexpr int kRuns = Reader::kWords / kRun;  // in a line
  static constexpr int kPassSums = kStreams * kMostVecs;

 public:
  Streams(const Product& p, Range rows, Scratch& scratch)
      : p_(p),
        rows_(rows),
        row_bytes_(p.depth() * p.x.item_bytes()),
        lines_(ceil_div(row_bytes_, kLineBytes)),
        vecs_(ceil_div(rows.size(), kRowsInVec)),
        passes_(ceil_div(vecs_, kMostVecs)),
        x_(scratch.take<Vec>(lines_ * kRuns * vecs_)),
        row_(scratch.take<char>(lines_ * kLineBytes)),
        sums_(scratch.take<Vec>(kBlock * passes_ * kPassSums)),
        totals_{scratch.take(vecs_ * kRowsInVec * kBlock), kBlock} {}

  // The streams start far apart, so that each runs through memory in address order.
  void run(Range columns) {
    pack_x();
    const int64_t length = ceil_div(columns.size(), kStreams);
    for (int64_t done = 0; done < length; done += kBlock) {
      const int64_t count = lesser(kBlock, length - done);
      multiply_block(columns.begin + done, length, count, columns.end - 1);
      for (int stream = 0; stream < kStreams; ++stream) {
        const Range found = columns.from(columns.begin + stream * length + done, count);
        if (found.empty()) break;
        add_lanes(stream, found.size());
        p_.output.store(rows_, found, totals_);
      }
    }
  }

 private:
  // Each pass takes nearly as many vectors as any other.
  int64_t first_vec(int64_t pass) const { return pass * per_pass_ + lesser(pass, longer_passes_); }

  void pack_x() {
    memset(row_ + (lines_ - 1) * kLineBytes, 0, kLineBytes);
    for (int64_t pass = 0; pass < passes_; ++pass) {
      const int64_t first = first_vec(pass), vecs = first_vec(pass + 1) - first;
      for (int64_t i = 0; i < vecs * kRowsInVec; ++i) {
        copy_row(lesser(rows_.begin + first * kRowsInVec + i, rows_.end - 1));
        float* to = reinterpret_cast<float*>(x_ + first * lines_ * kRuns) + i * kRun;
        const char *line = row_, *end = row_ + lines_ * kLineBytes;
        for (; line != end; line += kLineBytes) {
          KL_UNROLL
          for (int run = 0; run < kRuns; ++run, to += vecs * kLanes) {
            const Vec words = Reader::template get<kRun>(line, run);
            memcpy(to, &words, kRun * sizeof(float));
          }
        }
      }
    }
  }

  void copy_row(int64_t row) {
    const Tensor& x = p_.x;
    if (x.stride[1] == 1) return void(memcpy(row_, x.at(row), row_bytes_));
    with_float_type(x.dtype, [&](auto type) KL_INLINE_LAMBDA {
      using T = decltype(type);
      const T* from = x.at<T>(row);
      for (int64_t k = 0; k < x.size[1]; ++k) {
        write(row_ + k * sizeof(T), read<T>(from + k * x.stride[1]));
      }
    });
  }

  void multiply_block(int64_t first, int64_t gap, int64_t count, int64_t last) {
    const int64_t whole = row_bytes_ / kLineBytes, step = p_.weight.stride[0] * p_.x.item_bytes();
    // While memory sets the pace, whole rows are read in address order. With more rows of x, they
    // go in parts, so that both operands stay in the cache.
    const int64_t most = (passes_ == 1 && kStreams == 4 ? 16384 : 1024) / Reader::kWords;
    const int64_t part = even_length(lines_, most, 1), ahead_step = kLineBytes / passes_;
    for (int64_t line = 0; line < lines_; line += part) {
      const int64_t lines = lesser(part, whole - line), start = line * kLineBytes;
      const bool is_last = line + part >= lines_;
      for (int64_t i = 0; i < count; ++i) {
        const char* rows[kStreams];
        for (int stream = 0; stream < kStreams; ++stream) {
          rows[stream] = p_.weight.data + lesser(first + stream * gap + i, last) * step + start;
        }
        const int64_t next_part = is_last ? step - start : part * kLineBytes - i * step;
        const int64_t next = i + 1 < count ? step : next_part;
        const Ahead ahead{passes_ == 1 && part == lines_ ? kAhead : next, ahead_step};
        multiply_passes(rows, line, lines, ahead, line > 0, i);
        if (!is_last || whole == lines_) continue;
        char ends[kStreams][kLineBytes] = {};
        for (int stream = 0; stream < kStreams; ++stream) {
          memcpy(ends[stream], rows[stream] + lines * kLineBytes, row_bytes_ % kLineBytes);
          rows[stream] = ends[stream];
        }
        multiply_passes(rows, whole, 1, {}, true, i);
      }
    }
  }

  KL_INLINE void multiply_passes(const char* const* rows, int64_t line, int64_t lines, Ahead ahead,
                                 bool adding, int64_t i) {
    for (int64_t pass = 0; pass < passes_; ++pass, ahead.offset += lines * ahead.step) {
      const int64_t first = first_vec(pass), vecs = first_vec(pass + 1) - first;
      const Vec* x = x_ + (first * lines_ + line * vecs) * kRuns;
      Vec* sums = sums_ + (i * passes_ + pass) * kPassSums;
      const auto tile = vecs == 1   ? multiply_tile<1>
                        : vecs == 2 ? multiply_tile<lesser(2, kMostVecs)>
                        : vecs == 3 ? multiply_tile<lesser(3, kMostVecs)>
                                    : multiply_tile<kMostVecs>;
      tile(x, rows, lines, ahead, adding, sums);
    }
  }

  template <int kVecs>
  static void multiply_tile(const Vec* x, const char* const* starts, int64_t lines, Ahead ahead,
                            bool adding, Vec* to) {
    const char* rows[kStreams];
    KL_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) rows[stream] = starts[stream];
    Vec sums[kStreams][kVecs] = {};
    for (int64_t at = 0; at < lines * kLineBytes; at += kLineBytes, ahead.offset += ahead.step) {
      KL_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        Vec inputs[kVecs];
        KL_UNROLL
        for (int v = 0; v < kVecs; ++v) inputs[v] = *x++, pin(inputs[v]);
        KL_UNROLL
        for (int stream = 0; stream < kStreams; ++stream) {
          if (stream % kRuns == run) prefetch(rows[stream], ahead.offset);
          Vec weights = Reader::template get<kRun>(rows[stream] + at, run);
          pin(weights);
          KL_UNROLL
          for (int v = 0; v < kVecs; ++v) {
            sums[stream][v] = Reader::Math::multiply_add(inputs[v], weights, sums[stream][v]);
            settle(sums[stream][v]);
          }
        }
        if (kVecs > 2) asm volatile("" ::: "memory");  // no register is free to keep a loaded pair
      }
    }
    KL_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      KL_UNROLL
      for (int v = 0; v < kVecs; ++v) {
        Vec& total = to[stream * kMostVecs + v];
        total = adding ? total + sums[stream][v] : sums[stream][v];
      }
    }
  }

  void add_lanes(int stream, int64_t count) {
    const int64_t step = passes_ * kPassSums;
    for (int64_t pass = 0, vec = 0; pass < passes_; ++pass) {
      const Vec* sums = sums_ + pass * kPassSums + stream * kMostVecs;
      for (const int64_t end = first_vec(pass + 1); vec < end; ++vec, ++sums) {
        for (int64_t i = 0; i < count; i += kRun) {
          Vec parts[kRun];
          KL_UNROLL
          for (int j = 0; j < kRun; ++j) parts[j] = sums[lesser(i + j, count - 1) * step];
          const Vec totals = sum_each<kRun>(parts);
          KL_UNROLL
          for (int row = 0; row < kRowsInVec; ++row) {
            memcpy(totals_.row(vec * kRowsInVec + row) + i,
                   reinterpret_cast<const float*>(&totals) + row * kRun, kRun * sizeof(float));
          }
        }
      }
    }
  }

  const Product& p_;
  const Range rows_;
  const int64_t row_bytes_, lines_, vecs_, passes_;
  const int64_t per_pass_ = vecs_ / passes_, longer_passes_ = vecs_ % passes_;
  Vec* x_;  // by pass, line, run and vector
  char* row_;
  Vec* sums_;  // by row of the block, pass, stream and vector
  Matrix totals_;
};

template <class Method>
Error run_tasks(const Product& p) {
  const int64_t height = even_length(p.rows(), kMostRows, 1), bands = ceil_div(p.rows(), height);
  // Each task packs x again, so there are more tasks than threads only for a wide weight.
  const int64_t each =
      p.threads() == 1 ? 1 : lesser<int64_t>(p.columns() / (1024 * p.threads()) + 1, 16);
  const int64_t width = round_up(ceil_div(p.columns(), ceil_div(each * p.threads(), bands)), 16);
  const int64_t parts = ceil_div(p.columns(), width);
  Scratch needed;
  Method(p, {0, height}, needed);
  return parallel_tasks(p.runtime, bands * parts, p.work(), needed.bytes(),
                        [&](int64_t task, char* memory) {
                          Scratch scratch(memory);
                          Method(p, Range{0, p.rows()}.from(task / parts * height, height), scratch)
                              .run(Range{0, p.columns()}.from(task % parts * width, width));
                        });
}

template <class Reader>
Error read_with(const Product& p) {
  constexpr int kFew = Reader::kMostWholeRows;
  if (p.rows() <= kFew) return run_tasks<Streams<Reader, kLanes, 4, kFew>>(p);
  // Four streams get the most from memory, and six from the registers.
  if constexpr (kRegisters == 32) {
    if (p.rows() > kLanes / 2) return run_tasks<Streams<Reader, 4, 6, 4>>(p);
  }
  return run_tasks<Streams<Reader, 4, 4, kRegisters == 32 ? 2 : 3>>(p);
}

}  // namespace

Error multiply_by_rows(const Product& p) {
  if (p.x.dtype == Dtype::kF16) return read_with<WidenedF16>(p);
  if (p.x.dtype == Dtype::kF32) return read_with<Words<FloatMath>>(p);
  return read_with<Bf16Reader>(p);
}

}  // namespace kl::KL_ISA
