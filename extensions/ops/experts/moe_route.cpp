// Scoring a token's experts, and choosing the best.
#include "shared/csrc/scratch.h"
#include "shared/csrc/simd/math.h"
#include "shared/csrc/threading.h"

namespace kl::KL_ISA {
namespace {

struct Arguments {
  // clang-format off
  KL_FIELDS(
    Tensor logits; int64_t top_k, scoring; Tensor bias; int64_t groups, top_groups, normalize;
    double scale; Tensor weights, expert_ids;)
  // clang-format on
};

constexpr int64_t kSigmoid = 1;

// As in torch's sort, NaN is the highest.
KL_INLINE bool is_above(float a, float b) { return !(a <= b) && b == b; }

// The places of the `count` highest values, in falling order. Of equal ones, the first.
void highest(const float* values, int64_t length, int64_t count, int64_t* best) {
  for (int64_t i = 0; i < length; ++i) {
    int64_t place = lesser(i, count);
    for (; place && is_above(values[i], values[best[place - 1]]); --place) {
      if (place < count) best[place] = best[place - 1];
    }
    if (place < count) best[place] = i;
  }
}

void widen(const Tensor& t, const char* from, int64_t stride, int64_t count, float* to) {
  with_float_type(t.dtype, [&](auto type) KL_INLINE_LAMBDA {
    const auto* values = reinterpret_cast<const decltype(type)*>(from);
    for_each_vec(count, [&](int64_t i, int lanes) KL_INLINE_LAMBDA {
      store(to + i, load_strided(values + i * stride, stride, lanes));
    });
  });
}

class Router {
 public:
  // Scratch memory comes in whole cache lines, so there is room for whole vectors.
  Router(const Arguments& a, Scratch& scratch)
      : a_(a),
        experts_(a.logits.size[1]),
        ranks_(scratch.take(experts_)),
        scores_(scratch.take(experts_)),
        worth_(scratch.take(a.groups)),
        best_(scratch.take<int64_t>(experts_)) {}

  void route(int64_t token) const {
    widen(a_.logits, a_.logits.at(token), a_.logits.stride[1], experts_, ranks_);
    score();
    const bool drops_groups = a_.top_groups < a_.groups;
    if (a_.bias) widen(a_.bias, a_.bias.data, a_.bias.stride[0], experts_, ranks_);
    for (int64_t i = 0; (a_.bias || drops_groups) && i < experts_; ++i)
      ranks_[i] = a_.bias ? scores_[i] + ranks_[i] : scores_[i];
    if (drops_groups) drop_groups();
    highest(ranks_, experts_, a_.top_k, best_);
    float total = 0;
    for (int64_t i = 0; i < a_.top_k; ++i) total += scores_[best_[i]];
    const float divisor = a_.normalize ? total + 1e-20f : 1;
    for (int64_t i = 0; i < a_.top_k; ++i) {
      write(a_.expert_ids.at(token, i), best_[i]);
      with_float_type(a_.weights.dtype, [&](auto type) KL_INLINE_LAMBDA {
        store(a_.weights.at<decltype(type)>(token, i),
              splat(scores_[best_[i]] / divisor * float(a_.scale)), 1);
      });
    }
  }

 private:
  void score() const {
    float most = -kInfinity;
    for (int64_t i = 0; i < experts_; ++i) most = greater(most, ranks_[i]);
    Vec totals = {};
    for_each_vec(experts_, [&](int64_t i, int lanes) KL_INLINE_LAMBDA {
      const Vec x = load(ranks_ + i);
      const Vec scores = a_.scoring == kSigmoid ? 1.f / (1.f + exp(-x)) : exp(x - most);
      store(scores_ + i, scores);
      totals += lane_numbers() < lanes ? scores : Vec{};
    });
    const float total = sum(totals);
    for (int64_t i = 0; a_.scoring != kSigmoid && i < experts_; i += kLanes)
      store(scores_ + i, load(scores_ + i) / total);
  }

  // A group is worth its two best experts.
  void drop_groups() const {
    const int64_t size = experts_ / a_.groups;
    for (int64_t group = 0; group < a_.groups; ++group) {
      const float* own = ranks_ + group * size;
      highest(own, size, 2, best_);
      worth_[group] = own[best_[0]] + own[best_[1]];
    }
    highest(worth_, a_.groups, a_.groups, best_);
    for (int64_t place = a_.top_groups; place < a_.groups; ++place) {
      for (int64_t i = 0; i < size; ++i) ranks_[best_[place] * size + i] = -kInfinity;
    }
  }

  const Arguments& a_;
  const int64_t experts_;
  float *const ranks_, *const scores_, *const worth_;
  int64_t* const best_;
};

Error forward(const Arguments& a) {
  const int64_t tokens = a.logits.size[0], experts = a.logits.size[1];
  KL_REQUIRE(a.logits.is_float() && a.logits.dims == 2, "logits must be a float matrix");
  KL_REQUIRE(a.top_k >= 1 && a.top_k <= experts, "top_k must be from 1 to the number of experts");
  KL_REQUIRE(a.top_groups >= 1 && a.top_groups <= a.groups && experts % a.groups == 0 &&
                 (a.top_groups == a.groups || experts / a.groups >= 2),
             "groups must split the experts, and top_groups must be from 1 to groups");
  KL_REQUIRE(!a.bias || (a.bias.is_float() && a.bias.has_shape({experts})),
             "bias must have a float for each expert");
  KL_REQUIRE(a.weights.is_float() && a.weights.has_shape({tokens, a.top_k}) &&
                 a.expert_ids.dtype == Dtype::kI64 && a.expert_ids.has_shape({tokens, a.top_k}),
             "the outputs must be (tokens, top_k)");
  if (!tokens) return nullptr;
  Scratch needed;
  Router(a, needed);
  const int64_t run = ceil_div(2048, experts);
  return parallel_tasks(a.runtime, ceil_div(tokens, run), 64.0 * tokens * experts, needed.bytes(),
                        [&](int64_t task, char* memory) {
                          Scratch scratch(memory);
                          const Router router(a, scratch);
                          const int64_t end = lesser(tokens, (task + 1) * run);
                          for (int64_t token = task * run; token < end; ++token)
                            router.route(token);
                        });
}

}  // namespace

KL_EXPORT(forward, Arguments, forward)

}  // namespace kl::KL_ISA
