// Loops that do nothing but multiply and add, or nothing but read.
#include "shared/csrc/simd/vec.h"
#include "shared/csrc/threading.h"

namespace kl::KL_ISA {
namespace {

// Independent sums: at least the instruction's latency times its units, and all in registers.
constexpr int kChains = kRegisters * 3 / 4;
constexpr int64_t kSteps = 1 << 15;
constexpr int64_t kTasksPerThread = 32;

// Makes the compiler compute a value that nothing reads.
KL_INLINE void keep(Vec x) { asm volatile("" : : "m"(x)); }

bool is_counter(const Tensor& done) { return done.dtype == Dtype::kF64 && done.has_shape({1}); }

struct MultiplyAddArgs {
  // The factor is known only at run time, so that no step can be folded away.
  KL_FIELDS(Tensor done; int64_t bfloat16_dot_products; double factor;)
};

template <class Step>
Error run_chains(const MultiplyAddArgs& args, int flops_per_lane, Step step) {
  const int64_t tasks = kTasksPerThread * args.runtime.threads;
  const double flops = double(tasks) * kSteps * kChains * kLanes * flops_per_lane;
  write(args.done.data, flops);
  return parallel_tasks(args.runtime, tasks, flops, 0, [&](int64_t task, char*) {
    const Vec factor = splat(float(args.factor));
    Vec sums[kChains];
    KL_UNROLL
    for (int i = 0; i < kChains; ++i) sums[i] = splat(float(task + i + 1));
    for (int64_t round = 0; round < kSteps; ++round) {
      KL_UNROLL
      for (int i = 0; i < kChains; ++i) sums[i] = step(sums[i], factor);
    }
    KL_UNROLL
    for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
    keep(sums[0]);
  });
}

Error multiply_add(const MultiplyAddArgs& args) {
  KL_REQUIRE(is_counter(args.done), "done must be one float64");
  if (!args.bfloat16_dot_products) {
    return run_chains(args, 2, [](Vec sum, Vec x) KL_INLINE_LAMBDA { return fma(sum, x, sum); });
  }
#if defined(KL_BF16_DOT)
  return run_chains(args, 4, [](Vec sum, Vec x) KL_INLINE_LAMBDA { return dot_pairs(x, x, sum); });
#else
  return nullptr;
#endif
}

// One core reads faster from several places at once than from one.
constexpr int kStreams = 4;
constexpr int64_t kLineBytes = 64;
constexpr int64_t kStreamBytes = (64 << 10) + 5 * kLineBytes;  // not the same cache set for each

struct ReadArgs {
  KL_FIELDS(Tensor memory, done;)
};

Error read_all(const ReadArgs& args) {
  const Tensor& memory = args.memory;
  KL_REQUIRE(is_counter(args.done), "done must be one float64");
  KL_REQUIRE(memory.dims == 1 && memory.stride[0] == 1, "memory must be contiguous, of one axis");
  const int64_t lines = memory.size[0] * memory.item_bytes() / (kStreams * kLineBytes);
  const int64_t bytes = lines * kStreams * kLineBytes, task_bytes = kStreams * kStreamBytes;
  write(args.done.data, double(bytes));
  auto read_part = [&](int64_t task, char*) {
    const char* from = memory.data + task * task_bytes;
    const int64_t length = lesser(task_bytes, bytes - task * task_bytes) / kStreams;
    UVec seen[kStreams] = {};
    for (int64_t line = 0; line < length; line += kLineBytes) {
      KL_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) {
        KL_UNROLL
        for (int64_t at = 0; at < kLineBytes; at += sizeof(UVec)) {
          seen[stream] |= read<UVec>(from + stream * length + line + at);
        }
      }
    }
    KL_UNROLL
    for (int stream = 1; stream < kStreams; ++stream) seen[0] |= seen[stream];
    keep(Vec(seen[0]));
  };
  return parallel_tasks(args.runtime, ceil_div(bytes, task_bytes), 2.0 * bytes, 0, read_part);
}

}  // namespace

KL_EXPORT(multiply_add, MultiplyAddArgs, multiply_add)
KL_EXPORT(read, ReadArgs, read_all)

}  // namespace kl::KL_ISA
