// Running tasks on torch's thread pool.
#pragma once

#include <stdlib.h>

#include "abi.h"

namespace kl::KL_ISA {

// Below this many multiply-adds or their like, waking the pool costs more than it saves.
constexpr double kLeastParallelWork = 1 << 18;

// Uninitialised memory aligned to a cache line. Null if the allocation failed.
class Buffer {
 public:
  explicit Buffer(int64_t bytes) : block_(static_cast<char*>(malloc(bytes + 64))) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { free(block_); }
  explicit operator bool() const { return block_; }
  template <class T = char>
  T* get() const {
    return reinterpret_cast<T*>(block_ + (-reinterpret_cast<uintptr_t>(block_) & 63));
  }

 private:
  char* block_;
};

// Runs `body()` once on each thread of the pool.
template <class Body>
void on_every_thread(const Runtime& runtime, Body body) {
  // Always the whole pool: libgomp ends the threads that a smaller team leaves out.
  if (runtime.gomp_parallel) {
    runtime.gomp_parallel([](void* p) { (*static_cast<Body*>(p))(); }, &body, runtime.threads, 0);
  } else if (runtime.torch_parallel_for) {
    auto run = [](int64_t, int64_t, void* p) { (*static_cast<Body*>(p))(); };
    runtime.torch_parallel_for(0, runtime.threads, 1, run, &body);
  } else {
    body();
  }
}

// Calls `body(task, scratch)` for each task; they are claimed in order. `scratch` is that thread's
// own. `work` is a rough count of multiply-adds in all; count about 8 for each float32 moved.
template <class Body>
Error parallel_tasks(const Runtime& runtime, int64_t tasks, double work, int64_t scratch_bytes,
                     Body body) {
  int64_t next = 0;
  auto worker = [&] {
    if (__atomic_load_n(&next, __ATOMIC_RELAXED) >= tasks) return;
    const Buffer scratch(scratch_bytes);
    if (!scratch) return;  // the other threads may still manage
    for (int64_t task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < tasks;) {
      body(task, scratch.get());
    }
  };
  if (runtime.threads > 1 && tasks > 1 && work >= kLeastParallelWork) {
    on_every_thread(runtime, worker);
  } else {
    worker();
  }
  return next < tasks ? kOutOfMemory : nullptr;
}

// Calls `body(row)` for each of `rows` rows of `length` elements, in runs that suit the pool.
template <class Body>
Error parallel_rows(const Runtime& runtime, int64_t rows, int64_t length, Body body) {
  const int64_t run = ceil_div(16384, greater<int64_t>(length, 1));
  return parallel_tasks(runtime, ceil_div(rows, run), 8.0 * rows * length, 0,
                        [&](int64_t task, char*) {
                          const int64_t end = lesser(rows, (task + 1) * run);
                          for (int64_t row = task * run; row < end; ++row) body(row);
                        });
}

}  // namespace kl::KL_ISA
