// The next token of each row of logits: the likeliest, or one drawn after the filters.
#include <float.h>

#include "ops/sampling/levels.h"
#include "shared/csrc/rows/rows.h"
#include "shared/csrc/scratch.h"
#include "shared/csrc/simd/math.h"

namespace kl::KL_ISA {

struct SampleArgs {
  KL_FIELDS(RowTensor logits; Tensor uniform, history, banned, tokens;
            double repetition_penalty, presence_penalty, frequency_penalty, temperature, top_p,
            min_p;
            int64_t top_k, min_tokens_to_keep;)
};

// One thread's memory, for a row of `size` scores in whole blocks.
struct Work {
  Work(Scratch& scratch, int64_t tokens)
      : size(round_up(tokens, kBlock)),
        peak_count(size / kBlock * kLanes),
        scores(scratch.take(size + kLanes)),
        peaks(scratch.take(peak_count)),
        spare(scratch.take(spare_floats(size))),
        masses(scratch.take(size / kBlock)),
        weights(scratch.take(size)),
        numbers(scratch.take<uint32_t>(size)) {}

  int64_t size, peak_count;
  float *scores, *peaks, *spare, *masses, *weights;
  uint32_t* numbers;  // first each token's uses, then the tokens that are still in question
};

// As torch.argmax: the first NaN, or else the first of the largest. `peaks`, if given, gets the
// largest score in each lane of each block.
template <class T>
__attribute__((noinline)) int64_t first_largest(const T* scores, int64_t n, float* peaks) {
  float best = -kInfinity;
  int64_t place = 0;
  for (int64_t start = 0; start < n; start += kBlock) {
    const T* block = scores + start;
    T last[kBlock];
    if (n - start < kBlock) {  // filled up with its own last score
      for (int i = 0; i < kBlock; ++i) last[i] = read<T>(block + lesser<int64_t>(i, n - start - 1));
      block = last;
    }
    Vec top = load(block), other = load(block + kLanes), total = top + other;
    KL_UNROLL
    for (int i = 2 * kLanes; i < kBlock; i += 2 * kLanes) {
      const Vec a = load(block + i), b = load(block + i + kLanes);
      top = max(top, a), other = max(other, b), total += a + b;
    }
    top = max(top, other);
    if (peaks) store(peaks + start / kBlock * kLanes, top);
    if (!any((top > best) | (total != total))) continue;
    if (any(total != total)) {  // which opposite infinities also bring about
      for (int i = 0; i < kBlock; ++i) {
        if (__builtin_isnan(load_one(block + i))) return start + i;
      }
    }
    if (any(top > best)) best = largest(top), place = start;
  }
  while (place + 1 < n && load_one(scores + place) != best) ++place;
  return place;
}

// Calls `body(token)` for each id of a row that names one of n tokens.
template <class Body>
KL_INLINE void for_each_token(const Tensor& ids, int64_t row, int64_t n, Body body) {
  const int64_t length = ids ? row_length(ids) : 0;
  for (int64_t i = 0; i < length; ++i) {
    const int64_t token = ids.dims == 1 ? ids.index(i) : ids.index(row, i);
    if (token >= 0 && token < n) body(token);
  }
}

// Each step rounds to float32 as torch's does, so that the same scores come out equal.
void write_scores(const SampleArgs& args, int64_t row, const Work& work) {
  const int64_t n = args.logits.size[1];
  const float temperature = args.uniform ? float(args.temperature) : 1;
  const float repetition = float(args.repetition_penalty), presence = float(args.presence_penalty),
              frequency = float(args.frequency_penalty);
  float* scores = work.scores;
  uint32_t* uses = work.numbers;
  if (frequency != 0) {
    for_each_token(args.history, row, n, [&](int64_t token) { uses[token] = 0; });
    for_each_token(args.history, row, n, [&](int64_t token) { ++uses[token]; });
  }
  with_float_type(args.logits.dtype, [&](auto tag) {
    const auto* logits = args.logits.at<decltype(tag)>(row);
    for_each_vec(n, [&](int64_t i, int lanes) KL_INLINE_LAMBDA {
      const Vec some = load(logits + i, lanes);
      store(scores + i, temperature == 1 ? some : some / temperature);
    });
    for_each_token(args.history, row, n, [&](int64_t token) {
      const float logit = load_one(logits + token);
      const float lowered = (logit < 0 ? logit * repetition : logit / repetition) - presence;
      scores[token] = (frequency != 0 ? lowered - frequency * uses[token] : lowered) / temperature;
    });
  });
  for_each_token(args.banned, 0, n, [&](int64_t token) { scores[token] = -kInfinity; });
  for (int64_t i = n; i < work.size; ++i) scores[i] = -kInfinity;
}

inline float kth_largest(const float* scores, int64_t n, float top, int64_t k, float* spare) {
  return find_level(scores, nullptr, n, top, double(n - k), spare).score;
}

// Moves a few scores, among them the k largest, to the front. Returns how many, in whole vectors.
int64_t shortlist(const Work& work, float top, int64_t k) {
  // k peaks reach this bound, so k scores do.
  const float bound =
      greater(-FLT_MAX, kth_largest(work.peaks, work.peak_count, top, k, work.spare));
  int64_t kept = 0;
  for (int64_t start = 0; start < work.size; start += kBlock) {
    if (!any(load(work.peaks + start / kBlock * kLanes) >= bound)) continue;
    for_each_within(work.scores, start, start + kBlock, bound, top, [&](int64_t i) {
      work.numbers[kept] = uint32_t(i);
      work.scores[kept++] = work.scores[i];
    });
  }
  store(work.scores + kept, splat(-kInfinity));
  return round_up(kept, kLanes);
}

// Sets the first n weights to `weight_at(i)`, a vector at a time, and returns their sum.
template <class Weight>
KL_INLINE double write_weights(const Work& work, int64_t n, Weight weight_at) {
  float* weights = work.weights;
  double total = 0;
  for (int64_t start = 0; start < n; start += kBlock) {
    Vec masses{};
    for (int64_t i = start; i < lesser(n, start + kBlock); i += kLanes) {
      const Vec some = weight_at(i);
      store(weights + i, some);
      masses += some;
    }
    total += work.masses[start / kBlock] = sum(masses);
  }
  return total;
}

// The most weight that top-p drops. transformers compares shares in float32, which decides a
// boundary that is met exactly, as by ten equal tokens at 0.9.
inline double dropped_mass(double top_p, double total) {
  const float share = float(1 - top_p);
  const int32_t next = read<int32_t>(&share) + 1;
  return (double(share) + read<float>(&next)) / 2 / (1 / float(total));
}

// Zeroes the weights that top-p and min-p drop, and returns the sum of the others.
double filter(const SampleArgs& args, const Work& work, int64_t n, float top, double total) {
  const float *scores = work.scores, *weights = work.weights;
  Cut nucleus{-kInfinity, 0}, spared{kInfinity, 0};
  if (args.top_p < 1) {
    const double limit = dropped_mass(args.top_p, total);
    const Level level = find_level(scores, weights, n, top, limit, work.spare);
    nucleus = cut_in(level, scores, n, limit, exp_bounded(splat(level.score - top))[0]);
  }
  if (args.min_tokens_to_keep > 1) {
    const double limit = double(n - lesser(n, args.min_tokens_to_keep));
    spared = cut_in(find_level(scores, nullptr, n, top, limit, work.spare), scores, n, limit, 1);
  }
  const float min_p = float(args.min_p);
  return write_weights(work, n, [&](int64_t i) KL_INLINE_LAMBDA {
    const Vec score = load(scores + i), weight = load(weights + i);
    const IVec passes = nucleus.is_reached_by(score, i) & (weight >= min_p);
    return Vec(IVec(weight) & (passes | spared.is_reached_by(score, i)));
  });
}

// The first of n values at which their sum passes `target`, which is then made relative to that
// value's start. If rounding leaves the sum short, the last that is not zero.
inline int64_t first_past(const float* values, int64_t n, double& target) {
  int64_t place = 0;
  double reached = 0, start = 0;
  for (int64_t i = 0; i < n && reached <= target; ++i) {
    if (values[i] > 0) place = i, start = reached, reached += values[i];
  }
  target -= start;
  return place;
}

Error draw(const SampleArgs& args, const Work& work, double uniform, int64_t& token) {
  KL_REQUIRE(uniform >= 0 && uniform < 1, "uniform must be at least 0 and below 1");
  const float* scores = work.scores;
  const float top = scores[first_largest(scores, work.size, work.peaks)];
  KL_REQUIRE(top < kInfinity, "logits has a row with NaN or +inf, so nothing can be drawn");
  KL_REQUIRE(top > -kInfinity, "logits has a row whose tokens are all -inf or banned");

  const int64_t k = args.top_k ? greater(args.top_k, args.min_tokens_to_keep) : work.size;
  const bool is_short = k <= work.peak_count / 2;
  const int64_t n = is_short ? shortlist(work, top, k) : work.size;
  const float least = k < n ? kth_largest(scores, n, top, k, work.spare) : -kInfinity;
  double total = write_weights(work, n, [&](int64_t i) KL_INLINE_LAMBDA {
    const Vec some = load(scores + i);
    return Vec(IVec(exp_bounded(some - top)) & (some >= least));
  });
  if (args.top_p < 1 || args.min_p > 0) total = filter(args, work, n, top, total);

  double target = uniform * total;
  const int64_t start = first_past(work.masses, ceil_div(n, kBlock), target) * kBlock;
  token = start + first_past(work.weights + start, lesser<int64_t>(kBlock, n - start), target);
  if (is_short) token = work.numbers[token];
  return nullptr;
}

Error choose(const SampleArgs& args, int64_t row, const Work& work, int64_t& token) {
  write_scores(args, row, work);
  const Tensor& uniform = args.uniform;
  if (!uniform) {
    token = first_largest(work.scores, work.size, nullptr);
    return nullptr;
  }
  const char* number = uniform.at(row);
  const bool is_wide = uniform.dtype == Dtype::kF64;
  return draw(args, work, is_wide ? read<double>(number) : read<float>(number), token);
}

Error sample(const SampleArgs& args) {
  const Tensor &logits = args.logits, &uniform = args.uniform, &history = args.history;
  KL_REQUIRE(logits.dims == 2 && has_float_rows(logits), "logits must be a matrix of floats");
  const int64_t rows = logits.size[0], n = logits.size[1];
  KL_REQUIRE(args.tokens.dtype == Dtype::kI64 && args.tokens.has_shape({rows}),
             "tokens must hold an int64 for each row");
  if (!rows) return nullptr;
  KL_REQUIRE(n > 0 && n <= 1 << 30, "logits must have 1 to 2**30 tokens");
  const bool is_real = uniform.dtype == Dtype::kF32 || uniform.dtype == Dtype::kF64;
  KL_REQUIRE(!uniform || (is_real && uniform.has_shape({rows})),
             "uniform must hold a float32 or float64 for each row");
  KL_REQUIRE(!history || (history.is_index() && history.dims == 2 && history.size[0] == rows),
             "history must hold a row of ids for each row of logits");
  KL_REQUIRE(!args.banned || (args.banned.is_index() && args.banned.dims == 1),
             "banned must be a list of ids");
  KL_REQUIRE(args.top_k >= 0 && args.top_p >= 0 && args.min_p <= 1 && args.min_tokens_to_keep > 0,
             "top_k, top_p, min_p or min_tokens_to_keep is out of range");

  const bool reads_in_place = !uniform && !history.count() && !args.banned.count();
  Scratch sizes;
  Work(sizes, reads_in_place ? 0 : n);
  Error fault = nullptr;
  const auto serve = [&](int64_t row, char* memory) {
    Scratch scratch(memory);
    int64_t token = 0;
    if (reads_in_place) {
      token = with_float_type(logits.dtype, [&](auto tag) {
        return first_largest(logits.at<decltype(tag)>(row), n, nullptr);
      });
    } else if (const Error error = choose(args, row, Work(scratch, n), token)) {
      __atomic_store_n(&fault, error, __ATOMIC_RELAXED);
    }
    write(args.tokens.at(row), token);
  };
  const Error error = parallel_tasks(args.runtime, rows, 8.0 * rows * n, sizes.bytes(), serve);
  return error ? error : fault;
}

KL_EXPORT(forward, SampleArgs, sample)

}  // namespace kl::KL_ISA
