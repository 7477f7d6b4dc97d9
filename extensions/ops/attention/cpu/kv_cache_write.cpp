// Copies each token's keys and values to its slot.
#include "shared/csrc/threading.h"

namespace kl::KL_ISA {
namespace {

struct Arguments {
  KL_FIELDS(Tensor k, v, k_cache, v_cache, slots;)
};

bool fits(const Tensor& source, const Tensor& cache, const Arguments& a) {
  return cache.is_float() && source.dtype == cache.dtype &&
         cache.has_shape({a.k_cache.size[0], a.k_cache.size[1], source.size[1], source.size[2]}) &&
         source.has_shape({a.slots.size[0], cache.size[2], cache.size[3]});
}

void copy_token(const Tensor& source, int64_t token, const Tensor& cache, int64_t slot) {
  const int64_t block = slot / cache.size[1], offset = slot % cache.size[1];
  const int64_t dim = cache.size[3];
  if (source.stride[2] == 1 && cache.stride[3] == 1 && source.stride[1] == dim &&
      cache.stride[2] == dim) {
    memcpy(cache.at(block, offset), source.at(token), cache.size[2] * dim * cache.item_bytes());
    return;
  }
  const int64_t run = source.stride[2] == 1 && cache.stride[3] == 1 ? cache.size[3] : 1;
  for (int64_t head = 0; head < cache.size[2]; ++head) {
    for (int64_t d = 0; d < cache.size[3]; d += run) {
      memcpy(cache.at(block, offset, head, d), source.at(token, head, d), run * cache.item_bytes());
    }
  }
}

Error write_tokens(const Arguments& a) {
  KL_REQUIRE(a.slots.is_index() && a.slots.dims == 1, "slots must be a list of integers");
  KL_REQUIRE(fits(a.k, a.k_cache, a) && fits(a.v, a.v_cache, a), "k and v must match their caches");
  const int64_t tokens = a.slots.size[0], capacity = a.k_cache.size[0] * a.k_cache.size[1];
  for (int64_t token = 0; token < tokens; ++token) {
    KL_REQUIRE(a.slots.index(token) >= -1 && a.slots.index(token) < capacity,
               "slots must each be -1 or a slot that the cache has");
  }
  // Each slot belongs to one task, so where tokens share a slot, the last one always wins.
  const int64_t tasks = lesser(a.runtime.threads, ceil_div(tokens, 16));
  const double work = 16.0 * tokens * a.k.size[1] * a.k.size[2];
  return parallel_tasks(a.runtime, tasks, work, 0, [&](int64_t task, char*) {
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t slot = a.slots.index(token);
      if (slot < 0 || slot / 8 % tasks != task) continue;
      copy_token(a.k, token, a.k_cache, slot);
      copy_token(a.v, token, a.v_cache, slot);
    }
  });
}

}  // namespace

KL_EXPORT(forward, Arguments, write_tokens)

}  // namespace kl::KL_ISA
