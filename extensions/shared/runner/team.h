// Threads that stay together for a whole pass. One leads, and the others join in its parallel parts.
#pragma once

#include <sched.h>

#include "shared/csrc/abi.h"

namespace kl::KL_ISA {

class Team {
 public:
  // Each thread calls this. The first runs `lead`.
  template <class Lead>
  void join(Lead lead) {
    if (__atomic_exchange_n(&has_leader_, true, __ATOMIC_RELAXED)) return help();
    lead();
    __atomic_store_n(&posted_, kFinished, __ATOMIC_RELEASE);
  }

  // For the leader. A body claims tasks until none is left, so a helper that is late need not come.
  void share(void (*body)(void*), void* data) {
    body_ = body, data_ = data;
    __atomic_store_n(&posted_, ++count_, __ATOMIC_RELEASE);
    body(data);
    __atomic_store_n(&posted_, kNothing, __ATOMIC_SEQ_CST);
    for (int turn = 0; __atomic_load_n(&inside_, __ATOMIC_SEQ_CST); ++turn) wait(turn);
  }

 private:
  static constexpr int64_t kNothing = 0, kFinished = -1;
  static constexpr int kSpins = 2000;  // some tens of microseconds

  void help() {
    int64_t done = kNothing;
    for (int turn = 0;; turn += turn < kSpins) {
      const int64_t posted = __atomic_load_n(&posted_, __ATOMIC_ACQUIRE);
      if (posted == kFinished) return;
      if (posted == kNothing || posted == done) {
        wait(turn);
        continue;
      }
      __atomic_fetch_add(&inside_, 1, __ATOMIC_SEQ_CST);
      if (__atomic_load_n(&posted_, __ATOMIC_SEQ_CST) == posted) body_(data_);
      __atomic_fetch_sub(&inside_, 1, __ATOMIC_RELEASE);
      done = posted, turn = 0;
    }
  }

  // Where threads outnumber cores, the one that is waited for may need this core.
  static void wait(int turn) {
    if (turn >= kSpins) return void(sched_yield());
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  alignas(64) int64_t posted_ = kNothing;  // the number of the body that may be joined
  void (*body_)(void*) = nullptr;
  void* data_ = nullptr;
  int64_t count_ = 0;
  int inside_ = 0;
  bool has_leader_ = false;
};

}  // namespace kl::KL_ISA
