// Routing by a counting sort, the copy of tokens to their rows, and its gradient.
#include "ops/experts/transfer.h"

namespace kl::KL_ISA {

struct Routing {
  KL_FIELDS(Tensor expert_ids;  // (tokens, choices)
            Tensor offsets;     // (experts + 1,) int64, written
            Tensor positions;   // (tokens, choices) int64, written
            int64_t capacity;)
};

static Error route(const Routing& a) {
  const int64_t tokens = a.expert_ids.size[0], choices = a.expert_ids.size[1];
  const int64_t experts = a.offsets.size[0] - 1;
  KL_REQUIRE(a.expert_ids.is_index() && a.expert_ids.dims == 2,
             "expert_ids must be (tokens, choices) integers");
  KL_REQUIRE(a.offsets.dtype == Dtype::kI64 && a.offsets.dims == 1 && experts > 0,
             "num_experts must be at least 1");
  KL_REQUIRE(a.positions.dtype == Dtype::kI64 && a.positions.has_shape({tokens, choices}),
             "positions must be int64, with the shape of expert_ids");
  KL_REQUIRE(a.capacity >= 0, "capacity must be at least 0");
  const Buffer buffer(8 * experts);
  KL_REQUIRE(buffer, kOutOfMemory);
  int64_t* cursor = buffer.get<int64_t>();  // first each expert's count, then its next row
  memset(cursor, 0, 8 * experts);
  for (int64_t token = 0; choices && token < tokens; ++token) {
    for (int64_t choice = 0; choice < choices; ++choice) {
      const int64_t expert = a.expert_ids.index(token, choice);
      KL_REQUIRE(expert >= 0 && expert < experts, "expert_ids holds an index out of range");
      ++cursor[expert];
    }
  }
  int64_t rows = 0;
  for (int64_t expert = 0; expert < experts; ++expert) {
    write(a.offsets.at(expert), rows);
    rows += lesser(std::exchange(cursor[expert], rows), a.capacity);
  }
  write(a.offsets.at(experts), rows);
  for (int64_t token = 0; choices && token < tokens; ++token) {
    for (int64_t choice = 0; choice < choices; ++choice) {
      const int64_t expert = a.expert_ids.index(token, choice);
      const bool has_room = cursor[expert] < a.offsets.index(expert + 1);
      write<int64_t>(a.positions.at(token, choice), has_room ? cursor[expert]++ : -1);
    }
  }
  return nullptr;
}

// `route` gives each row one token, so going by token is safe, and reads each of them once.
static Error copy_to_rows(const Transfer& a) {
  if (const Error error = a.check()) return error;
  const int64_t bytes = a.width() * a.rows.item_bytes();
  if (!bytes || !a.rows.size[0]) return nullptr;
  if (a.tokens.stride[1] != 1) return spread(a, [](int64_t, int64_t, int64_t, auto) {});
  prefer_huge_pages(a.rows);
  return parallel_rows(a.runtime, a.tokens.size[0], a.choices() * a.width(), [&](int64_t token) {
    for (int64_t choice = 0; choice < a.choices(); ++choice) {
      const int64_t row = a.positions.index(token, choice);
      if (row >= 0) memcpy(a.rows.data + row * bytes, a.tokens.at(token), bytes);
    }
  });
}

KL_EXPORT(route, Routing, route)
KL_EXPORT(forward, Transfer, copy_to_rows)
KL_EXPORT(backward, Transfer, gather)

}  // namespace kl::KL_ISA
