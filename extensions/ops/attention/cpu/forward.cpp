// The forward entry point: checks the problem and picks its kernel.
#include "shared/csrc/matmul/first_use.h"
#include "shared/csrc/pages.h"
#include "ops/attention/cpu/problem.h"

namespace kl::KL_ISA {
namespace {

bool suits_decode(const Problem& p, const Extent& extent) {
  // Backward must see the very scores that forward saw, so training always takes prefill.
  if (p.saved || p.dropout_p) return false;
  const int64_t rows = extent.queries * p.group();
  if (rows < kLanes) return true;  // prefill would leave lanes idle
  // Prefill is the faster on full vectors, but cannot share one head's keys among threads.
  const int64_t prefill_tasks = p.sequences() * p.kv_heads() * ceil_div(rows, 4 * kLanes);
  return extent.queries <= 16 && extent.keys >= 256 && (rows <= 2 * kLanes || prefill_tasks < 8);
}

// The kernels visit only real tokens: no padding, and no packed ones past the last total.
void fill_padding(const Problem& p) {
  for (const Tensor* zeroed : {&p.out, &p.saved}) {
    if (zeroed->count()) memset(zeroed->data, 0, zeroed->count() * zeroed->item_bytes());
  }
  for (int64_t i = 0; i < p.lse.count(); ++i) write(p.lse.values<float>() + i, -kInfinity);
}

Error forward(Problem p) {
  Extent extent;
  if (Error error = prepare(p, extent)) return error;
  KL_REQUIRE(p.out.is_contiguous() && p.lse.is_contiguous() && p.saved.is_contiguous(),
             "the outputs must be contiguous");
  prefer_huge_pages(p.out);
  if (p.starts_q && (!p.packed || p.starts_q.index(p.sequences()) < p.q.size[1])) fill_padding(p);
  if (extent.queries == 0) return nullptr;
  return suits_decode(p, extent) ? decode(p, extent) : prefill(p, extent);
}

}  // namespace

KL_EXPORT(forward, Problem, forward)

}  // namespace kl::KL_ISA
