// Making the first write to a large new tensor cheap.
#pragma once

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "shared/csrc/abi.h"

namespace kl::KL_ISA {

// For a contiguous output that is about to be written in full. Faulting fresh memory in by 4 KiB
// pages takes several times as long as filling it, and Linux often gives huge pages only if asked.
inline void prefer_huge_pages([[maybe_unused]] const Tensor& output) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  uintptr_t bytes = output.item_bytes();
  for (int dim = 0; dim < output.dims; ++dim) bytes *= output.size[dim];
  if (bytes < 2 * kHugePage) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(output.data);
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (address + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // a hint: it may fail
#endif
}

}  // namespace kl::KL_ISA
