"""The accuracy rule: how far a kernel may be from float64.

The largest error of each output and gradient is at most twice that of the textbook formula in the
same dtype, plus one unit of that dtype's precision (eight for float32). The unit is taken at the
output's largest value; for gradients and for outputs of under 16 elements, at the largest among
the outputs and all gradients, unless the formula says otherwise with `unit_taken`. A tensor that is
updated in place is held to the precision of its own dtype. Each tensor in a list counts by itself.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from kernel_loader.extensions.core.checking.case import Arguments, Draw
from kernel_loader.extensions.core.torch_private import (
    path_text,
    tree_leaves_with_path,
    tree_map_only,
)

Function = Callable[..., Any]
Formula = TypeVar("Formula", bound=Function)


def with_grad(arguments: Arguments, names: Sequence[str]) -> Arguments:
    """The same tensors, strides included, with the named ones made leaves that want a gradient."""
    named = {name: arguments[name] for name in names if name in arguments}
    return arguments | _mapped(lambda tensor: tensor.detach().requires_grad_(), named)


def unit_taken(also_at: Sequence[str], not_at: Sequence[str] = ()) -> Callable[[Formula], Formula]:
    """Marks a formula whose errors follow the size of an argument, or not that of an output."""

    def mark(formula: Formula) -> Formula:
        vars(formula)["unit_taken"] = also_at, not_at
        return formula

    return mark


def mismatches(
    kernel: Function, textbook: Function, arguments: Arguments, dtype: str, slack: float = 1.0
) -> list[str]:
    """Run the kernel, and backward for arguments that require grad; describe each broken limit.

    An argument that the textbook writes to counts as an output; any other must stay unchanged.
    `slack` widens the limit for the self-check, which looks for wrong meaning, not rounding.
    """
    given, before = _tensors(arguments), _tensors(copies(arguments))
    exact_arguments, plain_arguments = copies(arguments, torch.float64), copies(arguments)
    exact, _ = _results(textbook, exact_arguments, dtype)
    plain, _ = _results(textbook, plain_arguments, dtype)
    got, found = _results(kernel, arguments, dtype)
    if got.keys() != exact.keys():
        return [f"gave {', '.join(got) or 'nothing'}, expected {', '.join(exact) or 'nothing'}"]

    named = getattr(torch, dtype)  # that of the indices, for a look-up that gives float32
    precisions = dict.fromkeys(exact, named if named.is_floating_point else torch.float32)
    exact_after, plain_after = _tensors(exact_arguments), _tensors(plain_arguments)
    for name, value in before.items():
        after = given[name].detach().cpu()
        if not (_same(plain_after[name], value) and _same(exact_after[name], value)):
            got[name], exact[name], plain[name] = after, exact_after[name], plain_after[name]
            precisions[name] = value.dtype if value.is_floating_point() else getattr(torch, dtype)
        elif after.dtype != value.dtype or not _same(after, value):
            found.append(f"changed its input {name}")

    also_at, not_at = getattr(textbook, "unit_taken", ((), ()))
    counted = [value for name, value in exact.items() if name not in not_at]
    overall = _largest([*counted, *(before[name] for name in also_at)])
    for name, want in exact.items():
        own = _largest([want])
        wide = name.startswith("gradient") or want.numel() < 16
        precision = torch.finfo(precisions[name])
        unit = precision.eps * (8 if precision.bits >= 32 else 1)
        unit *= max(overall, own) if wide else own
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


def _results(
    function: Function, arguments: Arguments, dtype: str
) -> tuple[dict[str, Tensor], list[str]]:
    """Outputs and gradients on the CPU, and the faults that their values cannot show."""
    given, faults = _tensors(arguments), []
    devices = {tensor.device for tensor in given.values()}
    returned = function(**arguments)
    outputs = returned if isinstance(returned, (tuple, list)) else [returned]
    results = _leaves({f"output {i}": out for i, out in enumerate(outputs)})
    for name, out in results.items():
        if not isinstance(out, Tensor):
            raise TypeError(f"{name} is a {type(out).__name__}, not a tensor")
        if devices and out.device not in devices:
            faults.append(f"{name} is on {out.device}, where no input is")
    if leaves := {name: tensor for name, tensor in given.items() if tensor.requires_grad}:
        draw = Draw(0, getattr(torch, dtype))
        floats = [out for out in results.values() if out.is_floating_point()]
        pairs = [(out, draw(*out.shape).to(out.dtype).to(out.device)) for out in floats]
        pairs = [(out, seed) for out, seed in pairs if out.requires_grad]
        seeds = [seed.clone() for _, seed in pairs]
        grads = torch.autograd.grad(
            [out for out, _ in pairs], list(leaves.values()), seeds, allow_unused=True
        )
        if not all(_same(used, seed) for used, (_, seed) in zip(seeds, pairs, strict=True)):
            faults.append("changed the gradient of its output, which other nodes may share")
        for (name, leaf), grad in zip(leaves.items(), grads, strict=True):
            results[f"gradient of {name}"] = torch.zeros_like(leaf) if grad is None else grad
    return {name: value.detach().cpu() for name, value in results.items()}, faults


def _is_leaf(value: object) -> bool:
    """Objects such as a SeqLenInfo stay whole, even if they are registered with pytree."""
    return type(value) not in (list, tuple, dict)


def _leaves(named: Arguments) -> dict[str, Any]:
    """All but None, at any depth, under names such as `params[1]`."""
    return {
        name + path_text(path): leaf
        for name, value in named.items()
        for path, leaf in tree_leaves_with_path(value, _is_leaf)
        if leaf is not None
    }


def _tensors(named: Arguments) -> dict[str, Tensor]:
    return {name: leaf for name, leaf in _leaves(named).items() if isinstance(leaf, Tensor)}


def _mapped(change: Callable[[Tensor], Tensor], arguments: Arguments) -> Arguments:
    changed: Arguments = tree_map_only(Tensor, change, arguments, _is_leaf)
    return changed


def copies(arguments: Arguments, float_dtype: torch.dtype | None = None) -> Arguments:
    def copy(tensor: Tensor) -> Tensor:
        dtype = float_dtype if float_dtype and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().cpu().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

    return _mapped(copy, arguments)


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def _largest(tensors: Iterable[Tensor]) -> float:
    finite = (
        t.detach().nan_to_num(0, 0, 0) for t in tensors if t.is_floating_point() and t.numel()
    )
    return max((float(t.abs().max()) for t in finite), default=0.0)
