// An attention call, and where its sequences, rows and keys are.
//
// The unit of work is one sequence and one key head. Its "rows" are all the queries of all the
// heads that share that key head, query by query, so K and V are read once for a whole group.
#pragma once

#include "shared/csrc/range.h"
#include "shared/csrc/simd/math.h"

namespace kl::KL_ISA {

// Masked scores are -infinity. Running maxima start here instead, so that no difference is NaN.
constexpr float kLowest = -0x1.fffffep127f;
constexpr int64_t kLongest = int64_t(1) << 30;  // positions and their differences fit 32 bits

struct Problem {
  // clang-format off
  KL_FIELDS(
    Tensor q, k, v, out;  // (B, S, H, D); packed sequences are one batch row
    Tensor lse{};         // (B, H, Sq)
    // For backward: (B, Sq, H, 2) with each row's largest score and 1 / sum. The lse would not do:
    // beside a huge score it loses the sum. Half types append their unrounded output.
    Tensor saved{};
    Tensor mask{}, slopes, sinks;
    Tensor starts_q{}, starts_k{};     // running totals of the lengths
    Tensor indices_q{}, indices_k{};   // the real tokens among the flattened (B, S)
    Tensor block_table{}, seq_lens{};  // k and v are (blocks, block size, Hkv, D)
    Tensor seed{};
    int64_t packed{}, left, right{};
    double scale, softcap, dropout_p{};)  // a scale of NaN is the default
  // clang-format on

  int64_t sequences() const { return starts_q ? starts_q.size[0] - 1 : q.size[0]; }
  int64_t heads() const { return q.size[2]; }
  int64_t kv_heads() const { return k.size[2]; }
  int64_t group() const { return heads() / kv_heads(); }
  int64_t dim() const { return q.size[3]; }
  int64_t value_dim() const { return v.size[3]; }
  int64_t saved_width() const { return q.dtype == Dtype::kF32 ? 2 : 2 + value_dim(); }
  float keep_scale() const { return dropout_p < 1 ? 1 / (1 - dropout_p) : 0; }
  Tensor unrounded_out() const {
    if (q.dtype == Dtype::kF32) return out;
    Tensor tail = saved;
    tail.data += 2 * sizeof(float), tail.size[3] -= 2;
    return tail;
  }
};

// The real tokens of one sequence, on the query or the key side.
struct Tokens {
  int64_t count, start = 0;
  const Tensor* indices = nullptr;
  int64_t row_start = 0;

  Tokens(const Problem& p, const Tensor& x, const Tensor& starts, const Tensor& real, int64_t n)
      : count(starts ? starts.index(n + 1) - starts.index(n) : x.size[1]) {
    if (real || p.packed) start = starts.index(n);
    if (real) indices = &real, row_start = n * x.size[1];
  }
  // Where a token is along the tensor's S dimension.
  int64_t position(int64_t token) const {
    return indices ? indices->index(start + token) - row_start : start + token;
  }
};

struct Row {
  int64_t position, head;
  int64_t diagonal;  // the key that this query is aligned with
};

struct Sequence {
  const Problem& p;
  int64_t number, batch;
  Tokens queries, keys;

  Sequence(const Problem& p, int64_t n)
      : p(p),
        number(n),
        batch(p.packed ? 0 : n),
        queries(p, p.q, p.starts_q, p.indices_q, n),
        keys(p, p.k, p.starts_k, p.indices_k, n) {
    if (p.seq_lens) keys.count = p.seq_lens.index(n);
  }

  int64_t rows() const { return queries.count * p.group(); }
  int64_t diagonal(int64_t query) const { return query + keys.count - queries.count; }

  // How many terms of a dot product to add up in one run. torch sums thin float32 products in
  // short runs, and with large scores the accuracy rule leaves no room for doing worse.
  int64_t run_length() const {
    const bool thin = p.q.dtype == Dtype::kF32 && lesser(queries.count, keys.count) <= 16;
    return !thin ? 128 : p.dim() > 128 ? 32 : 16;
  }

  template <class Body>  // body(index from 0, row)
  KL_INLINE void for_each_row(int64_t kv_head, Range rows, Body body) const {
    const int64_t group = p.group();
    int64_t query = rows.begin / group, member = rows.begin % group;
    for (int64_t i = 0; i < rows.size(); ++i) {
      body(i, Row{queries.position(query), kv_head * group + member, diagonal(query)});
      if (++member == group) member = 0, ++query;
    }
  }

  // The keys that causality and the window leave to at least one of these rows.
  Range band(Range rows) const {
    const int64_t first = diagonal(rows.begin / p.group());
    const int64_t last = diagonal((rows.end - 1) / p.group());
    return Range{first - p.left, last + p.right + 1} & Range{0, keys.count};
  }

  // The addresses of these rows in q, the output or a tensor laid out like them.
  void query_rows(const Tensor& x, int64_t kv_head, Range range, char** rows) const {
    const Sequence local = *this;  // the stores below cannot alias a copy
    const int64_t step = x.stride[1] * x.item_bytes(), head_step = x.stride[2] * x.item_bytes();
    char* base = x.at(batch);
    local.for_each_row(kv_head, range, [=](int64_t i, Row row) KL_INLINE_LAMBDA {
      rows[i] = base + row.position * step + row.head * head_step;
    });
  }

  // The addresses of these keys' rows in k, v or a gradient of theirs.
  void key_rows(const Tensor& x, int64_t kv_head, Range range, char** rows) const {
    const int64_t step = x.stride[1] * x.item_bytes();
    if (!p.block_table) {
      const Tokens local = keys;
      char* base = x.at(batch, 0, kv_head);
      for (int64_t j = range.begin; j < range.end; ++j) *rows++ = base + local.position(j) * step;
      return;
    }
    int64_t page = range.begin / x.size[1], slot = range.begin % x.size[1];
    for (int64_t j = range.begin; j < range.end; ++page, slot = 0) {
      char* base = x.at(p.block_table.index(number, page), 0, kv_head);
      for (; slot < x.size[1] && j < range.end; ++slot, ++j) *rows++ = base + slot * step;
    }
  }

  char* at(const Tensor& x, Row row) const { return x.at(batch, row.position, row.head); }
  // For tensors that are (B, H, Sq, ...).
  char* at_head_first(const Tensor& x, Row row) const {
    return x.at(batch, row.head, row.position);
  }
  float slope(Row row) const { return p.slopes ? read<float>(p.slopes.at(number, row.head)) : 0; }
  float sink(Row row) const { return p.sinks ? read<float>(p.sinks.at(row.head)) : -kInfinity; }
};

// The largest sequences of a checked problem, for planning.
struct Extent {
  int64_t queries = 0, keys = 0;
  double work = 0;  // multiply-adds
};

// Checks all that memory accesses rely on; gives broadcast dimensions stride 0, a window
// without a bound one that no sequence reaches, and the scale its default.
Error prepare(Problem& p, Extent& extent);

Error prefill(const Problem& p, const Extent& extent);
Error decode(const Problem& p, const Extent& extent);

inline void broadcast(Tensor& x) {
  for (int i = 0; i < x.dims; ++i) x.stride[i] *= x.size[i] != 1;
}

inline float log_sum_exp(float largest, float sum) {
  return sum == 0 ? -kInfinity : largest + __builtin_logf(sum);
}

}  // namespace kl::KL_ISA
