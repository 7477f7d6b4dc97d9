"""Prompts and training on flash-linear-attention, whose functions return a new state."""

from typing import Any

from fla.modules.causal_conv1d import causal_conv1d as fla_conv
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.simple_gla import chunk_simple_gla
from torch import Tensor

from kernel_loader.extensions.core.indices import assert_later
from kernel_loader.extensions.core.modes import wants_grad
from kernel_loader.extensions.ops.recurrent.reference import BOUNDS_RULE, time_steps


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    return _carrying(fla_conv, state, cu_seqlens, x, weight, bias, activation=activation)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    qk_l2norm: bool = False,
    beta_sigmoid: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
) -> Tensor:
    return _carrying(
        chunk_gated_delta_rule, state, cu_seqlens, q, k, v, g, beta,
        scale=scale, use_qk_l2norm_in_kernel=qk_l2norm, use_beta_sigmoid_in_kernel=beta_sigmoid,
        use_gate_in_kernel=A_log is not None, A_log=A_log, dt_bias=dt_bias,
    )  # fmt: skip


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
    dt_min: float | None = None,
    dt_max: float | None = None,
    A_is_log: bool = False,
) -> Tensor:
    """As linear attention with one decay for each head, which needs keys for each head."""
    dt, A = time_steps(dt, dt_bias, dt_softplus, dt_min, dt_max), A.float()
    q, k = (each.repeat_interleave(x.shape[2] // B.shape[2], 2) for each in (C, B))
    v, g = (x * dt[..., None]).to(x.dtype), dt * (-A.exp() if A_is_log else A)
    by_key = None if state is None else state.mT
    out = _carrying(chunk_simple_gla, by_key, cu_seqlens, q, k, v, g, scale=1.0)
    return out if D is None else out.addcmul(D.to(x.dtype)[:, None], x)


def _carrying(
    function: Any, state: Tensor | None, cu_seqlens: Tensor | None, *args: Any, **options: Any
) -> Tensor:
    if cu_seqlens is not None:  # its kernels trust them
        covers = (cu_seqlens[0] == 0) & (cu_seqlens[-1] == args[0].shape[1])
        assert_later(covers & (cu_seqlens.diff() >= 0).all(), BOUNDS_RULE)
    first = None if state is None else state.contiguous()
    given = (each for each in (first, *args, *options.values()) if isinstance(each, Tensor))
    if first is not None and any(map(wants_grad, given)):
        first = first.clone()  # it is saved for backward
    out, last = function(
        *args,
        initial_state=first,
        output_final_state=state is not None,
        cu_seqlens=cu_seqlens,
        **options,
    )
    if state is not None:
        state.copy_(last)
    return out  # type: ignore[no-any-return]
