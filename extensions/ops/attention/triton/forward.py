# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The forward kernels, over contiguous keys or a paged cache: `prefill`, or `decode` and `merge`.

A program owns OWN rows of scores, and walks over the keys STEP at a time. For each row it keeps the
`peak` logit so far, the `total` of the weights under that peak, and the `weighted` sum of values.
D and DV are the head sizes; PAD_D and PAD_DV are those as powers of two. `queries` and `keys` are
the tokens in a row of the batch, or that a row of the block table has room for.
"""

import triton
import triton.language as tl

from kernel_loader.extensions.ops.attention.triton.addressing import (
    aligned,
    contiguous_view,
    kernel,
    key_span,
    load_rows,
    load_tile,
    locate,
    look_up,
    per_query,
    rows_from,
    span,
    store_tile,
    view_of,
)
from kernel_loader.extensions.ops.attention.triton.guards import assert_no_page_fault, page_fault
from kernel_loader.extensions.ops.attention.triton.scores import (
    dots_of,
    dropped,
    edge_mask,
    is_visible,
    logits_of,
    masked,
    product,
    shows,
    sink_logit,
    steepness_of,
    unread_mask,
)
from kernel_loader.extensions.ops.attention.triton.visits import (
    band_blocks,
    own_visits,
    visit,
    visit_count,
)

# A part is one split's result for one row: PAD_DV weighted sums, its peak, its total, and padding.
PART_TAIL = tl.constexpr(4)
_MERGED_AT_ONCE = tl.constexpr(32)


@triton.jit
def _start(scoring, head, zeros):
    """The peak and the total before any key. A sink is a key with no value."""
    peak = zeros - float("inf")
    if scoring.sinks is not None:
        peak = zeros + sink_logit(scoring, head)
    return peak, tl.where(peak == -float("inf"), 0.0, 1.0 + peak * 0.0)


@triton.jit
def _raise_peak(scoring, peak, candidate):
    """The new peak, what to subtract from logits, and the factor of what is summed so far."""
    new_peak = tl.maximum(peak, candidate)
    shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    return new_peak, shift, tl.exp2((peak - shift) * scoring.factor)


@triton.jit
def _lse(scoring, head, peak, total):
    score = peak * scoring.unit
    if scoring.sinks is not None:
        score = tl.where(peak == sink_logit(scoring, head), tl.load(scoring.sinks + head), score)
    return score + tl.log(tl.where(total == 0, 1.0, total))


# fmt: off
@triton.jit
def _accumulate(peak, total, weighted, logits, v, scoring, sequence, head, i, j):
    peak, shift, shrink = _raise_peak(scoring, peak, tl.max(logits, 1))
    weights = tl.exp2((logits - shift[:, None]) * scoring.factor)
    total = total * shrink + tl.sum(weights, 1)
    weights = dropped(weights, scoring, sequence, head, i, j)
    return peak, total, product(weights, v, weighted * shrink[:, None])


@triton.jit
def _load_keys(
    k, v, table, paging, scoring, queries, first, length, STEP: tl.constexpr,
    D: tl.constexpr, PAD_D: tl.constexpr, K_STRIDE: tl.constexpr,
    DV: tl.constexpr, PAD_DV: tl.constexpr, V_STRIDE: tl.constexpr,
):
    if table is None:
        k_rows, real = rows_from(k, first, length, STEP)
        k_tile = load_rows(k_rows, real, D, PAD_D)
        v_tile = load_tile(v, first, length, STEP, DV, PAD_DV)
    else:
        page, pages, k_block, v_block = paging
        tokens = first + tl.arange(0, STEP)
        wanted = tokens < length
        if scoring.left is not None:  # blocks that no query sees may have been freed
            wanted = wanted & (tokens >= length - queries - scoring.left)
        block, offset, real = look_up(table, tokens, wanted, page, pages)
        k_rows = k[0] + (block * k_block + offset * k[1])
        k_tile = load_rows(k_rows, real, D, PAD_D, K_STRIDE)
        v_tile = load_rows(v[0] + (block * v_block + offset * v[1]), real, DV, PAD_DV, V_STRIDE)
    return k_tile, v_tile, k_rows, real


@kernel
def prefill(
    q, q_batch: tl.int64, q_token: tl.int64, q_head: tl.int64,
    k, k_batch: tl.int64, k_token: tl.int64, k_head: tl.int64,
    v, v_batch: tl.int64, v_token: tl.int64, v_head: tl.int64,
    mask, mask_batch: tl.int64, mask_head: tl.int64, mask_query: tl.int64, mask_key,
    starts_q, starts_k, sequences: tl.int32, queries: tl.int32, keys: tl.int32, heads: tl.int32,
    scoring, slopes_batch: tl.int64,
    table, table_batch: tl.int64, lens, page: tl.int32, pages: tl.int64,
    K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    out, lse, saved, visits, blocks: tl.int32,
    D: tl.constexpr, PAD_D: tl.constexpr, DV: tl.constexpr, PAD_DV: tl.constexpr,
    GROUP: tl.constexpr, ALIGN: tl.constexpr, PACKED_Q: tl.constexpr, PACKED_K: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
):
    """Its rows are queries of one head.

    For backward it saves each row's peak and the log2 of its total. Their sum, the lse, would not
    do: a large peak rounds the total out of it.
    """
    sequence, head, block = locate(starts_q, sequences, heads, blocks, OWN, PACKED_Q, True)
    place_q = span(starts_q, sequence, queries, PACKED_Q)
    place_k = key_span(starts_k, lens, sequence, keys, PACKED_K)
    first, count_q, count_k = block * OWN, place_q[2], place_k[2]
    if (first < 0) | (first >= count_q):
        return
    q_view = view_of(q, q_batch, q_token, q_head, place_q, head, ALIGN)
    k_view = view_of(k, k_batch, k_token, k_head, place_k, head // GROUP, ALIGN)
    v_view = view_of(v, v_batch, v_token, v_head, place_k, head // GROUP, ALIGN)
    paging = (page, pages, aligned(k_batch, ALIGN), aligned(v_batch, ALIGN))
    if table is not None:
        table += sequence * table_batch
    if mask is not None:
        mask += sequence * mask_batch + head * mask_head
        visits = own_visits(
            visits, sequence, head, block, heads, blocks, mask_batch, mask_head, count_k, STEP
        )
    q_rows = rows_from(q_view, first, count_q, OWN)
    q_tile = load_rows(q_rows[0], q_rows[1], D, PAD_D)
    steepness = steepness_of(scoring, slopes_batch, sequence, head)
    rows = first + tl.arange(0, OWN)
    i = rows[:, None]

    peak, total = _start(scoring, head, tl.zeros([OWN], tl.float32))
    weighted = tl.zeros([OWN, PAD_DV], tl.float32)
    band = band_blocks(first, OWN, count_q, count_k, scoring.left, scoring.right, STEP)
    for n in range(visit_count(band, visits)):
        offset, is_edge = visit(band, visits, n, STEP)
        j = offset + tl.arange(0, STEP)[None, :]
        k_tile, v_tile, k_rows, k_real = _load_keys(
            k_view, v_view, table, paging, scoring, count_q, offset, count_k, STEP,
            D, PAD_D, K_STRIDE, DV, PAD_DV, V_STRIDE,
        )
        if mask is not None:  # loaded after the product, it would force its layout on softmax
            values = unread_mask(mask, OWN, STEP)
            if is_edge:
                values = edge_mask(
                    scoring, i, j, count_q, count_k, mask, mask_query, mask_key, offset
                )
        dots = dots_of(q_tile, k_tile, q_rows, (k_rows, k_real), D, K_STRIDE)
        logits, _ = logits_of(dots, scoring, steepness, i + (count_k - count_q) - j)
        if is_edge:
            if mask is None:
                values = is_visible(scoring, i, j, count_q, count_k)
            logits = masked(logits, values)
        peak, total, weighted = _accumulate(
            peak, total, weighted, logits, v_tile, scoring, sequence, head, i, j
        )

    empty, real = total == 0, rows < count_q
    divisor = tl.where(empty, 1.0, total)
    result = tl.where(empty[:, None], 0.0, weighted * (1.0 / divisor)[:, None])
    store_tile(contiguous_view(out, queries, heads, place_q, head, DV), first, count_q, result, DV)
    if lse is not None:
        lse = per_query(lse, queries, heads, place_q, head, 1)
        tl.store(lse + rows, _lse(scoring, head, peak, total), real)
    if saved is not None:
        saved = per_query(saved, queries, heads, place_q, head, 2)
        tl.store(saved + rows, tl.where(empty, 0.0, peak), real)
        tl.store(saved + queries + rows, tl.where(empty, float("inf"), tl.log2(divisor)), real)


@kernel
def decode(
    q, q_batch: tl.int64, q_token: tl.int64, q_head: tl.int64,
    k, k_batch: tl.int64, k_token: tl.int64, k_head: tl.int64,
    v, v_batch: tl.int64, v_token: tl.int64, v_head: tl.int64,
    mask, mask_batch: tl.int64, mask_head: tl.int64, mask_query: tl.int64, mask_key,
    starts_q, starts_k, sequences: tl.int32, queries: tl.int32, keys: tl.int32, heads: tl.int32,
    scoring, slopes_batch: tl.int64,
    table, table_batch: tl.int64, lens, page: tl.int32, pages: tl.int64,
    K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    parts, longest: tl.int32, splits: tl.int32,
    D: tl.constexpr, PAD_D: tl.constexpr, DV: tl.constexpr, PAD_DV: tl.constexpr,
    GROUP: tl.constexpr, ALIGN: tl.constexpr, PACKED_Q: tl.constexpr, PACKED_K: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
):
    """Its rows are the queries of all the heads that share one head of keys.

    The splits take that head's blocks in turn, so they share any true length evenly.
    """
    program, blocks, kv_heads = tl.program_id(0), tl.cdiv(longest * GROUP, OWN), heads // GROUP
    first, kv_head = program % blocks * OWN, (program // blocks % kv_heads).to(tl.int64)
    split = program // blocks // kv_heads % splits
    sequence = (program // blocks // kv_heads // splits).to(tl.int64)
    place_q = span(starts_q, sequence, queries, PACKED_Q)
    place_k = key_span(starts_k, lens, sequence, keys, PACKED_K)
    count_q, count_k = tl.minimum(place_q[2], longest), place_k[2]
    if first >= count_q * GROUP:
        return
    rows = first + tl.arange(0, OWN)
    tokens, row_heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    i, head, real = tokens[:, None], row_heads[:, None], tokens < count_q
    q_view = view_of(q, q_batch, q_token, q_head, place_q, row_heads, ALIGN)
    k_view = view_of(k, k_batch, k_token, k_head, place_k, kv_head, ALIGN)
    v_view = view_of(v, v_batch, v_token, v_head, place_k, kv_head, ALIGN)
    paging = (page, pages, aligned(k_batch, ALIGN), aligned(v_batch, ALIGN))
    if table is not None:
        table += sequence * table_batch
    if mask is not None:
        mask += sequence * mask_batch + head * mask_head
    q_rows = (q_view[0] + tokens.to(tl.int64) * q_view[1], real)
    q_tile = load_rows(q_rows[0], real, D, PAD_D)
    steepness = steepness_of(scoring, slopes_batch, sequence, head)

    peak, total = tl.full([OWN], -float("inf"), tl.float32), tl.zeros([OWN], tl.float32)
    weighted = tl.zeros([OWN, PAD_DV], tl.float32)
    band = band_blocks(0, count_q, count_q, count_k, scoring.left, scoring.right, STEP)
    for n in range(tl.cdiv(band[3] - band[0] - split, splits)):
        offset = (band[0] + split + n * splits) * STEP
        j = offset + tl.arange(0, STEP)[None, :]
        values = edge_mask(scoring, i, j, count_q, count_k, mask, mask_query, mask_key, offset)
        if True if mask is None else tl.max(shows(values).to(tl.int32)) != 0:
            k_tile, v_tile, k_rows, k_real = _load_keys(
                k_view, v_view, table, paging, scoring, count_q, offset, count_k, STEP,
                D, PAD_D, K_STRIDE, DV, PAD_DV, V_STRIDE,
            )
            dots = dots_of(q_tile, k_tile, q_rows, (k_rows, k_real), D, K_STRIDE)
            logits, _ = logits_of(dots, scoring, steepness, i + (count_k - count_q) - j)
            logits = masked(logits, values)
            peak, total, weighted = _accumulate(
                peak, total, weighted, logits, v_tile, scoring, sequence, head, i, j
            )

    index = ((sequence * longest + tokens) * heads + row_heads) * splits + split
    part = parts + index * (PAD_DV + PART_TAIL)
    has_weight = real & (total != 0)
    tl.store(part[:, None] + tl.arange(0, PAD_DV)[None, :], weighted, has_weight[:, None])
    tl.store(part + PAD_DV, peak, real)
    tl.store(part + PAD_DV + 1, total, real)


@kernel
def merge(
    parts, longest: tl.int32, splits: tl.int32, out, lse,
    starts_q, queries: tl.int32, keys: tl.int32, heads: tl.int32, scoring,
    table, table_batch: tl.int64, lens, page: tl.int32, pages: tl.int64,
    DV: tl.constexpr, PAD_DV: tl.constexpr, PACKED_Q: tl.constexpr,
):
    """Joins the splits of one row, always in the same order. It also checks a paged cache."""
    row = tl.program_id(0).to(tl.int64)
    sequence, token, head = row // heads // longest, row // heads % longest, row % heads
    place = span(starts_q, sequence, queries, PACKED_Q)
    if token >= place[2]:
        return
    peak, total = _start(scoring, head, tl.zeros([], tl.float32))
    weighted, columns = tl.zeros([PAD_DV], tl.float32), tl.arange(0, PAD_DV)
    for first in range(0, splits, _MERGED_AT_ONCE):
        split = first + tl.arange(0, _MERGED_AT_ONCE)
        part = parts + (row * splits + split) * (PAD_DV + PART_TAIL)
        peaks = tl.load(part + PAD_DV, split < splits, -float("inf"))
        totals = tl.load(part + PAD_DV + 1, split < splits, 0.0)
        sums = tl.load(part[:, None] + columns[None, :], (totals != 0)[:, None], 0.0)
        peak, shift, shrink = _raise_peak(scoring, peak, tl.max(peaks, 0))
        weights = tl.exp2((peaks - shift) * scoring.factor)
        total = total * shrink + tl.sum(totals * weights, 0)
        weighted = weighted * shrink + tl.sum(sums * weights[:, None], 0)

    out, token_stride = contiguous_view(out, queries, heads, place, head, DV)
    result = weighted / tl.where(total == 0, 1.0, total)
    tl.store(out + token * token_stride + columns, result.to(out.dtype.element_ty), columns < DV)
    if lse is not None:
        lse = per_query(lse, queries, heads, place, head, 1)
        tl.store(lse + token, _lse(scoring, head, peak, total))
    if table is not None:  # noqa: SIM102
        if (token == 0) & (head == 0):
            own, length = table + sequence * table_batch, tl.load(lens + sequence)
            assert_no_page_fault(page_fault(own, length, queries, keys, page, pages))
