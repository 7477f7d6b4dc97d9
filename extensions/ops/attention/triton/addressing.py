# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Which tokens a program works on, and where they are in memory.

A `view` is one head of one sequence: the address of its first token, and the stride between tokens.
"""

import inspect

import triton
import triton.language as tl

_SECTION = tl.constexpr(8)
_OFTEN_SLICED = ("mask", "mask_key", "starts_q", "starts_k", "table", "lens", "slots")


def kernel(function):
    """`triton.jit`, such that no length or batch size recompiles it.

    Triton would compile again for an integer that is 1 or a multiple of 16. Here it never does for
    one annotated with its type. It always does inside a tuple, which is why signatures are flat.
    """
    parameters = inspect.signature(function).parameters
    sized = [n for n, p in parameters.items() if isinstance(p.annotation, tl.dtype)]
    sliced = [name for name in parameters if name in _OFTEN_SLICED]
    return triton.jit(function, do_not_specialize=sized, do_not_specialize_on_alignment=sliced)


@triton.jit
def locate(starts, sequences, heads, blocks, OWN: tl.constexpr, PACKED: tl.constexpr, BACKWARDS):
    """This program's sequence, head and block, which may lie outside the sequence.

    A few heads at a time go through their blocks together: the longest causal blocks then start
    first, and the tokens in use still fit the L2 cache.
    """
    program = tl.program_id(0)
    first = program // blocks // _SECTION * _SECTION
    size = tl.minimum(tl.num_programs(0) // blocks - first, _SECTION)
    within = program - first * blocks
    pair, block = first + within % size, within // size
    if BACKWARDS:
        block = blocks - 1 - block
    sequence = pair // heads
    if PACKED:
        # Sequence n has the blocks from `starts[n] // OWN + n`, which leaves room for each.
        beyond = sequence + sequences
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = tl.load(starts + middle) // OWN + middle <= block
            sequence = tl.where(reached, middle, sequence)
            beyond = tl.where(reached, beyond, middle)
        block -= (tl.load(starts + sequence) // OWN + sequence).to(tl.int32)
    return sequence.to(tl.int64), (pair % heads).to(tl.int64), block


@triton.jit
def span(starts, sequence, width, PACKED: tl.constexpr):
    """A sequence's row of the batch, first token and length: inside the row, whatever `starts`."""
    row, start, count = sequence, sequence * 0, width
    if starts is not None:
        first = tl.load(starts + sequence).to(tl.int64)
        if PACKED:
            row, start = start, tl.minimum(tl.maximum(first, 0), width)
        claimed = tl.load(starts + sequence + 1).to(tl.int64) - first
        count = tl.minimum(tl.maximum(claimed, 0), width - start).to(tl.int32)
    return row, start, count


@triton.jit
def key_span(starts, lens, sequence, width, PACKED: tl.constexpr):
    """As `span`. In a paged cache, `look_up` takes the place of the row."""
    row, start, count = span(starts, sequence, width, PACKED)
    if lens is not None:
        length = tl.load(lens + sequence)
        row, count = start, tl.where((length >= 0) & (length <= width), length, 0).to(tl.int32)
    return row, start, count


@triton.jit
def aligned(stride, ALIGN: tl.constexpr):
    """The same number, in a form that lets the compiler use 16-byte loads."""
    return stride // ALIGN * ALIGN


@triton.jit
def view_of(data, batch_stride, token_stride, head_stride, place, head, ALIGN: tl.constexpr):
    """`place` is a `span`."""
    offset = place[0] * batch_stride + place[1] * token_stride + head * head_stride
    return data + aligned(offset, ALIGN), aligned(token_stride, ALIGN)


@triton.jit
def contiguous_view(data, width, heads, place, head, DIM: tl.constexpr):
    first = (place[0] * width + place[1]) * heads + head
    return data + first * DIM, heads.to(tl.int64) * DIM


@triton.jit
def per_query(data, width, heads, place, head, PLANES: tl.constexpr):
    """The first query's element in `(B, H, PLANES, Sq)`."""
    return data + (place[0] * heads + head) * PLANES * width + place[1]


@triton.jit
def load_rows(rows, real, DIM: tl.constexpr, PAD: tl.constexpr, STRIDE: tl.constexpr = 1):
    """`(rows, PAD)` from a pointer to each. Rows that are not real, and padding, are zeros."""
    columns = tl.arange(0, PAD)[None, :]
    pointers = rows[:, None] + (columns if STRIDE == 1 else columns.to(tl.int64) * STRIDE)
    return tl.load(pointers, real[:, None] & (columns < DIM), 0.0)


@triton.jit
def rows_from(view, first, length, COUNT: tl.constexpr):
    """For COUNT tokens from `first`, a pointer to each and whether it is real."""
    steps = tl.arange(0, COUNT)
    rows = view[0] + first.to(tl.int64) * view[1] + steps.to(tl.int64) * view[1]
    return rows, steps < length - first


@triton.jit
def load_tile(view, first, length, COUNT: tl.constexpr, DIM: tl.constexpr, PAD: tl.constexpr):
    rows, real = rows_from(view, first, length, COUNT)
    return load_rows(rows, real, DIM, PAD)


@triton.jit
def store_tile(view, first, length, tile, DIM: tl.constexpr):
    tokens, columns = first + tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])
    pointers = view[0] + tokens.to(tl.int64) * view[1] + columns[None, :]
    real = (tokens < length) & (columns < DIM)[None, :]
    tl.store(pointers, tile.to(view[0].dtype.element_ty), real)


@triton.jit
def look_up(table, tokens, wanted, page, pages):
    """Each token's block of a paged cache, its place in that block, and whether to read it."""
    entry = (tokens.to(tl.uint32) // page.to(tl.uint32)).to(tl.int32)
    block = tl.load(table + entry, wanted, -1)
    real = (block >= 0) & (block < pages)
    return block.to(tl.int64), (tokens - entry * page).to(tl.int64), real
