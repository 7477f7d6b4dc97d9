"""The signatures, checks and outputs of `causal_conv1d`, `gated_delta_rule` and `selective_scan`.

Tokens are `(B, S, ...)`. With `cu_seqlens`, B is 1, and the row holds N sequences; else N is B.
`state` has a row for each sequence. It is read before the first token, and written after the last.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from kernel_loader.extensions.core.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    Finite,
    check_dtype,
)
from kernel_loader.extensions.core.call import Facts
from kernel_loader.extensions.core.empty import zeros_from
from kernel_loader.extensions.core.rows import check_alike, output_like, row_features, widened
from kernel_loader.extensions.ops.recurrent import (
    CAUSAL_CONV1D,
    GATED_DELTA_RULE,
    MOST_STEP_TOKENS,
    SELECTIVE_SCAN,
)
from kernel_loader.extensions.ops.recurrent.reference import (
    convolved,
    delta_decays,
    over_sequences,
    recurred,
    time_steps,
)


@CAUSAL_CONV1D.reference
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Literal["silu"] | None = None,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Convolves each channel of `x`, `(B, S, C)`, with its row of `weight`, `(C, W)`.

    The last column multiplies the present token. `activation` may be `"silu"`. `state` is `(N, C,
    L)`, with `L >= W - 1`, and holds each sequence's last inputs, oldest first. It is updated in
    place. `cu_seqlens` holds `N + 1` bounds that cut a batch of one row into sequences.
    """
    if x.numel() == 0:
        return zeros_from(x.shape, x.dtype, x, weight, bias)
    advance = functools.partial(convolved, weight, bias, activation is not None)
    return over_sequences(advance, [x], state, cu_seqlens)


@GATED_DELTA_RULE.reference
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale: Finite | None = None,
    qk_l2norm: bool = False,
    beta_sigmoid: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
) -> Tensor:
    """For each token, `S = exp(g) S`, then `S += k (beta (v - S'k))'`, giving `scale S'q`.

    `q` and `k` are `(B, S, G, K)`, `v` is `(B, S, H, V)`, and `g` and `beta` are `(B, S, H)`. `H`
    is a multiple of `G`. `state` is float32 `(N, H, K, V)`. It and `cu_seqlens` work as in
    `causal_conv1d`.

    - `scale` defaults to `1 / sqrt(K)`.
    - `qk_l2norm` divides `q` and `k` by `sqrt(sum of squares + 1e-6)`.
    - `beta_sigmoid` uses `sigmoid(beta)`.
    - With `A_log`, `g` becomes `-exp(A_log) softplus(g + dt_bias)`. Both are `(H,)`.
    """
    if v.numel() == 0:
        return zeros_from(v.shape, v.dtype, v, q, k, g, beta, A_log, dt_bias)
    q, k, values = widened(q), widened(k), widened(v)
    if qk_l2norm:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q = q * (k.shape[-1] ** -0.5 if scale is None else scale)
    g, beta = delta_decays(g.to(q.dtype), A_log, dt_bias), beta.to(q.dtype)
    tokens = [q, k, values, g, beta.sigmoid() if beta_sigmoid else beta]
    return over_sequences(recurred, tokens, state, cu_seqlens).to(v.dtype).contiguous()


@SELECTIVE_SCAN.reference
def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_min: Finite | None = None,
    dt_max: Finite | None = None,
    A_is_log: bool = False,
) -> Tensor:
    """Mamba 2's scan. For each token, `S = exp(A dt) S + dt x B'`, giving `S C + D x`.

    `x` is `(B, S, H, V)`, `dt` is `(B, S, H)`, and `B` and `C` are `(B, S, G, K)`. `A`, `D` and
    `dt_bias` are `(H,)`. `state` is float32 `(N, H, V, K)`. It and `cu_seqlens` work as in
    `causal_conv1d`. `dt` gets its bias, its softplus and its clamp in that order. `A_is_log` uses
    `-exp(A)`.
    """
    if x.numel() == 0:
        return zeros_from(x.shape, x.dtype, x, dt, A, B, C, D, dt_bias)
    values = widened(x)
    dt, A = (
        time_steps(dt.to(values.dtype), dt_bias, dt_softplus, dt_min, dt_max),
        A.to(values.dtype),
    )
    tokens = [widened(C), widened(B), values * dt[..., None], dt * (-A.exp() if A_is_log else A)]
    out = over_sequences(recurred, tokens, None if state is None else state.mT, cu_seqlens)
    return (out if D is None else out + D[:, None] * values).to(x.dtype).contiguous()


@CAUSAL_CONV1D.check
def _check_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None, cu_seqlens: Tensor | None
) -> Facts:
    _check_dims("x", x, "B, S, C")
    channels = x.shape[2]
    if weight.dim() != 2 or weight.shape[0] != channels or weight.shape[1] == 0:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; it must be (C, W), "
            f"with C = {channels} and W at least 1"
        )
    _check_shapes("C,", (channels,), bias=bias)
    row_features(x, weight=weight, bias=bias)  # for its check of dtypes
    count, kept = _sequences(x, cu_seqlens), weight.shape[1] - 1
    if state is not None:
        check_dtype("state", state, (x.dtype,))
        if state.dim() != 3 or state.shape[:2] != (count, channels) or state.shape[2] < kept:
            raise ValueError(
                f"state has shape {tuple(state.shape)}; it must be (N, C, L), "
                f"with N = {count}, C = {channels} and L at least {kept}"
            )
    widths = (weight.shape[1], *(() if state is None else (max(state.shape[2], 1),)))
    features = _features(x, state, cu_seqlens)
    if state is not None and state.shape[2] != weight.shape[1]:
        features.append("odd_state")
    return Facts(features, limits={"widths": widths})


@GATED_DELTA_RULE.check
def _check_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
) -> Facts:
    _check_dims("v", v, "B, S, H, V")
    _check_keys("k", k, "v", v)
    check_alike("q", q, "k", k)
    _check_shapes("B, S, H", v.shape[:3], g=g, beta=beta)
    _check_shapes("H,", v.shape[2:3], A_log=A_log, dt_bias=dt_bias)
    row_features(v, g=g, beta=beta, A_log=A_log, dt_bias=dt_bias)
    if dt_bias is not None and A_log is None:
        raise ValueError("dt_bias needs A_log; without it, g is the logarithm of the decay")
    shape = (_sequences(v, cu_seqlens), v.shape[2], k.shape[3], v.shape[3])
    _check_state(state, "N, H, K, V", shape, v)
    return Facts(_features(v, state, cu_seqlens), limits={"head_dims": k.shape[3]})


@SELECTIVE_SCAN.check
def _check_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    dt_bias: Tensor | None,
    dt_min: float | None,
    dt_max: float | None,
) -> Facts:
    _check_dims("x", x, "B, S, H, V")
    _check_keys("B", B, "x", x)
    check_alike("C", C, "B", B)
    _check_shapes("B, S, H", x.shape[:3], dt=dt)
    _check_shapes("H,", x.shape[2:3], A=A, D=D, dt_bias=dt_bias)
    row_features(x, dt=dt, A=A, D=D, dt_bias=dt_bias)
    if dt_min is not None and dt_max is not None and dt_min > dt_max:
        raise ValueError(f"dt_min is {dt_min}, which is above dt_max, {dt_max}")
    _check_state(state, "N, H, V, K", (_sequences(x, cu_seqlens), *x.shape[2:], B.shape[3]), x)
    return Facts(_features(x, state, cu_seqlens), limits={"head_dims": B.shape[3]})


def _check_dims(name: str, x: Tensor, meaning: str) -> None:
    check_dtype(name, x, FLOAT_DTYPES)
    if x.dim() != meaning.count(",") + 1:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be ({meaning})")


def _check_shapes(meaning: str, shape: Sequence[int], **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.shape != shape:
            needs = f"({meaning}) = {tuple(shape)}"
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {needs}")


def _check_keys(name: str, keys: Tensor, values_name: str, values: Tensor) -> None:
    check_dtype(name, keys, (values.dtype,))
    shape, (batch, length, heads, _) = keys.shape, values.shape
    fits = len(shape) == 4 and shape[:2] == (batch, length) and shape[2] > 0 and shape[3] > 0
    if not fits or heads % shape[2]:
        raise ValueError(
            f"{name} has shape {tuple(shape)}; it must be (B, S, G, K), with B = {batch}, "
            f"S = {length}, K at least 1, and G a divisor of the {heads} heads of {values_name}"
        )


def _check_state(state: Tensor | None, meaning: str, shape: Sequence[int], values: Tensor) -> None:
    _check_shapes(meaning, shape, state=state)
    if state is not None:
        check_dtype("state", state, (torch.promote_types(values.dtype, torch.float32),))


def _sequences(x: Tensor, cu_seqlens: Tensor | None) -> int:
    if cu_seqlens is None:
        return x.shape[0]
    check_dtype("cu_seqlens", cu_seqlens, INDEX_DTYPES)
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens has shape {tuple(cu_seqlens.shape)}; it must be (N + 1,)")
    if x.shape[0] != 1:
        raise ValueError(f"cu_seqlens needs a batch of 1, but the tokens have {x.shape[0]} rows")
    return cu_seqlens.shape[0] - 1


def _features(x: Tensor, state: Tensor | None, cu_seqlens: Tensor | None) -> list[str]:
    found = {
        "prompt": state is None or cu_seqlens is not None or x.shape[1] > MOST_STEP_TOKENS,
        "packed": cu_seqlens is not None,
        "empty": x.numel() == 0,
    }
    return [name for name, has in found.items() if has]


@CAUSAL_CONV1D.steps
def _convolve(
    kernels: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
) -> Any:
    return kernels.forward(x, weight, bias, state, cu_seqlens, activation is not None)[0]


@CAUSAL_CONV1D.outputs("out", writes=["state"])
def _conv_output(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
) -> Tensor:
    return output_like(x)


GATED_DELTA_RULE.outputs("out", writes=["state"])(lambda v: output_like(v))
SELECTIVE_SCAN.outputs("out", writes=["state"])(output_like)
