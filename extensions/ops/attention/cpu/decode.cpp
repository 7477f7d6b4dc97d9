// Forward for few queries. Long sequences are split among threads, and the parts then merged.
#include "shared/csrc/simd/denormals.h"
#include "shared/csrc/threading.h"
#include "ops/attention/cpu/decode_tile.h"
#include "ops/attention/cpu/mask.h"
#include "shared/csrc/scratch.h"

namespace kl::KL_ISA {
namespace {

// A row's softmax over the keys seen so far.
struct RowState {
  Vec sum;  // its lanes add up to the sum
  float largest;
};

// Where the parts' results wait to be merged; by sequence, part, key head and row.
struct Partials {
  RowState* states;
  float* outputs;
};

// How the work is cut. The parts depend on the shapes alone, so the thread count changes no bit.
struct Plan {
  int64_t rows, parts, heads_per_task, head_groups;
  double work;
  Steps k, v;

  Plan(const Problem& p, const Extent& extent)
      : rows(extent.queries * p.group()),
        work(extent.work * (1 + 4.0 / rows)),
        k(p.dim()),
        v(p.value_dim()) {
    // Where a token's heads lie together, a task takes them together and so reads in order.
    const bool interleaved = p.k.stride[2] < p.k.stride[1];
    const int64_t streams = p.sequences() * (interleaved ? 1 : p.kv_heads());
    const int64_t keys = lesser(extent.keys, p.left + p.right + extent.queries);
    parts = greater<int64_t>(1, lesser(keys / 256, ceil_div(64, streams)));
    // A few tasks must come in pairs, or one thread has twice the other's work.
    const int64_t tasks = streams * parts;
    parts += tasks % 2 && tasks < 16 && keys >= 2 * kDecodeBlock && work >= kLeastParallelWork;
    // Reading some heads of each token is slow, so they are split only for idle threads.
    const int64_t groups = ceil_div(p.runtime.threads, streams * parts);
    heads_per_task = interleaved ? ceil_div(p.kv_heads(), groups) : 1;
    head_groups = ceil_div(p.kv_heads(), heads_per_task);
  }

  int64_t slot(const Problem& p, int64_t sequence, int64_t part, int64_t kv_head) const {
    return ((sequence * parts + part) * p.kv_heads() + kv_head) * rows;
  }
};

// One block's rows of K or V, for key head 0.
struct Block {
  Range keys;
  char *k[kDecodeBlock], *v[kDecodeBlock];

  void locate(const Sequence& sequence, Range range) {
    keys = range;
    sequence.key_rows(sequence.p.k, 0, keys, k);
    sequence.key_rows(sequence.p.v, 0, keys, v);
    for (int64_t j = keys.size(); j < kDecodeBlock; ++j) k[j] = k[j - 1], v[j] = v[j - 1];
  }
};

template <class T>
class DecodeTask {
  // This block and the next stay in the second-level cache.
  static constexpr int kBlock = kDecodeBlock * 2 / sizeof(T);

 public:
  DecodeTask(const Problem& p, const Plan& plan, Scratch& scratch)
      : p_(p),
        plan_(plan),
        rows_(scratch.take<Row>(plan.heads_per_task * plan.rows)),
        mask_rows_(scratch.take<char*>(plan.heads_per_task * plan.rows)),
        queries_(scratch.take(plan.heads_per_task * plan.rows * plan.k.padded)),
        copied_keys_(scratch.take<T>(kDecodeBlock * plan.k.padded)),
        copied_values_(scratch.take<T>(kDecodeBlock * plan.v.padded)) {}

  void run(const Sequence& sequence, Range heads, Range keys, Partials results) {
    sequence_ = &sequence, heads_ = heads, results_ = results;
    start();
    Block blocks[2];
    Block *block = blocks, *next = blocks + 1;
    for (bool more = find_block(keys, *block); more; std::swap(block, next)) {
      more = find_block(keys, *next);
      for (int64_t head = heads.begin; head < heads.end; ++head) {
        const int64_t share = head - heads.begin;
        attend(*block, head,
               more ? Streams{share_of(p_.k, next->k, share), share_of(p_.v, next->v, share)}
                    : Streams{idle(), idle()});
      }
    }
  }

 private:
  void start() {
    const int64_t count = sequence_->rows();
    for (int64_t head = heads_.begin; head < heads_.end; ++head) {
      sequence_->for_each_row(head, {0, count}, [&](int64_t i, Row row) {
        const int64_t at = (head - heads_.begin) * plan_.rows + i;
        rows_[at] = row;
        if (p_.mask)
          mask_rows_[(head - heads_.begin) * count + i] = sequence_->at_head_first(p_.mask, row);
        results_.states[at] = {Vec{}, kLowest};
        // Where the last step repeats columns, the query has zeros.
        T* query = copied_keys_;
        copy_row(sequence_->at(p_.q, row), p_.q, query);
        const int64_t tail = plan_.k.padded - kStep, repeated = plan_.k.repeated();
        if (repeated) {
          memmove(query + tail + repeated, query + tail, (kStep - repeated) * sizeof(T));
          memset(query + tail, 0, repeated * sizeof(T));
        }
        for (int64_t d = 0; d < plan_.k.padded; d += kStep) {
          const TwoVecs x = load_two(query + d);
          store(queries_ + at * plan_.k.padded + d, x.first * float(p_.scale));
          store(queries_ + at * plan_.k.padded + d + kLanes, x.second * float(p_.scale));
        }
      });
    }
    memset(results_.outputs, 0, heads_.size() * plan_.rows * plan_.v.padded * sizeof(float));
  }

  // Takes from `keys` the next block in which the mask leaves anything.
  bool find_block(Range& keys, Block& block) const {
    while (!keys.empty()) {
      const Range range = Range{keys.begin, keys.begin + kBlock} & keys;
      const Range seen = p_.mask ? all_mask_rows().scan(range).visible : range;
      if (seen.empty()) {
        // Hidden keys come in long runs, which a longer scan crosses faster.
        const Range ahead = Range{keys.begin, keys.begin + 32 * kDecodeBlock} & keys;
        const Range visible = all_mask_rows().scan(ahead).visible;
        const int64_t hidden = (visible.begin - keys.begin) / kBlock * kBlock;
        keys.begin = visible.empty() ? ahead.end : keys.begin + hidden;
        continue;
      }
      // Where blocks begin must not depend on which heads share a task, or the bits would.
      keys.begin = range.end;
      block.locate(*sequence_, {range.begin, seen.end});
      return true;
    }
    return false;
  }

  MaskRows all_mask_rows() const {
    const int64_t heads = p_.mask.stride[1] ? heads_.size() : 1;
    return {*sequence_, mask_rows_, heads * sequence_->rows()};
  }

  static HeadRows rows_of(const Tensor& x, char* const* addresses, int64_t head) {
    return {addresses, int64_t(head * x.stride[2] * sizeof(T))};
  }

  // While each head is attended, an equal share of the next block is fetched. Returns where that
  // share starts if it is one run of memory; scattered rows are asked for at once instead.
  uintptr_t share_of(const Tensor& x, char* const* tokens, int64_t share) const {
    const int64_t bytes = x.size[3] * sizeof(T), heads = heads_.size();
    auto row = [&](uint32_t i) {
      const uint32_t n = share * kBlock + i;
      const T* address = rows_of(x, tokens, heads_.begin + n % heads).template row<T>(n / heads);
      return reinterpret_cast<uintptr_t>(address);
    };
    if (row(kBlock - 1) - row(0) == uintptr_t((kBlock - 1) * bytes)) return row(0);
    for (int i = 0; i < kBlock && x.stride[3] == 1; ++i) {
      for (int64_t byte = 0; byte < bytes; byte += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(row(i) + byte), 0, 2);
      }
    }
    return idle();
  }

  // Somewhere harmless for a stream with nothing to fetch.
  uintptr_t idle() const { return reinterpret_cast<uintptr_t>(copied_keys_); }

  // Contiguous, and padded with zeros to one step if it is shorter.
  static void copy_row(const void* row, const Tensor& x, T* copy) {
    memset(copy, 0, kStep * sizeof(T));
    if (x.stride[3] == 1) return void(memcpy(copy, row, x.size[3] * sizeof(T)));
    const T* from = static_cast<const T*>(row);
    for (int64_t d = 0; d < x.size[3]; ++d) copy[d] = read<T>(from + d * x.stride[3]);
  }

  // The rows themselves if they can be read in steps, else copies.
  static HeadRows whole_rows(HeadRows rows, int count, const Tensor& x, int64_t length, T* copies,
                             char** addresses) {
    if (x.stride[3] == 1 && x.size[3] >= kStep) return rows;
    for (int j = 0; j < kDecodeBlock; ++j) {
      if (j < count) copy_row(rows.row<T>(j), x, copies + j * length);
      addresses[j] = reinterpret_cast<char*>(copies + lesser(j, count - 1) * length);
    }
    return {addresses, 0};
  }

  void attend(const Block& block, int64_t head, Streams upcoming) {
    char *key_copies[kDecodeBlock], *value_copies[kDecodeBlock];
    const int count = block.keys.size();
    const HeadRows keys = whole_rows(rows_of(p_.k, block.k, head), count, p_.k, plan_.k.padded,
                                     copied_keys_, key_copies);
    const HeadRows values = whole_rows(rows_of(p_.v, block.v, head), count, p_.v, plan_.v.padded,
                                       copied_values_, value_copies);
    const int64_t rows = sequence_->rows();
    for (int64_t first = 0; first < rows; first += kDecodeRows) {
      const Pass pass{block.keys, head - heads_.begin, first, keys, values, upcoming};
      switch (rows - first) {
        case 1:
          attend_rows<1>(pass);
          break;
        case 2:
          attend_rows<2>(pass);
          break;
        case 3:
          attend_rows<3>(pass);
          break;
        default:
          attend_rows<kDecodeRows>(pass);
      }
    }
  }

  struct Pass {
    Range range;
    int64_t head, first_row;  // the head is counted from this task's first
    HeadRows keys, values;
    Streams upcoming;
  };

  template <int kRows>
  void attend_rows(const Pass& pass) {
    Vec products[kRows * kDecodeBlock], weights[kRows * kDecodeBlock / kLanes];
    const int count = pass.range.size();
    Streams upcoming = pass.upcoming;
    const int64_t at = pass.head * plan_.rows + pass.first_row;
    dot_keys<T, kRows>(queries_ + at * plan_.k.padded, plan_.k, pass.keys, upcoming,
                       round_up(count, kLanes), products);
    for (int r = 0; r < kRows; ++r) {
      weigh(pass, pass.first_row + r, products + r * kDecodeBlock,
            weights + r * kDecodeBlock / kLanes);
    }
    add_values<T, kRows>(reinterpret_cast<float*>(weights), pass.values, upcoming, count,
                         results_.outputs + at * plan_.v.padded, plan_.v);
  }

  // Turns one row's products into weights, and brings its softmax up to date.
  void weigh(const Pass& pass, int64_t row_number, const Vec* products, Vec* weights) {
    const int64_t at = pass.head * plan_.rows + row_number;
    const Range keys = pass.range;
    const int64_t diagonal = rows_[at].diagonal;
    const int vecs = ceil_div(keys.size(), kLanes);
    const bool plain = !p_.softcap && !p_.slopes && !p_.mask && keys.size() % kLanes == 0 &&
                       diagonal - keys.begin <= p_.left && keys.end - 1 - diagonal <= p_.right;
    RowState& state = results_.states[at];
    Vec most = splat(state.largest);
    for (int v = 0; v < vecs; ++v) {
      weights[v] = sum_each(products + v * kLanes);
      if (!plain) weights[v] = adjusted(weights[v], pass, row_number, keys.begin + v * kLanes);
      most = max(weights[v], most);
    }
    if (any(most > state.largest)) {
      const float raised = largest(most);
      const Vec rescale = exp_bounded(splat(state.largest - raised));
      Vec* output = reinterpret_cast<Vec*>(results_.outputs + at * plan_.v.padded);
      for (int64_t d = 0; d < plan_.v.padded / kLanes; ++d) output[d] *= rescale;
      state = {state.sum * rescale, raised};
    }
    Vec sum{};
    for (int v = 0; v < vecs; ++v) sum += weights[v] = exp_bounded(weights[v] - state.largest);
    state.sum += sum;
  }

  KL_INLINE Vec adjusted(Vec score, const Pass& pass, int64_t row_number, int64_t key) const {
    const Row& row = rows_[pass.head * plan_.rows + row_number];
    const int lanes = lesser<int64_t>(kLanes, pass.range.end - key);
    const IVec distance = int32_t(row.diagonal - key) - lane_numbers();
    if (p_.softcap) score = tanh(score * float(1 / p_.softcap)) * float(p_.softcap);
    if (p_.slopes) score = with_alibi(score, distance, splat(sequence_->slope(row)));
    if (p_.mask) {
      score = masked(score,
                     all_mask_rows().bias(pass.head * sequence_->rows() + row_number, key, lanes));
    }
    score = banded(score, distance, p_.left, p_.right);
    return lane_numbers() < lanes ? score : splat(-kInfinity);
  }

  const Problem& p_;
  const Plan& plan_;
  Row* rows_;
  char** mask_rows_;
  float* queries_;
  T *copied_keys_, *copied_values_;
  const Sequence* sequence_ = nullptr;
  Range heads_{};
  Partials results_{};
};

// Writes one key head's outputs from its parts, which lie `step` rows apart.
template <class T>
void merge(const Sequence& sequence, int64_t kv_head, const Plan& plan, Partials first,
           int64_t step) {
  const Problem& p = sequence.p;
  sequence.for_each_row(kv_head, {0, sequence.rows()}, [&](int64_t i, Row row) {
    const float sink = sequence.sink(row);
    float most = greater(kLowest, sink);
    for (int64_t part = 0; part < plan.parts; ++part) {
      most = greater(most, first.states[part * step + i].largest);
    }
    float total = exp_bounded(splat(sink - most))[0];
    Vec* output = reinterpret_cast<Vec*>(first.outputs + i * plan.v.padded);
    for (int64_t part = 0; part < plan.parts; ++part) {
      const RowState& state = first.states[part * step + i];
      const Vec weight = exp_bounded(splat(state.largest - most));
      const Vec* own = output + part * step * plan.v.padded / kLanes;
      total += sum(state.sum * weight);
      for (int64_t d = 0; d < plan.v.padded / kLanes; ++d) {
        output[d] = fma(own[d], weight, part ? output[d] : Vec{});
      }
    }
    if (p.lse) write(sequence.at_head_first(p.lse, row), log_sum_exp(most, total));
    T* to = reinterpret_cast<T*>(sequence.at(p.out, row));
    const float inverse = 1 / total;
    for (int64_t d = 0; d < plan.v.padded; d += kStep) {
      const TwoVecs two = in_memory_order({output[d / kLanes], output[d / kLanes + 1]}, T{});
      for_each_vec(lesser<int64_t>(kStep, p.value_dim()), [&](int64_t half, int lanes) {
        const Vec sums = half ? two.second : two.first;
        store(to + plan.v.column(d) + half, total == 0 ? Vec{} : sums * inverse, lanes);
      });
    }
  });
}

Partials take_partials(Scratch& scratch, const Plan& plan, int64_t rows) {
  return {scratch.take<RowState>(rows), scratch.take(rows * plan.v.padded)};
}
Partials from_row(Partials all, const Plan& plan, int64_t row) {
  return {all.states + row, all.outputs + row * plan.v.padded};
}

template <class T>
Error decode_as(const Problem& p, const Extent& extent) {
  const Plan plan(p, extent);
  // A task that sees all of its keys finishes by itself, in its own memory.
  const bool split = plan.parts > 1;
  const int64_t shared_rows = split ? plan.slot(p, p.sequences(), 0, 0) : 0;
  const int64_t own_rows = split ? 0 : plan.heads_per_task * plan.rows;
  Scratch shared_needed, needed;
  take_partials(shared_needed, plan, shared_rows);
  take_partials(needed, plan, own_rows);
  DecodeTask<T>(p, plan, needed);
  const Buffer shared_memory(shared_needed.bytes());
  if (!shared_memory) return kOutOfMemory;
  Scratch shared(shared_memory.get());
  const Partials partials = take_partials(shared, plan, shared_rows);

  const int64_t tasks = p.sequences() * plan.parts * plan.head_groups;
  const int64_t bytes = needed.bytes();
  const Error error =
      parallel_tasks(p.runtime, tasks, plan.work, bytes, [&](int64_t task, char* memory) {
        const int64_t first_head = task % plan.head_groups * plan.heads_per_task;
        const Range heads{first_head, lesser(first_head + plan.heads_per_task, p.kv_heads())};
        const int64_t part = task / plan.head_groups % plan.parts;
        const Sequence sequence(p, task / plan.head_groups / plan.parts);
        if (sequence.rows() == 0) return;
        const Range band = sequence.band({0, sequence.rows()});
        const int64_t length =
            round_up(ceil_div(greater<int64_t>(band.size(), 0), plan.parts), kDecodeBlock);
        const Range keys =
            Range{band.begin + part * length, band.begin + (part + 1) * length} & band;

        const FlushDenormals flush;
        Scratch scratch(memory);
        Partials results = take_partials(scratch, plan, own_rows);
        if (split)
          results = from_row(partials, plan, plan.slot(p, sequence.number, part, heads.begin));
        DecodeTask<T>(p, plan, scratch).run(sequence, heads, keys, results);
        for (int64_t head = heads.begin; head < heads.end && !split; ++head) {
          merge<T>(sequence, head, plan, from_row(results, plan, (head - heads.begin) * plan.rows),
                   0);
        }
      });
  if (error || !split) return error;
  return parallel_tasks(p.runtime, p.sequences() * p.kv_heads(), 4.0 * shared_rows * plan.v.padded,
                        0, [&](int64_t unit, char*) {
                          const int64_t n = unit / p.kv_heads(), head = unit % p.kv_heads();
                          const FlushDenormals flush;
                          merge<T>(Sequence(p, n), head, plan,
                                   from_row(partials, plan, plan.slot(p, n, 0, head)),
                                   p.kv_heads() * plan.rows);
                        });
}

}  // namespace

Error decode(const Problem& p, const Extent& extent) {
  return with_float_type(p.q.dtype,
                         [&](auto type) { return decode_as<decltype(type)>(p, extent); });
}

}  // namespace kl::KL_ISA
