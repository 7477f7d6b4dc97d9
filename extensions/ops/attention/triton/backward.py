# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The backward kernels. Each element of a gradient has one writer, so results are deterministic.

A program owns OWN queries or keys, and walks over the other side STEP at a time. The other names
are as in `forward`.
"""

import triton
import triton.language as tl

from kernel_loader.extensions.ops.attention.triton.addressing import (
    aligned,
    contiguous_view,
    kernel,
    load_tile,
    locate,
    per_query,
    rows_from,
    span,
    store_tile,
    view_of,
)
from kernel_loader.extensions.ops.attention.triton.scores import (
    dots_of,
    dropped,
    edge_mask,
    logits_of,
    masked,
    product,
    sink_logit,
    steepness_of,
)
from kernel_loader.extensions.ops.attention.triton.visits import (
    band_blocks,
    own_visits,
    visit,
    visit_count,
)


@triton.jit
def _weights(logits, scoring, peak, log_total):
    return tl.exp2((logits - peak) * scoring.factor - log_total)


@triton.jit
def _sloped(weights, slope, scoring):
    """The weights times a softcap's slope, which is NaN for a hidden NaN."""
    if scoring.capped is not None:
        weights *= tl.where(slope > 0, slope, 0.0)
    return weights


@triton.jit
def _finite_if(mask, tile):
    """A NaN that a mask hides must not reach a gradient as 0 * NaN."""
    if mask is not None:
        wide = tile.to(tl.float32)
        tile = tl.where(tl.abs(wide) < float("inf"), wide, 0.0).to(tile.dtype)
    return tile


# fmt: off
@kernel
def backward_queries(
    q, q_batch: tl.int64, q_token: tl.int64, q_head: tl.int64,
    k, k_batch: tl.int64, k_token: tl.int64, k_head: tl.int64,
    v, v_batch: tl.int64, v_token: tl.int64, v_head: tl.int64,
    mask, mask_batch: tl.int64, mask_head: tl.int64, mask_query: tl.int64, mask_key,
    starts_q, starts_k, sequences: tl.int32, queries: tl.int32, keys: tl.int32, heads: tl.int32,
    scoring, slopes_batch: tl.int64,
    grad_out, grad_batch: tl.int64, grad_token: tl.int64, grad_head: tl.int64, per_row,
    saved, out, grad_lse, grad_q, sink_shares, visits, blocks: tl.int32,
    D: tl.constexpr, PAD_D: tl.constexpr, DV: tl.constexpr, PAD_DV: tl.constexpr,
    GROUP: tl.constexpr, ALIGN: tl.constexpr, PACKED_Q: tl.constexpr, PACKED_K: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
):
    """For the next kernel it writes `per_row`: what forward saved, and each row's `delta`.

    That is what softmax's derivative subtracts. From one array, the three take fewer registers.
    """
    sequence, head, block = locate(starts_q, sequences, heads, blocks, OWN, PACKED_Q, True)
    place_q = span(starts_q, sequence, queries, PACKED_Q)
    place_k = span(starts_k, sequence, keys, PACKED_K)
    first, count_q, count_k = block * OWN, place_q[2], place_k[2]
    if (first < 0) | (first >= count_q):
        return
    rows = first + tl.arange(0, OWN)
    i, real = rows[:, None], rows < count_q
    do_view = view_of(grad_out, grad_batch, grad_token, grad_head, place_q, head, ALIGN)
    out_view = contiguous_view(out, queries, heads, place_q, head, DV)
    do = load_tile(do_view, first, count_q, OWN, DV, PAD_DV)
    out_tile = load_tile(out_view, first, count_q, OWN, DV, PAD_DV)
    delta = tl.sum(out_tile.to(tl.float32) * do.to(tl.float32), 1)
    if grad_lse is not None:
        delta -= tl.load(per_query(grad_lse, queries, heads, place_q, head, 1) + rows, real, 0.0)
    saved = per_query(saved, queries, heads, place_q, head, 2)
    peak = tl.load(saved + rows, real, 0.0)
    log_total = tl.load(saved + queries + rows, real, float("inf"))
    per_row = per_query(per_row, queries, heads, place_q, head, 3) + rows
    tl.store(per_row, peak, real)
    tl.store(per_row + queries, log_total, real)
    tl.store(per_row + 2 * queries, delta, real)
    if sink_shares is not None:
        share = -delta * _weights(sink_logit(scoring, head), scoring, peak, log_total)
        tl.store(per_query(sink_shares, queries, heads, place_q, head, 1) + rows, share, real)

    q_view = view_of(q, q_batch, q_token, q_head, place_q, head, ALIGN)
    k_view = view_of(k, k_batch, k_token, k_head, place_k, head // GROUP, ALIGN)
    v_view = view_of(v, v_batch, v_token, v_head, place_k, head // GROUP, ALIGN)
    q_tile = load_tile(q_view, first, count_q, OWN, D, PAD_D)
    steepness = steepness_of(scoring, slopes_batch, sequence, head)
    if mask is not None:
        mask += sequence * mask_batch + head * mask_head
        visits = own_visits(
            visits, sequence, head, block, heads, blocks, mask_batch, mask_head, count_k, STEP
        )
    dq = tl.zeros([OWN, PAD_D], tl.float32)
    band = band_blocks(first, OWN, count_q, count_k, scoring.left, scoring.right, STEP)
    for n in range(visit_count(band, visits)):
        offset, is_edge = visit(band, visits, n, STEP)
        j = offset + tl.arange(0, STEP)[None, :]
        k_tile = load_tile(k_view, offset, count_k, STEP, D, PAD_D)
        v_tile = load_tile(v_view, offset, count_k, STEP, DV, PAD_DV)
        q_rows = rows_from(q_view, first, count_q, OWN)
        dots = dots_of(q_tile, k_tile, q_rows, rows_from(k_view, offset, count_k, STEP), D)
        logits, slope = logits_of(dots, scoring, steepness, i + (count_k - count_q) - j)
        if is_edge:
            values = edge_mask(scoring, i, j, count_q, count_k, mask, mask_query, mask_key, offset)
            logits = masked(logits, values)
        weights = _weights(logits, scoring, peak[:, None], log_total[:, None])
        dp = dropped(product(do, tl.trans(v_tile)), scoring, sequence, head, i, j)
        ds = _sloped(weights, slope, scoring) * (dp - delta[:, None])
        dq = product(ds, _finite_if(mask, k_tile), dq)
    dq_view = contiguous_view(grad_q, queries, heads, place_q, head, D)
    store_tile(dq_view, first, count_q, dq * scoring.scale, D)


@kernel
def backward_keys(
    q, q_batch: tl.int64, q_token: tl.int64, q_head: tl.int64,
    k, k_batch: tl.int64, k_token: tl.int64, k_head: tl.int64,
    v, v_batch: tl.int64, v_token: tl.int64, v_head: tl.int64,
    mask, mask_batch: tl.int64, mask_head: tl.int64, mask_query: tl.int64, mask_key,
    starts_q, starts_k, sequences: tl.int32, queries: tl.int32, keys: tl.int32, heads: tl.int32,
    scoring, slopes_batch: tl.int64,
    grad_out, grad_batch: tl.int64, grad_token: tl.int64, grad_head: tl.int64, per_row,
    grad_k, grad_v, visits, blocks: tl.int32,
    D: tl.constexpr, PAD_D: tl.constexpr, DV: tl.constexpr, PAD_DV: tl.constexpr,
    GROUP: tl.constexpr, ALIGN: tl.constexpr, PACKED_Q: tl.constexpr, PACKED_K: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
):
    """Its tiles are keys by queries, and it sums over the query heads that share its keys."""
    kv_heads = heads // GROUP
    sequence, kv_head, block = locate(starts_k, sequences, kv_heads, blocks, OWN, PACKED_K, False)
    place_k = span(starts_k, sequence, keys, PACKED_K)
    place_q = span(starts_q, sequence, queries, PACKED_Q)
    first, count_q, count_k = block * OWN, place_q[2], place_k[2]
    if (first < 0) | (first >= count_k):
        return
    j = first + tl.arange(0, OWN)[:, None]
    k_view = view_of(k, k_batch, k_token, k_head, place_k, kv_head, ALIGN)
    v_view = view_of(v, v_batch, v_token, v_head, place_k, kv_head, ALIGN)
    k_tile = load_tile(k_view, first, count_k, OWN, D, PAD_D)
    v_tile = load_tile(v_view, first, count_k, OWN, DV, PAD_DV)
    if mask is not None:
        mask += sequence * mask_batch
        visits = own_visits(
            visits, sequence, kv_head, block, kv_heads, blocks, mask_batch, mask_head, count_q, STEP
        )

    first_head = kv_head * GROUP
    q, q_token = view_of(q, q_batch, q_token, q_head, place_q, first_head, ALIGN)
    grad_out, grad_token = view_of(
        grad_out, grad_batch, grad_token, grad_head, place_q, first_head, ALIGN
    )
    per_row = per_query(per_row, queries, heads, place_q, first_head, 3)

    dk, dv = tl.zeros([OWN, PAD_D], tl.float32), tl.zeros([OWN, PAD_DV], tl.float32)
    band = band_blocks(first, OWN, count_k, count_q, scoring.right, scoring.left, STEP)
    for n in range(visit_count(band, visits) * GROUP):
        offset, is_edge = visit(band, visits, n // GROUP, STEP)
        member, rows = tl.cast(n % GROUP, tl.int64), offset + tl.arange(0, STEP)
        head, i, real = first_head + member, rows[None, :], rows < count_q
        q_view = (q + member * aligned(q_head, ALIGN), q_token)
        do_view = (grad_out + member * aligned(grad_head, ALIGN), grad_token)
        q_tile = load_tile(q_view, offset, count_q, STEP, D, PAD_D)
        do = load_tile(do_view, offset, count_q, STEP, DV, PAD_DV)
        peaks = per_row + member * 3 * queries + rows
        peak = tl.load(peaks, real, 0.0)[None, :]
        log_total = tl.load(peaks + queries, real, 0.0)[None, :]
        delta = tl.load(peaks + 2 * queries, real, 0.0)[None, :]

        steepness = steepness_of(scoring, slopes_batch, sequence, head)
        k_rows = rows_from(k_view, first, count_k, OWN)
        dots = dots_of(k_tile, q_tile, k_rows, rows_from(q_view, offset, count_q, STEP), D)
        logits, slope = logits_of(dots, scoring, steepness, i + (count_k - count_q) - j)
        if is_edge:
            values = edge_mask(
                scoring, i, j, count_q, count_k,
                None if mask is None else mask + head * mask_head, mask_query, mask_key, offset,
            )
            logits = masked(logits, values)
        weights = _weights(logits, scoring, peak, log_total)
        sloped = _sloped(weights, slope, scoring)
        dv = product(dropped(weights, scoring, sequence, head, i, j), do, dv)
        dp = dropped(product(v_tile, tl.trans(do)), scoring, sequence, head, i, j)
        dk = product(sloped * (dp - delta), _finite_if(mask, q_tile), dk)
    dk_view = contiguous_view(grad_k, keys, kv_heads, place_k, kv_head, D)
    dv_view = contiguous_view(grad_v, keys, kv_heads, place_k, kv_head, DV)
    store_tile(dk_view, first, count_k, dk * scoring.scale, D)
    store_tile(dv_view, first, count_k, dv, DV)
