# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""A few tokens on a state in Triton. A program holds its part of the state in registers."""

import math
from types import SimpleNamespace
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kernel_loader.extensions.shared.triton.launch import launch

_CHANNELS = 128  # of a program of the convolution
_STATE_TILE = 4096  # elements of a program of a recurrence


@triton.jit
def _load(pointer, mask):
    return tl.load(pointer, mask, other=0.0).to(tl.float32)


@triton.jit
def _softplus(x):
    """The quotient mends the rounding of 1 + e."""
    e = tl.exp(-tl.abs(x))
    total = 1.0 + e
    kept = tl.where(total == 1.0, 1.0, total - 1.0)
    return tl.where(x > 0, x, 0.0) + tl.where(total == 1.0, e, tl.log(total) * (e / kept))


@triton.jit
def _history(X, State, x_step, state_step, position, real, KEPT: tl.constexpr):
    """Of the state followed by the new tokens."""
    old = _load(State + position * state_step, real & (position < KEPT))
    new = _load(X + (position - KEPT) * x_step, real & (position >= KEPT))
    return tl.where(position < KEPT, old, new)


@triton.jit(do_not_specialize=["length"])
def convolve(
    X, Weight, Bias, State, Out, length, channels, x_strides, weight_strides, bias_stride,
    state_strides,
    WIDTH: tl.constexpr, KEPT: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
    SILU: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(channels, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    channel = (tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    real, column = channel < channels, tl.arange(0, COLUMNS).to(tl.int64)[None, :]
    X += row * x_strides[0] + channel[:, None] * x_strides[2]
    State += row * state_strides[0] + channel[:, None] * state_strides[1]
    is_tap = real[:, None] & (column < WIDTH)
    taps = _load(Weight + channel[:, None] * weight_strides[0] + column * weight_strides[1], is_tap)
    for token in range(length):
        position = KEPT + token + 1 - WIDTH + column
        seen = _history(X, State, x_strides[1], state_strides[2], position, is_tap, KEPT)
        out = tl.sum(taps * seen, 1)
        if Bias is not None:
            out += _load(Bias + channel * bias_stride, real)
        if SILU:
            out *= tl.sigmoid(out)
        tl.store(Out + (row * length + token) * channels + channel, out, real)
    is_kept = real[:, None] & (column < KEPT)
    latest = _history(X, State, x_strides[1], state_strides[2], length + column, is_kept, KEPT)
    tl.debug_barrier()  # a thread may overwrite what another has yet to read
    tl.store(State + column * state_strides[2], latest, is_kept)


@triton.jit
def _of_head(List, stride, head):
    return tl.load(List + head * stride).to(tl.float32)


@triton.jit(do_not_specialize=["length"])
def recur(
    Q, K, V, Gate, Beta, Rate, Bias, Skip, State, Out, length, heads, sharing, scale, least, most,
    q_strides, k_strides, v_strides, gate_strides, beta_strides, list_strides, state_strides,
    KEYS: tl.constexpr, VALUES: tl.constexpr, KEY_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
    L2NORM: tl.constexpr, SIGMOID: tl.constexpr, SOFTPLUS: tl.constexpr, LOG_RATE: tl.constexpr,
):  # fmt: skip
    """The recurrence of recurrence.h: the delta rule with `Beta`, and the scan without."""
    blocks: tl.constexpr = (VALUES + BLOCK - 1) // BLOCK
    unit = (tl.program_id(0) // blocks).to(tl.int64)
    row, head = unit // heads, unit % heads
    key, value = tl.arange(0, KEY_BLOCK), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    is_key, is_value = key < KEYS, value < VALUES
    key, value = key.to(tl.int64), value.to(tl.int64)
    Q += row * q_strides[0] + head // sharing * q_strides[2] + key * q_strides[3]
    K += row * k_strides[0] + head // sharing * k_strides[2] + key * k_strides[3]
    V += row * v_strides[0] + head * v_strides[2] + value * v_strides[3]
    Gate += row * gate_strides[0] + head * gate_strides[2]
    State += row * state_strides[0] + head * state_strides[1]
    State += key[:, None] * state_strides[2] + value[None, :] * state_strides[3]
    real = is_key[:, None] & is_value[None, :]
    state = _load(State, real)
    for step in range(length):
        token = tl.cast(step, tl.int64)
        q, k = _load(Q + token * q_strides[1], is_key), _load(K + token * k_strides[1], is_key)
        v = _load(V + token * v_strides[1], is_value)
        if L2NORM:
            q *= tl.rsqrt(tl.sum(q * q) + 1e-6)
            k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
        gate = tl.load(Gate + token * gate_strides[1]).to(tl.float32)
        if Bias is not None:
            gate += _of_head(Bias, list_strides[1], head)
        if SOFTPLUS:
            gate = _softplus(gate)
        gate = tl.where(gate < least, least, tl.where(gate > most, most, gate))
        exponent = gate
        if Rate is not None:
            rate = _of_head(Rate, list_strides[0], head)
            exponent *= -tl.exp(rate) if LOG_RATE else rate
        state *= tl.exp(exponent)
        if Beta is not None:
            place = row * beta_strides[0] + token * beta_strides[1] + head * beta_strides[2]
            beta = tl.load(Beta + place).to(tl.float32)
            update = (tl.sigmoid(beta) if SIGMOID else beta) * (v - tl.sum(state * k[:, None], 0))
        else:
            update = gate * v
        state = tl.where(real, state + k[:, None] * update[None, :], 0.0)
        out = tl.sum(state * q[:, None], 0) * scale
        if Skip is not None:
            out += _of_head(Skip, list_strides[2], head) * v
        tl.store(Out + ((row * length + token) * heads + head) * VALUES + value, out, is_value)
    tl.debug_barrier()  # several warps may read the same elements of a small tile
    tl.store(State, state, real)


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    out: Tensor,
) -> None:
    (batch, length, channels), width = x.shape, weight.shape[-1]
    kept = 0 if state is None else max(state.shape[-1], width - 1)
    shapes = (state, (batch, channels, kept)), (weight, (channels, width)), (bias, (channels,))
    _require(cu_seqlens, state, *shapes)
    assert state is not None
    launch(
        convolve, (batch * triton.cdiv(channels, _CHANNELS),), x,
        x, weight, bias, state, out, length, channels, x.stride(), weight.stride(), _stride(bias),
        state.stride(), width, kept, triton.next_power_of_2(max(width, kept)), _CHANNELS, silu,
        num_warps=4,
    )  # fmt: skip


def _delta(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None,
    cu_seqlens: Tensor | None, scale: float | None, qk_l2norm: bool, beta_sigmoid: bool,
    A_log: Tensor | None, dt_bias: Tensor | None, out: Tensor,
) -> None:  # fmt: skip
    numbers = (k.shape[-1] ** -0.5 if scale is None else scale, -math.inf, math.inf)
    switches = (qk_l2norm, beta_sigmoid, A_log is not None, True)
    _recur(q, k, v, g, beta, (A_log, dt_bias, None), state, cu_seqlens, out, numbers, switches)


def _scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
    state: Tensor | None, cu_seqlens: Tensor | None, dt_bias: Tensor | None, dt_softplus: bool,
    dt_min: float | None, dt_max: float | None, A_is_log: bool, out: Tensor,
) -> None:  # fmt: skip
    numbers = (1.0, -math.inf if dt_min is None else dt_min, math.inf if dt_max is None else dt_max)
    by_key, switches = None if state is None else state.mT, (False, False, dt_softplus, A_is_log)
    _recur(C, B, x, dt, None, (A, dt_bias, D), by_key, cu_seqlens, out, numbers, switches)


def _recur(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor | None,
    lists: tuple[Tensor | None, ...], state: Tensor | None, cu_seqlens: Tensor | None, out: Tensor,
    numbers: tuple[float, ...], switches: tuple[bool, ...],
) -> None:  # fmt: skip
    (batch, length, heads, values), (groups, keys) = v.shape, k.shape[2:]
    sharing = heads // groups
    _require(
        cu_seqlens, state, (state, (batch, groups * sharing, keys, values)),
        (v, (batch, length, groups * sharing, values)),
        *((each, (batch, length, groups, keys)) for each in (q, k)),
        *((each, (batch, length, heads)) for each in (gate, beta)),
        *((each, (heads,)) for each in lists),
    )  # fmt: skip
    assert state is not None
    beta_strides = (0, 0, 0) if beta is None else beta.stride()
    key_block = triton.next_power_of_2(keys)
    block = min(_STATE_TILE // key_block, triton.next_power_of_2(values))
    launch(
        recur, (batch * heads * triton.cdiv(values, block),), v,
        q, k, v, gate, beta, *lists, state, out, length, heads, sharing, *numbers,
        q.stride(), k.stride(), v.stride(), gate.stride(), beta_strides,
        tuple(map(_stride, lists)), state.stride(), keys, values, key_block, block, *switches,
        num_warps=4,
    )  # fmt: skip


def _stride(values: Tensor | None) -> int:
    return 0 if values is None else values.stride(0)


def _require(cu_seqlens: Tensor | None, state: Tensor | None, *shapes: tuple[Any, Any]) -> None:
    """A traced program calls a launch with no check before it."""
    fits = all(tensor is None or tensor.shape == shape for tensor, shape in shapes)
    if cu_seqlens is not None or state is None or not fits:
        raise ValueError("this kernel needs a state, no cu_seqlens, and tensors whose shapes agree")


causal_conv1d = SimpleNamespace(forward=_convolve)
gated_delta_rule = SimpleNamespace(forward=_delta)
selective_scan = SimpleNamespace(forward=_scan)
