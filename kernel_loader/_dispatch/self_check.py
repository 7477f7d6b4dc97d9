"""The first-use check: one tiny case, before code that we could not test here serves a user."""

import weakref
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch

from kernel_loader.extensions.core.arguments import tensors_in
from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.contract import Contract
from kernel_loader.extensions.core.isolation import isolated
from kernel_loader.extensions.core.machine import ACCELERATOR_TYPES, this_machine
from kernel_loader.extensions.core.modes import is_unobserved
from kernel_loader.extensions.core.refusal import Refusal, RefusalError, refusal_from
from kernel_loader.extensions.core.torch_private import tree_map_only
from kernel_loader.extensions.core.waiting import is_stream_capturing

if TYPE_CHECKING:
    from kernel_loader.extensions.core.checking.case import Samples

Function = Callable[..., Any]
_FIX = "report it to the extension's author, and disable it; KERNEL_LOADER_SELF_CHECK=0 skips this"
# A wrong layout, scale or mask is off by far more than two roundings in bfloat16, which each of
# these allows. Accelerators may be set to multiply float32 in less: TF32, or bfloat16 on a TPU.
_SLACK = {"bfloat16": 2.0, "float16": 2.0**4, "float32": 2.0**14}
_FULL_PRECISION_SLACK = 8.0
_MOST_ELEMENTS = 1 << 22  # of a user's call that may stand in for a sample

_outcomes: weakref.WeakKeyDictionary[_Extension, dict[tuple[Contract, Call], Refusal | None]]
_outcomes = weakref.WeakKeyDictionary()


def self_check(
    extension: _Extension,
    contract: Contract,
    function_for: Callable[[Call], Function],
    call: Call,
    named_options: Collection[str],
    arguments: Mapping[str, Any] | None,
) -> None:
    """Raise RefusalError if the extension is wrong on a tiny call with this one's features."""
    outcomes = _outcomes.setdefault(extension, {})
    kind = call._replace(size=None, autocast=False, watcher=None)
    if (contract, kind) not in outcomes and _has_device(call) and not is_capturing(call):
        real = arguments if arguments and is_unobserved(arguments.values()) else None
        outcomes[contract, kind] = _run(
            extension, contract, function_for, kind, named_options, real
        )
    if refusal := outcomes.get((contract, kind)):
        raise RefusalError(refusal)


def is_capturing(call: Call) -> bool:
    """Whether a device graph is being recorded. The check then waits for a later call."""
    return call.device != "cpu" and _has_device(call) and is_stream_capturing(call.device)


def _has_device(call: Call) -> bool:
    """Fake tensors may name a device that the machine lacks."""
    if call.device in ACCELERATOR_TYPES:
        return (call.device_index or 0) < this_machine().device_count(call.device)
    return call.device != "meta"


def _run(
    extension: _Extension,
    contract: Contract,
    function_for: Callable[[Call], Function],
    call: Call,
    named_options: Collection[str],
    own_arguments: Mapping[str, Any] | None,
) -> Refusal | None:
    from kernel_loader.extensions.core.checking.accuracy import mismatches

    def public(**arguments: Any) -> Any:
        described, args, options = contract.bind(**arguments)
        return function_for(described)(*args, **options)

    slack = _SLACK.get(call.dtype, _FULL_PRECISION_SLACK)
    if call.device == "cpu" and call.dtype == "float32":
        slack = _FULL_PRECISION_SLACK
    index = "" if call.device_index is None else f":{call.device_index}"
    device = torch.device(call.device + index)
    try:
        with isolated(device):
            samples = contract.declaration._samples()
            arguments = _sample_like(call, extension, contract, device, own_arguments)
            if arguments is None:
                return None
            found = mismatches(public, samples.formula, arguments, call.dtype, slack)
            for option, value in samples.random.items():
                if option in call.options and option not in named_options and not found:
                    results = public(**arguments), public(**arguments | {option: value})
                    if torch.equal(*(tensors_in(result)[0] for result in results)):
                        found.append(f"it ignores {option}")
    except (MemoryError, torch.OutOfMemoryError):
        raise  # says nothing about the extension, so it must not be remembered
    except Exception as error:
        return refusal_from(error, "the self-check")
    return Refusal(f"the self-check failed: {'; '.join(found)}", _FIX, True) if found else None


def _sample_like(
    call: Call,
    extension: _Extension,
    contract: Contract,
    device: torch.device,
    own_arguments: Mapping[str, Any] | None,
) -> dict[str, Any] | None:
    """The op's probe, or its first case of this kind; else a copy of the call, or any case."""
    from kernel_loader.extensions.core.checking.accuracy import with_grad

    samples, backward = contract.declaration._samples(), "backward" in call.features
    if samples.probe:
        case = samples.probe(call)
        return with_grad(case.arguments(call.dtype, device), case.grad if backward else ())
    wanted = tuple(option for option in call.options if option not in samples.random)
    nearest = None
    for case in samples.cases:
        if case.extreme or call.dtype not in case.dtypes or (backward and not case.grad):
            continue
        arguments = with_grad(case.arguments(call.dtype, device), case.grad if backward else ())
        described = contract.bind(**arguments)[0]._replace(watcher=None)
        is_empty = not all(tensor.numel() for tensor in tensors_in(arguments))
        if is_empty or any(extension._call_refusals(described, this_machine())):
            continue
        if described._replace(size=None) == call._replace(options=wanted):
            return arguments
        nearest = nearest or arguments
    return _usable_copy(own_arguments or {}, samples, backward) or nearest


def _usable_copy(
    arguments: Mapping[str, Any], samples: "Samples", backward: bool
) -> dict[str, Any] | None:
    """None if the call is too large, or holds a value, such as an index, that is itself wrong."""
    from kernel_loader.extensions.core.checking.accuracy import copies

    kept = {name: value for name, value in arguments.items() if name not in samples.random}
    if not 0 < sum(tensor.numel() for tensor in tensors_in(kept)) <= _MOST_ELEMENTS:
        return None
    try:
        samples.formula(**copies(kept))
    except (IndexError, RuntimeError, ValueError):
        return None
    copy: dict[str, Any] = tree_map_only(
        torch.Tensor,
        lambda x: x.detach().clone().requires_grad_(backward and x.requires_grad),
        kept,
    )
    return copy
