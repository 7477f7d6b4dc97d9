// A library's check of its own instructions, which shared/cpu.py runs when it loads the library.
#pragma once

#include "shared/csrc/abi.h"

namespace kl::KL_ISA {

// Sample values, with no pattern that a wrong layout could follow.
constexpr uint32_t scrambled(uint32_t x) {
  x *= 0x9e3779b1u;
  return (x ^ x >> 15) * 0x7feb352du >> 8;
}

}  // namespace kl::KL_ISA

// Exports a function that names the instruction set if `passes` is false.
#define KL_FIRST_USE_CHECK(passes) \
  KL_PUBLIC const char* kl_wrong_isa() { return (passes) ? nullptr : KL_EXPANDED_TEXT(KL_ISA); }
#define KL_EXPANDED_TEXT(name) KL_TEXT(name)
