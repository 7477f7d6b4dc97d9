// A backward task takes a chunk of panels through the keys, recomputing the weights from what
// forward saved. It owns its rows of dq, and takes its turn to add to dk, dv and the mask's
// gradient.
#pragma once

#include "ops/attention/cpu/chunk.h"
#include "ops/attention/cpu/panel.h"
#include "shared/csrc/scratch.h"
#include "ops/attention/cpu/turns.h"

namespace kl::KL_ISA {

constexpr int64_t kKeyBlock = 96;
// Panels whose scores lie side by side, so that the products for dk and dv sum over enough rows.
constexpr int kGroup = greater(1, 32 / kWidth);
constexpr int kStride = kGroup * kTileVecs;

struct Gradients {
  Tensor out, lse;  // given; lse is optional
  Tensor q;
  Tensor k, v;   // float32, zeroed
  Tensor mask;   // optional, zeroed; float64 where many scores share an element
  Tensor sinks;  // optional: each row's share, as (B, H, Sq)
};

template <class Math>
struct BackwardPanel : Panel<Math, kStride> {
  Vec largest[kTileVecs], inverse_sum[kTileVecs], grad_lse[kTileVecs];
  Vec delta[kTileVecs];  // the mean of the weights' gradients, under the weights, less grad_lse
  float *grad_out_columns, *grad_q_columns;
};

template <class Math>
class BackwardTask {
  static constexpr int kDepth = Math::kDepth;

 public:
  BackwardTask(const Problem& p, const Gradients& grad, int64_t panels, Scratch& scratch)
      : p_(p),
        grad_(grad),
        panels_(scratch.take<BackwardPanel<Math>>(panels)),
        prefetcher_(scratch.take<char*>(4 * kKeyBlock), p) {
    auto rows_of = [&](int64_t length, int64_t count = kKeyBlock) {
      return Matrix{scratch.take(count * padded_stride(length)), padded_stride(length)};
    };
    query_rows_ = rows_of(p.dim(), panels * kWidth);
    grad_out_rows_ = rows_of(p.value_dim(), panels * kWidth);
    keys_along_ = rows_of(ceil_div(p.dim(), kDepth));
    values_along_ = rows_of(ceil_div(p.value_dim(), kDepth));
    key_columns_ = rows_of(kKeyBlock / kDepth, round_up(p.dim(), kLanes));
    grad_keys_ = rows_of(p.dim());
    grad_values_ = rows_of(p.value_dim());
    for (Vec** buffer : {&weights_, &grad_scores_, &extra_}) {
      *buffer = scratch.take<Vec>((kKeyBlock + kBatch) * kStride);
    }
    out_columns_ = scratch.take(columns_size(p.value_dim()));
    panel_memory_ = scratch.take(panels * panel_floats());
  }

  void run(const Chunk& chunk, const Turn& turn) {
    sequence_ = &chunk.sequence, kv_head_ = chunk.kv_head;
    const int64_t count = chunk.panels();
    for (int64_t i = 0; i < count; ++i) start(i, chunk.panel(i));
    for (Range block = chunk.block<Math>(kKeyBlock), after; !block.empty(); block = after) {
      after = chunk.block<Math>(kKeyBlock, block);
      const int64_t end = sequence_->keys.position(block.end - 1) + 1;
      if (grad_.mask) turn.wait_for(grad_.mask.stride[3] ? end : Turn::kEnd);
      Range touched{};
      for (int64_t first = 0; first < count; first += kGroup) {
        Group group{first, lesser<int64_t>(kGroup, count - first)};
        for (int i = 0; i < group.size; ++i) {
          group.visits[i] = panels_[first + i].visit(block);
          group.keys = group.keys | group.visits[i].keys;
        }
        if (group.keys.empty()) continue;
        if (touched.empty()) start_block(chunk, block, after);
        touched = touched | group.keys;
        differentiate(group, block);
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
  struct Group {
    int64_t first, size;
    Visit visits[kGroup] = {};
    Range keys = {};  // of all its visits
  };

  // One panel's part of the buffers, from the first key of its visit.
  struct Scores {
    Vec *weights, *grads, *extra;
  };

  int64_t panel_floats() const { return 2 * columns_size(p_.dim()) + columns_size(p_.value_dim()); }

  void start(int64_t index, Range rows) {
    BackwardPanel<Math>& panel = panels_[index];
    float* memory = panel_memory_ + index * panel_floats();
    panel.start(*sequence_, kv_head_, rows, memory);
    panel.grad_q_columns = memory + columns_size(p_.dim());
    panel.grad_out_columns = memory + 2 * columns_size(p_.dim());
    memset(panel.grad_q_columns, 0, columns_size(p_.dim()) * sizeof(float));

    char* addresses[kWidth];
    const int64_t word = index * kWidth / kDepth;
    pack_across<Math>(panel.rows_of(p_.q, addresses), query_rows_.from(word), FinitePart{});
    pack_columns<FloatMath, Sum::kAlong>(panel.rows_of(p_.unrounded_out(), addresses),
                                         {out_columns_, kWidth});
    const Rows grad_out = panel.rows_of(grad_.out, addresses);
    const Matrix columns{panel.grad_out_columns, kWidth};
    pack_across<Math>(grad_out, grad_out_rows_.from(word));
    pack_columns<FloatMath, Sum::kAlong>(grad_out, columns);
    for (int v = 0; v < panel.vecs; ++v) start_softmax(panel, v);
    if (kDepth > 1) pack_columns<Math, Sum::kAlong>(grad_out, columns);
  }

  void start_softmax(BackwardPanel<Math>& panel, int v) {
    // Summed in the order of the weights' gradients: where one key has all the weight, they cancel.
    Vec delta{}, sinks{};
    for (int64_t d = 0, run = sequence_->run_length(); d < p_.value_dim();) {
      Vec part{};
      for (const int64_t end = lesser(d + run, p_.value_dim()); d < end; ++d) {
        const int64_t at = d * kWidth + v * kLanes;
        part = fma(load(out_columns_ + at), load(panel.grad_out_columns + at), part);
      }
      delta += part;
    }
    const Row* rows = panel.row + v * kLanes;
    for (int i = 0; i < kLanes; ++i) {
      const char* saved = sequence_->at(p_.saved, rows[i]);
      panel.largest[v][i] = read<float>(saved);
      panel.inverse_sum[v][i] = read<float>(saved + sizeof(float));
      panel.grad_lse[v][i] =
          grad_.lse ? read<float>(sequence_->at_head_first(grad_.lse, rows[i])) : 0;
      sinks[i] = sequence_->sink(rows[i]);
    }
    panel.delta[v] = delta -= panel.grad_lse[v];
    if (!grad_.sinks) return;
    const Vec shares = -exp_bounded(sinks - panel.largest[v]) * panel.inverse_sum[v] * delta;
    for (int i = 0; i < kLanes; ++i)
      write(sequence_->at_head_first(grad_.sinks, rows[i]), float(shares[i]));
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
    pack_columns<Math, Sum::kAcross>(Rows(rows, block.size(), p_.k), key_columns_, FinitePart{});
    sequence_->key_rows(p_.v, kv_head_, block, rows);
    pack_along<Math>(Rows(rows, block.size(), p_.v), values_along_);
    for (Matrix sums : {grad_keys_, grad_values_}) {
      memset(sums.data, 0, block.size() * sums.stride * sizeof(float));
    }
  }

  static Matrix as_matrix(Vec* buffer) {
    return {reinterpret_cast<float*>(buffer), kStride * kLanes};
  }

  void differentiate(const Group& group, Range block) {
    int rows = 0;
    for (int i = 0; i < group.size; ++i) {
      BackwardPanel<Math>& panel = panels_[group.first + i];
      const Range own = group.visits[i].keys;
      auto at = [&](int64_t key) { return (key - group.keys.begin) * kStride + i * kTileVecs; };
      if (!own.empty()) {
        const int64_t start = at(own.begin);
        differentiate(panel, group.visits[i], own.begin - block.begin,
                      {weights_ + start, grad_scores_ + start, extra_ + start});
      }
      for (const Range unseen : {Range{0, own.begin}, Range{own.end, kLongest}}) {
        const Range keys = unseen & group.keys;
        for (int64_t j = keys.begin; j < keys.end; ++j) {
          for (int v = 0; v < kTileVecs; ++v) weights_[at(j) + v] = grad_scores_[at(j) + v] = Vec{};
        }
      }
      rows += panel.rows;
    }
    const int64_t word = group.first * kWidth / kDepth, skipped = group.keys.begin - block.begin;
    add_product(grad_scores_, group.keys.size(), rows, query_rows_.from(word), p_.dim(),
                grad_keys_.from(skipped));
    add_product(weights_, group.keys.size(), rows, grad_out_rows_.from(word), p_.value_dim(),
                grad_values_.from(skipped));
  }

  // Leaves the weights and the scores' gradients in `scores`, and adds to the panel's dq.
  void differentiate(BackwardPanel<Math>& panel, Visit visit, int64_t skipped, Scores scores) {
    const int64_t count = visit.keys.size();
    panel.compute_scores(visit, keys_along_.from(skipped), scores.weights, prefetcher_,
                         scores.extra);
    multiply_in_runs<Math>(values_along_.from(skipped), {panel.grad_out_columns, kWidth},
                           as_matrix(scores.grads), count, panel.vecs,
                           ceil_div(p_.value_dim(), kDepth), sequence_->run_length(), prefetcher_);
    // The scale joins here unless the mask's gradient, which has none, must be taken first.
    const bool later = grad_.mask || p_.softcap;
    for (int v = 0; v < panel.vecs; ++v) {
      if (p_.dropout_p) {
        through_softmax<true>(panel, v, visit.keys, later ? 1 : p_.scale, scores);
      } else {
        through_softmax<false>(panel, v, visit.keys, later ? 1 : p_.scale, scores);
      }
    }
    if (grad_.mask.dtype == Dtype::kF32) add_to_mask<float>(panel, visit.keys, scores);
    if (grad_.mask.dtype == Dtype::kF64) add_to_mask<double>(panel, visit.keys, scores);
    if (later) through_cap_and_scale(panel.vecs, count, scores);
    multiply<Math>(key_columns_.from(0, skipped / kDepth), words_across(scores, panel.vecs, count),
                   {panel.grad_q_columns, kWidth}, p_.dim(), panel.vecs, ceil_div(count, kDepth),
                   Add{}, prefetcher_);
  }

  // Scores become weights, and the weights' gradients become the scores'.
  template <bool kDrops>
  __attribute__((noinline)) void through_softmax(const BackwardPanel<Math>& panel, int v,
                                                 Range keys, float scale, Scores scores) {
    const Vec largest = panel.largest[v], inverse_sum = panel.inverse_sum[v];
    const Dropout dropout = kDrops ? panel.dropout(v) : Dropout{};
    const Vec keep_scale = splat(p_.keep_scale());
    Vec *weights = scores.weights + v, *grads = scores.grads + v;
    Vec delta = panel.delta[v];
    if (sequence_->keys.count <= kKeyBlock) {
      // With every key at hand, the mean comes from these very gradients, so their errors cancel.
      delta = Vec{};
      for (int64_t j = 0; j < keys.size(); ++j) {
        const Vec weight = exp_bounded(weights[j * kStride] - largest) * inverse_sum;
        const Vec kept = kDrops ? dropout.apply(weight * keep_scale, keys.begin + j) : weight;
        delta = weight == 0 ? delta : fma(kept, grads[j * kStride], delta);
      }
      delta -= panel.grad_lse[v];
    }
    for (int64_t j = keys.size(); j % kBatch; ++j)
      weights[j * kStride] = grads[j * kStride] = Vec{};
    for (int64_t j = 0; j < keys.size(); j += kBatch) {
      Vec batch[kBatch];
      KL_UNROLL
      for (int i = 0; i < kBatch; ++i) batch[i] = weights[(j + i) * kStride] - largest;
      exp_bounded(batch);
      KL_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int64_t at = (j + i) * kStride;
        const Vec weight = batch[i] * inverse_sum;
        const Vec kept = kDrops ? dropout.apply(keep_scale, keys.begin + j + i) : Vec{};
        const Vec grad =
            (kDrops ? fma(grads[at], kept, -delta) : grads[at] - delta) * (weight * scale);
        grads[at] = weight == 0 ? Vec{} : grad;  // a hidden NaN must not spread
        weights[at] = kDrops ? weight * kept : weight;
      }
    }
  }

  void through_cap_and_scale(int vecs, int64_t count, Scores scores) {
    const Vec scale = splat(p_.scale);
    for (int v = 0; v < vecs; ++v) {
      for (int64_t at = v; at < count * kStride; at += kStride) {
        const Vec grad = scores.grads[at];
        scores.grads[at] =
            grad == 0 ? grad : grad * (p_.softcap ? scores.extra[at] * scale : scale);
      }
    }
  }

  template <class Total>
  void add_to_mask(const BackwardPanel<Math>& panel, Range keys, Scores scores) {
    int64_t columns[kKeyBlock];
    for (int64_t j = 0; j < keys.size(); ++j) {
      columns[j] = sequence_->keys.position(keys.begin + j) * grad_.mask.stride[3];
    }
    for (int i = 0; i < panel.rows; ++i) {
      Total* to = reinterpret_cast<Total*>(sequence_->at_head_first(grad_.mask, panel.row[i]));
      const float* from = as_matrix(scores.grads).data + i;
      for (int64_t j = 0; j < keys.size(); ++j) to[columns[j]] += from[j * kStride * kLanes];
    }
  }

  // The scores' gradients as words for a sum over keys.
  static Matrix words_across(Scores scores, int vecs, int64_t count) {
    if (kDepth == 1) return as_matrix(scores.grads);
    for (int64_t j = 0; j < count; j += kDepth) {
      for (int v = 0; v < vecs; ++v) {
        Vec x[kDepth] = {};
        for (int k = 0; k < kDepth && j + k < count; ++k)
          x[k] = scores.grads[(j + k) * kStride + v];
        scores.extra[j / kDepth * kStride + v] = Math::across(x);
      }
    }
    return as_matrix(scores.extra);
  }

  // Adds to each key's row of `sums` its row of `buffer` times `rows` rows of `factor`.
  void add_product(Vec* buffer, int64_t keys, int rows, Matrix factor, int64_t length,
                   Matrix sums) {
    // A spare lane repeats the last row, and `factor`'s zeros would not cancel an infinity there.
    for (int spare = rows; spare % kDepth; ++spare) {
      for (int64_t j = 0; j < keys; ++j) as_matrix(buffer).row(j)[spare] = 0;
    }
    for (int64_t j = 0; j < keys && kDepth > 1; ++j) {
      Vec* row = buffer + j * kStride;
      for (int v = 0; v * kLanes < rows; v += kDepth) {
        Vec x[kDepth] = {};
        for (int k = 0; k < kDepth && (v + k) * kLanes < rows; ++k) x[k] = row[v + k];
        row[v / kDepth] = Math::along(x);
      }
    }
    for (int64_t d = 0; d < length; d += kWidth) {
      const int vecs = ceil_div(lesser<int64_t>(kWidth, length - d), kLanes);
      multiply<Math>(as_matrix(buffer), factor.from(0, d), sums.from(0, d), keys, vecs,
                     ceil_div(rows, kDepth), Add{}, prefetcher_);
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
  Matrix keys_along_, values_along_, key_columns_, query_rows_, grad_out_rows_, grad_keys_,
      grad_values_;
  Vec *weights_, *grad_scores_;
  Vec* extra_;  // the softcap's derivatives, then the scores' gradients as words
  float *out_columns_, *panel_memory_;
  const Sequence* sequence_ = nullptr;
  int64_t kv_head_ = 0;
};

}  // namespace kl::KL_ISA
