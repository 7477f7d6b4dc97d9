"""The first-use check: one tiny case, before code that we could not test here serves a user."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from kernel_loader._isolation import isolated
from kernel_loader.extensions.base_extension import _Extension
from kernel_loader.extensions.call import Call
from kernel_loader.extensions.contract import Contract
from kernel_loader.extensions.machine import ACCELERATOR_TYPES, this_machine
from kernel_loader.extensions.refusal import Refusal, RefusalError, refusal_from

if TYPE_CHECKING:
    from kernel_loader.extensions.case import Case

Function = Callable[..., Any]
_FIX = "report it to the extension's author, and disable it; KERNEL_LOADER_SELF_CHECK=0 skips this"
# A wrong layout, scale or mask is off by far more than two roundings in bfloat16, which each of
# these allows. Accelerators may be set to multiply float32 in less: TF32, or bfloat16 on a TPU.
_SLACK = {"bfloat16": 2.0, "float16": 2.0**4, "float32": 2.0**14}
_FULL_PRECISION_SLACK = 8.0

_outcomes: weakref.WeakKeyDictionary[_Extension, dict[Call, Refusal | None]]
_outcomes = weakref.WeakKeyDictionary()


def self_check(
    extension: _Extension,
    contract: Contract,
    function_for: Callable[[Call], Function],
    call: Call,
    may_ignore_dropout: bool = False,
) -> None:
    """Raise RefusalError if the extension is wrong on a tiny call with this one's features."""
    outcomes = _outcomes.setdefault(extension, {})
    kind = call._replace(size=None)
    if kind not in outcomes and _has_device(call) and not is_capturing(call):
        outcomes[kind] = _run(contract, function_for, call, may_ignore_dropout)
    if refusal := outcomes.get(kind):
        raise RefusalError(refusal)


def is_capturing(call: Call) -> bool:
    """Whether a device graph is being recorded. The check then waits for a later call."""
    if call.device == "cpu" or not _has_device(call):
        return False
    ask = getattr(getattr(torch, call.device, None), "is_current_stream_capturing", None)
    try:
        return ask is not None and bool(ask())
    except RuntimeError:  # this build of torch cannot capture
        return False


def _has_device(call: Call) -> bool:
    """Fake tensors may name a device that the machine lacks."""
    if call.device in ACCELERATOR_TYPES:
        return (call.device_index or 0) < this_machine().device_count(call.device)
    return call.device != "meta"


def _run(
    contract: Contract,
    function_for: Callable[[Call], Function],
    call: Call,
    may_ignore_dropout: bool,
) -> Refusal | None:
    from kernel_loader.extensions.accuracy import mismatches, with_grad
    from kernel_loader.extensions.case import cases_of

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
            if (case := _probe(contract, call)) is None:
                return None
            arguments = case.arguments(call.dtype, device)
            arguments = with_grad(arguments, case.grad if "backward" in call.features else ())
            textbook = cases_of(contract.op).textbook
            found = mismatches(public, textbook, arguments, call.dtype, slack)
            if may_ignore_dropout and not found:
                results = (public(**arguments, dropout_p=p) for p in (0.0, 0.5))
                if torch.equal(*(r[0] if isinstance(r, (tuple, list)) else r for r in results)):
                    found.append("it ignores dropout_p")
    except (MemoryError, torch.OutOfMemoryError):
        raise  # says nothing about the extension, so it must not be remembered
    except Exception as error:
        return refusal_from(error, "the self-check")
    return Refusal(f"the self-check failed: {'; '.join(found)}", _FIX, True) if found else None


def _probe(contract: Contract, call: Call) -> "Case | None":
    """The op's own probe, or else its first ordinary case with the same options."""
    from kernel_loader.extensions.case import cases_of

    cases = cases_of(contract.op)
    if hasattr(cases, "probe"):
        return cases.probe(call)  # type: ignore[no-any-return]
    for case in cases.CASES:
        if not case.extreme and call.dtype in case.dtypes:  # noqa: SIM102
            if contract.bind(**case.arguments(call.dtype))[0].options == call.options:
                return case  # type: ignore[no-any-return]
    return None
