"""The accuracy rule: how far a kernel may be from float64.

The largest error of each output and gradient is at most twice that of the textbook formula in the
same dtype, plus one unit of that dtype's precision (eight for float32). The unit is taken at the
output's largest value; for gradients and for outputs of under 16 elements, at the largest among
`v` (if the op has one), the outputs and all gradients.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.case import Arguments, Draw

Function = Callable[..., Any]


def with_grad(arguments: Arguments, names: Sequence[str]) -> Arguments:
    """The same tensors, strides included, with the named ones made leaves that want a gradient."""
    present = [name for name in names if arguments.get(name) is not None]
    return arguments | {name: arguments[name].detach().requires_grad_() for name in present}


def mismatches(
    kernel: Function, textbook: Function, arguments: Arguments, dtype: str, slack: float = 1.0
) -> list[str]:
    """Run the kernel, and backward for arguments that require grad; describe each broken limit.

    An argument that the textbook writes to counts as an output; any other must stay unchanged.
    `slack` widens the limit for the self-check, which looks for wrong meaning, not rounding.
    """
    before = _copies(arguments)
    exact_arguments, plain_arguments = _copies(arguments, torch.float64), _copies(arguments)
    exact = _results(textbook, exact_arguments, dtype)
    plain = _results(textbook, plain_arguments, dtype)
    got = _results(kernel, arguments, dtype)
    if got.keys() != exact.keys():
        return [f"gave {', '.join(got)}, expected {', '.join(exact)}"]

    found = []
    for name, value in before.items():
        if isinstance(value, Tensor):
            after = arguments[name].detach().cpu()
            if not _same(plain_arguments[name], value):
                got[name], exact[name] = after, exact_arguments[name]
                plain[name] = plain_arguments[name]
            elif not _same(after, value):
                found.append(f"changed its input {name}")

    units = torch.finfo(getattr(torch, dtype)).eps * (8 if dtype in ("float32", "float64") else 1)
    floats = [value for name, value in exact.items() if name != "output 1" or "v" not in before]
    overall = _largest([*floats, *([before["v"]] if "v" in before else [])])
    for name, want in exact.items():
        own = _largest([want])
        wide = name.startswith("gradient") or want.numel() < 16
        unit = units * (max(overall, own) if wide else own)
        if problem := _compare(got[name], want, plain[name], unit, slack):
            found.append(f"{name} {problem}")
    return found


def _compare(got: Tensor, want: Tensor, plain: Tensor, unit: float, slack: float) -> str | None:
    if got.shape != want.shape or got.dtype != plain.dtype:
        return f"is {tuple(got.shape)} {got.dtype}, expected {tuple(want.shape)} {plain.dtype}"
    if not want.is_floating_point():
        return None if torch.equal(got, want) else "differs"
    finite = want.to(got.dtype).isfinite()
    if not _same(got[~finite], want.to(got.dtype)[~finite]) or not got[finite].isfinite().all():
        return "has NaN or infinity in the wrong places"
    error = _largest([(got.double() - want)[finite]])
    limit = slack * (2 * _largest([(plain.double() - want)[finite]]) + unit)
    return None if error <= limit else f"is off by {error:.3g}, limit {limit:.3g}"


def _results(function: Function, arguments: Arguments, dtype: str) -> dict[str, Tensor]:
    returned = function(**arguments)
    outputs = returned if isinstance(returned, (tuple, list)) else [returned]
    results = {f"output {i}": out for i, out in enumerate(outputs) if out is not None}
    leaves = {k: v for k, v in arguments.items() if isinstance(v, Tensor) and v.requires_grad}
    if leaves:
        draw = Draw(0, getattr(torch, dtype))
        floats = [out for out in results.values() if out.is_floating_point()]
        pairs = [(out, draw(*out.shape).to(out.dtype).to(out.device)) for out in floats]
        pairs = [(out, seed) for out, seed in pairs if out.requires_grad]
        grads = torch.autograd.grad(
            [out for out, _ in pairs],
            list(leaves.values()),
            [seed for _, seed in pairs],
            allow_unused=True,
        )
        for (name, leaf), grad in zip(leaves.items(), grads, strict=True):
            results[f"gradient of {name}"] = torch.zeros_like(leaf) if grad is None else grad
    return {name: value.detach().cpu() for name, value in results.items()}


def _copies(arguments: Arguments, float_dtype: torch.dtype | None = None) -> Arguments:
    def copy(tensor: Tensor) -> Tensor:
        dtype = float_dtype if float_dtype and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().cpu().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

    return {k: copy(v) if isinstance(v, Tensor) else v for k, v in arguments.items()}


def _same(a: Tensor, b: Tensor) -> bool:
    return bool(((a == b) | ((a != a) & (b != b))).all())


def _largest(tensors: Iterable[Tensor]) -> float:
    finite = (
        t.detach().nan_to_num(0, 0, 0) for t in tensors if t.is_floating_point() and t.numel()
    )
    return max((float(t.abs().max()) for t in finite), default=0.0)
