// Choosing the method of a product.
#include "shared/csrc/matmul/product.h"

#include "shared/csrc/pages.h"

namespace kl::KL_ISA {
namespace {

struct Choice {
  Error (*method)(const Product&);
  const Product* product;
  double cost;  // in multiply-adds of words; the constants are fitted to a sweep of timed shapes
};

double words_of(const Product& p) {
  return with_math(p.x.dtype, [&](auto math) { return double(p.depth()) / math.kDepth; });
}

Choice packed(const Product& p) {
  const double rows = p.rows(), columns = round_up(p.columns(), kLanes);
  const double packing = p.weight.stride[1] == 1 ? 10 : 14;
  return {multiply_packed, &p, words_of(p) * (rows * (columns + 5) + packing * columns)};
}

Choice streamed(const Product& p) {
  const double words = words_of(p);
  if (p.weight.stride[1] == 1) {
    const double rows = p.rows() <= 2 ? p.rows() + 0.6 : round_up(p.rows(), kLanes / 4) + 2;
    const double for_column = rows * (words + 35) + (p.rows() <= 2 ? 300 : 100);
    return {multiply_by_rows, &p, round_up(p.columns(), 4) * for_column + 12 * p.rows() * words};
  }
  if (p.weight.stride[0] != 1 || p.rows() > kMostRowsByColumns) return {nullptr, &p, kInfinity};
  const double columns = round_up(p.columns(), kLanes);
  return {multiply_by_columns, &p, p.depth() * (columns * (1.6 * p.rows() + 0.4) + 77 * p.rows())};
}

}  // namespace

Error multiply(const Product& p) {
  if (!p.rows() || !p.columns()) return nullptr;
  if (!p.depth()) return p.output.store_zero_sums(), nullptr;
  prefer_huge_pages(p.output.out);
  // With few columns, x is the operand to stream.
  Product swapped{p.runtime, p.weight, p.x, p.output};
  swapped.output.is_swapped = true;
  Choice by_x = streamed(swapped), best = packed(p);
  by_x.cost += 4.0 * p.rows() * round_up(p.columns(), kLanes);
  if (p.weight.stride[1] != 1) by_x.cost += 20.0 * p.columns() * p.depth();
  if (p.columns() < p.rows() && by_x.cost < best.cost) best = by_x;
  if (const Choice other = streamed(p); other.cost < best.cost) best = other;
  return best.method(*best.product);
}

}  // namespace kl::KL_ISA
