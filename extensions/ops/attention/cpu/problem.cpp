// Checking a problem before any of its memory is touched.
#include "ops/attention/cpu/problem.h"

namespace kl::KL_ISA {
namespace {

bool is_list(const Tensor& x) { return x.is_index() && x.dims == 1; }

Error check_shapes(const Problem& p) {
  const int64_t batch = p.q.size[0], queries = p.q.size[1], heads = p.heads();
  KL_REQUIRE(p.q.dims == 4 && p.q.is_float() && p.k.dtype == p.q.dtype && p.v.dtype == p.q.dtype,
             "q, k and v must have four dimensions, and one dtype: float32, bfloat16 or float16");
  KL_REQUIRE(
      p.k.has_shape({p.block_table ? p.k.size[0] : batch, p.k.size[1], p.kv_heads(), p.dim()}),
      "k does not match q in batch size or head size");
  KL_REQUIRE(p.v.has_shape({p.k.size[0], p.k.size[1], p.kv_heads(), p.value_dim()}),
             "v does not match k in batch size, length or heads");
  KL_REQUIRE(p.kv_heads() > 0 && heads > 0 && heads % p.kv_heads() == 0,
             "q's heads must be a multiple of k's");
  KL_REQUIRE(p.dim() > 0 && p.value_dim() > 0, "q and v must have a head size of at least 1");
  KL_REQUIRE(p.out.dtype == p.q.dtype && p.out.has_shape({batch, queries, heads, p.value_dim()}),
             "the output does not match q and v");
  KL_REQUIRE(!p.lse || (p.lse.dtype == Dtype::kF32 && p.lse.has_shape({batch, heads, queries})),
             "the lse does not match q");
  KL_REQUIRE(!p.saved || (p.saved.dtype == Dtype::kF32 && (p.saved.stride[3] == 1) &&
                          p.saved.has_shape({batch, queries, heads, p.saved_width()})),
             "what forward saved does not match q");
  return nullptr;
}

Error check_options(const Problem& p) {
  if (p.mask) {
    const int64_t full[] = {p.q.size[0], p.heads(), p.q.size[1], p.k.size[1]};
    bool fits = p.mask.dims == 4 && !p.packed && !p.block_table;
    for (int i = 0; i < 4; ++i) fits &= p.mask.size[i] == 1 || p.mask.size[i] == full[i];
    KL_REQUIRE(fits, "attn_mask does not broadcast to (B, H, Sq, Sk)");
    KL_REQUIRE(p.mask.is_float() || p.mask.dtype == Dtype::kBool,
               "attn_mask must be bool or float");
  }
  KL_REQUIRE(!p.slopes || (p.slopes.dtype == Dtype::kF32 &&
                           (p.slopes.has_shape({1, p.heads()}) ||
                            p.slopes.has_shape({p.sequences(), p.heads()}))),
             "alibi_slopes must be (H,) or (B, H)");
  KL_REQUIRE(!p.sinks || (p.sinks.dtype == Dtype::kF32 && p.sinks.has_shape({p.heads()})),
             "sinks must be (H,)");
  KL_REQUIRE(!p.dropout_p || (p.seed.is_index() && p.seed.count() == 1), "dropout needs a seed");
  return nullptr;
}

bool tokens_fit(const Problem& p, const Tensor& x, const Tensor& starts, const Tensor& indices) {
  if (!starts) return !indices && !p.packed;
  const int64_t sequences = p.sequences(), width = x.size[1];
  if (!is_list(starts) || sequences < 0 || starts.size[0] != sequences + 1) return false;
  if (x.size[0] != (p.packed ? 1 : sequences) || starts.index(0) != 0) return false;
  for (int64_t n = 0; n < sequences; ++n) {
    const int64_t begin = starts.index(n), end = starts.index(n + 1);
    if (end < begin || end - begin > width) return false;
  }
  if (p.packed) return !indices && starts.index(sequences) <= width;
  if (!indices) return true;
  if (!is_list(indices) || indices.size[0] != starts.index(sequences)) return false;
  for (int64_t n = 0; n < sequences; ++n) {
    int64_t previous = n * width - 1;
    for (int64_t t = starts.index(n), end = starts.index(n + 1); t < end; ++t) {
      if (indices.index(t) <= previous || indices.index(t) >= (n + 1) * width) return false;
      previous = indices.index(t);
    }
  }
  return true;
}

Error check_pages(const Problem& p) {
  const Tensor& table = p.block_table;
  const int64_t batch = p.q.size[0], page_size = p.k.size[1];
  KL_REQUIRE(table.is_index() && table.dims == 2 && table.size[0] == batch && !p.starts_q &&
                 !p.starts_k && is_list(p.seq_lens) && p.seq_lens.size[0] == batch && page_size > 0,
             "block_table and seq_lens must be integers, with one row for each sequence");
  for (int64_t n = 0; n < batch; ++n) {
    const int64_t length = p.seq_lens.index(n);
    KL_REQUIRE(length >= 0 && length <= table.size[1] * page_size,
               "seq_lens has a length that is negative, or more than block_table has room for");
    KL_REQUIRE(length == 0 || length >= p.q.size[1], "seq_lens must include the new tokens in q");
    for (int64_t page = 0; page * page_size < length; ++page) {
      KL_REQUIRE(table.index(n, page) >= 0 && table.index(n, page) < p.k.size[0],
                 "block_table names a block that the cache does not have");
    }
  }
  return nullptr;
}

}  // namespace

Error prepare(Problem& p, Extent& extent) {
  if (Error error = check_shapes(p)) return error;
  KL_REQUIRE(tokens_fit(p, p.q, p.starts_q, p.indices_q), "seq_len_info_q does not fit q");
  KL_REQUIRE(tokens_fit(p, p.k, p.starts_k, p.indices_k), "seq_len_info_kv does not fit k");
  if (Error error = check_options(p)) return error;
  if (Error error = p.block_table || p.seq_lens ? check_pages(p) : nullptr) return error;
  broadcast(p.mask);
  broadcast(p.slopes);
  if (p.scale != p.scale) p.scale = 1 / __builtin_sqrt(p.dim());
  if (p.left < 0 || p.left > kLongest) p.left = kLongest;
  if (p.right < 0 || p.right > kLongest) p.right = kLongest;
  if (p.q.size[1] == 0) return nullptr;  // no memory bounds the number of empty sequences
  for (int64_t n = 0; n < p.sequences(); ++n) {
    const Sequence sequence(p, n);
    extent.queries = greater(extent.queries, sequence.queries.count);
    extent.keys = greater(extent.keys, sequence.keys.count);
    extent.work += double(sequence.queries.count) * (sequence.keys.count + 8);
  }
  extent.work *= p.heads() * (p.dim() + p.value_dim());
  KL_REQUIRE(extent.queries < kLongest && extent.keys < kLongest,
             "q and k must have fewer than 2^30 tokens in a sequence");
  return nullptr;
}

}  // namespace kl::KL_ISA
