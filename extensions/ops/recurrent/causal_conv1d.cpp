// A task takes some channels of one sequence through all its tokens, with the latest in a ring.
#include "ops/recurrent/sequences.h"
#include "shared/csrc/simd/activations.h"
#include "shared/csrc/simd/transpose.h"

namespace kl::KL_ISA {

struct ConvArgs {
  KL_FIELDS(Tensor x, weight, bias, state, cu_seqlens, out; int64_t silu;)
};

constexpr int64_t kMostChannels = 512;  // of a task: its taps and its ring then stay in L1
constexpr int kTogether = 4;            // vectors, whose exponentials overlap
constexpr int64_t kTokensAhead = 2;

template <int kOdd>
struct EveryOther {
  static constexpr int at(int lane) { return 2 * lane + kOdd; }
};

// A row of channels for each of the latest positions.
struct Ring {
  float* rows;
  int64_t count, stride;

  float* at(int64_t position) const { return rows + position % count * stride; }
};

// Weights and states have a short row for each channel. Column j goes to position j of the ring.
template <class T>
void read_columns(const T* from, int64_t channel_stride, int64_t column_stride, int64_t channels,
                  int64_t columns, const Ring& ring) {
  int64_t done = 0;
  if (columns == 4 && channel_stride == 4 && column_stride == 1) {
    for (; done + kLanes <= channels; done += kLanes) {
      const T* four = from + 4 * done;
      const Vec a = load(four), b = load(four + kLanes);
      const Vec c = load(four + 2 * kLanes), d = load(four + 3 * kLanes);
      const Vec even[] = {shuffle<EveryOther<0>>(a, b), shuffle<EveryOther<0>>(c, d)};
      const Vec odd[] = {shuffle<EveryOther<1>>(a, b), shuffle<EveryOther<1>>(c, d)};
      store(ring.rows + done, shuffle<EveryOther<0>>(even[0], even[1]));
      store(ring.rows + ring.stride + done, shuffle<EveryOther<0>>(odd[0], odd[1]));
      store(ring.rows + 2 * ring.stride + done, shuffle<EveryOther<1>>(even[0], even[1]));
      store(ring.rows + 3 * ring.stride + done, shuffle<EveryOther<1>>(odd[0], odd[1]));
    }
  }
  for (int64_t j = 0; j < columns; ++j) {
    for (int64_t i = done; i < channels; i += kLanes) {
      const T* first = from + i * channel_stride + j * column_stride;
      store(ring.rows + j * ring.stride + i,
            load_strided(first, channel_stride, lanes_left(channels, i)));
    }
  }
}

// The reverse, from position `first` on.
template <class T>
void write_columns(T* to, int64_t channel_stride, int64_t column_stride, int64_t channels,
                   int64_t columns, const Ring& ring, int64_t first) {
  using Lower = InterleavePattern<0>;
  using Upper = InterleavePattern<1>;
  int64_t done = 0;
  if (columns == 4 && channel_stride == 4 && column_stride == 1) {
    const float* rows[] = {ring.at(first), ring.at(first + 1), ring.at(first + 2),
                           ring.at(first + 3)};
    for (; done + kLanes <= channels; done += kLanes) {
      const Vec a = load(rows[0] + done), b = load(rows[1] + done);
      const Vec c = load(rows[2] + done), d = load(rows[3] + done);
      const Vec even[] = {shuffle<Lower>(a, c), shuffle<Upper>(a, c)};
      const Vec odd[] = {shuffle<Lower>(b, d), shuffle<Upper>(b, d)};
      for (int half = 0; half < 2; ++half) {
        store(to + 4 * done + 2 * half * kLanes, shuffle<Lower>(even[half], odd[half]));
        store(to + 4 * done + (2 * half + 1) * kLanes, shuffle<Upper>(even[half], odd[half]));
      }
    }
  }
  for (int64_t j = 0; j < columns; ++j) {
    const float* row = ring.at(first + j);
    for (int64_t i = done; i < channels; i += kLanes) {
      T narrow[kLanes];
      store(narrow, load(row + i));
      for (int lane = 0; lane < lanes_left(channels, i); ++lane) {
        write(to + (i + lane) * channel_stride + j * column_stride, narrow[lane]);
      }
    }
  }
}

class ConvTask {
 public:
  ConvTask(const ConvArgs& args, int64_t channels, Scratch& scratch)
      : args_(args),
        width_(args.weight.size[1]),
        kept_(args.state ? args.state.size[2] : width_ - 1),
        stride_(padded_stride(round_up(channels, kTogether * kLanes))),
        taps_{scratch.take(width_ * stride_), width_, stride_},
        inputs_{scratch.take((kept_ + 1) * stride_), kept_ + 1, stride_},
        bias_(scratch.take(stride_)),
        sums_(scratch.take(stride_)),
        window_(scratch.take<const float*>(width_)) {}

  void run(int64_t index, Sequence sequence, Range channels) const {
    const Tensor &x = args_.x, &weight = args_.weight, &bias = args_.bias, &state = args_.state;
    const int64_t first = channels.begin, count = channels.size();
    if (count % (kTogether * kLanes)) {
      memset(taps_.rows, 0, (sums_ - taps_.rows) * sizeof(float));
    }
    with_float_type(weight.dtype, [&](auto tag) {
      read_columns(weight.at<decltype(tag)>(first), weight.stride[0], weight.stride[1], count,
                   width_, taps_);
    });
    if (bias) read_floats(bias.at(first), bias.dtype, bias.stride[0], count, bias_);
    if (state) {
      with_float_type(state.dtype, [&](auto tag) {
        read_columns(state.at<decltype(tag)>(index, first), state.stride[1], state.stride[2], count,
                     kept_, inputs_);
      });
    } else {
      memset(inputs_.rows, 0, kept_ * stride_ * sizeof(float));
    }
    const int64_t row = sequence.row;
    const Range tokens = sequence.tokens;
    for (int64_t t = 0; t < tokens.size(); ++t) {
      const int64_t token = tokens.begin + t;
      if (t + kTokensAhead < tokens.size() && x.stride[2] == 1) {
        fetch_bytes(x.at(row, token + kTokensAhead, first), count * x.item_bytes());
      }
      read_floats(x.at(row, token, first), x.dtype, x.stride[2], count, inputs_.at(kept_ + t));
      for (int64_t j = 0; j < width_; ++j) window_[j] = inputs_.at(kept_ + t + 1 - width_ + j);
      convolve(count);
      write_floats(sums_, count, x.dtype, args_.out.at(row, token, first));
    }
    if (!state) return;
    with_float_type(state.dtype, [&](auto tag) {
      write_columns(state.at<decltype(tag)>(index, first), state.stride[1], state.stride[2], count,
                    kept_, inputs_, tokens.size());
    });
  }

 private:
  void convolve(int64_t count) const {
    const bool has_bias = bool(args_.bias), silu = args_.silu;
    const int64_t width = width_, stride = stride_;
    const float *taps = taps_.rows, *bias = bias_, **window = window_;
    float* out = sums_;
    for (int64_t i = 0; i < count; i += kTogether * kLanes) {
      Vec sums[kTogether], powers[kTogether];
      KL_UNROLL
      for (int v = 0; v < kTogether; ++v) sums[v] = has_bias ? load(bias + i + v * kLanes) : Vec{};
      for (int64_t j = 0; j < width; ++j) {
        KL_UNROLL
        for (int v = 0; v < kTogether; ++v) {
          const int64_t at = i + v * kLanes;
          sums[v] = fma(load(taps + j * stride + at), load(window[j] + at), sums[v]);
        }
      }
      if (silu) {
        KL_UNROLL
        for (int v = 0; v < kTogether; ++v) powers[v] = Silu::exponent(sums[v]);
        exp_bounded(powers);
        KL_UNROLL
        for (int v = 0; v < kTogether; ++v) sums[v] *= Silu::fraction(sums[v], powers[v]);
      }
      KL_UNROLL
      for (int v = 0; v < kTogether; ++v) store(out + i + v * kLanes, sums[v]);
    }
  }

  const ConvArgs& args_;
  const int64_t width_, kept_, stride_;
  const Ring taps_, inputs_;
  float *const bias_, *const sums_;
  const float** const window_;
};

Error convolve(const ConvArgs& args) {
  const Tensor &x = args.x, &state = args.state;
  KL_REQUIRE(x.is_float() && x.dims == 3, "x must be floats of shape (B, S, C)");
  const int64_t batch = x.size[0], length = x.size[1], channels = x.size[2];
  const int64_t width = args.weight.size[1];
  KL_REQUIRE(is_floats(args.weight, {channels, width}) && width > 0, "weight must be (C, W)");
  KL_REQUIRE(!args.bias || is_floats(args.bias, {channels}), "bias must be (C,)");
  KL_REQUIRE(args.out.dtype == x.dtype && args.out.has_shape({batch, length, channels}) &&
                 args.out.is_contiguous(),
             "out must be like x");
  const Sequences sequences{args.cu_seqlens, batch, length};
  if (const Error error = sequences.check()) return error;
  KL_REQUIRE(!state || (is_floats(state, {sequences.count(), channels, state.size[2]}) &&
                        state.size[2] >= width - 1),
             "state must be (N, C, L), with L at least W - 1");
  if (!x.count()) return nullptr;

  prefer_huge_pages(args.out);
  const int64_t least_parts = ceil_div(args.runtime.threads, sequences.count());
  const int64_t most = lesser(kMostChannels, ceil_div(channels, least_parts));
  const int64_t run = even_length(channels, most, 64), parts = ceil_div(channels, run);
  Scratch measure;
  ConvTask(args, run, measure);
  const double work = 16.0 * channels * (batch * length + 4 * sequences.count());
  return parallel_tasks(args.runtime, sequences.count() * parts, work, measure.bytes(),
                        [&](int64_t task, char* memory) {
                          Scratch scratch(memory);
                          const Range part = Range{0, channels}.from(task % parts * run, run);
                          ConvTask(args, run, scratch)
                              .run(task / parts, sequences.at(task / parts), part);
                        });
}

KL_EXPORT(forward, ConvArgs, convolve)

}  // namespace kl::KL_ISA
