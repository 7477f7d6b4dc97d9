// A panel: up to kWidth rows, one in each vector lane. Scores are held transposed, one key to a
// row of vectors, so softmax needs no horizontal operation. Forward and backward share this.
#pragma once

#include "ops/attention/cpu/dropout.h"
#include "ops/attention/cpu/mask.h"
#include "ops/attention/cpu/pack.h"

namespace kl::KL_ISA {

// Exponentials taken at once; as many as the registers allow.
constexpr int kBatch = kRegisters / 4;

// The keys of one block that a panel must visit.
struct Visit {
  Range keys;
  Range masked;  // those to which the caller's mask must be applied
};

// A row of scores starts kStride vectors after the one before.
template <class Math, int kStride = kTileVecs>
class Panel {
 public:
  int rows, vecs;
  Row row[kWidth];

  // `queries` is room for `columns_size(dim)` floats.
  void start(const Sequence& sequence, int64_t kv_head, Range range, float* queries) {
    const Problem& p = sequence.p;
    sequence_ = &sequence;
    queries_ = queries, kv_head_ = kv_head, range_ = range;
    rows = range.size();
    vecs = ceil_div(rows, kLanes);
    band_ = sequence.band(range);
    sequence.for_each_row(kv_head, range, [&](int64_t i, Row found) { row[i] = found; });
    for (int i = rows; i < vecs * kLanes; ++i) row[i] = row[rows - 1];
    for (int i = 0; i < vecs * kLanes; ++i) diagonals_[i] = row[i].diagonal;
    for (int i = 0; i < vecs * kLanes && (p.slopes || p.mask || p.dropout_p); ++i) {
      if (p.slopes) slopes_[i] = sequence.slope(row[i]);
      if (p.mask) mask_rows_[i] = sequence.at_head_first(p.mask, row[i]);
      if (p.dropout_p) {
        const int64_t head = sequence.batch * p.heads() + row[i].head;
        const uint64_t key = dropout_row_key(p.seed.index(0), head * p.q.size[1] + row[i].position);
        keys_low_[i] = key, keys_high_[i] = key >> 32;
      }
    }
    // The queries take the scale where that rounds nothing, which saves a multiply per score.
    const float early = is_power_of_two(p.scale) ? p.scale : 1;
    scale_ = is_power_of_two(p.scale) ? 1 : p.scale;
    char* addresses[kWidth];
    pack_columns<Math, Sum::kAlong>(rows_of(p.q, addresses), {queries, kWidth}, Scaled{early});
  }

  Rows rows_of(const Tensor& x, char** addresses) const {
    sequence_->query_rows(x, kv_head_, range_, addresses);
    return Rows(addresses, rows, x);
  }

  Dropout dropout(int v) const {
    return {read<UVec>(keys_low_ + v * kLanes), read<UVec>(keys_high_ + v * kLanes),
            Dropout::threshold_for(sequence_->p.dropout_p)};
  }

  Visit visit(Range block) const {
    Range keys = whole_words(block & band_);
    if (keys.empty() || !sequence_->p.mask) return {keys, {}};
    const auto [visible, changing] = mask_rows().scan(keys);
    keys = whole_words(visible);
    return {keys, changing & keys};
  }

  // Fills one row of `scores` for each key; `keys` holds their rows, packed along. With a softcap,
  // `cap_slopes`, if given, gets the derivative of each capped score.
  void compute_scores(Visit visit, Matrix keys, Vec* scores, Prefetcher& prefetcher,
                      Vec* cap_slopes = nullptr) const {
    const Problem& p = sequence_->p;
    const Matrix queries{queries_, kWidth}, to{reinterpret_cast<float*>(scores), kStride * kLanes};
    const int64_t count = visit.keys.size(), depth = ceil_div(p.dim(), Math::kDepth);
    const int64_t run = sequence_->run_length();
    if (scale_ == 1 || depth > run) {
      multiply_in_runs<Math>(keys, queries, to, count, vecs, depth, run, prefetcher);
      for (int64_t j = 0; j < count && scale_ != 1; ++j) {
        for (int v = 0; v < vecs; ++v) scores[j * kStride + v] *= scale_;
      }
    } else {
      multiply<Math>(keys, queries, to, count, vecs, depth, AssignScaled{scale_}, prefetcher);
    }
    if (p.softcap) apply_softcap(count, scores, cap_slopes);
    const int64_t first = visit.keys.begin;
    if (p.slopes) {
      change(visit.keys, first, scores, [&](Vec score, IVec distance, int v) KL_INLINE_LAMBDA {
        return with_alibi(score, distance, load(slopes_ + v * kLanes));
      });
    }
    if (!visit.masked.empty()) {
      apply_mask(visit.masked, scores + (visit.masked.begin - first) * kStride);
    }
    // Only the band's two edges differ between rows.
    const int32_t left = p.left, right = p.right;
    const Range edges[] = {{first, row[rows - 1].diagonal - left},
                           {row[0].diagonal + right + 1, visit.keys.end}};
    for (const Range edge : edges) {
      change(edge & visit.keys, first, scores, [&](Vec score, IVec distance, int) KL_INLINE_LAMBDA {
        return banded(score, distance, left, right);
      });
    }
  }

 private:
  static bool is_power_of_two(float x) { return (read<uint32_t>(&x) & 0x7fffff) == 0; }

  static Range whole_words(Range keys) {
    return keys.empty() ? Range{} : Range{keys.begin / Math::kDepth * Math::kDepth, keys.end};
  }

  MaskRows mask_rows() const { return {*sequence_, mask_rows_, rows}; }

  template <class Change>
  KL_INLINE void change(Range keys, int64_t first, Vec* scores, Change changed) const {
    for (int v = 0; v < vecs; ++v) {
      const IVec diagonal = read<IVec>(diagonals_ + v * kLanes);
      for (int64_t j = keys.begin; j < keys.end; ++j) {
        Vec& score = scores[(j - first) * kStride + v];
        score = changed(score, diagonal - int32_t(j), v);
      }
    }
  }

  void apply_softcap(int64_t count, Vec* scores, Vec* cap_slopes) const {
    const float cap = sequence_->p.softcap, inverse = 1 / sequence_->p.softcap;
    for (int v = 0; v < vecs; ++v) {
      for (int64_t at = v; at < count * kStride; at += kStride) {
        const Vec bent = tanh(scores[at] * inverse);
        scores[at] = bent * cap;
        if (cap_slopes) cap_slopes[at] = fma(-bent, bent, splat(1));
      }
    }
  }

  void apply_mask(Range keys, Vec* scores) const {
    const MaskRows mask = mask_rows();
    const Tensor& tensor = sequence_->p.mask;
    const bool one_row =
        tensor.stride[2] == 0 && (tensor.stride[1] == 0 || sequence_->p.group() == 1);
    for (int64_t j = keys.begin; j < keys.end; j += kLanes, scores += kLanes * kStride) {
      const int lanes = lanes_left(keys.end, j);
      Vec biases[kLanes];
      if (one_row) {
        const Vec bias = mask.bias(0, j, lanes);
        KL_UNROLL
        for (int i = 0; i < kLanes; ++i) biases[i] = splat(bias[i]);
      }
      for (int v = 0; v < vecs; ++v) {
        if (!one_row) {
          for (int i = 0; i < kLanes; ++i) biases[i] = mask.bias(v * kLanes + i, j, lanes);
          transpose(biases);
        }
        for (int i = 0; i < lanes; ++i) {
          scores[i * kStride + v] = masked(scores[i * kStride + v], biases[i]);
        }
      }
    }
  }

  const Sequence* sequence_;
  float* queries_;
  float scale_;  // what the scores still lack
  int64_t kv_head_;
  Range range_, band_;
  int32_t diagonals_[kWidth];
  float slopes_[kWidth];
  char* mask_rows_[kWidth];
  uint32_t keys_low_[kWidth], keys_high_[kWidth];
};

}  // namespace kl::KL_ISA
