// Rows of one head lie too far apart for the CPU to fetch ahead by itself. So the rows that come
// next are queued here, and the products ask for a few of them after each tile.
#pragma once

#include "ops/attention/cpu/problem.h"

namespace kl::KL_ISA {

class Prefetcher {
 public:
  Prefetcher(char** room, const Problem& p)
      : room_(room), row_bytes_(greater(p.dim(), p.value_dim()) * p.q.item_bytes()) {
    clear();
  }

  void clear() { next_ = end_ = room_; }

  void add_keys(const Sequence& sequence, const Tensor& x, int64_t kv_head, Range keys) {
    if (keys.empty()) return;
    sequence.key_rows(x, kv_head, keys, end_);
    end_ += keys.size();
  }
  void add_queries(const Sequence& sequence, const Tensor& x, int64_t kv_head, Range rows) {
    sequence.query_rows(x, kv_head, rows, end_);
    end_ += rows.size();
  }

  void spread_over(int64_t steps) {
    rows_per_step_ = ceil_div(end_ - next_, greater<int64_t>(steps, 1));
  }

  KL_INLINE void step() {
    char** row = next_;
    for (next_ += lesser<int64_t>(rows_per_step_, end_ - row); row != next_; ++row) {
      for (int64_t byte = 0; byte < row_bytes_; byte += 64) __builtin_prefetch(*row + byte, 0, 2);
    }
  }

 private:
  char **room_, **next_, **end_;
  int64_t row_bytes_, rows_per_step_ = 0;
};

}  // namespace kl::KL_ISA
