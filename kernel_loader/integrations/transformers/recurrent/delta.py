"""The gated delta layers of Qwen3.5 and Qwen3-Next, with their gates computed inside the op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader._patching.products import is_plain_inference, project
from kernel_loader.integrations.transformers.recurrent.states import (
    Load,
    advanced,
    convolved,
    taken,
)

JOINT_PROJECTION = "in_proj_qkvz"


def delta_layer(
    load: Load, self: Any, x: Tensor, cache: Any, mask: Tensor | None, bounds: Tensor | None = None
) -> Any:
    op, keys, values = load("gated_delta_rule"), self.head_k_dim, self.head_v_dim
    if mask is not None:
        x = (x * mask[:, :, None]).to(x.dtype)
    if hasattr(self, JOINT_PROJECTION):
        projected = _projected(x, self.in_proj_qkvz, self.in_proj_ba)
        *parts, z, b, a = self.fix_query_key_value_ordering(*projected)
        mixed = torch.cat([part.flatten(2) for part in parts], -1)
    else:
        mixed, z = _projected(x, self.in_proj_qkv, self.in_proj_z)
        b, a = _projected(x, self.in_proj_b, self.in_proj_a)
    mixed = convolved(load, self.conv1d, mixed, cache, self.layer_idx, self.activation, 0, bounds)
    q, k, v = mixed.split([self.key_dim, self.key_dim, self.value_dim], -1)
    q, k, v = q.unflatten(2, (-1, keys)), k.unflatten(2, (-1, keys)), v.unflatten(2, (-1, values))

    def run(tokens: slice | None, state: Tensor | None, _: bool) -> Any:
        given = taken(tokens, q, k, v, a, b)
        return op(*given, state, bounds, None, True, True, self.A_log, self.dt_bias)

    out = advanced(run, cache, self.layer_idx, v, (v.shape[2], keys, values), bounds)
    out = self.norm(out.reshape(-1, values), z.reshape(-1, values))
    return self.out_proj(out.reshape(*x.shape[:2], -1))


def _projected(x: Tensor, *layers: Any) -> Sequence[Tensor]:
    return (is_plain_inference(x) and project(x, layers)) or [layer(x) for layer in layers]
