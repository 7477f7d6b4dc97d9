// The vector types. An instruction set's header defines kLanes, then includes this.
#pragma once

namespace kl::KL_ISA {

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t IVec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t UVec __attribute__((vector_size(4 * kLanes)));
typedef uint16_t HalfBits __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

// Partial loads and stores, for instruction sets that have no masked ones.
template <class Vector, class Element>
KL_INLINE Vector copy_first(const void* from, int lanes) {
  Element some[kLanes] = {};
  KL_UNROLL
  for (int i = 0; i < kLanes - 1; ++i) {
    if (i < lanes) some[i] = read<Element>(static_cast<const char*>(from) + i * sizeof(Element));
  }
  return read<Vector>(some);
}
template <class Vector>
KL_INLINE void paste_first(void* to, Vector x, int lanes) {
  KL_UNROLL
  for (int i = 0; i < kLanes - 1; ++i) {
    if (i < lanes) write(static_cast<char*>(to) + i * sizeof x[0], x[i]);
  }
}

}  // namespace kl::KL_ISA
