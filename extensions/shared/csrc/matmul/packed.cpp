// A product with many rows. A band of x stays in the cache, while small pieces of the weight are
// fetched ahead, packed just in time, and multiplied with the whole band.
#include "shared/csrc/matmul/pack.h"
#include "shared/csrc/scratch.h"

namespace kl::KL_ISA {
namespace {

constexpr int64_t kStrip = 48;  // rows: a multiple of both a tile's and a vector's

struct Piece {
  Range rows, columns, depth;
};

// The sizes of the blocks. Only `run` bears on the order of the sums.
struct Plan {
  static constexpr int64_t kRunWords = 128;  // so that a piece of the weight fits the first cache
  static constexpr int64_t kBandRows = 384, kBlockFloats = 128 << 10;  // x and the sums, the second

  int64_t run, runs;  // the words that a tile adds up at once, and how many such are in a block
  int64_t depth, height, width;
  bool packs_x;

  Plan(const Product& p, int word_depth, int64_t rows, int64_t columns) {
    const int64_t words = ceil_div(p.depth(), word_depth);
    run = even_length(words, kRunWords, kLanes);
    height = even_length(rows, kBandRows, kStrip);
    runs = even_length(ceil_div(words, run), kBlockFloats / (height * run), 1);
    // With few rows, memory sets the pace, and a transposed weight is best read right across.
    if (p.weight.stride[1] != 1 && rows <= 64) runs = 1;
    depth = runs * run * word_depth;
    width = depth < p.depth() ? even_length(columns, kBlockFloats / height, kWidth) : columns;
    packs_x = p.x.item_bytes() * word_depth != 4 || p.x.stride[1] != 1 ||
              (p.depth() | p.x.stride[0]) % word_depth || reinterpret_cast<uintptr_t>(p.x.data) % 4;
  }
};

struct Prefetchers {
  BlockPrefetcher weight, other;
  KL_INLINE void step() { weight.step(), other.step(); }
};

template <class Math>
class Region {
 public:
  Region(const Product& p, const Plan& plan, Scratch& scratch)
      : p_(p),
        plan_(plan),
        keeps_sums_(plan.depth < p.depth()),
        run_depth_(plan.run * Math::kDepth),
        x_(scratch.take(plan.packs_x ? plan.height * plan.run * plan.runs : 0)),
        weight_(scratch.take(plan.run * kWidth)),
        sums_(scratch.take(plan.height * (keeps_sums_ ? plan.width : kWidth))) {}

  void run(Range rows, Range columns) {
    const Range depth{0, p_.depth()};
    for (int64_t row = rows.begin; row < rows.end; row += plan_.height) {
      for (int64_t column = columns.begin; column < columns.end; column += plan_.width) {
        for (int64_t k = 0; k < depth.end; k += plan_.depth) {
          multiply_block({rows.from(row, plan_.height), columns.from(column, plan_.width),
                          depth.from(k, plan_.depth)});
        }
      }
    }
  }

 private:
  void multiply_block(const Piece& block) {
    const int64_t tiles = ceil_div(block.rows.size(), kTileRows);
    for (int64_t j = block.columns.begin; j < block.columns.end; j += kWidth) {
      const Range columns = block.columns.from(j, kWidth);
      // With several blocks along the depth, each sum is kept until the last.
      const Matrix sums{sums_ + keeps_sums_ * (j - block.columns.begin) * plan_.height, kWidth};
      for (int64_t k = block.depth.begin, run = 0; k < block.depth.end; k += run_depth_, ++run) {
        const Piece piece{block.rows, columns, block.depth.from(k, run_depth_)};
        const bool is_first = j == block.columns.begin,
                   is_last = piece.depth.end == block.depth.end;
        const Range next_depth =
            block.depth.from(is_last ? block.depth.begin : piece.depth.end, run_depth_);
        const Range next_columns = is_last ? block.columns.from(columns.end, kWidth) : columns;
        Prefetchers prefetchers;
        prefetchers.weight.start(Block(p_.weight, next_columns, next_depth), tiles);
        if (piece.depth.end == p_.depth()) {
          prefetchers.other.start(Block(p_.output.out, block.rows, columns), tiles);
        } else if (is_first && !is_last) {
          prefetchers.other.start(Block(p_.x, block.rows, next_depth), tiles);
        }
        const Matrix x = x_words(piece, run, is_first);
        pack(Block(p_.weight, columns, piece.depth), {weight_, kWidth}, false);
        // Finished sums are stored a strip at a time, while they are in the first cache.
        const bool finishes = piece.depth.end == p_.depth();
        const int64_t strip = finishes ? kStrip : plan_.height;
        for (int64_t i = 0; i < block.rows.size(); i += strip) {
          const Range rows = block.rows.from(block.rows.begin + i, strip);
          const Matrix found = k || !finishes ? sums.from(i) : sums;
          auto with = [&](auto finish) KL_INLINE_LAMBDA {
            multiply<Math>(x.from(i), {weight_, kWidth}, found, rows.size(),
                           ceil_div(columns.size(), kLanes),
                           ceil_div(piece.depth.size(), Math::kDepth), finish, prefetchers);
          };
          k ? with(Add{}) : with(Assign{});
          if (finishes) p_.output.store(rows, columns, found);
        }
      }
    }
  }

  Matrix x_words(const Piece& piece, int64_t run, bool is_first) const {
    if (!plan_.packs_x) {
      return {p_.x.at<float>(piece.rows.begin, piece.depth.begin), p_.x.stride[0] / Math::kDepth};
    }
    const Matrix words{x_ + run * plan_.height * plan_.run, plan_.run};
    if (is_first) pack(Block(p_.x, piece.rows, piece.depth), words, true);
    return words;
  }

  void pack(const Block& block, Matrix to, bool along_depth) const {
    if constexpr (Math::kDepth > 1) return KL_ISA::pack<Math, Bf16>(block, to, along_depth);
    with_float_type(p_.x.dtype, [&](auto type) {
      KL_ISA::pack<FloatMath, decltype(type)>(block, to, along_depth);
    });
  }

  const Product& p_;
  const Plan& plan_;
  const bool keeps_sums_;
  const int64_t run_depth_;
  float *const x_, *const weight_, *const sums_;
};

struct Grid {
  int64_t height, width;
};

// Regions of the output for this many tasks, such that the slowest, with its packing, ends soonest.
Grid grid_for(const Product& p, int64_t tasks) {
  Grid best{};
  double least = kInfinity;
  for (int64_t across = 1; across <= tasks; ++across) {
    const Grid grid{ceil_div(p.rows(), tasks / across),
                    round_up(ceil_div(p.columns(), across), kLanes)};
    const double cost = double(grid.height + 16) * (round_up(grid.width, 2 * kLanes) + 16);
    if (cost < least) least = cost, best = grid;
  }
  return best;
}

}  // namespace

Error multiply_packed(const Product& p) {
  // Spare tasks make up for a slow core, where each is large enough to hide its packing.
  const bool is_large = p.threads() > 1 && p.rows() * p.columns() >= p.threads() << 17;
  const Grid grid = grid_for(p, p.threads() * (is_large ? 4 : 1));
  const int64_t across = ceil_div(p.columns(), grid.width);
  return with_math(p.x.dtype, [&](auto math) {
    using Math = decltype(math);
    const Plan plan(p, Math::kDepth, grid.height, grid.width);
    Scratch needed;
    Region<Math>(p, plan, needed);
    auto run_region = [&](int64_t task, char* memory) {
      Scratch scratch(memory);
      Region<Math>(p, plan, scratch)
          .run(Range{0, p.rows()}.from(task / across * grid.height, grid.height),
               Range{0, p.columns()}.from(task % across * grid.width, grid.width));
    };
    const int64_t tasks = across * ceil_div(p.rows(), grid.height);
    return parallel_tasks(p.runtime, tasks, p.work(), needed.bytes(), run_region);
  });
}

}  // namespace kl::KL_ISA
