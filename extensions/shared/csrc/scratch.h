// Dividing a thread's scratch memory.
#pragma once

#include "shared/csrc/abi.h"

namespace kl::KL_ISA {

// Hands out pieces aligned to a cache line. With no memory, it only adds up their sizes.
class Scratch {
 public:
  explicit Scratch(char* memory = nullptr) : base_(reinterpret_cast<uintptr_t>(memory)) {}
  template <class T = float>
  T* take(int64_t count) {
    T* piece = reinterpret_cast<T*>(base_ + bytes_);
    bytes_ += round_up(count * sizeof(T), 64);
    return piece;
  }
  int64_t bytes() const { return bytes_; }

 private:
  uintptr_t base_;
  int64_t bytes_ = 0;
};

// A row length, in floats, of an odd number of cache lines: a column then spreads over all sets.
constexpr int64_t padded_stride(int64_t floats) { return (ceil_div(floats, 16) | 1) * 16; }

}  // namespace kl::KL_ISA
