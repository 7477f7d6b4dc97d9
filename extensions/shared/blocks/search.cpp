// The search of search.py. A vector's lanes are candidates, so each sum runs in the order of x.
#include "shared/csrc/simd/vec.h"
#include "shared/csrc/threading.h"

namespace kl::KL_ISA {
namespace {

struct Search {
  KL_FIELDS(Tensor values, importance, scales, leasts; int64_t low, high; Tensor chosen, fitted;)
};

struct Trial {
  Vec error, scale, least;
};

template <bool kHasLeast>
KL_INLINE Trial tried(const Search& a, int64_t group, Vec scale, Vec least) {
  constexpr float kRound = 0x1.8p23f;  // adding it rounds to a whole number
  const float *values = a.values.at<float>(group), *importance = a.importance.at<float>(group);
  const Vec inverse = scale != 0 ? 1 / scale : Vec{}, low = splat(a.low), high = splat(a.high);
  // Weighted sums of products, of the code q and the remainder r.
  Vec rr = {}, qr = {}, qq = {}, r1 = {}, q1 = {}, total = {};
  for (int64_t i = 0; i < a.values.size[1]; ++i) {
    const Vec w = splat(load_one(importance + i)), value = splat(load_one(values + i));
    const Vec x = kHasLeast ? value - least : value;
    const Vec q = min(max(x * inverse, low), high) + kRound - kRound;
    const Vec r = fma(q, -scale, x), wr = w * r, wq = w * q;
    rr = fma(wr, r, rr), qr = fma(wq, r, qr), qq = fma(wq, q, qq);
    if (kHasLeast) r1 += wr, q1 += wq, total += w;
  }
  if (!a.fitted) return {rr, scale, least};
  const Vec share = total > 0 ? 1 / total : Vec{};
  const Vec spread = qq - q1 * share * q1, shared = qr - q1 * share * r1;
  const Vec step = spread > qq * 0x1p-16f ? shared / spread : Vec{};
  return {rr - r1 * share * r1 - step * shared, scale + step, least + (r1 - step * q1) * share};
}

template <bool kHasLeast>
void search_group(const Search& a, int64_t group) {
  int64_t chosen = 0;
  float error = kInfinity, scale = 0, least = 0;
  for (int64_t first = 0; first < a.scales.size[1]; first += kLanes) {
    const int lanes = lanes_left(a.scales.size[1], first);
    const Trial trial =
        tried<kHasLeast>(a, group, load(a.scales.at<float>(group, first), lanes),
                         kHasLeast ? load(a.leasts.at<float>(group, first), lanes) : Vec{});
    const Vec errors = lane_numbers() < lanes ? trial.error : splat(kInfinity);
    const float best = -largest(-errors);
    if (!(best < error)) continue;
    const int lane = -largest(to_float(errors == best ? -lane_numbers() : IVec{} - (kLanes - 1)));
    error = best, chosen = first + lane, scale = trial.scale[lane], least = trial.least[lane];
  }
  if (!a.fitted) return write(a.chosen.at(group), chosen);
  write(a.fitted.at(group, 0), scale), write(a.fitted.at(group, 1), least);
}

Error search(const Search& a) {
  const int64_t groups = a.values.size[0], length = a.values.size[1], count = a.scales.size[1];
  auto is_matrix = [&](const Tensor& t, int64_t width, Dtype dtype = Dtype::kF32) {
    return t.dtype == dtype && t.has_shape({groups, width}) && t.is_contiguous();
  };
  KL_REQUIRE(is_matrix(a.values, length) && is_matrix(a.importance, length) &&
                 is_matrix(a.scales, count) && (!a.leasts || is_matrix(a.leasts, count)) &&
                 (a.fitted ? is_matrix(a.fitted, 2) : is_matrix(a.chosen, 1, Dtype::kI64)),
             "the search takes contiguous matrices, with a row for each group");
  return parallel_rows(a.runtime, groups, length * count, [&](int64_t group) {
    a.leasts ? search_group<true>(a, group) : search_group<false>(a, group);
  });
}

}  // namespace

KL_EXPORT(search, Search, search)

}  // namespace kl::KL_ISA
