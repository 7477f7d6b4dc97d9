"""Made-up machines: `machine(H100, T4, packages={"flash-attn": "2.8.3"})`."""

from kernel_loader.extensions.core.machine import Device, Machine
from kernel_loader.op_builder import isa

V100 = Device("cuda", 0, "Tesla V100", capability=(7, 0))
T4 = Device("cuda", 0, "Tesla T4", capability=(7, 5))
A100 = Device("cuda", 0, "NVIDIA A100", capability=(8, 0))
RTX4090 = Device("cuda", 0, "NVIDIA GeForce RTX 4090", capability=(8, 9))
H100 = Device("cuda", 0, "NVIDIA H100", capability=(9, 0))
B200 = Device("cuda", 0, "NVIDIA B200", capability=(10, 0))
RTX5090 = Device("cuda", 0, "NVIDIA GeForce RTX 5090", capability=(12, 0))
MI300 = Device("cuda", 0, "AMD Instinct MI300X", arch="gfx942")
RADEON = Device("cuda", 0, "AMD Radeon RX 7900 XTX", arch="gfx1100")
OLD_RADEON = Device("cuda", 0, "AMD Radeon RX 6800", arch="gfx1030")
ARC = Device("xpu", 0, "Intel Arc B580")
APPLE = Device("mps", 0, "Apple GPU")
ASCEND = Device("npu", 0, "Ascend910B2")
TPU = Device("xla", 0, "TPU", arch="TPU")
XLA_ON_CPU = Device("xla", 0, "CPU", arch="CPU")


class MadeUpMachine(Machine):
    """Devices of one type are numbered in the order given. `errors` are by device type."""

    lacks_for_c_modules = None

    def __init__(
        self, *devices, packages=(), errors=(), platform="linux", matrix_units=False, cudnn=92600
    ):
        super().__init__()
        self.cudnn_version = cudnn
        self._devices = devices
        self._packages = {_normal(name): version for name, version in dict(packages).items()}
        self._errors = dict(errors)
        self._platform = platform
        self.has_matrix_units = matrix_units
        self.torch_has_flash = platform != "win32"

    @property
    def platform(self):
        return self._platform

    def device_count(self, kind):
        return sum(device.type == kind for device in self._devices)

    def package_version(self, distribution, module=None):
        return self._packages.get(_normal(distribution))

    def _device(self, kind, index):
        return [device for device in self._devices if device.type == kind][index]._replace(
            index=index
        )


machine = MadeUpMachine


def _normal(distribution):
    return distribution.lower().replace("_", "-")


def pretend_cpu(monkeypatch, vendor, supported, extras, cap=""):
    """For the choice of builds. They must not be run."""
    monkeypatch.setattr(isa, "cpu_vendor", lambda: vendor)
    monkeypatch.setattr(isa, "supported_isas", lambda: supported)
    monkeypatch.setattr(isa, "cpu_has", extras.__contains__)
    monkeypatch.setenv("KERNEL_LOADER_ISA", cap)
