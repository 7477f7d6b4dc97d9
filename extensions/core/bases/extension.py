"""The base class of every backend."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Machine, this_machine
from kernel_loader.extensions.core.refusal import Refusal

if TYPE_CHECKING:
    from kernel_loader.extensions.core.op import Op

_LIMIT_LABELS = {"head_dims": "head size"}


class Requirement(Protocol):
    def unmet(self, machine: Machine, call: Call | None) -> Refusal | None:
        """Why the machine falls short; given a call, why that call's device does."""


def _stored_as(name: str) -> Any:
    """ColossalAI keeps a fact under a private name, which its subclasses read and set."""

    def read(self: Any) -> Any:
        return vars(self)[name] if name in vars(self) else getattr(self, name)

    return property(read, lambda self, value: vars(self).update({name: value}))


class _Extension:
    """One backend of one op. Give its facts as class attributes or to `__init__`.

    Registering a name again replaces the earlier class. `op` defaults to the longest op name that
    starts `name`. If it names no `Op`, the arguments reach the callable unchecked. `dtypes` binds
    the first tensor, each floating one, and each that is written. `support_aot` and `support_jit`
    say whether `BUILD_EXT` and `kernel-loader build` build it.
    """

    name: str = ""
    op: str | None = None
    priority: int = 1
    support_aot: bool = False
    support_jit: bool = False
    _name, _support_aot, _support_jit = map(_stored_as, ("name", "support_aot", "support_jit"))

    # Limits on a call. None declares no limit.
    devices: Collection[str] | None = None
    dtypes: Collection[str] | None = None
    head_dims: Collection[int] | None = None
    features: Collection[str] | None = None  # once declared, any other feature is refused

    _requires: tuple[Requirement, ...] = ()
    _declaration: "Op | None" = None  # the one that lists it
    _plain_torch = False  # it calls only torch's own operators, which every tool understands
    _checks_its_inputs = False  # its launches are safe on tensors that the op would refuse
    _only_launches = False  # they follow from layouts and constants alone: see runtime/kept.py

    def __init__(
        self,
        name: str | None = None,
        support_aot: bool | None = None,
        support_jit: bool | None = None,
        priority: int | None = None,
    ) -> None:
        given = dict(name=name, support_aot=support_aot, support_jit=support_jit, priority=priority)
        vars(self).update({key: value for key, value in given.items() if value is not None})

    def is_hardware_available(self) -> bool:
        """Whether this machine has what the extension runs on."""
        if type(self).is_available is not _Extension.is_available:
            return self.is_available()
        return not any(self._machine_refusals(this_machine()))

    def assert_hardware_compatible(self) -> None:
        """Raise, with the reason, if the hardware is present but does not suit."""
        if type(self).assert_compatible is not _Extension.assert_compatible:
            self.assert_compatible()
        elif refusals := list(self._machine_refusals(this_machine())):
            raise RuntimeError(f"{self.name}: {'; '.join(map(str, refusals))}")

    def is_available(self) -> bool:
        """ColossalAI's later name for `is_hardware_available`; override either."""
        if type(self).is_available is _Extension.is_available:
            return self.is_hardware_available()
        return not any(self._machine_refusals(this_machine()))  # reached through super()

    def assert_compatible(self) -> None:
        """ColossalAI's later name for `assert_hardware_compatible`; override either."""
        if type(self).assert_compatible is _Extension.assert_compatible:
            self.assert_hardware_compatible()

    def build_aot(self) -> Any:
        """Return the build description. Called only if `support_aot`."""
        raise NotImplementedError(f"{self.name} has nothing to build ahead of time")

    def build_jit(self) -> Any:
        """Build if need be, and return the loaded library. Called only if `support_jit`."""
        raise NotImplementedError(f"{self.name} has nothing to build just in time")

    def load(self) -> Any:
        """Return the callable; or, for a declared op, an object with its launches."""
        raise NotImplementedError(f"{type(self).__name__} must define load()")

    @staticmethod
    def get_jit_extension_folder_path() -> str:
        """For ColossalAI's extensions: a folder in the cache, for builds by torch's own builder."""
        from kernel_loader.op_builder.cache import folder_for_torch_builds

        return folder_for_torch_builds()

    def _fetch(self, machine: Machine) -> None:
        """The user has asked for it by name, so it may download what it lacks."""

    def _machine_refusals(self, machine: Machine) -> Iterator[Refusal]:
        """Why it can serve nothing on this machine. Cheap: imports and builds nothing."""
        yield from self._unmet(machine, None)

    def _call_refusals(self, call: Call, machine: Machine) -> Iterator[Refusal]:
        """Why it cannot serve this call, on a machine that suits it."""
        for device in (call.device, *call.other_devices):
            if self.devices is not None and device not in self.devices:
                yield Refusal(f"device is {device}, needs {' or '.join(self.devices)}")
                return
        yield from self._unmet(machine, call)
        for dtype in (call.dtype, *call.other_dtypes):
            if self.dtypes is not None and dtype not in self.dtypes:
                yield Refusal(f"dtype is {dtype}, needs {' or '.join(self.dtypes)}")
        for attribute, values in call.limits:
            allowed = getattr(self, attribute, None)
            label = _LIMIT_LABELS.get(attribute, attribute.removesuffix("s").replace("_", " "))
            for value in dict.fromkeys(values):
                if allowed is not None and value not in allowed:
                    yield Refusal(f"{label} is {value}, needs {_describe(allowed)}")
        missing = [f for f in call.needs if self.features is not None and f not in self.features]
        if missing:
            yield Refusal(f"does not support {', '.join(missing)}")
        elif call.watcher and not self._plain_torch:
            yield Refusal(f"{call.watcher} cannot see into it")

    def _priority_for(self, call: Call, machine: Machine) -> float:
        """Lower than `priority` for a call that it supports but that another serves better."""
        return self.priority

    def _notes(self, call: Call, *args: Any, **options: Any) -> Iterator[str]:
        """What `explain` should add about how it would serve these checked arguments."""
        yield from ()

    def _build_state(self) -> str | None:
        """One of "aot", "cached" and "jit" (not built yet), or None if it needs no build."""
        return "jit" if self.support_jit else None

    def _unmet(self, machine: Machine, call: Call | None) -> Iterator[Refusal]:
        found = [refusal for need in self._requires if (refusal := need.unmet(machine, call))]
        # Installing a package is no mend where its hardware is missing, and may break torch.
        lacks_hardware = not all(refusal.fix for refusal in found)
        for refusal in found:
            caveat = refusal.fix and lacks_hardware
            yield (
                refusal._replace(fix=f"{refusal.fix}, on that hardware only") if caveat else refusal
            )


Extension = _Extension


def _describe(sizes: Collection[Any]) -> str:
    if isinstance(sizes, range):
        step = f" in steps of {sizes.step}" if sizes.step > 1 else ""
        return f"{sizes[0]} to {sizes[-1]}{step}"
    return " or ".join(map(str, sizes))
