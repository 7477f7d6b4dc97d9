"""`grad_norm` in plain torch."""

import torch
from torch import Tensor


def grad_norm(grads: list[Tensor], *, norm_type: float = 2.0) -> Tensor:
    dtype = torch.promote_types(grads[0].dtype, torch.float32)
    filled = [grad for grad in grads if grad.numel()]  # the largest of nothing is an error
    if not filled:
        return grads[0].new_zeros((), dtype=dtype)
    # On the CPU, torch adds a float32 norm's terms one after another, and so loses digits.
    working = torch.float64 if grads[0].is_cpu else dtype
    with torch.no_grad():
        norms = torch._foreach_norm(filled, norm_type, working)
        total: Tensor = torch.linalg.vector_norm(torch.stack(norms), norm_type)
    return total.to(dtype)
