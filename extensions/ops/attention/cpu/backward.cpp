// The backward entry point: checks the gradients, and cuts the work into chains of tasks.
#include "shared/csrc/pages.h"
#include "shared/csrc/simd/denormals.h"
#include "shared/csrc/threading.h"
#include "ops/attention/cpu/backward_task.h"

namespace kl::KL_ISA {
namespace {

struct Arguments : Problem {
  KL_MORE_FIELDS(Tensor grad_out, grad_lse, grad_q, grad_k, grad_v, grad_mask, sink_shares;)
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

Error backward(const Arguments& a) {
  Problem p = a;
  Gradients grad{a.grad_out, a.grad_lse, a.grad_q, a.grad_k, a.grad_v, a.grad_mask, a.sink_shares};
  Extent extent;
  if (Error error = prepare(p, extent)) return error;
  if (Error error = check(p, grad)) return error;
  if (p.packed) {  // no task visits the tokens past the last total
    for (int64_t t = p.starts_q.index(p.sequences()); t < p.q.size[1]; ++t) {
      for (int64_t head = 0; head < p.heads(); ++head) {
        memset(grad.q.at(0, t, head), 0, p.dim() * p.q.item_bytes());
      }
    }
  }
  if (extent.queries == 0) return nullptr;
  broadcast(grad.mask);
  prefer_huge_pages(grad.q);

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

  return with_matrix_math(p.q.dtype, [&](auto math) {
    using Math = decltype(math);
    using Task = BackwardTask<Math>;
    Scratch needed;
    Task(p, grad, chunk_panels, needed);
    return parallel_tasks(
        p.runtime, tasks, 2.5 * extent.work, needed.bytes(), [&](int64_t task, char* memory) {
          const Turn turn(task >= gap ? counters + task - gap : nullptr, counters + task);
          const Chunk chunk(p, task % units, task / units, chunk_panels);
          if (chunk.rows.empty()) return;
          const FlushDenormals flush;
          [[maybe_unused]] const typename Math::Scope scope;
          Scratch scratch(memory);
          Task(p, grad, chunk_panels, scratch).run(chunk, turn);
        });
  });
}

}  // namespace

KL_EXPORT(backward, Arguments, backward)

}  // namespace kl::KL_ISA
