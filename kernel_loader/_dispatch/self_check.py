"""The first-use check: small cases, before code that we could not test here serves a user.

It starts with the op's probe, or else the first case of the call's kind, a copy of the call itself,
or any case that the backend accepts. Another package's extension then gets every small sample. Ours
do not, since each could cost a compilation. The check leaves the random state alone, and torch's
tools and modes do not see it.
"""

import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from kernel_loader.extensions.core.arguments import tensors_in
from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.contract import Contract
from kernel_loader.extensions.core.isolation import isolated
from kernel_loader.extensions.core.machine import ACCELERATOR_TYPES, this_machine
from kernel_loader.extensions.core.modes import is_unobserved
from kernel_loader.extensions.core.refusal import Refusal, RefusalError
from kernel_loader.extensions.core.waiting import is_stream_capturing

Function = Callable[..., Any]
_FIX = (
    "run `kernel-loader verify {}` to see every sample that fails, tell the extension's author, "
    "and disable it; KERNEL_LOADER_SELF_CHECK=0 skips this check"
)
# A wrong layout, scale or mask is off by far more than two roundings in bfloat16, which each of
# these allows. Accelerators may be set to multiply float32 in less: TF32, or bfloat16 on a TPU.
_SLACK = {"bfloat16": 2.0, "float16": 2.0**4, "float32": 2.0**14}
_FULL_PRECISION_SLACK = 8.0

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
    """Raise RefusalError if the extension is wrong on a call like this one, or a small sample."""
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
    from kernel_loader._dispatch.check_samples import Chooser
    from kernel_loader.extensions.core.checking.accuracy import mismatches

    def public(**arguments: Any) -> Any:
        described, args, options = contract.bind(**arguments)
        return function_for(described)(*args, **options)

    def faults(arguments: dict[str, Any], is_first: bool) -> list[str]:
        samples = contract.declaration._samples()
        found = mismatches(public, samples.formula, arguments, call.dtype, slack)
        for option, value in samples.random.items() if is_first and not found else ():
            if option in call.options and option not in named_options:
                results = public(**arguments), public(**arguments | {option: value})
                if torch.equal(*(tensors_in(result)[0] for result in results)):
                    found.append(f"it ignores {option}")
        return found

    slack = _SLACK.get(call.dtype, _FULL_PRECISION_SLACK)
    if call.device == "cpu" and call.dtype == "float32":
        slack = _FULL_PRECISION_SLACK
    index = "" if call.device_index is None else f":{call.device_index}"
    device, where, found = torch.device(call.device + index), "", list[str]()
    try:
        with isolated(device):
            for sample in Chooser(extension, contract, call, device).chosen(own_arguments):
                if (is_first := not where) or _takes(function_for, sample.call):
                    where = f" (on {sample.name} in {call.dtype})"
                    if found := faults(sample.arguments, is_first):
                        break
    except (MemoryError, torch.OutOfMemoryError):
        raise  # says nothing about the extension, so it must not be remembered
    except RefusalError as error:
        return error.refusal
    except Exception as error:
        found = [f"{type(error).__name__}: {error}"]
    reason = f"the self-check failed: {'; '.join(found)}{where}"
    return Refusal(reason, _FIX.format(extension.name), True) if found else None


def _takes(function_for: Callable[[Call], Function], call: Call) -> bool:
    try:
        function_for(call)
    except RefusalError:  # such as for an option that its callable lacks
        return False
    return True
