// Tiny probabilities make denormal products, which cost x86 CPUs a hundred cycles each.
#pragma once

#include "shared/csrc/abi.h"

namespace kl::KL_ISA {

// While one lives, this thread rounds denormal results to zero. Then its mode is put back.
class FlushDenormals {
#if defined(__x86_64__)
 public:
  FlushDenormals() {
    asm volatile("stmxcsr %0" : "=m"(saved_));
    set(saved_ | kFlushToZero);
  }
  ~FlushDenormals() { set(saved_); }

 private:
  static void set(uint32_t mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
  static constexpr uint32_t kFlushToZero = 0x8000;
  uint32_t saved_;
#else
 public:
  FlushDenormals() {}
#endif
};

}  // namespace kl::KL_ISA
