// A group of quantized weights as floats: each of its 32 inputs is a vector, whose lanes are rows.
#pragma once

#include "shared/blocks/formats.h"

namespace kl::KL_ISA {

template <class Format, class T>
void unpack_group(Blocks blocks, int group, T* to, int64_t stride) {
  for (int quad = 0; quad < kQuads; ++quad) {
    Vec columns[4];  // all are read before any is stored, so that they share their loads
    KL_UNROLL
    for (int i = 0; i < 4; ++i) columns[i] = weights_at<Format>(blocks, group, 4 * quad + i);
    for (int i = 0; i < 4; ++i, to += stride) store(to, columns[i]);
  }
}

}  // namespace kl::KL_ISA
