"""Facts about a machine. Ranking reads only these, so tests can make machines up."""

import functools
import glob
import importlib
import importlib.metadata
import importlib.util
import os
import pathlib
import shutil
import sys
import sysconfig
from typing import Any, NamedTuple

ACCELERATOR_TYPES = ("cuda", "xpu", "mps", "npu", "xla")
_GOOGLE_PCI_VENDOR = "0x1ae0"
_TPU_PCI_DEVICES = ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")


class Device(NamedTuple):
    type: str  # torch's device type; AMD GPUs are "cuda" too
    index: int  # type: ignore[assignment]  # torch's word; it hides tuple.index
    name: str
    capability: tuple[int, int] | None = None  # NVIDIA only
    arch: str | None = None  # AMD: such as "gfx942". XLA: what backs it, such as "TPU"

    @property
    def generation(self) -> str | None:
        return "sm{}{}".format(*self.capability) if self.capability else self.arch

    def __str__(self) -> str:
        known = self.generation not in (None, self.name)
        return f"{self.name} ({self.generation})" if known else self.name


class Machine:
    """This machine, probed on demand. No probe raises, builds anything or uses the network."""

    def __init__(self) -> None:
        self._errors: dict[str, str] = {}

    @property
    def accelerator_types(self) -> tuple[str, ...]:
        """Unlike `accelerators`, this starts no GPU driver, so the process may still fork."""
        return tuple(kind for kind in ACCELERATOR_TYPES if self.device_count(kind))

    @property
    def accelerators(self) -> tuple[Device, ...]:
        return tuple(device for kind in ACCELERATOR_TYPES for device in self.devices(kind))

    def devices(self, kind: str) -> tuple[Device, ...]:
        return tuple(self._device(kind, index) for index in range(self.device_count(kind)))

    def device(self, kind: str, index: int | None) -> Device | None:
        """The device that a call is on; None if this machine lacks it, as for fake tensors."""
        return self._device(kind, index or 0) if (index or 0) < self.device_count(kind) else None

    def device_count(self, kind: str) -> int:
        if kind in self._errors:  # a vendor package that failed to import must not be tried again
            return 0
        try:
            return _count(kind)
        except Exception as error:
            self._errors[kind] = f"{type(error).__name__}: {error}"
            return 0

    def probe_error(self, kind: str) -> str | None:
        """What went wrong while looking for devices of this type, if anything did."""
        self.device_count(kind)
        return self._errors.get(kind)

    @functools.cached_property
    def has_matrix_units(self) -> bool:
        """Whether torch multiplies bfloat16 on CPU units (AMX) that vector code cannot match."""
        from kernel_loader.extensions.core.torch_private import cpu_has_amx

        return cpu_has_amx()

    @functools.cached_property
    def torch_has_flash(self) -> bool:
        """Whether torch was built with its flash kernel for GPUs, as on Windows it is not."""
        import torch

        return torch.backends.cuda.is_flash_attention_available()

    @property
    def has_closed_torch(self) -> bool:
        """Whether torch exports no way into its thread pool, as older Windows builds do not."""
        if sys.platform != "win32":
            return False
        from kernel_loader.extensions.core.torch_private import c_library

        return not hasattr(c_library(), "torch_parallel_for")

    @functools.cached_property
    def cudnn_version(self) -> int | None:
        """Such as 91501 for 9.15.1; None if torch has no cuDNN that loads."""
        import torch

        try:
            version: int | None = torch.backends.cudnn.version()
        except RuntimeError:
            return None
        return version

    @property
    def lacks_for_c_modules(self) -> str | None:
        """What Triton would miss on Linux to build a Python module, looked for as it does."""
        if "CC" in os.environ:  # which may bring headers of its own
            return None
        if not (shutil.which("gcc") or shutil.which("clang")):
            return "a C compiler"
        scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
        has_header = pathlib.Path(sysconfig.get_path("include", scheme), "Python.h").exists()
        may_have = has_header or os.environ.keys() & {"CPATH", "C_INCLUDE_PATH"}
        return None if may_have else "Python's headers"

    @property
    def platform(self) -> str:
        return sys.platform

    def package_version(self, distribution: str, module: str | None = None) -> str | None:
        """None if absent. A top-level `module` that has no metadata may give "" for unknown."""
        try:
            return importlib.metadata.version(distribution) or ""
        except importlib.metadata.PackageNotFoundError:
            if module is None or not _importable(module):
                return None
            return str(getattr(sys.modules.get(module), "__version__", ""))

    def _device(self, kind: str, index: int) -> Device:
        try:
            return _describe(kind, index)
        except Exception:  # such as a GPU in a forked process; no generation will then suit
            return Device(kind, index, f"unidentified {kind} device")


@functools.cache
def this_machine() -> Machine:
    return Machine()


def _count(kind: str) -> int:
    import torch

    if kind == "xla":
        return int(_xla_hardware() is not None)
    if kind == "mps":
        return int(torch.backends.mps.is_available())
    if kind == "npu" and _importable("torch_npu"):
        importlib.import_module("torch_npu")  # adds torch.npu; torch has usually done it already
    backend = getattr(torch, kind, None)
    if backend is None or kind not in ACCELERATOR_TYPES:
        return 0
    if kind == "cuda":  # is_available() would start the driver; this asks the management library
        return int(backend.device_count())
    return int(backend.device_count()) if backend.is_available() else 0


def _describe(kind: str, index: int) -> Device:
    import torch

    if kind == "xla":
        return Device(kind, index, _xla_hardware() or "XLA", arch=_xla_hardware())
    if kind == "mps":
        return Device(kind, index, "Apple GPU")
    if kind != "cuda":
        return Device(kind, index, getattr(torch, kind).get_device_name(index))
    found: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return Device(kind, index, found.name, arch=found.gcnArchName.partition(":")[0])
    return Device(kind, index, found.name, capability=(found.major, found.minor))


def _xla_hardware() -> str | None:
    """What backs XLA tensors. Never imports torch_xla, which may ask a cloud metadata server."""
    runtime = getattr(sys.modules.get("torch_xla"), "runtime", sys.modules.get("torch_xla.runtime"))
    if runtime is not None:
        return runtime.device_type() or None
    if not _importable("torch_xla"):
        return None
    chosen = os.environ.get("PJRT_DEVICE", "").partition("_")[0]
    return chosen or ("TPU" if _has_tpu_chip() else None)


def _has_tpu_chip() -> bool:
    return any(
        (card / "vendor").read_text().strip() == _GOOGLE_PCI_VENDOR
        and (card / "device").read_text().strip() in _TPU_PCI_DEVICES
        for card in map(pathlib.Path, glob.glob("/sys/bus/pci/devices/*"))
    )


def _importable(module: str) -> bool:
    """A bare folder of that name (a namespace package) does not count."""
    if module in sys.modules:
        loaded = sys.modules[module]
        spec = getattr(loaded, "__spec__", None)
        return loaded is not None and (spec is None or not _is_namespace(spec))
    spec = importlib.util.find_spec(module)
    return spec is not None and not _is_namespace(spec)


def _is_namespace(spec: Any) -> bool:
    return spec.origin is None and spec.submodule_search_locations is not None
