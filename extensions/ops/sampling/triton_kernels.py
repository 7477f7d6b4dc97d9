# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernels of `sample`. A row is shared among programs, in parts of whole blocks.

Nothing is sorted. A score's key is an integer that compares as the score does, and a filter keeps
the keys from some cut upwards. Each round of `narrow` finds four more bits of that cut, from the
count and the weight of the keys above sixteen pivots. No float is added atomically, so a call
repeats exactly.
"""

import triton
import triton.language as tl

BLOCK = tl.constexpr(1024)
PARTS = tl.constexpr(128)  # of a row, at most
PIVOTS = tl.constexpr(16)
ROUNDS = tl.constexpr(8)  # and one more, which counts the keys at the cut and above it
_LOWEST, _HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)
_OF_INFINITY = tl.constexpr(0x7F800000)
_NUMBERS = "row_step column_step length across width parts blocks least done uniform_step"
_kernel = triton.jit(do_not_specialize=_NUMBERS.split())


@triton.jit
def _key(score):
    """Every NaN gets the highest, and the two zeros get the same."""
    bits = score.to(tl.int32, bitcast=True)
    key = tl.where(bits < 0, -(bits & _HIGHEST), bits)
    return tl.where((bits & _HIGHEST) > _OF_INFINITY, _HIGHEST, key)


@triton.jit
def _score(key):
    return (tl.abs(key) | (key & _LOWEST)).to(tl.float32, bitcast=True)


@triton.jit
def _best(Bests, row, parts):
    """Its key in the upper half. The lower half is highest for the first such token."""
    part = tl.arange(0, PARTS)
    return tl.max(tl.load(Bests + row * PARTS + tl.where(part < parts, part, 0)))


@triton.jit
def _floor(Floors, row):
    """The lowest key that an earlier filter has left. A row's padding is lower still."""
    floor = tl.full((), -_OF_INFINITY, tl.int32)
    if Floors is not None:
        floor = tl.maximum(floor, tl.load(Floors + row * (ROUNDS + 1) + ROUNDS).to(tl.int32))
    return floor


@triton.jit
def _step(done):
    """From each pivot to the next."""
    return tl.full((), 1, tl.int64) << tl.maximum((-done + ROUNDS - 1) * 4, 0).to(tl.int64)


@triton.jit
def _at(row, done, part, pivot):
    return ((row * (ROUNDS + 1) + done) * PARTS + part) * PIVOTS + pivot


@triton.jit
def _nucleus(Masses, row, parts, top_p):
    """The weight that `top_p` asks for, less what its rounding to float32 may have added."""
    part = tl.arange(0, PARTS)
    total = tl.sum(tl.load(Masses + _at(row, 0, part, 0), part < parts, 0.0).to(tl.float64))
    return total * top_p * (1 - 2.0**-23)


@_kernel
def count_uses(Ids, row_step, column_step, length, across, Uses, width, BANS: tl.constexpr):
    row = (tl.program_id(0) // across).to(tl.int64)
    place = (tl.program_id(0) % across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(Ids + row * row_step + place * column_step, place < length, -1)
    is_token = (token >= 0) & (token < width)
    if BANS:
        tl.store(Uses + row * width + token, -1, is_token)
    else:
        tl.atomic_add(Uses + row * width + token, 1, is_token, sem="relaxed")


@_kernel
def score(
    Logits, row_step, column_step, Uses, Keys, Bests, width, parts, blocks,
    repetition, presence, frequency, temperature,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    row, part = program // parts, program % parts
    best = tl.full((BLOCK,), _LOWEST, tl.int64) << 32
    for block in range(blocks):
        token = (part * blocks + block) * BLOCK + tl.arange(0, BLOCK)
        real = token < width
        scores = tl.load(Logits + row * row_step + token * column_step, real, 0.0).to(tl.float32)
        if Uses is not None:
            uses = tl.load(Uses + row * width + token, real, 0)
            lowered = tl.where(scores < 0, scores * repetition, tl.div_rn(scores, repetition))
            scores = tl.where(uses == 0, scores, lowered - presence - frequency * uses)
            scores = tl.where(uses < 0, -float("inf"), scores)
        if Keys is not None:
            scores = tl.div_rn(scores, temperature)
        keys = tl.where(real, _key(scores), _LOWEST)
        if Keys is not None:
            tl.store(Keys + (program * blocks + block) * BLOCK + tl.arange(0, BLOCK), keys)
        best = tl.maximum(best, (keys.to(tl.int64) << 32) | (token ^ _HIGHEST))
    tl.store(Bests + row * PARTS + part, tl.max(best))


@_kernel
def take_best(Bests, Tokens, parts):
    row = tl.program_id(0).to(tl.int64)
    tl.store(Tokens + row, ~_best(Bests, row, parts) & _HIGHEST)


@triton.jit
def _narrowed(Cuts, Counts, Masses, row, parts, done, least, top_p, faintest):
    """The highest pivot of that round below which every key is dropped."""
    pivot, part = tl.arange(0, PIVOTS), tl.arange(0, PARTS)[:, None]
    places = _at(row, done, part, pivot[None, :])
    count = tl.sum(tl.load(Counts + places, part < parts, 0), 0)
    mass = tl.sum(tl.load(Masses + places, part < parts, 0.0).to(tl.float64), 0)
    low, step = tl.load(Cuts + row * (ROUNDS + 1) + done), _step(done)
    has_room = (mass < _nucleus(Masses, row, parts, top_p)) | (top_p >= 1)
    keeps_next = (count < least) | (has_room & (low + pivot * step > faintest))
    return low + tl.max(tl.where(keeps_next, 0, pivot)) * step


@_kernel
def narrow(
    Keys, Bests, Floors, Cuts, Counts, Masses, width, parts, blocks, least, top_p, log_min_p, done
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    row, part = program // parts, program % parts
    peak, floor = _score((_best(Bests, row, parts) >> 32).to(tl.int32)), _floor(Floors, row)
    low = tl.full((), _LOWEST, tl.int64)
    if done > 0:
        faintest = _key(peak + log_min_p)
        low = _narrowed(Cuts, Counts, Masses, row, parts, done - 1, least, top_p, faintest)
    if part == 0:
        tl.store(Cuts + row * (ROUNDS + 1) + done, low)
    pivot = tl.arange(0, PIVOTS)
    pivots = tl.maximum(tl.minimum(low + pivot * _step(done), _HIGHEST).to(tl.int32), floor)
    count, mass = tl.zeros((PIVOTS,), tl.int32), tl.zeros((PIVOTS,), tl.float32)
    for block in range(blocks):
        keys = tl.load(Keys + (program * blocks + block) * BLOCK + tl.arange(0, BLOCK))
        is_above = keys[None, :] >= pivots[:, None]
        count += tl.sum(is_above.to(tl.int32), 1)
        mass += tl.sum(tl.where(is_above, tl.exp(_score(keys) - peak)[None, :], 0.0), 1)
    tl.store(Counts + _at(row, done, part, pivot), count)
    tl.store(Masses + _at(row, done, part, pivot), mass)


@triton.jit
def _chosen(places, weights, before, target):
    """The first place that reaches past the target, and the last that has weight; or -1."""
    is_past = (weights > 0) & (before + tl.cumsum(weights, 0) > target)
    first = tl.min(tl.where(is_past, places, _HIGHEST))
    return tl.where(first == _HIGHEST, -1, first), tl.max(tl.where(weights > 0, places, -1))


@_kernel
def draw(
    Keys, Bests, Floors, Cuts, Counts, Masses, Uniform, uniform_step, Tokens, width, parts, blocks,
    least, top_p, log_min_p, done,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    top = (_best(Bests, row, parts) >> 32).to(tl.int32)
    uniform = tl.load(Uniform + row * uniform_step).to(tl.float64)
    tl.device_assert((uniform >= 0) & (uniform < 1), "uniform must be at least 0 and below 1")
    tl.device_assert(top < _OF_INFINITY, "logits has a row with NaN or +inf")
    tl.device_assert(top > -_OF_INFINITY, "logits has a row whose tokens are all -inf or banned")
    peak, floor = _score(top), _floor(Floors, row)
    cut = tl.load(Cuts + row * (ROUNDS + 1) + done).to(tl.int32)

    # Of the keys that equal the cut, those of the lowest ids are dropped.
    part, upper = tl.arange(0, PARTS), tl.where(done > 0, 1, 0)
    above = tl.load(Counts + _at(row, done, part, upper), part < parts, 0)
    ties = tl.load(Counts + _at(row, done, part, 0), part < parts, 0) - above
    masses = tl.load(Masses + _at(row, done, part, upper), part < parts, 0.0).to(tl.float64)
    tied = tl.sum(ties)
    weight = tl.where(tied > 0, tl.exp(_score(cut) - peak), 0.0).to(tl.float64)
    room = (_nucleus(Masses, row, parts, top_p) - tl.sum(masses)) / tl.where(weight > 0, weight, 1)
    fitting = tl.ceil(tl.minimum(tl.maximum(room, 0.0), tied.to(tl.float64))).to(tl.int32)
    fitting = tl.where(cut >= _key(peak + log_min_p), tl.where(top_p >= 1, tied, fitting), 0)
    dropped = tied - tl.minimum(tl.maximum(fitting, least - tl.sum(above)), tied)
    masses += tl.minimum(tl.maximum(tl.cumsum(ties, 0) - dropped, 0), ties) * weight

    target = uniform * tl.sum(masses)
    first, last = _chosen(part, masses, 0.0, target)
    chosen = tl.maximum(tl.where(first < 0, last, first), 0)
    before = tl.sum(tl.where(part < chosen, masses, 0.0))
    dropped -= tl.sum(tl.where(part < chosen, ties, 0))
    token, latest = tl.full((), -1, tl.int32), tl.full((), 0, tl.int32)
    for block in range(blocks):
        tokens = (chosen * blocks + block) * BLOCK + tl.arange(0, BLOCK)
        keys = tl.load(Keys + row * parts * blocks * BLOCK + tokens)
        is_tied = ((keys == cut) & (keys >= floor)).to(tl.int32)
        is_kept = (keys > cut) | ((is_tied > 0) & (tl.cumsum(is_tied, 0) > dropped))
        weights = tl.where(is_kept & (keys >= floor), tl.exp(_score(keys) - peak), 0.0)
        first, last = _chosen(tokens, weights.to(tl.float64), before, target)
        token, latest = tl.where(token < 0, first, token), tl.maximum(latest, last)
        before += tl.sum(weights.to(tl.float64))
        dropped -= tl.sum(is_tied)
    tl.store(Tokens + row, tl.where(token < 0, latest, token))
