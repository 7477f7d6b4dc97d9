"""A pytest plugin that makes the real torch_xla, on the CPU, run its real Pallas kernel.

torch_xla traces a kernel to a payload and hands that to the TPU. Here the payload is the call
itself, which jax interprets.
"""

import os

# Before the imports: no search for a TPU, and no request to a cloud metadata server.
os.environ.update(PJRT_DEVICE="CPU", JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

import jax
import jax.numpy as jnp
import numpy
import torch
import torch_xla
from jax.experimental.pallas import tpu
from jax.experimental.pallas.ops.tpu.flash_attention import SegmentIds
from torch_xla.experimental import custom_kernel


def _trace(kernel, *args, static_argnums=None, static_argnames=None, use_cache=False, **kwargs):
    jitted = jax.jit(kernel, static_argnums=static_argnums, static_argnames=static_argnames)
    return (jitted, args, kwargs), None


def _run(tensors, payload, shapes, dtypes):
    jitted, args, kwargs = payload
    args = [_to_jax(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
    if args[4] is not None:  # segment ids come spread over the TPU's lanes
        of_q, of_k = tensors[3 if args[3] is None else 4 :][:2]
        args[4] = SegmentIds(_to_jax(of_q[..., 0]), _to_jax(of_k[:, 0]))
    with tpu.force_tpu_interpret_mode():
        results = jax.tree.leaves(jitted(*args, **kwargs))
    outputs = []
    for result, shape, dtype in zip(results, shapes, dtypes, strict=True):
        out = torch.from_numpy(numpy.array(result.astype(jnp.float32))).to(dtype)
        out = out if out.dim() == len(shape) else out[..., None].expand(*shape)
        outputs.append(out.to(tensors[0].device))
    return outputs


def _to_jax(tensor):
    values = tensor.detach().cpu()
    if values.dtype == torch.bfloat16:
        return jnp.asarray(values.float().numpy(), jnp.bfloat16)
    return jnp.asarray(values.numpy())


custom_kernel.trace_pallas = _trace
torch_xla._XLAC._xla_tpu_custom_call = _run
