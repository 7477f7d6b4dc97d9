// Checking a recurrence, and sharing its heads among the threads.
#pragma once

#include "ops/recurrent/chunks.h"
#include "ops/recurrent/steps.h"
#include "shared/csrc/simd/denormals.h"

namespace kl::KL_ISA {

constexpr int64_t kMostSteps = 6;                // more tokens repay copying the state into strips
constexpr int64_t kMostStateBytes = 256 * 1024;  // of a task, to stay in L2

template <class Rule>
Error recur(const Runtime& runtime, const Recurrence& p, const Tensor& bounds, const Rule& rule) {
  const int64_t batch = p.v.size[0], length = p.v.size[1], heads = p.v.size[2];
  const int64_t groups = p.k.size[2], keys = p.key_dim(), values = p.value_dim();
  KL_REQUIRE(is_floats(p.v, {batch, length, heads, values}) &&
                 is_floats(p.out, {batch, length, heads, values}) && p.out.is_contiguous(),
             "the values must be floats of four dimensions");
  KL_REQUIRE(is_floats(p.q, {batch, length, groups, keys}) &&
                 is_floats(p.k, {batch, length, groups, keys}) && keys > 0 && groups > 0 &&
                 heads % groups == 0,
             "the queries and keys must be floats of one shape, whose heads divide the values'");
  const Sequences sequences{bounds, batch, length};
  if (const Error error = sequences.check()) return error;
  KL_REQUIRE(!p.state || (p.state.dtype == Dtype::kF32 &&
                          p.state.has_shape({sequences.count(), heads, keys, values})),
             "state must be float32, with a matrix for each sequence and head");
  if (!p.out.count()) return nullptr;

  prefer_huge_pages(p.out);
  const int64_t sharing = heads / groups, units = sequences.count() * groups;
  const int64_t least_parts = ceil_div(runtime.threads > 1 ? 4 * runtime.threads : 1, units);
  const int64_t fitting = greater<int64_t>(kMostStateBytes / (keys * values * sizeof(float)), 1);
  const int64_t run = even_length(sharing, lesser(fitting, ceil_div(sharing, least_parts)), 1);
  const int64_t parts = ceil_div(sharing, run);
  const bool may_step = Steps<Rule>::suits(p.state);
  Scratch for_steps, for_chunks;
  Steps<Rule>(p, rule, for_steps);
  if (!may_step || length > kMostSteps) Chunks<Rule>(p, rule, run, for_chunks);
  const double work = 1.0 * heads * keys * values * (3 * batch * length + 8 * sequences.count());
  const auto task = [&](int64_t number, char* memory) {
    const int64_t index = number / parts / groups, group = number / parts % groups;
    const Range all{group * sharing, (group + 1) * sharing};
    const Share share{index, sequences.at(index), group,
                      all.from(all.begin + number % parts * run, run)};
    const FlushDenormals flushing;
    Scratch scratch(memory);
    if (may_step && share.sequence.tokens.size() <= kMostSteps) {
      Steps<Rule>(p, rule, scratch).run(share);
    } else {
      Chunks<Rule>(p, rule, run, scratch).run(share);
    }
  };
  return parallel_tasks(runtime, units * parts, work,
                        greater(for_steps.bytes(), for_chunks.bytes()), task);
}

}  // namespace kl::KL_ISA
