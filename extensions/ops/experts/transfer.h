// Moving values between tokens and their rows. One thread owns each row of an output.
#pragma once

#include "shared/csrc/pages.h"
#include "shared/csrc/simd/vec.h"
#include "shared/csrc/threading.h"

namespace kl::KL_ISA {

// A slot is one of a token's choices: `token * choices + choice`.
struct Transfer {
  KL_FIELDS(Tensor tokens;      // (tokens, width)
            Tensor rows;        // (rows, width)
            Tensor positions;   // (tokens, choices): each slot's row, or -1
            Tensor weights{};)  // (tokens, choices) float32; all 1 if absent

  int64_t width() const { return tokens.size[1]; }
  int64_t choices() const { return positions.size[1]; }
  float weight(int64_t token, int64_t choice) const {
    return weights ? read<float>(weights.at(token, choice)) : 1.f;
  }
  bool has_one_per_slot(const Tensor& t) const {
    return t.dtype == Dtype::kF32 && t.has_shape({tokens.size[0], choices()});
  }

  Error check() const {
    KL_REQUIRE(tokens.is_float() && tokens.dims == 2 && rows.dtype == tokens.dtype &&
                   rows.has_shape({rows.size[0], width()}),
               "tokens and rows must be float matrices of one dtype and width");
    KL_REQUIRE(positions.is_index() && positions.has_shape({tokens.size[0], choices()}),
               "positions must be (tokens, choices) integers");
    KL_REQUIRE(!weights || has_one_per_slot(weights), "weights must be float32, as positions");
    for (int64_t token = 0; choices() && token < tokens.size[0]; ++token) {
      for (int64_t choice = 0; choice < choices(); ++choice) {
        const int64_t row = positions.index(token, choice);
        KL_REQUIRE(row >= -1 && row < rows.size[0], "positions holds a row that is out of range");
      }
    }
    return nullptr;
  }
};

// A contiguous row that is a weighted sum of others, rounded once.
template <class T>
class RowSum {
 public:
  // `partial` has room for `width` floats.
  RowSum(T* out, int64_t width, char* partial)
      : out_(out), partial_(reinterpret_cast<float*>(partial)), width_(width) {}

  // Terms go through memory in pairs, so a sum of one or two never touches `partial`.
  void add(const T* row, int64_t stride, float weight) {
    if (waiting_ == 2) flush(partial_);
    terms_[waiting_++] = {row, weight};
    stride_ = stride;
  }

  void finish() {
    if (!waiting_) {
      memset(out_, 0, width_ * sizeof(T));
    } else if (waiting_ == 1 && !started_ && terms_[0].weight == 1 && stride_ == 1) {
      memcpy(out_, terms_[0].row, width_ * sizeof(T));
    } else {
      flush(out_);
    }
  }

 private:
  struct Term {
    const T* row;
    float weight;
  };

  template <class Out>
  void flush(Out* to) {
    const Term first = terms_[0], second = terms_[1];
    const bool both = waiting_ == 2;
    const float* earlier = started_ ? partial_ : nullptr;
    const int64_t stride = stride_;
    for_each_vec(width_, [&](int64_t i, int lanes) KL_INLINE_LAMBDA {
      Vec total = load_strided(first.row + i * stride, stride, lanes) * first.weight;
      if (both) {
        const Vec other = load_strided(second.row + i * stride, stride, lanes);
        total = fma(other, splat(second.weight), total);
      }
      store(to + i, earlier ? total + load(earlier + i, lanes) : total, lanes);
    });
    waiting_ = 0;
    started_ = true;
  }

  T* out_;
  float* partial_;
  int64_t width_, stride_ = 1;
  Term terms_[2] = {};
  int waiting_ = 0;
  bool started_ = false;
};

// Fills each row of the contiguous `out` with the terms that `add_terms(row, sum, T{})` adds.
template <class AddTerms>
Error sum_rows(const Transfer& a, const Tensor& out, AddTerms add_terms) {
  const int64_t rows = out.size[0], width = a.width();
  if (!width) return nullptr;
  const int64_t run = ceil_div(16384, width);
  const double work = 8.0 * width * (rows + a.tokens.size[0] * a.choices());
  prefer_huge_pages(out);
  return with_float_type(out.dtype, [&](auto type) {
    using T = decltype(type);
    auto task = [&](int64_t number, char* scratch) {
      for (int64_t row = number * run; row < lesser(rows, (number + 1) * run); ++row) {
        RowSum<T> sum(reinterpret_cast<T*>(out.data) + row * width, width, scratch);
        add_terms(row, sum, type);
        sum.finish();
      }
    };
    return parallel_tasks(a.runtime, ceil_div(rows, run), work, 4 * width, task);
  });
}

// Writes each token as the weighted sum of its rows.
inline Error gather(const Transfer& a) {
  if (const Error error = a.check()) return error;
  return sum_rows(a, a.tokens, [&](int64_t token, auto& sum, auto type) {
    for (int64_t choice = 0; choice < a.choices(); ++choice) {
      const int64_t row = a.positions.index(token, choice);
      if (row < 0) continue;
      sum.add(a.rows.at<decltype(type)>(row), a.rows.stride[1], a.weight(token, choice));
    }
  });
}

// Writes each row as the weighted sum of the tokens that point to it: usually one, but maybe
// several or none. Calls `visit(token, choice, row, T{})` as it reads each.
template <class Visit>
Error spread(const Transfer& a, Visit visit) {
  if (const Error error = a.check()) return error;
  if (!a.width()) return nullptr;
  const int64_t rows = a.rows.size[0], choices = a.choices(), slots = a.tokens.size[0] * choices;
  const Buffer links(8 * (rows + slots));  // a list of slots for each row
  KL_REQUIRE(links, kOutOfMemory);
  int64_t *first = links.get<int64_t>(), *next = first + rows;
  memset(first, 0xff, 8 * rows);
  for (int64_t slot = slots - 1; slot >= 0; --slot) {
    const int64_t row = a.positions.index(slot / choices, slot % choices);
    if (row < 0) continue;
    next[slot] = first[row];
    first[row] = slot;
  }
  return sum_rows(a, a.rows, [&](int64_t row, auto& sum, auto type) {
    for (int64_t slot = first[row]; slot >= 0; slot = next[slot]) {
      const int64_t token = slot / choices, choice = slot % choices;
      visit(token, choice, row, type);
      sum.add(a.tokens.at<decltype(type)>(token), a.tokens.stride[1], a.weight(token, choice));
    }
  });
}

}  // namespace kl::KL_ISA
