"""Probing this machine, with torch's answers made up, and requirements on made-up machines."""

import sys
from types import SimpleNamespace

import pytest
import torch

from kernel_loader.extensions.core import machine as probes
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Device, Machine
from kernel_loader.extensions.core.requirements import Gpu, Package
from tests.support.machines import B200, H100, MI300, RADEON, T4, machine


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package with this source on the path, with no metadata."""
    monkeypatch.syspath_prepend(tmp_path)

    def install(name, source):
        (tmp_path / name).mkdir()
        if source is not None:
            (tmp_path / name / "__init__.py").write_text(source)
        monkeypatch.setitem(sys.modules, name, None)  # so that undoing it forgets any import
        del sys.modules[name]

    return install


def with_gpu(monkeypatch, properties, hip=None):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    return Machine()


def test_nvidia_and_amd_are_told_apart(monkeypatch):
    found = SimpleNamespace(name="GPU", major=9, minor=4, gcnArchName="gfx942:sramecc+:xnack-")
    nvidia = with_gpu(monkeypatch, lambda index: found).device("cuda", None)
    amd = with_gpu(monkeypatch, lambda index: found, hip="6.4").device("cuda", 0)
    assert nvidia == Device("cuda", 0, "GPU", capability=(9, 4)) and str(nvidia) == "GPU (sm94)"
    assert amd == Device("cuda", 0, "GPU", arch="gfx942")


def test_listing_types_starts_no_gpu(monkeypatch):
    asked = []
    assert "cuda" in with_gpu(monkeypatch, asked.append).accelerator_types
    assert not asked


def test_a_gpu_that_cannot_be_read_suits_nothing(monkeypatch):
    def in_a_fork(index):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    refusal = Gpu(amd=True).unmet(with_gpu(monkeypatch, in_a_fork), None)
    assert "unidentified cuda device" in refusal.reason


def test_a_broken_torch_npu_is_reported_with_its_error(install):
    install("torch_npu", "raise ImportError('libhccl.so: cannot open shared object file')")
    found = Machine()
    assert found.devices("npu") == ()
    assert found.probe_error("npu").startswith("ImportError: libhccl.so")


@pytest.mark.parametrize(
    ("chosen", "chip", "arch"), [("", False, None), ("", True, "TPU"), ("CPU", True, "CPU")]
)
def test_xla_is_found_without_importing_it(chosen, chip, arch, install, monkeypatch):
    install("torch_xla", "raise SystemExit('imported')")
    monkeypatch.setenv("PJRT_DEVICE", chosen)
    monkeypatch.setattr(probes, "_has_tpu_chip", lambda: chip)
    assert [device.arch for device in Machine().devices("xla")] == ([arch] if arch else [])


@pytest.mark.parametrize(("card", "found"), [("0x005e", True), ("0x0042", False)])
def test_googles_other_cards_are_not_tpus(card, found, tmp_path, monkeypatch):
    (tmp_path / "vendor").write_text("0x1ae0\n")
    (tmp_path / "device").write_text(f"{card}\n")
    monkeypatch.setattr(probes.glob, "glob", lambda pattern: [str(tmp_path)])
    assert probes._has_tpu_chip() is found


def test_a_source_tree_counts_as_installed_but_a_bare_folder_does_not(install):
    install("from_source", "raise SystemExit('imported')")
    install("bare_folder", None)
    assert Package("from-source", "9", module="from_source").unmet(Machine(), None) is None
    assert Machine().package_version("bare-folder", "bare_folder") is None


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        (None, "package kit is not installed"),
        ("2.0.9", "kit 2.0.9 is too old, needs 2.1 or newer"),
        ("2.1", None),
        ("2.10.0.post2+cu12", None),
        ("3.0.0b1", "kit 3.0.0b1 is too new, needs one before 3"),
    ],
)
def test_package_bounds(version, reason):
    refusal = Package("kit", "2.1", "3").unmet(machine(packages={"kit": version}), None)
    assert (refusal and str(refusal)) == (reason and f"{reason}; fix: pip install 'kit>=2.1,<3'")


def test_each_gpu_of_a_host_is_judged_by_itself():
    needs = Gpu(at_least=(8, 0), below=(10, 0), amd=("gfx942",))
    host = machine(T4, H100, B200, MI300, RADEON)
    refusals = [needs.unmet(host, Call("cuda", index, "float16")) for index in range(5)]
    assert needs.unmet(host, None) is None
    assert [refusal is None for refusal in refusals] == [False, True, False, True, False]
    assert refusals[0].reason == (
        "cuda:0 is Tesla T4 (sm75), needs an NVIDIA GPU from sm80 before sm100 "
        "or an AMD GPU (gfx942)"
    )
