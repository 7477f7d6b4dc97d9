"""Every way to install, with the real pip, checked from outside the checkout.

Each install goes into a venv of its own. It borrows torch from a base environment, whose
site-packages come last on its path.
"""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from kernel_loader.extensions import all_extensions
from kernel_loader.op_builder.isa import EXTRA_ISAS, architecture_isas
from kernel_loader.op_builder.toolchain import find_nvcc
from tests import ROOT
from tests.support.build_project import clean_environment, obey_file_modes

pytestmark = pytest.mark.slow

OTHER_PYTHON = os.environ.get("OTHER_TORCH_PYTHON")  # with another torch; see .ci/steps/packaging
UV_FOLDER = os.environ.get("UV_FOLDER")  # where pip has put uv
NATIVE = {cls.name for cls in all_extensions() if cls.support_aot}
SMALL = "moe_combine_cpu"  # quick to compile
NO_COMPILER = {"CXX": "/no/such/compiler"}

WHERE_PACKAGES_ARE = "import sysconfig; print(sysconfig.get_path('purelib'))"
RUN_SMALL = f"""
import torch
from kernel_loader import KernelLoader
combine = KernelLoader(strict=True).load("{SMALL}")
print(combine(torch.tensor([[2.0], [3.0]]), torch.tensor([[0, 1]]), torch.ones(1, 2)).item())
"""
RUN_ATTENTION = """
import sys, torch
sys.modules["ninja"] = None
from kernel_loader import KernelLoader
attention = KernelLoader(strict=True).load("flash_attention")
q = torch.randn(1, 50, 2, 32, generator=torch.Generator().manual_seed(0))
heads = q.double().transpose(1, 2)
want = (torch.softmax(heads @ heads.mT / 32**0.5, -1) @ heads).transpose(1, 2)
torch.testing.assert_close(attention(q, q, q), want.float())
print(attention.select(q, q, q), torch.__version__)
"""


def run(*command, cwd, status=0, preexec_fn=None, **settings):
    done = subprocess.run(
        command,
        cwd=cwd,
        env=clean_environment(PYTHONPATH=None, **settings),
        capture_output=True,
        text=True,
        preexec_fn=preexec_fn,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return (done.stdout + done.stderr if status else done.stdout).strip()


def copy_checkout(destination):
    skipped = shutil.ignore_patterns(
        ".*", "build", "dist", "*.egg-info", "__pycache__", "_prebuilt"
    )
    return shutil.copytree(ROOT, destination, symlinks=True, ignore=skipped)


class Venv:
    def __init__(self, root, base=sys.executable):
        self.root, self.bin = root, root / "venv" / "bin"
        root.mkdir(exist_ok=True)
        run(base, "-m", "venv", "--without-pip", "venv", cwd=root)
        self.site = Path(self.python("-c", WHERE_PACKAGES_ARE))
        borrowed = run(base, "-c", WHERE_PACKAGES_ARE, cwd=root)
        # A plain path, so that the base's own .pth files, and its editable install, stay out.
        (self.site / "zz_borrowed.pth").write_text(borrowed + "\n")

    def python(self, *words, cwd=None, **settings):
        settings = {"KERNEL_LOADER_CACHE": self.root / "cache", **settings}
        return run(self.bin / "python", *words, cwd=cwd or self.root, **settings)

    def install(self, *words, **settings):
        # With -I, pip leaves alone the copy that it sees in the base environment.
        options = ("--no-deps", "--no-compile", "--no-cache-dir", "-I")
        return self.python("-m", "pip", "install", *options, *words, **settings)

    def report(self, **settings):
        words = (self.bin / "kernel-loader", "report", "--json")
        return {e["name"]: e for e in json.loads(self.python(*words, **settings))["extensions"]}

    def prebuilt(self):
        return {name for name, found in self.report().items() if found["build"] == "aot"}


@pytest.fixture
def venv(tmp_path):
    return Venv(tmp_path / "user")


@pytest.fixture
def checkout(tmp_path):
    return copy_checkout(tmp_path / "a checkout")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The wheel with every kernel, optimised and built from an sdist. .ci/run has made it."""
    folder = Path(os.environ.get("CI_DIST") or tmp_path_factory.mktemp("dist"))
    run(ROOT / ".ci/dist", folder, cwd=ROOT, PYTHON=sys.executable)
    return next(folder.glob("*.whl"))


def test_one_wheel_holds_every_instruction_set_for_any_python(wheel):
    assert "-py3-none-" in wheel.name
    assert not wheel.name.endswith("any.whl")
    with zipfile.ZipFile(wheel) as archive:
        paths = archive.namelist()
        libraries = [path for path in paths if path.endswith(".so")]
        assert not [path for path in libraries if b"libstdc++" in archive.read(path)]

    built = {tuple(path.split("/")[2].split("-")[:2]) for path in libraries}
    usual = set(architecture_isas())
    wanted = dict.fromkeys({"probes_cpu", "runner_cpu"}, usual)
    for cls in (cls for cls in all_extensions() if cls.name in NATIVE):
        isas = usual - {"avx512_bf16"} if cls._multiplies == "bytes" else usual
        extras = {name for name in cls._extra_isas if EXTRA_ISAS[name] in usual}
        wanted[cls._library or cls.name] = isas | extras
    assert built == {(name, isa) for name, isas in wanted.items() for isa in isas}
    assert {path.split("/")[0] for path in paths if ".dist-info/" not in path} == {"kernel_loader"}


@pytest.mark.parametrize("base", ["this", "other"])
def test_the_wheel_runs_with_no_compiler_and_a_read_only_home(wheel, tmp_path, base):
    if base == "other" and not OTHER_PYTHON:
        pytest.skip("OTHER_TORCH_PYTHON is not set")
    venv = Venv(tmp_path, OTHER_PYTHON if base == "other" else sys.executable)
    venv.install(wheel)
    home = tmp_path / "home"
    home.mkdir(0o555)
    bare = {"PATH": "", "HOME": home, "XDG_CACHE_HOME": None, "KERNEL_LOADER_CACHE": None}

    served, version = venv.python("-c", RUN_ATTENTION, preexec_fn=obey_file_modes, **bare).split()

    assert served == "flash_attention_cpu"
    assert (version == torch.__version__) == (base == "this")
    assert venv.prebuilt() == NATIVE
    venv.python("-m", "kernel_loader", "verify", "--dtype", "float32", *NATIVE, **bare)
    assert not list(home.iterdir())


def test_a_plain_install_needs_no_compiler_and_compiles_on_first_use(venv, checkout):
    venv.install(".", cwd=checkout, **NO_COMPILER)
    (venv.root / "extensions.py").write_text("raise SystemExit('not ours')")

    assert venv.report()[SMALL]["build"] == "jit"
    assert venv.python("-c", RUN_SMALL) == "5.0"
    assert venv.report(PATH="")[SMALL]["build"] == "cached"


@pytest.mark.parametrize("route", ["folder", "editable", "git"])
def test_build_ext_by_each_route(venv, checkout, route):
    words = {"folder": ["."], "editable": ["-e", "."], "git": [f"git+{checkout.as_uri()}"]}
    if route == "git":
        author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
            run("git", *command, cwd=checkout)

    venv.install(*words[route], cwd=checkout, BUILD_EXT=SMALL)

    assert venv.prebuilt() == {SMALL}
    assert venv.python("-c", RUN_SMALL, PATH="") == "5.0"


@pytest.mark.skipif(not UV_FOLDER, reason="UV_FOLDER is not set")
def test_uv_builds_again_when_build_ext_changes(venv, checkout):
    options = ("--offline", "--no-deps", "--no-build-isolation", "--cache-dir", venv.root / "uv")
    install = (Path(UV_FOLDER, "bin/uv"), "pip", "install", "-p", venv.bin / "python", *options)
    # It always builds a folder that is on its command line.
    (venv.root / "needs.txt").write_text(f"kernel-loader @ {checkout.as_uri()}")
    for wanted in ("0", SMALL):
        run(*install, "-r", "needs.txt", cwd=venv.root, BUILD_EXT=wanted)
        assert any(venv.site.glob("kernel_loader/_prebuilt/*/*.so")) == (wanted == SMALL)


def test_a_failed_build_fails_the_install_with_the_compilers_words(venv, checkout):
    (checkout / "extensions/ops/experts/moe_combine.cpp").write_text("#error out of cheese\n")

    assert "out of cheese" in venv.install(".", cwd=checkout, status=1, BUILD_EXT=SMALL)
    assert not (venv.site / "kernel_loader").exists()


@pytest.mark.parametrize("ahead", [False, True], ids=["jit", "aot"])
def test_the_example_plugin(wheel, venv, checkout, ahead):
    cuda = {"FORCE_CUDA": 1} if find_nvcc() else {}
    venv.install(wheel)
    plugin = checkout / "examples/plugin"
    venv.install("--no-build-isolation", ".", cwd=plugin, BUILD_EXT=int(ahead), **cuda)
    shutil.rmtree(checkout)
    bare = {"PATH": "", "CUDA_HOME": "/no/such"} if ahead else {}

    lines = venv.python("-W", "error::RuntimeWarning", "-m", "squared_relu", **bare).splitlines()

    assert lines[:3] == [
        "float32: squared_relu_cpp",
        "float64: squared_relu_reference",
        "with a gradient: squared_relu_cpp",
    ]
    venv.python("-m", "kernel_loader", "build", "squared_relu", **cuda, **bare)
    verify = ("-m", "kernel_loader", "verify", "squared_relu", "running_peak")
    assert " 0 failed" in venv.python(*verify, **bare)
    report = venv.report(**cuda, **bare)
    for name in ["squared_relu_cpp", "squared_relu_cuda"][: 1 + len(cuda)]:
        assert report[name]["build"] == ("aot" if ahead else "cached")

    if not ahead:  # a broken plugin is in the report, and stops nothing
        (venv.site / "squared_relu/__init__.py").write_text("raise ImportError('out of cheese')")
        assert venv.python("-m", "kernel_loader", "report").count("out of cheese") == 1
        assert venv.python("-c", RUN_SMALL) == "5.0"
