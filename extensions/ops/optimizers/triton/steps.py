# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernels of the steps.

`chunk` holds an address for each role, and `TYPES` a dtype, or None where the role is absent.
`Lr`, `GradScale` and `FoundInf` are the settings on the device, or None.
"""

import triton
import triton.language as tl

from kernel_loader.extensions.ops.optimizers.triton.table import (
    address_of,
    in_vectors,
    load,
    own_chunk,
    store,
)

_PARAMS, _GRADS, _MASTERS, _MEANS, _SQUARES, _PEAKS, _COUNTS = map(tl.constexpr, range(7))
_BUFFERS = _MEANS
_jit = triton.jit(
    do_not_specialize=["tensors"], do_not_specialize_on_alignment=["Lr", "GradScale", "FoundInf"]
)


@_jit
def adam(
    Table, tensors, Lr, GradScale, FoundInf, lr, grad_factor, coupled_decay, decoupled_decay,
    moments, TYPES: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tensor, chunk, whole, length = _open(Table, tensors, FoundInf, TYPES, CHUNK, BLOCK)
    lr, grad_factor = _rates(lr, grad_factor, Lr, GradScale)
    rates = (lr, grad_factor, coupled_decay, lr * decoupled_decay)
    averaging = _averaging(Table + tensor, tensors, moments, TYPES)
    for start in range(0, whole, BLOCK):
        _adam_block(chunk, start + tl.arange(0, BLOCK), None, rates, averaging, TYPES)
    for start in range(whole, length, BLOCK // 2):
        at = start + tl.arange(0, BLOCK // 2)
        _adam_block(chunk, at, at < length, rates, averaging, TYPES)


@triton.jit
def _adam_block(chunk, at, real, rates, averaging, TYPES: tl.constexpr):
    lr, grad_factor, coupled_decay, shrinkage = rates
    weight = _load_weights(chunk, at, real, TYPES)
    grad = _load(chunk, _GRADS, at, real, TYPES) * grad_factor + _decayed(weight, coupled_decay)
    mean, square = _next_moments(chunk, at, real, grad, averaging, TYPES)
    peak = square
    if TYPES[_PEAKS] is not None:
        peak = tl.maximum(_load(chunk, _PEAKS, at, real, TYPES), square, tl.PropagateNan.ALL)
        _store(chunk, _PEAKS, at, real, peak, TYPES)
    _store(chunk, _MEANS, at, real, mean, TYPES)
    _store(chunk, _SQUARES, at, real, square, TYPES)
    move = lr * _direction(mean, peak, averaging) + _decayed(weight, shrinkage)
    _store_weights(chunk, at, real, weight - move, TYPES)


@_jit
def sgd(
    Table, tensors, Lr, GradScale, FoundInf, lr, grad_factor, weight_decay, momentum, undamped,
    NESTEROV: tl.constexpr, TYPES: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    _, chunk, whole, length = _open(Table, tensors, FoundInf, TYPES, CHUNK, BLOCK)
    lr, grad_factor = _rates(lr, grad_factor, Lr, GradScale)
    rates = (lr, grad_factor, weight_decay, momentum, undamped)
    for start in range(0, whole, BLOCK):
        _sgd_block(chunk, start + tl.arange(0, BLOCK), None, rates, NESTEROV, TYPES)
    for start in range(whole, length, BLOCK // 2):
        at = start + tl.arange(0, BLOCK // 2)
        _sgd_block(chunk, at, at < length, rates, NESTEROV, TYPES)


@triton.jit
def _sgd_block(chunk, at, real, rates, NESTEROV: tl.constexpr, TYPES: tl.constexpr):
    lr, grad_factor, weight_decay, momentum, undamped = rates
    weight = _load_weights(chunk, at, real, TYPES)
    move = _load(chunk, _GRADS, at, real, TYPES) * grad_factor + _decayed(weight, weight_decay)
    if TYPES[_BUFFERS] is not None:
        velocity = momentum * _load(chunk, _BUFFERS, at, real, TYPES) + undamped * move
        _store(chunk, _BUFFERS, at, real, velocity, TYPES)
        move = move + momentum * velocity if NESTEROV else velocity
    _store_weights(chunk, at, real, weight - lr * move, TYPES)


@_jit
def lamb_measure(
    Table, tensors, Lr, GradScale, FoundInf, lr, grad_factor, weight_decay, moments, Sums,
    TYPES: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each chunk's squared norms, of its weights and of its move. The move is never stored."""
    tensor, chunk, whole, length = _open(Table, tensors, FoundInf, TYPES, CHUNK, BLOCK)
    _, grad_factor = _rates(lr, grad_factor, Lr, GradScale)
    rates = (grad_factor, weight_decay)
    averaging = _averaging(Table + tensor, tensors, moments, TYPES)
    sizes, lengths = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, whole, BLOCK):
        step = _lamb_block(chunk, start + tl.arange(0, BLOCK), None, rates, averaging, TYPES)
        sizes += step[0] * step[0]
        lengths += step[1] * step[1]
    size, moved = tl.sum(sizes), tl.sum(lengths)
    for start in range(whole, length, BLOCK // 2):
        at = start + tl.arange(0, BLOCK // 2)
        rest = _lamb_block(chunk, at, at < length, rates, averaging, TYPES)
        size += tl.sum(rest[0] * rest[0])
        moved += tl.sum(tl.where(at < length, rest[1] * rest[1], 0.0))  # else 0 / 0, if eps is 0
    tl.store(Sums + tl.program_id(0), size)
    tl.store(Sums + tl.num_programs(0) + tl.program_id(0), moved)


@_jit
def lamb_apply(
    Table, tensors, Lr, GradScale, FoundInf, lr, grad_factor, weight_decay, moments, Trusts,
    TYPES: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tensor, chunk, whole, length = _open(Table, tensors, FoundInf, TYPES, CHUNK, BLOCK)
    lr, grad_factor = _rates(lr, grad_factor, Lr, GradScale)
    lr *= tl.load(Trusts + tensor)
    rates = (grad_factor, weight_decay)
    averaging = _averaging(Table + tensor, tensors, moments, TYPES)
    for start in range(0, whole, BLOCK):
        _apply_block(chunk, start + tl.arange(0, BLOCK), None, lr, rates, averaging, TYPES)
    for start in range(whole, length, BLOCK // 2):
        at = start + tl.arange(0, BLOCK // 2)
        _apply_block(chunk, at, at < length, lr, rates, averaging, TYPES)


@triton.jit
def _apply_block(chunk, at, real, lr, rates, averaging, TYPES: tl.constexpr):
    weight, move, mean, square = _lamb_block(chunk, at, real, rates, averaging, TYPES)
    _store(chunk, _MEANS, at, real, mean, TYPES)
    _store(chunk, _SQUARES, at, real, square, TYPES)
    _store_weights(chunk, at, real, weight - lr * move, TYPES)


@triton.jit
def _lamb_block(chunk, at, real, rates, averaging, TYPES: tl.constexpr):
    grad_factor, weight_decay = rates
    weight = _load_weights(chunk, at, real, TYPES)
    grad = _load(chunk, _GRADS, at, real, TYPES) * grad_factor
    mean, square = _next_moments(chunk, at, real, grad, averaging, TYPES)
    move = _direction(mean, square, averaging) + _decayed(weight, weight_decay)
    return weight, move, mean, square


@triton.jit
def _open(Table, tensors, FoundInf, TYPES: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr):
    """The program's tensor and chunk, and the chunk's length: in whole vectors, and in all."""
    tensor, start, length = own_chunk(Table, tensors, CHUNK)
    if FoundInf is not None:
        length = tl.where(tl.load(FoundInf) != 0, 0, length)
    params = address_of(Table + tensor, tensors, _PARAMS, start, TYPES[_PARAMS])
    grads = address_of(Table + tensor, tensors, _GRADS, start, TYPES[_GRADS])
    masters = address_of(Table + tensor, tensors, _MASTERS, start, TYPES[_MASTERS])
    means = address_of(Table + tensor, tensors, _MEANS, start, TYPES[_MEANS])
    squares = address_of(Table + tensor, tensors, _SQUARES, start, TYPES[_SQUARES])
    peaks = address_of(Table + tensor, tensors, _PEAKS, start, TYPES[_PEAKS])
    whole = in_vectors(params | grads | masters | means | squares | peaks, length, BLOCK)
    return tensor, (params, grads, masters, means, squares, peaks), whole, length


@triton.jit
def _rates(lr, grad_factor, Lr, GradScale):
    if Lr is not None:
        lr *= tl.load(Lr)
    if GradScale is not None:
        grad_factor *= tl.div_rn(1.0, tl.load(GradScale))
    return lr, grad_factor


@triton.jit
def _averaging(Column, tensors, moments, TYPES: tl.constexpr):
    """Adam's settings with this tensor's corrections, which its count on the device may change."""
    beta1, beta2, rest1, rest2, log1, log2, eps, step = moments
    if TYPES[_COUNTS] is not None:
        count = address_of(Column, tensors, _COUNTS, 0, tl.float32)
        step += tl.load(count.to(tl.pointer_type(tl.float32)))
    unbias1 = tl.div_rn(1.0, _one_less_exp(step * log1))
    unbias2 = tl.div_rn(1.0, tl.sqrt_rn(_one_less_exp(step * log2)))
    return beta1, beta2, rest1, rest2, unbias1, unbias2, eps


@triton.jit
def _one_less_exp(x):
    """Near 0 the difference cancels, so there it is a series."""
    series = 1.0 + x * (1.0 / 9.0)
    for order in tl.static_range(8, 1, -1):
        series = 1.0 + x * (1.0 / order) * series
    return tl.where(x > -0.5, -x * series, 1.0 - tl.exp(x))


@triton.jit
def _next_moments(chunk, at, real, grad, averaging, TYPES: tl.constexpr):
    beta1, beta2, rest1, rest2, _, _, _ = averaging
    mean = beta1 * _load(chunk, _MEANS, at, real, TYPES) + rest1 * grad
    return mean, beta2 * _load(chunk, _SQUARES, at, real, TYPES) + rest2 * grad * grad


@triton.jit
def _direction(mean, square, averaging):
    _, _, _, _, unbias1, unbias2, eps = averaging
    return mean * unbias1 / (tl.sqrt_rn(square) * unbias2 + eps)


@triton.jit
def _decayed(weight, decay):
    """With no decay, an infinite weight stays as it is."""
    return tl.where(decay != 0, decay * weight, 0.0)


@triton.jit
def _load_weights(chunk, at, real, TYPES: tl.constexpr):
    weight = _load(chunk, _PARAMS, at, real, TYPES)
    if TYPES[_MASTERS] is not None:
        # A weight that was changed since the last step overrules its master.
        master = _load(chunk, _MASTERS, at, real, TYPES)
        weight = tl.where(master.to(TYPES[_PARAMS]).to(tl.float32) == weight, master, weight)
    return weight


@triton.jit
def _store_weights(chunk, at, real, weight, TYPES: tl.constexpr):
    _store(chunk, _PARAMS, at, real, weight, TYPES)
    if TYPES[_MASTERS] is not None:
        _store(chunk, _MASTERS, at, real, weight, TYPES)


@triton.jit
def _load(chunk, ROLE: tl.constexpr, at, real, TYPES: tl.constexpr):
    return load(chunk[ROLE], at, real, TYPES[ROLE])


@triton.jit
def _store(chunk, ROLE: tl.constexpr, at, real, values, TYPES: tl.constexpr):
    store(chunk[ROLE], at, real, values, TYPES[ROLE])
