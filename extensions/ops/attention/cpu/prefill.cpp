// Forward for many queries. A task takes a chunk of panels through the keys, block by block, with
// an online softmax. It packs each block of K and V once, so its memory does not grow with length.
#include "shared/csrc/simd/denormals.h"
#include "shared/csrc/threading.h"
#include "ops/attention/cpu/chunk.h"
#include "ops/attention/cpu/panel.h"
#include "shared/csrc/scratch.h"

namespace kl::KL_ISA {
namespace {

// A panel's scores for one block stay in the first-level cache.
constexpr int64_t kKeyBlock = kWidth <= 16 ? 192 : 96;
// A chunk's queries and outputs stay in the second.
constexpr int64_t kChunkFloats = 64 * 1024;

template <class Math>
struct ForwardPanel : Panel<Math> {
  Vec largest[kTileVecs], sum[kTileVecs];
  float* output;  // transposed, not yet divided by the sum
  Visit current;
};

template <class Math>
class ForwardTask {
 public:
  ForwardTask(const Problem& p, int64_t panels, Scratch& scratch)
      : p_(p),
        block_length_(p.dim() + p.value_dim() > 256 ? round_up(kKeyBlock / 2, Math::kRowUnit)
                                                    : kKeyBlock),
        panels_(scratch.take<ForwardPanel<Math>>(panels)),
        columns_(scratch.take(panels * panel_floats())),
        scores_(scratch.take<Vec>(kKeyBlock * kTileVecs)),
        prefetcher_(scratch.take<char*>(2 * (panels * kWidth + kKeyBlock)), p) {
    const int64_t key_stride = padded_stride(ceil_div(p.dim(), Math::kDepth));
    const int64_t value_stride = padded_stride(block_length_ / Math::kDepth);
    keys_ = {scratch.take(block_length_ * key_stride), key_stride};
    values_ = {scratch.take(round_up(p.value_dim(), kLanes) * value_stride), value_stride};
  }

  // `next`, if any, is the chunk that this thread will run next.
  void run(const Chunk& chunk, const Chunk* next) {
    const Sequence& sequence = chunk.sequence;
    const int64_t count = chunk.panels();
    for (int64_t i = 0; i < count; ++i) {
      start(panels_[i], sequence, chunk.kv_head, chunk.panel(i), columns_ + i * panel_floats());
    }
    for (Range block = chunk.block<Math>(block_length_), after; !block.empty(); block = after) {
      after = chunk.block<Math>(block_length_, block);
      int64_t tiles = 0;
      for (int64_t i = 0; i < count; ++i) {
        const Range keys = (panels_[i].current = panels_[i].visit(block)).keys;
        if (!keys.empty()) tiles += ceil_div(keys.size(), kTileRows) + p_.value_dim() / kTileRows;
      }
      if (tiles == 0) continue;
      pack(sequence, chunk.kv_head, block);
      look_ahead(chunk, after, next);
      prefetcher_.spread_over(tiles);
      for (int64_t i = 0; i < count; ++i) {
        const Visit visit = panels_[i].current;
        if (!visit.keys.empty()) attend(panels_[i], visit, visit.keys.begin - block.begin);
      }
    }
    for (int64_t i = 0; i < count; ++i) finish(panels_[i], sequence);
  }

 private:
  int64_t panel_floats() const { return columns_size(p_.dim()) + columns_size(p_.value_dim()); }

  void start(ForwardPanel<Math>& panel, const Sequence& sequence, int64_t kv_head, Range rows,
             float* memory) {
    panel.start(sequence, kv_head, rows, memory);
    panel.output = memory + columns_size(p_.dim());
    memset(panel.output, 0, columns_size(p_.value_dim()) * sizeof(float));
    for (int v = 0; v < panel.vecs; ++v) {
      panel.largest[v] = splat(kLowest), panel.sum[v] = Vec{};
      if (!p_.sinks) continue;
      Vec sink{};
      for (int i = 0; i < kLanes; ++i) sink[i] = sequence.sink(panel.row[v * kLanes + i]);
      panel.largest[v] = max(splat(kLowest), sink);
      panel.sum[v] = exp_bounded(sink - panel.largest[v]);
    }
  }

  void pack(const Sequence& sequence, int64_t kv_head, Range block) {
    char* rows[kKeyBlock];
    sequence.key_rows(p_.k, kv_head, block, rows);
    pack_along<Math>(Rows(rows, block.size(), p_.k), keys_);
    sequence.key_rows(p_.v, kv_head, block, rows);
    pack_columns<Math, Sum::kAcross>(Rows(rows, block.size(), p_.v), values_);
  }

  void look_ahead(const Chunk& chunk, Range next_block, const Chunk* next) {
    prefetcher_.clear();
    if (!next_block.empty()) return chunk.prefetch_keys(prefetcher_, next_block);
    prefetcher_.add_queries(chunk.sequence, p_.out, chunk.kv_head, chunk.rows);
    if (!next) return;
    prefetcher_.add_queries(next->sequence, p_.q, next->kv_head, next->rows);
    next->prefetch_keys(prefetcher_, next->block<Math>(block_length_));
  }

  void attend(ForwardPanel<Math>& panel, Visit visit, int64_t skipped) {
    const int64_t count = visit.keys.size(), depth = ceil_div(count, Math::kDepth);
    panel.compute_scores(visit, keys_.from(skipped), scores_, prefetcher_);
    Vec rescale[kTileVecs];
    for (int v = 0; v < panel.vecs; ++v) {
      Vec* scores = scores_ + v;
      const Vec largest = column_max(scores, count, panel.largest[v]);
      Vec sum;
      if (p_.dropout_p) {
        sum = exponentiate(scores, count, largest,
                           [dropout = panel.dropout(v), first = visit.keys.begin](Vec x, int64_t j)
                               KL_INLINE_LAMBDA { return dropout.apply(x, first + j); });
      } else {
        sum =
            exponentiate(scores, count, largest, [](Vec x, int64_t) KL_INLINE_LAMBDA { return x; });
      }
      rescale[v] = exp_bounded(panel.largest[v] - largest);
      panel.sum[v] = fma(panel.sum[v], rescale[v], sum);
      panel.largest[v] = largest;
    }
    multiply<Math>(values_.from(0, skipped / Math::kDepth),
                   {reinterpret_cast<float*>(scores_), kWidth}, {panel.output, kWidth},
                   p_.value_dim(), panel.vecs, depth, RescaleAndAdd{rescale}, prefetcher_);
  }

  static KL_INLINE Vec column_max(const Vec* scores, int64_t count, Vec start) {
    Vec most[4] = {start, start, start, start};
    int64_t j = 0;
    for (; j + 4 <= count; j += 4) {
      KL_UNROLL
      for (int i = 0; i < 4; ++i) most[i] = max(most[i], scores[(j + i) * kTileVecs]);
    }
    for (; j < count; ++j) most[0] = max(most[0], scores[j * kTileVecs]);
    return max(max(most[0], most[1]), max(most[2], most[3]));
  }

  // Replaces a column of scores by words of weights, and returns their sum before dropout.
  template <class Drop>
  static __attribute__((noinline)) Vec exponentiate(Vec* scores, int64_t count, Vec largest,
                                                    Drop drop) {
    for (int64_t j = count; j % kBatch; ++j) scores[j * kTileVecs] = splat(-kInfinity);
    Vec sum{};
    for (int64_t j = 0; j < count; j += kBatch) {
      Vec weights[kBatch];
      KL_UNROLL
      for (int i = 0; i < kBatch; ++i) weights[i] = scores[(j + i) * kTileVecs] - largest;
      Math::exponentiate(weights);
      KL_UNROLL
      for (int i = 0; i < kBatch; i += 2) sum += weights[i] + weights[i + 1];
      KL_UNROLL
      for (int i = 0; i < kBatch; ++i) weights[i] = drop(weights[i], j + i);
      KL_UNROLL
      for (int i = 0; i < kBatch; i += Math::kDepth) {
        scores[(j + i) / Math::kDepth * kTileVecs] = Math::across(weights + i);
      }
    }
    return sum;
  }

  void finish(const ForwardPanel<Math>& panel, const Sequence& sequence) {
    Vec inverses[kTileVecs], factors[kTileVecs];
    for (int v = 0; v < panel.vecs; ++v) {
      inverses[v] = panel.sum[v] == 0 ? Vec{} : 1.f / panel.sum[v];
      factors[v] = inverses[v] * p_.keep_scale();
    }
    char* addresses[kWidth];
    unpack_columns(panel.output, factors, panel.rows_of(p_.out, addresses));
    for (int i = 0; i < panel.rows && (p_.lse || p_.saved); ++i) {
      const int v = i / kLanes, lane = i % kLanes;
      const float largest = panel.largest[v][lane];
      if (p_.lse) {
        write(sequence.at_head_first(p_.lse, panel.row[i]),
              log_sum_exp(largest, panel.sum[v][lane]));
      }
      if (p_.saved) {
        write(sequence.at(p_.saved, panel.row[i]), largest);
        write(sequence.at(p_.saved, panel.row[i]) + sizeof(float), float(inverses[v][lane]));
      }
    }
    if (p_.saved && p_.q.dtype != Dtype::kF32) {
      unpack_columns(panel.output, factors, panel.rows_of(p_.unrounded_out(), addresses));
    }
  }

  const Problem& p_;
  int64_t block_length_;
  ForwardPanel<Math>* panels_;
  float* columns_;
  Vec* scores_;
  Prefetcher prefetcher_;
  Matrix keys_, values_;
};

// Large chunks pack K and V less often; small ones share the work more evenly.
int64_t panels_per_chunk(const Problem& p, int64_t panels) {
  const int64_t units = p.sequences() * p.kv_heads(), threads = p.runtime.threads;
  const int64_t most = greater<int64_t>(kChunkFloats / (p.dim() + p.value_dim()), 256) / kWidth;
  int64_t chunks = ceil_div(panels, most);
  if (threads > 1) {
    const int64_t balanced = lesser(ceil_div(8 * threads, units), panels * kWidth / 128);
    chunks = greater(greater(chunks, balanced), ceil_div(threads, units));
  }
  return ceil_div(panels, chunks);
}

}  // namespace

Error prefill(const Problem& p, const Extent& extent) {
  const int64_t panels = ceil_div(extent.queries * p.group(), kWidth);
  const int64_t chunk_panels = panels_per_chunk(p, panels), chunks = ceil_div(panels, chunk_panels);
  const int64_t tasks = p.sequences() * p.kv_heads() * chunks;
  // A thread claims a run of tasks, so that it knows what to prefetch.
  const int64_t threads = p.runtime.threads;
  const int64_t run = threads == 1 ? tasks : greater<int64_t>(1, tasks / (16 * threads));
  auto chunk_of = [&](int64_t task) {  // under causality, a unit's last chunk is its longest
    return Chunk(p, task / chunks, chunks - 1 - task % chunks, chunk_panels);
  };
  return with_matrix_math(p.q.dtype, [&](auto math) {
    using Math = decltype(math);
    using Task = ForwardTask<Math>;
    Scratch needed;
    Task(p, chunk_panels, needed);
    return parallel_tasks(
        p.runtime, ceil_div(tasks, run), extent.work, needed.bytes(),
        [&](int64_t index, char* memory) {
          const FlushDenormals flush;
          [[maybe_unused]] const typename Math::Scope scope;
          Scratch scratch(memory);
          Task worker(p, chunk_panels, scratch);
          for (int64_t task = index * run, end = lesser(task + run, tasks); task < end; ++task) {
            const Chunk chunk = chunk_of(task), next = chunk_of(lesser(task + 1, end - 1));
            if (!chunk.rows.empty()) worker.run(chunk, task + 1 < end ? &next : nullptr);
          }
        });
  });
}

}  // namespace kl::KL_ISA
