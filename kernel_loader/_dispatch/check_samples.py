"""The calls on which the first-use check tries a backend."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from kernel_loader.extensions.core.arguments import tensors_in
from kernel_loader.extensions.core.bases.builtin import BuiltinExtension
from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.accuracy import copies, with_grad
from kernel_loader.extensions.core.checking.case import Arguments, Case, TooLarge
from kernel_loader.extensions.core.contract import Contract
from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.core.torch_private import tree_map_only

_SMALL = 1 << 18  # elements that a sample draws
_MOST_ELEMENTS = 1 << 22  # of a user's call that may stand in for a sample


class Sample(NamedTuple):
    name: str
    arguments: Arguments
    call: Call


class Chooser:
    """For one backend and one kind of call."""

    def __init__(
        self, extension: _Extension, contract: Contract, call: Call, device: torch.device
    ) -> None:
        self._extension, self._contract, self._call = extension, contract, call
        self._device, self._backward = device, "backward" in call.features
        self._samples = contract.declaration._samples()

    def chosen(self, own_arguments: Mapping[str, Any] | None) -> Iterator[Sample]:
        if self._samples.probe:
            yield from self._probes(self._samples.probe(self._call))
            yield from self._small_ones()
        elif first := self._like_the_call(own_arguments):
            yield first
            yield from (sample for sample in self._small_ones() if sample.name != first.name)

    def _probes(self, cases: Case | tuple[Case, ...]) -> Iterator[Sample]:
        for case in (cases,) if isinstance(cases, Case) else cases:
            arguments = case.arguments(self._call.dtype, self._device)
            arguments = with_grad(arguments, case.grad if self._backward else ())
            yield Sample("the op's probe", arguments, self._call)

    def _like_the_call(self, own_arguments: Mapping[str, Any] | None) -> Sample | None:
        """The op's first case of this kind; else a copy of the call, or any case."""
        call, samples = self._call, self._samples
        wanted = call._replace(options=tuple(o for o in call.options if o not in samples.random))
        nearest = None
        for sample in self._accepted():
            if sample.call == wanted:
                return sample
            nearest = nearest or sample
        copy = self._usable_copy(own_arguments or {})
        return Sample("a copy of the call", copy, call) if copy else nearest

    def _small_ones(self) -> Iterator[Sample]:
        """An op with a probe has many kinds of call, so only those within this kind are taken.

        Our own backends get none: our tests run them on every sample, and on a GPU each might
        cost a compilation.
        """
        if not (isinstance(self._extension, BuiltinExtension) and self._extension._is_ours()):
            for sample in self._accepted(_SMALL):
                if not self._samples.probe or _is_within(sample.call, self._call):
                    yield sample

    def _accepted(self, most: int | None = None) -> Iterator[Sample]:
        dtype, backward = self._call.dtype, self._backward
        for case in self._samples.cases:
            if case.extreme or dtype not in case.dtypes or (backward and not case.grad):
                continue
            try:
                arguments = case.arguments(dtype, self._device, most)
            except TooLarge:
                continue
            arguments = with_grad(arguments, case.grad if backward else ())
            described = self._contract.bind(**arguments)[0]._replace(watcher=None)
            is_empty = not all(tensor.numel() for tensor in tensors_in(arguments))
            if not (is_empty or any(self._extension._call_refusals(described, this_machine()))):
                yield Sample(f"the sample {case.name!r}", arguments, described._replace(size=None))

    def _usable_copy(self, arguments: Mapping[str, Any]) -> Arguments | None:
        """None if the call is too large, or holds a value, such as an index, that is wrong."""
        kept = {
            name: value for name, value in arguments.items() if name not in self._samples.random
        }
        if not 0 < sum(tensor.numel() for tensor in tensors_in(kept)) <= _MOST_ELEMENTS:
            return None
        try:
            self._samples.formula(**copies(kept))
        except (IndexError, RuntimeError, ValueError):
            return None
        copy: Arguments = tree_map_only(
            torch.Tensor,
            lambda x: x.detach().clone().requires_grad_(self._backward and x.requires_grad),
            kept,
        )
        return copy


def _is_within(sample: Call, call: Call) -> bool:
    uses_no_more = {*sample.features} <= {*call.features} and {*sample.options} <= {*call.options}
    return uses_no_more and sample.limits == call.limits
