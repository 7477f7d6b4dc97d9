// Attention on latents that are never expanded. The keys' half of the weight moves to the queries,
// every head then reads the same latents, and the values' half is applied to the results.
//
// A row is one head of one query. Rows lie along the lanes, so that no sum crosses them.
#include "ops/attention/cpu/latent_weight.h"
#include "shared/csrc/scratch.h"
#include "shared/csrc/simd/denormals.h"
#include "shared/csrc/simd/math.h"
#include "shared/csrc/threading.h"

namespace kl::KL_ISA {
namespace {

struct Arguments {
  KL_FIELDS(RowTensor q, latent, rope, weight; int64_t format; Tensor starts, mask, sinks;
            int64_t left, right; double scale; Tensor out;)
};

constexpr int kBand = 16, kBandVecs = kBand / kLanes;  // rows
constexpr int kTile = lesser(12, kRegisters * 3 / 4 / kBandVecs);
constexpr int kBlock = 48;       // keys
constexpr int kManyTasks = 32;   // with fewer bands than this, their keys are split
constexpr int kMostTokens = 16;  // that share one pass over the weight
constexpr float kLowest = -0x1.fffffep127f;

struct Band {
  Vec v[kBandVecs];

  float& operator[](int row) { return reinterpret_cast<float*>(v)[row]; }
};

// A band's softmax over some of its keys. Its sums of latents follow it in memory.
struct Part {
  Band largest, total;

  Band* sums() { return reinterpret_cast<Band*>(this + 1); }
};

// to[m] = to[m] * keep + the sum over k of a[m * across + k * along] * b[k], for kTile of m.
template <bool kKeeps>
__attribute__((noinline)) void multiply(const float* a, int64_t across, int64_t along,
                                        const Band* b, int64_t count, const Band& keep, Band* to) {
  Vec sums[kTile][kBandVecs] = {};
  for (int64_t k = 0; k < count; ++k, a += along) {
    Vec x[kBandVecs];
    KL_UNROLL
    for (int v = 0; v < kBandVecs; ++v) pin(x[v] = b[k].v[v]);
    KL_UNROLL
    for (int m = 0; m < kTile; ++m) {
      const Vec factor = splat(a[m * across]);
      KL_UNROLL
      for (int v = 0; v < kBandVecs; ++v) sums[m][v] = fma(factor, x[v], sums[m][v]);
    }
  }
  KL_UNROLL
  for (int m = 0; m < kTile; ++m) {
    KL_UNROLL
    for (int v = 0; v < kBandVecs; ++v) {
      to[m].v[v] = kKeeps ? fma(to[m].v[v], keep.v[v], sums[m][v]) : sums[m][v];
    }
  }
}

void widen(const Tensor& x, const char* from, int64_t count, float factor, float* to) {
  with_float_type(x.dtype, [&](auto type) {
    for_each_vec(count, [&](int64_t i, int lanes) KL_INLINE_LAMBDA {
      store(to + i, load(reinterpret_cast<const decltype(type)*>(from) + i, lanes) * factor, lanes);
    });
  });
}

class Attention {
 public:
  Attention(const Arguments& a, const LatentWeight& weight)
      : a_(a),
        weight_(weight),
        queries_(a.q.size[1]),
        heads_(a.q.size[2]),
        rank_(a.latent.size[2]),
        width_(rank_ + a.rope.size[2]),
        key_dim_(a.q.size[3] - a.rope.size[2]),
        value_dim_(a.out.size[3]),
        tokens_(a.q.size[0] * queries_),
        bands_(ceil_div(queries_ * heads_, kBand)),
        all_bands_(a.q.size[0] * bands_),
        parts_(ceil_div(kManyTasks, all_bands_)),
        part_bands_(sizeof(Part) / sizeof(Band) + round_up(rank_, kTile)),
        key_stride_(padded_stride(round_up(width_, kTile))) {}

  Error run() {
    Scratch needed;
    take_shared(needed);
    const Buffer memory(needed.bytes());
    if (!memory) return kOutOfMemory;
    Scratch shared(memory.get());
    take_shared(shared);
    memset(absorbed_, 0, all_bands_ * width_ * sizeof(Band));
    if (Error error = for_each_head(key_dim_, &Attention::absorb)) return error;
    double keys = 0;
    for (int64_t n = 0; n < a_.q.size[0]; ++n) keys += length_of(n);
    const int64_t bytes = kBlock * (key_stride_ * sizeof(float) + sizeof(Band));
    const Error error =
        parallel_tasks(a_.runtime, all_bands_ * parts_, 2 * keys * bands_ * kBand * width_, bytes,
                       [&](int64_t task, char* own) { attend(task / parts_, task % parts_, own); });
    if (error) return error;
    const Error merged =
        parallel_tasks(a_.runtime, all_bands_, 8.0 * all_bands_ * parts_ * kBand * rank_, 0,
                       [&](int64_t band, char*) { merge(band); });
    return merged ? merged : for_each_head(value_dim_, &Attention::expand);
  }

 private:
  struct HeadTask {
    int64_t head;
    Range tokens;
    TokenRows heads, latents;
    float* tile;
  };

  void take_shared(Scratch& scratch) {
    absorbed_ = scratch.take<Band>(all_bands_ * width_);
    partials_ = scratch.take<Band>(all_bands_ * parts_ * part_bands_);
  }

  int64_t length_of(int64_t sequence) const {
    const Tensor& starts = a_.starts;
    return starts ? starts.index(sequence + 1) - starts.index(sequence) : a_.latent.size[1];
  }
  Part& part_of(int64_t band, int64_t part) const {
    return *reinterpret_cast<Part*>(partials_ + (band * parts_ + part) * part_bands_);
  }
  // Counted over all bands.
  int64_t row_of(int64_t token, int64_t head) const {
    return token / queries_ * bands_ * kBand + token % queries_ * heads_ + head;
  }

  // The keys of one part. They follow from the lengths alone, so that no other thing changes a bit.
  Range keys_of(int64_t band, int64_t part) const {
    const int64_t length = length_of(band / bands_);
    const int64_t first = a_.left < 0 ? 0 : greater<int64_t>(length - queries_ - a_.left, 0);
    const int64_t share = round_up(ceil_div(length - first, parts_), 2 * kBlock);
    return Range{first, length}.from(first + part * share, share);
  }

  Error for_each_head(int64_t dim, void (Attention::*step)(const HeadTask&) const) const {
    const int64_t at_once = lesser<int64_t>(tokens_, kMostTokens),
                  runs = ceil_div(tokens_, at_once);
    const int64_t head_stride = LatentWeight::stride_for(dim), stride = padded_stride(width_);
    const int64_t floats = at_once * (head_stride + stride);
    return parallel_tasks(
        a_.runtime, heads_ * runs, double(heads_) * dim * rank_ * (tokens_ + 4),
        (floats + weight_.tile_floats(dim)) * sizeof(float), [&](int64_t task, char* memory) {
          float* own = static_cast<float*>(memset(memory, 0, floats * sizeof(float)));
          const Range tokens = Range{0, tokens_}.from(task % runs * at_once, at_once);
          const TokenRows latents{own, tokens.size(), stride};
          const TokenRows heads{own + at_once * stride, tokens.size(), head_stride};
          (this->*step)({task / runs, tokens, heads, latents, own + floats});
        });
  }

  void absorb(const HeadTask& task) const {
    const int64_t first = task.head * (key_dim_ + value_dim_);
    const Range rows{first, first + key_dim_};
    auto query = [&](int64_t i, int64_t column) {
      const int64_t token = task.tokens.begin + i;
      return a_.q.at(token / queries_, token % queries_, task.head, column);
    };
    for (int64_t i = 0; i < task.tokens.size(); ++i) {
      widen(a_.q, query(i, 0), key_dim_, a_.scale, task.heads.row(i) + weight_.lead(rows));
    }
    weight_.absorb(rows, task.heads, task.latents, task.tile);
    for (int64_t i = 0; i < task.tokens.size(); ++i) {
      float* whole = task.latents.row(i);
      widen(a_.q, query(i, key_dim_), width_ - rank_, a_.scale, whole + rank_);
      const int64_t row = row_of(task.tokens.begin + i, task.head);
      Band* to = absorbed_ + row / kBand * width_;
      for (int64_t d = 0; d < width_; ++d) to[d][row % kBand] = whole[d];
    }
  }

  void attend(int64_t band, int64_t number, char* memory) const {
    const Range keys = keys_of(band, number);
    if (keys.empty() && number) return;
    const FlushDenormals flush;
    Part& part = part_of(band, number);
    memset(static_cast<void*>(&part), 0, part_bands_ * sizeof(Band));
    for (Vec& each : part.largest.v) each = splat(kLowest);
    Band* scores = reinterpret_cast<Band*>(memory);
    float* block = reinterpret_cast<float*>(scores + kBlock);
    const int64_t sequence = band / bands_;
    for (int64_t first = keys.begin; first < keys.end; first += kBlock) {
      const Range some = keys.from(first, kBlock);
      const int64_t count = some.size();
      for (int64_t j = 0; j < round_up(count, kTile); ++j) {
        float* to = block + j * key_stride_;
        const int64_t filled = j < count ? width_ : 0;
        memset(to + filled, 0, (round_up(width_, kTile) - filled) * sizeof(float));
        if (j >= count) continue;
        widen(a_.latent, a_.latent.at(sequence, first + j), rank_, 1, to);
        widen(a_.rope, a_.rope.at(sequence, first + j), width_ - rank_, 1, to + rank_);
      }
      for (int64_t j = 0; j < count; j += kTile) {
        multiply<false>(block + j * key_stride_, key_stride_, 1, absorbed_ + band * width_, width_,
                        {}, scores + j);
      }
      hide(band, some, scores);
      const Band keep = weigh(part, scores, count);
      for (int64_t d = 0; d < rank_; d += kTile) {
        multiply<true>(block + d, 1, key_stride_, scores, count, keep, part.sums() + d);
      }
    }
  }

  void hide(int64_t band, Range keys, Band* scores) const {
    const Tensor& mask = a_.mask;
    const int64_t sequence = band / bands_, first_diagonal = length_of(sequence) - queries_;
    const Range rows = Range{0, queries_ * heads_}.from(band % bands_ * kBand, kBand);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t query = row / heads_, diagonal = first_diagonal + query, lane = row % kBand;
      const Range seen{a_.left < 0 ? 0 : diagonal - a_.left,
                       a_.right < 0 ? keys.end : diagonal + a_.right + 1};
      if (mask) {
        const char* entry = mask.at(sequence % mask.size[0], row % heads_ % mask.size[1],
                                    query % mask.size[2], keys.begin % mask.size[3]);
        const int64_t step = mask.size[3] > 1 ? mask.stride[3] * mask.item_bytes() : 0;
        for (int64_t j = 0; j < keys.size(); ++j, entry += step) {
          if (mask.dtype != Dtype::kBool) {
            scores[j][lane] += with_float_type(mask.dtype, [&](auto type) {
              return load_one(reinterpret_cast<const decltype(type)*>(entry));
            });
          } else if (!*entry) {
            scores[j][lane] = -kInfinity;
          }
        }
      }
      for (Range hidden : {Range{0, seen.begin} & keys, Range{seen.end, keys.end} & keys}) {
        for (int64_t j = hidden.begin; j < hidden.end; ++j)
          scores[j - keys.begin][lane] = -kInfinity;
      }
    }
  }

  // Turns scores into weights. It returns the factor of what was summed before them.
  static Band weigh(Part& part, Band* scores, int64_t count) {
    Band keep;
    for (int v = 0; v < kBandVecs; ++v) {
      Vec most = part.largest.v[v], total{};
      for (int64_t j = 0; j < count; ++j) most = max(scores[j].v[v], most);
      for (int64_t j = 0; j < count; ++j)
        total += scores[j].v[v] = exp_bounded(scores[j].v[v] - most);
      keep.v[v] = exp_bounded(part.largest.v[v] - most);
      part.total.v[v] = fma(part.total.v[v], keep.v[v], total), part.largest.v[v] = most;
    }
    return keep;
  }

  // Leaves the band's results in its first part.
  void merge(int64_t band) const {
    const FlushDenormals flush;
    int64_t count = 1;
    while (count < parts_ && !keys_of(band, count).empty()) ++count;
    Band sinks, shares[kManyTasks];
    for (int lane = 0; lane < kBand; ++lane) {
      const int64_t head = (band % bands_ * kBand + lane) % heads_;
      sinks[lane] = a_.sinks ? read<float>(a_.sinks.at(head)) : -kInfinity;
    }
    for (int v = 0; v < kBandVecs; ++v) {
      Vec most = sinks.v[v];
      for (int64_t i = 0; i < count; ++i) most = max(part_of(band, i).largest.v[v], most);
      Vec total = exp_bounded(sinks.v[v] - most);
      for (int64_t i = 0; i < count; ++i) {
        shares[i].v[v] = exp_bounded(part_of(band, i).largest.v[v] - most);
        total = fma(part_of(band, i).total.v[v], shares[i].v[v], total);
      }
      for (int64_t i = 0; i < count; ++i)
        shares[i].v[v] = total == 0 ? Vec{} : shares[i].v[v] / total;
    }
    Band* to = part_of(band, 0).sums();
    for (int64_t i = 0; i < count; ++i) {
      const Band* sums = part_of(band, i).sums();
      for (int64_t d = 0; d < rank_; ++d) {
        KL_UNROLL
        for (int v = 0; v < kBandVecs; ++v) {
          to[d].v[v] = fma(sums[d].v[v], shares[i].v[v], i ? to[d].v[v] : Vec{});
        }
      }
    }
  }

  void expand(const HeadTask& task) const {
    const int64_t end = (task.head + 1) * (key_dim_ + value_dim_);
    const Range rows{end - value_dim_, end};
    for (int64_t i = 0; i < task.tokens.size(); ++i) {
      const int64_t row = row_of(task.tokens.begin + i, task.head);
      Band* from = part_of(row / kBand, 0).sums();
      for (int64_t d = 0; d < rank_; ++d) task.latents.row(i)[d] = from[d][row % kBand];
    }
    weight_.expand(rows, task.latents, task.heads, task.tile);
    with_float_type(a_.out.dtype, [&](auto type) {
      for (int64_t i = 0; i < task.tokens.size(); ++i) {
        const int64_t token = task.tokens.begin + i;
        auto* to = a_.out.at<decltype(type)>(token / queries_, token % queries_, task.head);
        const float* from = task.heads.row(i) + weight_.lead(rows);
        for_each_vec(value_dim_, [&](int64_t d, int lanes) KL_INLINE_LAMBDA {
          store(to + d, load(from + d, lanes), lanes);
        });
      }
    });
  }

  const Arguments& a_;
  const LatentWeight& weight_;
  const int64_t queries_, heads_, rank_, width_, key_dim_, value_dim_, tokens_;
  const int64_t bands_, all_bands_, parts_, part_bands_, key_stride_;
  Band *absorbed_ = nullptr, *partials_ = nullptr;
};

Error check(const Arguments& a) {
  const int64_t batch = a.q.size[0], queries = a.q.size[1], heads = a.q.size[2];
  const int64_t keys = a.latent.size[1];
  KL_REQUIRE(a.q.is_float() && a.latent.is_float() && a.rope.is_float() && a.out.is_float(),
             "q, latent and rope must hold floats");
  KL_REQUIRE(a.q.dims == 4 && a.latent.has_shape({batch, keys, a.latent.size[2]}) &&
                 a.rope.has_shape({batch, keys, a.rope.size[2]}) && a.rope.size[2] <= a.q.size[3] &&
                 a.out.has_shape({batch, queries, heads, a.out.size[3]}) && a.out.is_contiguous(),
             "q, latent and rope do not agree in their sizes");
  KL_REQUIRE(!a.sinks || (a.sinks.dtype == Dtype::kF32 && a.sinks.has_shape({heads})),
             "sinks must have a float32 for each head");
  KL_REQUIRE(a.left < INT32_MAX && a.right < INT32_MAX, "window is too wide");
  if (a.mask) {
    const int64_t scores[] = {batch, heads, queries, keys};
    bool fits = a.mask.dims == 4 && (a.mask.is_float() || a.mask.dtype == Dtype::kBool);
    for (int dim = 0; dim < 4; ++dim)
      fits &= a.mask.size[dim] == 1 || a.mask.size[dim] == scores[dim];
    KL_REQUIRE(fits, "attn_mask does not broadcast to the scores");
  }
  if (a.starts) {
    KL_REQUIRE(a.starts.dtype == Dtype::kI32 && a.starts.has_shape({batch + 1}),
               "cu_seqlens must have an int32 for each sequence, and one more");
    for (int64_t n = 0; n < batch; ++n) {
      const int64_t length = a.starts.index(n + 1) - a.starts.index(n);
      KL_REQUIRE(0 <= length && length <= keys,
                 "cu_seqlens gives a length that is negative, or more than latent has");
    }
  }
  return nullptr;
}

Error attend(const Arguments& a) {
  if (Error error = check(a)) return error;
  if (a.out.count() == 0) return nullptr;
  LatentWeight weight;
  const int64_t rows = a.q.size[2] * (a.q.size[3] - a.rope.size[2] + a.out.size[3]);
  if (Error error = weight.take(a.weight, a.format, rows, a.latent.size[2])) return error;
  return Attention(a, weight).run();
}

}  // namespace

KL_EXPORT(forward, Arguments, attend)

}  // namespace kl::KL_ISA
