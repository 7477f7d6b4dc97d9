// Lets tasks add to shared gradients in one fixed order, so that the sums never vary.
#pragma once

#include <sched.h>

#include "shared/csrc/abi.h"

namespace kl::KL_ISA {

// One task's place in a chain of tasks that each go through the keys from first to last. Tasks are
// claimed in chain order, so the one waited for is always running or done.
class Turn {
 public:
  static constexpr int64_t kEnd = INT64_MAX;

  // Each counter is the position before which that task and all before it are done.
  Turn(const int64_t* previous, int64_t* own) : previous_(previous), own_(own) {}
  Turn(const Turn&) = delete;
  ~Turn() { wait_for(kEnd), pass(kEnd); }

  void wait_for(int64_t position) const {
    while (previous_ && __atomic_load_n(previous_, __ATOMIC_ACQUIRE) < position) sched_yield();
  }
  // Only after waiting for that position.
  void pass(int64_t position) const { __atomic_store_n(own_, position, __ATOMIC_RELEASE); }

 private:
  const int64_t* previous_;
  int64_t* own_;
};

}  // namespace kl::KL_ISA
