"""The first-use check: one tiny case, before code that we could not test here serves a user."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from kernel_loader.extensions.base_extension import _Extension
from kernel_loader.extensions.call import Call
from kernel_loader.extensions.contract import Contract
from kernel_loader.extensions.refusal import Refusal, RefusalError, refusal_from

# A wrong layout, scale or mask is off by far more; another kernel's rounding is not.
_SLACK = 8.0
_FIX = "report it to the extension's author, and disable it; KERNEL_LOADER_SELF_CHECK=0 skips this"

_outcomes: weakref.WeakKeyDictionary[_Extension, dict[Call, Refusal | None]]
_outcomes = weakref.WeakKeyDictionary()


def self_check(
    extension: _Extension, contract: Contract, function: Callable[..., Any], call: Call
) -> None:
    """Raise RefusalError if `function` is wrong on a tiny call with this one's features."""
    outcomes = _outcomes.setdefault(extension, {})
    kind = call._replace(size=None)
    if call.device != "meta" and kind not in outcomes:
        outcomes[kind] = _run(contract, function, call)
    if refusal := outcomes.get(kind):
        raise RefusalError(refusal)


def _run(contract: Contract, function: Callable[..., Any], call: Call) -> Refusal | None:
    from kernel_loader.extensions.accuracy import mismatches, with_grad
    from kernel_loader.extensions.autocast import without_autocast
    from kernel_loader.extensions.case import cases_of

    def public(**arguments: Any) -> Any:
        _, args, options = contract.bind(**arguments)
        return function(*args, **options)

    cases = cases_of(contract.op)
    case = cases.probe(call)
    try:
        with torch.inference_mode(False), torch.enable_grad(), without_autocast(call.device):
            arguments = case.arguments(call.dtype, torch.device(call.device, call.device_index))
            arguments = with_grad(arguments, case.grad if "backward" in call.features else ())
            found = mismatches(public, cases.textbook, arguments, call.dtype, _SLACK)
    except Exception as error:
        return refusal_from(error, "the self-check")
    return Refusal(f"the self-check failed: {'; '.join(found)}", _FIX, True) if found else None
