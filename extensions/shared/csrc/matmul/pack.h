// Copying a block of an operand, in any dtype and strides, into the words that tile.h multiplies.
#pragma once

#include "shared/csrc/matmul/product.h"
#include "shared/csrc/simd/transpose.h"

namespace kl::KL_ISA {

// Part of x or of the weight, seen as it lies in memory: runs of elements, adjacent if any are.
struct Block {
  const char* data;
  int64_t runs, length, run_stride, stride, item_bytes;
  bool along_depth;  // whether the runs follow the summed dimension

  Block(const Tensor& x, Range lines, Range depth)
      : data(x.at(lines.begin, depth.begin)),
        item_bytes(x.item_bytes()),
        along_depth(x.stride[1] == 1 || x.stride[0] != 1) {
    runs = (along_depth ? lines : depth).size(), length = (along_depth ? depth : lines).size();
    run_stride = x.stride[!along_depth], stride = x.stride[along_depth];
  }
};

template <class Math, class T, bool kAlongDepth>
class Packer {
  // A word takes its values from neighbours in one run, or from as many runs.
  static constexpr int kAlong = kAlongDepth ? Math::kDepth : 1, kAcross = Math::kDepth / kAlong;

 public:
  explicit Packer(const Block& block)
      : block_(block),
        data_(reinterpret_cast<const T*>(block.data)),
        rows_(ceil_div(block.runs, kAcross)),
        columns_(ceil_div(block.length, kAlong)),
        whole_rows_(block.runs / kAcross),
        whole_columns_(block.stride == 1 ? block.length / kAlong / kLanes * kLanes : 0) {}

  KL_INLINE void copy(Matrix to) const {
    for (int64_t i = 0; i < rows_; ++i) {
      int64_t j = 0;
      for (; j < whole_columns_ && i < whole_rows_; j += kLanes) store(to.row(i) + j, whole(i, j));
      for (; j < columns_; j += kLanes) store(to.row(i) + j, at_edge(block_, i, j));
    }
  }

  // Writes whole squares of kLanes words.
  KL_INLINE void copy_transposed(Matrix to) const {
    for (int64_t i = 0; i < rows_; i += kLanes) {
      for (int64_t j = 0; j < columns_; j += kLanes) {
        Vec square[kLanes];
        if (j < whole_columns_ && i + kLanes <= whole_rows_) {
          const T* from = address(i, j);
          KL_UNROLL
          for (int lane = 0; lane < kLanes; ++lane, from += kAcross * block_.run_stride) {
            square[lane] = words_at(from);
          }
        } else {
          Vec edge[kLanes] = {};
          for (int lane = 0; lane < lanes_left(rows_, i); ++lane) {
            const bool inside = j < whole_columns_ && i + lane < whole_rows_;
            edge[lane] = inside ? whole(i + lane, j) : at_edge(block_, i + lane, j);
          }
          KL_UNROLL
          for (int lane = 0; lane < kLanes; ++lane) square[lane] = edge[lane];
        }
        transpose(square);
        KL_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) store(to.row(j + lane) + i, square[lane]);
      }
    }
  }

 private:
  KL_INLINE const T* address(int64_t i, int64_t j) const {
    return data_ + i * kAcross * block_.run_stride + j * kAlong;
  }
  KL_INLINE Vec whole(int64_t i, int64_t j) const { return words_at(address(i, j)); }
  KL_INLINE Vec words_at(const T* from) const {
    if constexpr (kAlong > 1) return read<Vec>(from);
    if constexpr (kAcross > 1) {
      const UVec first = zero_extend(read<HalfBits>(from));
      return Vec(first | zero_extend(read<HalfBits>(from + block_.run_stride)) << 16);
    }
    return load(from);
  }

  // Zeros stand for what lies outside the block.
  KL_INLINE Vec at_edge(const Block& block, int64_t i, int64_t j) const {
    const int left = lesser<int64_t>(kLanes, block.length / kAlong - j);
    if (block.stride != 1 || i >= whole_rows_ || kAcross > 1 || block.length % kAlong)
      return gathered(block, i, j);
    if constexpr (kAlong > 1) return load(reinterpret_cast<const float*>(address(i, j)), left);
    return load(address(i, j), left);
  }
  static __attribute__((noinline)) Vec gathered(const Block& block, int64_t i, int64_t j) {
    Vec parts[Math::kDepth] = {};
    KL_UNROLL
    for (int part = 0; part < Math::kDepth; ++part) {
      const int64_t run = i * kAcross + part % kAcross, first = j * kAlong + part % kAlong * kLanes;
      if (run >= block.runs || first >= block.length) continue;
      const T* from = reinterpret_cast<const T*>(block.data) + run * block.run_stride;
      parts[part] =
          load_strided(from + first * block.stride, block.stride, lanes_left(block.length, first));
    }
    return kAlongDepth ? Math::along(parts) : Math::across(parts);
  }

  const Block block_;
  const T* data_;
  const int64_t rows_, columns_, whole_rows_, whole_columns_;
};

// The rows of `to` run along the depth, or across it.
template <class Math, class T>
__attribute__((noinline)) void pack(const Block& block, Matrix to, bool along_depth) {
  auto with = [&](auto packer) KL_INLINE_LAMBDA {
    block.along_depth == along_depth ? packer.copy(to) : packer.copy_transposed(to);
  };
  if (Math::kDepth == 1 || block.along_depth) return with(Packer<Math, T, true>(block));
  with(Packer<Math, T, false>(block));
}

// Asks for a few of a block's cache lines at each step.
class BlockPrefetcher {
 public:
  void start(const Block& block, int64_t steps) {
    run_ = block.data, run_step_ = block.run_stride * block.item_bytes, offset_ = 0;
    runs_ = block.stride == 1 ? block.runs : 0;
    const int64_t skew =
        (reinterpret_cast<uintptr_t>(run_) | run_step_) % kLineBytes ? kLineBytes : 0;
    run_bytes_ = round_up(block.length * block.item_bytes, kLineBytes) + skew;
    bytes_per_step_ = ceil_div(runs_ * run_bytes_ / kLineBytes, steps) * kLineBytes;
  }

  KL_INLINE void step() {
    for (int64_t left = bytes_per_step_; left > 0 && runs_;) {
      const int64_t end = lesser(offset_ + left, run_bytes_);
      const char* run = run_;
      for (int64_t at = offset_; at < end; at += kLineBytes) prefetch<2>(run, at);
      left -= end - offset_, offset_ = end;
      if (end == run_bytes_ && --runs_) offset_ = 0, run_ += run_step_;
    }
  }

 private:
  const char* run_ = nullptr;
  int64_t runs_ = 0, run_step_ = 0, run_bytes_ = 0, offset_ = 0, bytes_per_step_ = 0;
};

}  // namespace kl::KL_ISA
