// q8_0 as in encoding.py. It needs no search, so torch's passes over the weights would be its cost.
#include "shared/blocks/formats.h"
#include "shared/csrc/threading.h"

namespace kl::KL_ISA {
namespace {

struct Encode {
  // `out` is (panels, blocks, bytes). With one row in each panel, that is GGUF's own order.
  KL_FIELDS(Tensor weight; double largest; Tensor out;)
};

// Returns the largest size, or NaN. `height` is the number of rows in the panel.
template <class T>
KL_INLINE float encode_group(const T* from, int64_t stride, char* block, int lane, int height) {
  auto larger = [](Vec a, Vec b) KL_INLINE_LAMBDA { return IVec(a) > IVec(b) ? a : b; };
  Vec x[kGroup / kLanes], sizes = {};
  KL_UNROLL
  for (int v = 0; v < kGroup / kLanes; ++v) {
    x[v] = load_strided(from + v * kLanes * stride, stride);
    sizes = larger(sizes, abs(x[v]));
  }
  const float most = reduce(sizes, larger), scale = most / 127, inverse = 1 / scale;
  if (!(most < kInfinity)) return most;
  write(block + 2 * lane, uint16_t(to_f16(splat(scale))[0]));
  char codes[kGroup];
  KL_UNROLL
  for (int v = 0; v < kGroup / kLanes; ++v) {
    const Vec scaled = x[v] * (inverse < kInfinity ? inverse : 0);
    const Vec almost_half = Vec((UVec(scaled) & 0x80000000u) | UVec(splat(0.5f - 0x1p-25f)));
    write(codes + v * kLanes, low_bytes(UVec(__builtin_convertvector(scaled + almost_half, IVec))));
  }
  KL_UNROLL
  for (int at = 0; at < kGroup; at += 4) memcpy(block + height * (2 + at) + 4 * lane, codes + at, 4);
  return most;
}

template <class T>
bool encode_panel(const Encode& a, int64_t panel) {
  const int64_t bytes = a.out.size[2], count = a.out.size[1], stride = a.weight.stride[1];
  const int height = bytes / Q8_0::kBytes;
  const int rows = lesser<int64_t>(height, a.weight.size[0] - panel * height);
  char* const to = a.out.at(panel);
  if (rows < height) memset(to, 0, count * bytes);
  // In the order of the weight's memory, which may be transposed.
  const int64_t run = stride == 1 ? count : 1;
  bool fits = true;
  for (int64_t first = 0; first < count; first += run) {
    for (int lane = 0; lane < rows; ++lane) {
      const T* row = a.weight.at<T>(panel * height + lane);
      for (int64_t i = first; i < first + run; ++i) {
        fits &= encode_group(row + i * kGroup * stride, stride, to + i * bytes, lane, height) <=
                a.largest;
      }
    }
  }
  return fits;
}

Error encode_q8_0(const Encode& a) {
  const int64_t inputs = a.weight.size[1], height = a.out.size[2] / Q8_0::kBytes;
  KL_REQUIRE(a.weight.is_float() && a.weight.dims == 2 && inputs % kGroup == 0 &&
                 (height == 1 || height == kPanelRows) && a.out.dtype == Dtype::kU8 &&
                 a.out.is_contiguous() &&
                 a.out.has_shape(
                     {ceil_div(a.weight.size[0], height), inputs / kGroup, height * Q8_0::kBytes}),
             "each 32 floats of weight need a block of bytes");
  // Each thread has one stretch, so that they clear different huge pages at once.
  const int64_t panels = a.out.size[0], share = ceil_div(panels, a.runtime.threads);
  bool failed = false;
  const Error error = parallel_tasks(
      a.runtime, a.runtime.threads, 8.0 * a.weight.count(), 0, [&](int64_t task, char*) {
        for (int64_t i = task * share; i < lesser(panels, (task + 1) * share); ++i) {
          auto encode = [&](auto type) { return encode_panel<decltype(type)>(a, i); };
          if (!with_float_type(a.weight.dtype, encode))
            __atomic_store_n(&failed, true, __ATOMIC_RELAXED);
        }
      });
  return failed ? "weight has a value that is too large, or not finite" : error;
}

}  // namespace

KL_EXPORT(encode_q8_0, Encode, encode_q8_0)

}  // namespace kl::KL_ISA
