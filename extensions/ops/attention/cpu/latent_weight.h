// The weight that would expand a latent. Here a few of its rows meet a few tokens in float32.
#pragma once

#include "shared/blocks/floats.h"
#include "shared/csrc/range.h"
#include "shared/csrc/simd/transpose.h"

namespace kl::KL_ISA {

// One row of floats for each token, padded with zeros to whole vectors.
struct TokenRows {
  float* data;
  int64_t count, stride;

  float* row(int64_t token) const { return data + token * stride; }
};

class LatentWeight {
 public:
  static constexpr int64_t kFloats = -1;  // in place of a format's number

  Error take(const Tensor& weight, int64_t format, int64_t outputs, int64_t rank) {
    weight_ = &weight, rank_ = rank;
    if (format == kFloats) {
      KL_REQUIRE(weight.is_float() && weight.has_shape({outputs, rank}),
                 "weight must have a column for each element of a latent");
      return nullptr;
    }
    return with_format(format, [&](auto each) {
      using Format = decltype(each);
      unpack_ = unpack_group<Format>, groups_ = Format::kGroups;
      return check_packed<Format>(weight, outputs, rank);
    });
  }

  // A token's numbers for `rows` start here in its TokenRows, since blocks come in whole vectors.
  int64_t lead(Range rows) const { return unpack_ ? rows.begin % kLanes : 0; }
  static int64_t stride_for(int64_t rows) { return round_up(rows + kLanes, kLanes); }
  int64_t tile_floats(int64_t rows) const { return unpack_ ? kGroup * stride_for(rows) : 0; }

  // latents = heads @ weight[rows]. The latents start as zeros.
  void absorb(Range rows, TokenRows heads, TokenRows latents, float* tile) const {
    if (!unpack_) {
      return with_float_type(
          weight_->dtype, [&](auto type) { absorb_floats<decltype(type)>(rows, heads, latents); });
    }
    for_each_tile(rows, tile, [&](int64_t column, int64_t width) {
      for (int64_t token = 0; token < heads.count; ++token) {
        for (int first = 0; first < kGroup; first += kLanes) {
          Vec sums[kLanes] = {};
          for (int64_t row = 0; row < width; row += kLanes) {
            const Vec x = load(heads.row(token) + row);
            const float* weights = tile + row * kGroup + first * kLanes;
            KL_UNROLL
            for (int i = 0; i < kLanes; ++i) sums[i] = fma(load(weights + i * kLanes), x, sums[i]);
          }
          store(latents.row(token) + column + first, sum_each(sums));
        }
      }
    });
  }

  // heads = latents @ weight[rows].T. The heads start as zeros.
  void expand(Range rows, TokenRows latents, TokenRows heads, float* tile) const {
    if (!unpack_) {
      return with_float_type(
          weight_->dtype, [&](auto type) { expand_floats<decltype(type)>(rows, latents, heads); });
    }
    for_each_tile(rows, tile, [&](int64_t column, int64_t width) {
      for (int64_t token = 0; token < heads.count; ++token) {
        const float* x = latents.row(token) + column;
        for (int64_t row = 0; row < width; row += kLanes) {
          Vec sums[kChains] = {load(heads.row(token) + row)};
          KL_UNROLL
          for (int i = 0; i < kGroup; ++i) {
            const Vec weights = load(tile + row * kGroup + i * kLanes);
            sums[i % kChains] = fma(weights, splat(x[i]), sums[i % kChains]);
          }
          store(heads.row(token) + row, total(sums));
        }
      }
    });
  }

 private:
  static constexpr int kChains = 4;  // of multiply-adds that run side by side

  static KL_INLINE Vec total(const Vec (&sums)[kChains]) {
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  // The tile has one group of inputs: for each vector of rows, kGroup vectors.
  template <class Body>
  void for_each_tile(Range rows, float* tile, Body body) const {
    const int64_t first = rows.begin - lead(rows), width = round_up(rows.end - first, kLanes);
    for (int64_t group = 0; group < rank_ / kGroup && !rows.empty(); ++group) {
      for (int64_t row = first; row < rows.end; row += kLanes) {
        const Blocks blocks{weight_->at(row / kPanelRows, group / groups_), int(row % kPanelRows)};
        unpack_(blocks, group % groups_, tile + (row - first) * kGroup, kLanes);
      }
      body(group * kGroup, width);
    }
  }

  template <class T>
  void absorb_floats(Range rows, TokenRows heads, TokenRows latents) const {
    for (int64_t row = 0; row < rows.size(); row += kChains) {
      const T* weights[kChains];  // past the end they repeat, and meet zeros
      for (int i = 0; i < kChains; ++i) {
        weights[i] = weight_->at<T>(lesser(rows.begin + row + i, rows.end - 1));
      }
      for (int64_t token = 0; token < heads.count; ++token) {
        Vec x[kChains];
        for (int i = 0; i < kChains; ++i) x[i] = splat(heads.row(token)[row + i]);
        float* to = latents.row(token);
        for_each_vec(rank_, [&](int64_t column, int lanes) KL_INLINE_LAMBDA {
          Vec found = load(to + column);
          KL_UNROLL
          for (int i = 0; i < kChains; ++i)
            found = fma(load(weights[i] + column, lanes), x[i], found);
          store(to + column, found);
        });
      }
    }
  }

  template <class T>
  void expand_floats(Range rows, TokenRows latents, TokenRows heads) const {
    for (int64_t row = 0; row < rows.size(); row += kChains) {
      const T* weights[kChains];
      for (int i = 0; i < kChains; ++i) {
        weights[i] = weight_->at<T>(lesser(rows.begin + row + i, rows.end - 1));
      }
      for (int64_t token = 0; token < heads.count; ++token) {
        Vec sums[kChains] = {};
        for_each_vec(rank_, [&](int64_t column, int lanes) KL_INLINE_LAMBDA {
          const Vec x = load(latents.row(token) + column);
          KL_UNROLL
          for (int i = 0; i < kChains; ++i)
            sums[i] = fma(load(weights[i] + column, lanes), x, sums[i]);
        });
        for (int i = 0; i < kChains; ++i) heads.row(token)[row + i] = sum(sums[i]);
      }
    }
  }

  const Tensor* weight_ = nullptr;
  int64_t rank_ = 0, groups_ = 1;
  void (*unpack_)(Blocks, int, float*, int64_t) = nullptr;
};

}  // namespace kl::KL_ISA
