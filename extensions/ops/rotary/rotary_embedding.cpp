// Turns pairs of each head's first R elements by the token's angles, and copies the rest.
// Backward is the same kernel with the angles negated.
#include "shared/csrc/rows/rows.h"

namespace kl::KL_ISA {

struct RotaryArgs {
  KL_FIELDS(RowTensor x, cos, sin, out; int64_t interleaved;)
};

struct RotaryBackwardArgs {
  KL_FIELDS(RowTensor grad_out, cos, sin, grad_x; int64_t interleaved;)
};

// Element i is paired with element i + half. The tables are in the order of T.
template <class T>
KL_INLINE void turn_halves(const T* x, T* out, const Pair* cos, const Pair* sin, int64_t half) {
  for_each_pair(half, [&](int64_t i, int count) KL_INLINE_LAMBDA {
    const Pair a = load_pair(x + i, count), b = load_pair(x + half + i, count);
    const Pair c = pair_at(cos, i), s = pair_at(sin, i);
    store_pair<Ties::kEven>(out + i, fma(b * -1.f, s, a * c), count);
    store_pair<Ties::kEven>(out + half + i, fma(a, s, b * c), count);
  });
}

// Element 2i is paired with element 2i + 1. The tables are in their natural order.
template <class T>
KL_INLINE void turn_neighbours(const T* x, T* out, const Pair* cos, const Pair* sin, int64_t half) {
  for_each_pair(2 * half, [&](int64_t i, int count) KL_INLINE_LAMBDA {
    const Pair loaded = load_pair(x + i, count), v = kEvenThenOdd<T> ? loaded : unzip(loaded);
    const Vec c = load(reinterpret_cast<const float*>(cos) + i / 2);
    const Vec s = load(reinterpret_cast<const float*>(sin) + i / 2);
    const Pair turned = {fma(-v.b, s, v.a * c), fma(v.a, s, v.b * c)};
    store_pair<Ties::kEven>(out + i, kEvenThenOdd<T> ? turned : zip(turned), count);
  });
}

template <class T, bool kInterleaved>
void turn_tokens(const RotaryArgs& args, bool inverse, int64_t first, int64_t end, Pair* cos) {
  const Tensor &x = args.x, &out = args.out;
  const int64_t length = x.size[1], heads = x.size[2], dim = x.size[3];
  const int64_t half = row_length(args.cos), pairs = pairs_in(half);
  const int64_t x_step = x.stride[2], out_step = out.stride[2];
  Pair* sin = cos + pairs;
  for (int64_t token = first; token < end; ++token) {
    const int64_t b = token / length, s = token % length;
    const auto fetch = [&](const Tensor& table, Pair* to) KL_INLINE_LAMBDA {
      if (!half) return;  // an empty table has no memory to point into
      widen<T>(table.dims == 2 ? table.at(s) : table.at(table.size[0] == 1 ? 0 : b, s), table.dtype,
               half, to);
      for (int64_t i = 0; kInterleaved && i < pairs; ++i) to[i] = natural<T>(to[i]);
    };
    fetch(args.cos, cos);
    fetch(args.sin, sin);
    for (int64_t i = 0; inverse && i < pairs; ++i) sin[i] = sin[i] * -1.f;
    const T* from = x.at<T>(b, s);
    T* to = out.at<T>(b, s);
    for (int64_t head = 0; head < heads; ++head, from += x_step, to += out_step) {
      if constexpr (kInterleaved) {
        turn_neighbours(from, to, cos, sin, half);
      } else {
        turn_halves(from, to, cos, sin, half);
      }
      if (2 * half < dim) memcpy(to + 2 * half, from + 2 * half, (dim - 2 * half) * sizeof(T));
    }
  }
}

Error rotate(const RotaryArgs& args, bool inverse = false) {
  const Tensor &x = args.x, &cos = args.cos;
  KL_REQUIRE(x.dims == 4 && has_float_rows(x) && has_rows_like(args.out, x),
             "x must be floats of shape (B, S, H, D)");
  KL_REQUIRE(has_float_rows(cos) && has_float_rows(args.sin) && has_shape_of(args.sin, cos),
             "cos and sin must be floats of one shape");
  const int64_t batch = x.size[0], length = x.size[1], half = row_length(cos);
  const bool fits = cos.has_shape({length, half}) || cos.has_shape({1, length, half}) ||
                    cos.has_shape({batch, length, half});
  KL_REQUIRE(fits && 2 * half <= x.size[3], "cos must be (S, R/2) or (B, S, R/2), with R <= D");
  prefer_huge_pages(args.out);
  return with_float_type(x.dtype, [&](auto tag) {
    using T = decltype(tag);
    const auto turn = args.interleaved ? turn_tokens<T, true> : turn_tokens<T, false>;
    return parallel_runs(args.runtime, batch * length, x.size[2] * x.size[3],
                         2 * pairs_in(half) * sizeof(Pair),
                         [&](int64_t first, int64_t end, char* scratch) {
                           turn(args, inverse, first, end, reinterpret_cast<Pair*>(scratch));
                         });
  });
}

Error rotate_back(const RotaryBackwardArgs& a) {
  return rotate({a.runtime, a.grad_out, a.cos, a.sin, a.grad_x, a.interleaved}, /*inverse=*/true);
}

KL_EXPORT(forward, RotaryArgs, rotate)
KL_EXPORT(backward, RotaryBackwardArgs, rotate_back)

}  // namespace kl::KL_ISA
