// Backward. A task takes a chunk of panels through the keys, recomputing the weights from what
// forward saved. It owns its rows of dq, and takes its turn to add to dk, dv and the mask's gradient.
#include "csrc/simd/denormals.h"
#include "csrc/threading.h"
#include "flash_attention/csrc/chunk.h"
#include "flash_attention/csrc/panel.h"
#include "flash_attention/csrc/scratch.h"
#include "flash_attention/csrc/turns.h"

namespace kl::KL_ISA {
namespace {

constexpr int64_t kKeyBlock = 96;

struct Gradients {
  Tensor out, lse;  // given; lse is optional
  Tensor q;
  Tensor k, v;   // float32, zeroed
  Tensor mask;   // optional, zeroed; float64 where many scores share an element
  Tensor sinks;  // optional: each row's share, as (B, H, Sq)
};

struct Arguments {  // the tensors come first, so the problem's scalars end the struct
  Runtime runtime;
  Gradients grad;
  char rest_of_problem[sizeof(Problem) - sizeof(Runtime)];
};

template <class Math>
struct BackwardPanel : Panel<Math> {
  Vec largest[kTileVecs], inverse_sum[kTileVecs];
  Vec delta[kTileVecs];  // the mean of the weights' gradients, under the weights
  float *grad_out_columns, *grad_q_columns;
  Matrix q_rows, grad_out_rows;
};

template <class Math>
class BackwardTask {
  static constexpr int kDepth = Math::kDepth;

 public:
  BackwardTask(const Problem& p, const Gradients& grad, int64_t panels, Scratch& scratch)
      : p_(p), grad_(grad), panels_(scratch.take<BackwardPanel<Math>>(panels)),
        prefetcher_(scratch.take<char*>(4 * kKeyBlock), p) {
    auto rows_of = [&](int64_t length) {
      return Matrix{scratch.take(kKeyBlock * padded_stride(length)), padded_stride(length)};
    };
    keys_along_ = rows_of(ceil_div(p.dim(), kDepth));
    values_along_ = rows_of(ceil_div(p.value_dim(), kDepth));
    keys_across_ = rows_of(p.dim());
    grad_keys_ = rows_of(p.dim());
    grad_values_ = rows_of(p.value_dim());
    for (Vec** buffer : {&weights_, &grad_scores_, &extra_}) {
      *buffer = scratch.take<Vec>(kKeyBlock * kTileVecs);
    }
    out_columns_ = scratch.take(columns_size(p.value_dim()));
    panel_memory_ = scratch.take(panels * panel_floats());
  }

  void run(const Chunk& chunk, const Turn& turn) {
    sequence_ = &chunk.sequence, kv_head_ = chunk.kv_head;
    const int64_t count = chunk.panels();
    for (int64_t i = 0; i < count; ++i) {
      start(panels_[i], chunk.panel(i), panel_memory_ + i * panel_floats());
    }
    for (Range block = chunk.block(kKeyBlock), after; !block.empty(); block = after) {
      after = chunk.block(kKeyBlock, block);
      const int64_t end = sequence_->keys.position(block.end - 1) + 1;
      if (grad_.mask) turn.wait_for(grad_.mask.stride[3] ? end : Turn::kEnd);
      Range touched{};
      for (int64_t i = 0; i < count; ++i) {
        const Visit visit = panels_[i].visit(block);
        if (visit.keys.empty()) continue;
        if (touched.empty()) start_block(chunk, block, after);
        touched = touched | visit.keys;
        differentiate(panels_[i], visit, visit.keys.begin - block.begin);
      }
      if (touched.empty()) continue;
      turn.wait_for(end);
      add_rows(grad_keys_.from(touched.begin - block.begin), grad_.k, touched);
      add_rows(grad_values_.from(touched.begin - block.begin), grad_.v, touched);
      turn.pass(end);
    }
    Vec ones[kTileVecs];
    for (Vec& one : ones) one = splat(1);
    for (int64_t i = 0; i < count; ++i) {
      char* addresses[kWidth];
      unpack_columns(panels_[i].grad_q_columns, ones, panels_[i].rows_of(grad_.q, addresses));
    }
  }

 private:
  int64_t panel_floats() const {
    return 2 * columns_size(p_.dim()) + columns_size(p_.value_dim()) +
           kWidth * (padded_stride(p_.dim()) + padded_stride(p_.value_dim()));
  }

  void start(BackwardPanel<Math>& panel, Range rows, float* memory) {
    Scratch scratch(reinterpret_cast<char*>(memory));
    const int64_t q_stride = padded_stride(p_.dim()), out_stride = padded_stride(p_.value_dim());
    panel.start(*sequence_, kv_head_, rows, scratch.take(columns_size(p_.dim())));
    panel.grad_q_columns = scratch.take(columns_size(p_.dim()));
    panel.grad_out_columns = scratch.take(columns_size(p_.value_dim()));
    panel.q_rows = {scratch.take(kWidth * q_stride), q_stride};
    panel.grad_out_rows = {scratch.take(kWidth * out_stride), out_stride};
    memset(panel.grad_q_columns, 0, columns_size(p_.dim()) * sizeof(float));

    char* addresses[kWidth];
    pack_across<Math, true>(panel.rows_of(p_.q, addresses), panel.q_rows);
    pack_columns<FloatMath>(panel.rows_of(p_.unrounded_out(), addresses), 1, out_columns_);
    const Rows grad_out = panel.rows_of(grad_.out, addresses);
    pack_across<Math>(grad_out, panel.grad_out_rows);
    pack_columns<FloatMath>(grad_out, 1, panel.grad_out_columns);
    for (int v = 0; v < panel.vecs; ++v) start_softmax(panel, v);
    if (kDepth > 1) pack_columns<Math>(grad_out, 1, panel.grad_out_columns);
  }

  void start_softmax(BackwardPanel<Math>& panel, int v) {
    // Summed in the order of the weights' gradients: where one key has all the weight, they cancel.
    Vec delta{}, sinks{};
    for (int64_t at = v * kLanes; at < p_.value_dim() * kWidth; at += kWidth) {
      delta = fma(load(out_columns_ + at), load(panel.grad_out_columns + at), delta);
    }
    const Row* rows = panel.row + v * kLanes;
    for (int i = 0; i < kLanes; ++i) {
      const char* saved = sequence_->at(p_.saved, rows[i]);
      panel.largest[v][i] = read<float>(saved);
      panel.inverse_sum[v][i] = read<float>(saved + sizeof(float));
      if (grad_.lse) delta[i] -= read<float>(sequence_->at_head_first(grad_.lse, rows[i]));
      sinks[i] = sequence_->sink(rows[i]);
    }
    panel.delta[v] = delta;
    if (!grad_.sinks) return;
    const Vec shares = -exp_bounded(sinks - panel.largest[v]) * panel.inverse_sum[v] * delta;
    for (int i = 0; i < kLanes; ++i) write(sequence_->at_head_first(grad_.sinks, rows[i]), float(shares[i]));
  }

  void start_block(const Chunk& chunk, Range block, Range next) {
    prefetcher_.clear();
    prefetcher_.add_keys(*sequence_, grad_.k, kv_head_, block);
    prefetcher_.add_keys(*sequence_, grad_.v, kv_head_, block);
    chunk.prefetch_keys(prefetcher_, next);
    prefetcher_.spread_over(chunk.panels() * block.size() / 2);
    char* rows[kKeyBlock];
    sequence_->key_rows(p_.k, kv_head_, block, rows);
    pack_along<Math>(Rows(rows, block.size(), p_.k), keys_along_);
    pack_across<Math, true>(Rows(rows, block.size(), p_.k), keys_across_);
    sequence_->key_rows(p_.v, kv_head_, block, rows);
    pack_along<Math>(Rows(rows, block.size(), p_.v), values_along_);
    for (Matrix sums : {grad_keys_, grad_values_}) {
      memset(sums.data, 0, block.size() * sums.stride * sizeof(float));
    }
  }

  static Matrix as_matrix(Vec* buffer) { return {reinterpret_cast<float*>(buffer), kWidth}; }

  void differentiate(BackwardPanel<Math>& panel, Visit visit, int64_t skipped) {
    const int64_t count = visit.keys.size();
    panel.compute_scores(visit, keys_along_.from(skipped), weights_, prefetcher_, extra_);
    multiply<Math, Layout::kPlain>(values_along_.from(skipped), {panel.grad_out_columns, kWidth},
                                   as_matrix(grad_scores_), count, panel.vecs,
                                   ceil_div(p_.value_dim(), kDepth), Assign{}, prefetcher_);
    // The scale joins here unless the mask's gradient, which has none, must be taken first.
    const bool later = grad_.mask || p_.softcap;
    for (int v = 0; v < panel.vecs; ++v) {
      if (p_.dropout) {
        through_softmax<true>(panel, v, visit.keys, later ? 1 : p_.scale);
      } else {
        through_softmax<false>(panel, v, visit.keys, later ? 1 : p_.scale);
      }
    }
    if (grad_.mask.dtype == Dtype::kF32) add_to_mask<float>(panel, visit.keys);
    if (grad_.mask.dtype == Dtype::kF64) add_to_mask<double>(panel, visit.keys);
    if (later) through_cap_and_scale(panel.vecs, count);

    multiply<Math, Layout::kTransposed>(
        keys_across_.from(skipped / kDepth), words_across(grad_scores_, panel.vecs, count),
        {panel.grad_q_columns, kWidth}, p_.dim(), panel.vecs, ceil_div(count, kDepth), Add{}, prefetcher_);
    add_product(grad_scores_, panel, panel.q_rows, p_.dim(), grad_keys_.from(skipped), count);
    add_product(weights_, panel, panel.grad_out_rows, p_.value_dim(), grad_values_.from(skipped), count);
  }

  // Scores become weights, and the weights' gradients become the scores'.
  template <bool kDrops>
  void through_softmax(const BackwardPanel<Math>& panel, int v, Range keys, float scale) {
    const Vec largest = panel.largest[v], inverse_sum = panel.inverse_sum[v], delta = panel.delta[v];
    const Dropout dropout = kDrops ? panel.dropout(v) : Dropout{};
    const Vec keep_scale = splat(p_.keep_scale());
    Vec *weights = weights_ + v, *grads = grad_scores_ + v;
    for (int64_t j = keys.size(); j % kBatch; ++j) weights[j * kTileVecs] = grads[j * kTileVecs] = Vec{};
    for (int64_t j = 0; j < keys.size(); j += kBatch) {
      Vec batch[kBatch];
      KL_UNROLL
      for (int i = 0; i < kBatch; ++i) batch[i] = weights[(j + i) * kTileVecs] - largest;
      exp_bounded(batch);
      KL_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int64_t at = (j + i) * kTileVecs;
        const Vec weight = batch[i] * inverse_sum;
        const Vec kept = kDrops ? dropout.apply(keep_scale, keys.begin + j + i) : Vec{};
        const Vec grad = (kDrops ? fma(grads[at], kept, -delta) : grads[at] - delta) * (weight * scale);
        grads[at] = weight == 0 ? Vec{} : grad;  // a hidden NaN must not spread
        weights[at] = kDrops ? weight * kept : weight;
      }
    }
  }

  void through_cap_and_scale(int vecs, int64_t count) {
    const Vec scale = splat(p_.scale);
    for (int v = 0; v < vecs; ++v) {
      for (int64_t at = v; at < count * kTileVecs; at += kTileVecs) {
        const Vec grad = grad_scores_[at];
        grad_scores_[at] = grad == 0 ? grad : grad * (p_.softcap ? extra_[at] * scale : scale);
      }
    }
  }

  template <class Sum>
  void add_to_mask(const BackwardPanel<Math>& panel, Range keys) {
    int64_t columns[kKeyBlock];
    for (int64_t j = 0; j < keys.size(); ++j) {
      columns[j] = sequence_->keys.position(keys.begin + j) * grad_.mask.stride[3];
    }
    for (int i = 0; i < panel.rows; ++i) {
      Sum* to = reinterpret_cast<Sum*>(sequence_->at_head_first(grad_.mask, panel.row[i]));
      const float* from = as_matrix(grad_scores_).data + i;
      for (int64_t j = 0; j < keys.size(); ++j) to[columns[j]] += from[j * kWidth];
    }
  }

  // The buffer as words for a sum over keys.
  Matrix words_across(Vec* buffer, int vecs, int64_t count) {
    if (kDepth == 1) return as_matrix(buffer);
    for (int64_t j = 0; j < count; j += kDepth) {
      for (int v = 0; v < vecs; ++v) {
        Vec x[kDepth] = {};
        for (int k = 0; k < kDepth && j + k < count; ++k) x[k] = buffer[(j + k) * kTileVecs + v];
        extra_[j / kDepth * kTileVecs + v] = Math::across(x);
      }
    }
    return as_matrix(extra_);
  }

  // Adds to each key's row of `sums` its row of `buffer` times the panel's `rows`.
  void add_product(Vec* buffer, const Panel<Math>& panel, Matrix rows, int64_t length, Matrix sums,
                   int64_t count) {
    for (int64_t j = 0; j < count && kDepth > 1; ++j) {
      Vec* row = buffer + j * kTileVecs;
      for (int v = 0; v < panel.vecs; v += kDepth) {
        Vec x[kDepth] = {};
        for (int k = 0; k < kDepth && v + k < panel.vecs; ++k) x[k] = row[v + k];
        row[v / kDepth] = Math::along(x);
      }
    }
    for (int64_t d = 0; d < length; d += kWidth) {
      const int vecs = ceil_div(lesser<int64_t>(kWidth, length - d), kLanes);
      multiply<Math, Layout::kPlain>(as_matrix(buffer), rows.from(0, d), sums.from(0, d), count, vecs,
                                     ceil_div(panel.rows, kDepth), Add{}, prefetcher_);
    }
  }

  void add_rows(Matrix sums, const Tensor& to, Range keys) {
    char* rows[kKeyBlock];
    sequence_->key_rows(to, kv_head_, keys, rows);
    for (int64_t j = 0; j < keys.size(); ++j) {
      float* row = reinterpret_cast<float*>(rows[j]);
      for_each_vec(to.size[3], [&](int64_t d, int lanes) KL_INLINE_LAMBDA {
        store(row + d, load(row + d, lanes) + load(sums.row(j) + d), lanes);
      });
    }
  }

  const Problem& p_;
  const Gradients& grad_;
  BackwardPanel<Math>* panels_;
  Prefetcher prefetcher_;
  Matrix keys_along_, values_along_, keys_across_, grad_keys_, grad_values_;
  Vec *weights_, *grad_scores_;
  Vec* extra_;  // the softcap's derivatives, then the scores' gradients as words
  float *out_columns_, *panel_memory_;
  const Sequence* sequence_ = nullptr;
  int64_t kv_head_ = 0;
};

bool same_shape(const Tensor& a, const Tensor& b) {
  return a.dims == b.dims && !memcmp(a.size, b.size, sizeof a.size);
}

Error check(const Problem& p, const Gradients& grad) {
  auto fits = [](const Tensor& x, const Tensor& like, Dtype dtype) {
    return same_shape(x, like) && x.dtype == dtype && (x.stride[3] == 1 || x.size[3] == 1);
  };
  auto is_per_row = [&](const Tensor& x) {
    return !x || (x.dtype == Dtype::kF32 && x.has_shape({p.q.size[0], p.heads(), p.q.size[1]}));
  };
  KL_REQUIRE(same_shape(grad.out, p.out) && grad.out.dtype == p.out.dtype && is_per_row(grad.lse),
             "the gradients of the output and lse must have their shapes and dtypes");
  KL_REQUIRE(p.saved && !p.block_table && fits(grad.q, p.q, p.q.dtype) &&
                 fits(grad.k, p.k, Dtype::kF32) && fits(grad.v, p.v, Dtype::kF32) &&
                 is_per_row(grad.sinks) && (!grad.mask || same_shape(grad.mask, p.mask)),
             "the gradients do not match the inputs");
  return nullptr;
}

Error backward(Arguments arguments) {
  Problem p;
  p.runtime = arguments.runtime;
  memcpy(reinterpret_cast<char*>(&p) + sizeof(Runtime), arguments.rest_of_problem,
         sizeof arguments.rest_of_problem);
  Gradients& grad = arguments.grad;
  Extent extent;
  if (Error error = prepare(p, extent)) return error;
  if (Error error = check(p, grad)) return error;
  if (extent.queries == 0) return nullptr;
  broadcast(grad.mask);

  // Chunks fix the order of the sums, so they depend on the shapes and never on the threads.
  const int64_t units = p.sequences() * p.kv_heads();
  const int64_t panels = ceil_div(extent.queries * p.group(), kWidth);
  const int64_t longest = units * panels * kWidth >= 16 * 256 ? 256 : 128;
  const int64_t chunk_panels = ceil_div(panels, ceil_div(panels, longest / kWidth));
  const int64_t chunks = ceil_div(panels, chunk_panels), tasks = units * chunks;
  // Chunks of one unit form a chain; all tasks do, if units share the mask's gradient.
  const bool one_chain = grad.mask && (grad.mask.size[0] < p.sequences() ||
                                       (grad.mask.size[1] == 1 && p.kv_heads() > 1));
  const int64_t gap = one_chain ? 1 : units;
  const Buffer progress(tasks * sizeof(int64_t));
  if (!progress) return kOutOfMemory;
  int64_t* counters = static_cast<int64_t*>(memset(progress.get(), 0, tasks * sizeof(int64_t)));

  return with_math(p.q.dtype, [&](auto math) {
    using Task = BackwardTask<decltype(math)>;
    Scratch needed;
    Task(p, grad, chunk_panels, needed);
    return parallel_tasks(p.runtime, tasks, 2.5 * extent.work, needed.bytes(), [&](int64_t task, char* memory) {
      const Turn turn(task >= gap ? counters + task - gap : nullptr, counters + task);
      const Chunk chunk(p, task % units, task / units, chunk_panels);
      if (chunk.rows.empty()) return;
      const FlushDenormals flush;
      Scratch scratch(memory);
      Task(p, grad, chunk_panels, scratch).run(chunk, turn);
    });
  });
}

}  // namespace

KL_EXPORT(attention_backward, Arguments, backward)

}  // namespace kl::KL_ISA
