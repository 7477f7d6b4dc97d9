"""Saving what an op's gradient reads, and calling it with one backend's launches."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.autocast import without_autocast
from kernel_loader.extensions.core.generated import define
from kernel_loader.extensions.core.parameters import names_taken, parameters_of, takes_any_keyword
from kernel_loader.extensions.runtime.recipe import Recipe

Function = Callable[..., Any]
Gradients = tuple[Tensor | None, ...]


class Gradient:
    """The two halves of an autograd.Function whose first arguments are the forward's inputs."""

    def __init__(self, recipe: Recipe, backward_kernel: Function | None, kernels: Any) -> None:
        self._recipe, self._kernels = recipe, kernels
        forward, offered = recipe.forward, {p.name: p for p in recipe.offered}
        if recipe.gradient:
            asked = {p.name: p for p in parameters_of(recipe.gradient)}
            names_taken(recipe.gradient, ("kernels", *offered), f"the gradient of {recipe.op}")
            asked.pop("kernels", None)
            if takes_any_keyword(recipe.gradient):
                asked |= {p.name: p for p in forward.inputs if p.name not in asked}
        else:
            assert recipe.backward and backward_kernel
            asked = {p.name: p for p in recipe.backward.inputs}
            self._filled = recipe.backward.fills(backward_kernel)
            if recipe.backward_is_implied:  # an output that is saved may not be changed in place
                named = inspect.signature(backward_kernel).parameters
                asked = {n: p for n, p in asked.items() if n in named or n not in forward.outputs}
        self._asked = tuple(name for name in asked if name in offered)

        inputs = {p.name for p in forward.inputs}
        # The reference stands in where the gradient itself is differentiated.
        self._replays = not recipe.steps and inputs <= {*asked} and not recipe.saved_only_for
        kept = [name for name in (*forward.names, *forward.outputs) if name in asked]
        self._tensors = [name for name in kept if offered[name].kind is Tensor]
        self._settings = [name for name in kept if offered[name].kind is not Tensor]
        self._grads = [f"grad_{name}" for name in recipe.results]
        self._wants = [f"wants_{name}" for name in forward.names]
        self._differentiable = [i for i, name in enumerate(self._grads) if name in asked]
        # With one differentiable output, backward never runs without its gradient.
        several = self._differentiable if len(self._differentiable) > 1 else []
        self._zeroed = [i for i in several if not asked[self._grads[i]].optional]
        every = ", ".join(["_ctx", *forward.names, *forward.outputs])
        self.save = define("save", every, self._saving(), _copy=_copy, _layout=_layout)

    def _saving(self) -> Iterator[str]:
        """The body of `save`, which takes the context, then the forward's inputs and outputs."""
        forward = self._recipe.forward
        for name, users in self._recipe.saved_only_for.items():
            wanted = (f"_ctx.needs_input_grad[{forward.names.index(user)}]" for user in users)
            yield f"if not ({' or '.join(wanted)}): {name} = None"
        constant = [n for i, n in enumerate(forward.outputs) if i not in self._differentiable]
        if constant:
            present = (f"*(() if {name} is None else ({name},))" for name in constant)
            yield f"_ctx.mark_non_differentiable({', '.join(present)})"
        for i in self._zeroed:
            yield f"_ctx.layout_{i} = _layout({forward.outputs[i]})"
        for name in self._tensors:
            if name in forward.names:
                yield f"if {name} is not None and {name}.is_inference(): {name} = _copy({name})"
        yield f"_ctx.save_for_backward({', '.join(self._tensors)})"
        yield f"_ctx.settings = [{', '.join(self._settings)}]"
        yield "_ctx.set_materialize_grads(False)"

    def backward(self, ctx: Any, grads: Gradients) -> Gradients:
        names = self._recipe.forward.names
        if all([grads[i] is None for i in self._differentiable]):
            return (None,) * len(names)
        values = dict(zip(self._tensors, ctx.saved_tensors, strict=True))
        values.update(zip(self._settings, ctx.settings, strict=True))
        wanted = [name for name, wants in zip(names, ctx.needs_input_grad, strict=False) if wants]
        if self._replays and torch.is_grad_enabled() and not self._is_random():
            found = self._through_reference(values, grads, wanted)
        else:
            values.update(zip(self._grads, grads, strict=False))
            values.update(zip(self._wants, ctx.needs_input_grad, strict=False))
            for i in self._zeroed:
                if grads[i] is None and (layout := getattr(ctx, f"layout_{i}")):
                    values[self._grads[i]] = torch.zeros(layout[0], **layout[1])
            found = self._through_launches({name: values[name] for name in self._asked})
        if missing := [name for name in wanted if name not in found]:
            op = self._recipe.op
            raise RuntimeError(
                f"this backend of {op} gives no gradient for {', '.join(missing)}; "
                f"load {op}_reference, which does"
            )
        return tuple([found[name] if name in wanted else None for name in names])

    def _is_random(self) -> bool:
        """Then the reference would draw other numbers than the forward did."""
        return bool(self._recipe.contract.declaration._samples().random)

    def _through_launches(self, values: dict[str, Any]) -> dict[str, Tensor | None]:
        recipe = self._recipe
        if recipe.gradient:
            return dict(recipe.gradient(kernels=self._kernels, **values))
        assert recipe.backward
        outputs = self._kernels.backward(*[values.get(name) for name in recipe.backward.names])
        found = dict(zip(recipe.backward.outputs, outputs, strict=True))
        return {name.removeprefix("grad_"): found[name] for name in self._filled}

    def _through_reference(
        self, values: dict[str, Any], grads: Gradients, wanted: list[str]
    ) -> dict[str, Tensor | None]:
        arguments = {name: values[name] for name in self._recipe.forward.names}
        seeds = {i: grad for i in self._differentiable if (grad := grads[i]) is not None}

        def formula(leaves: dict[str, Tensor]) -> dict[int, Tensor]:
            returned = self._recipe.contract.reference(**arguments | leaves)
            results = returned if isinstance(returned, (tuple, list)) else (returned,)
            return {i: results[i] for i in seeds}

        with without_autocast(next(iter(seeds.values())).device.type):
            pull_back = torch.func.vjp(formula, {name: arguments[name] for name in wanted})[1]
            return dict(pull_back(seeds)[0])


def _copy(tensor: Tensor) -> Tensor:
    """Autograd cannot save what was made in inference mode. An expanded view stays small."""
    distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
    return tensor[distinct].clone().expand(tensor.shape)


def _layout(tensor: Tensor | None) -> tuple[Any, dict[str, Any]] | None:
    if tensor is None:
        return None
    return tensor.shape, {"dtype": tensor.dtype, "device": tensor.device}
