"""Kernels of Hugging Face's `kernels`, from folders and from a cache that the test writes."""

import json
import uuid

import pytest
import torch
from torch.testing import assert_close

from kernel_loader import HubExtension, KernelLoader, NoKernelError

kernels = pytest.importorskip("kernels")

NAME, REPOSITORY, COMMIT = "silu_and_mul_hub", "someone/gates", "ab" * 20
RIGHT, WRONG = "gate * gate.sigmoid() * up", "gate * up.sigmoid() * up"
GATE, UP = torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(0))


def write_repository(folder, formula=RIGHT, variant="torch-cpu", **more):
    (build := folder / "build" / variant).mkdir(parents=True)
    (build / "__init__.py").write_text(f"def swiglu(gate, up):\n    return {formula}\n")
    facts = {"name": "gates", "id": f"_gates_{uuid.uuid4().hex}", "version": 1, "license": "MIT"}
    facts |= {"python-depends": [], "backend": {"type": "cpu"}, **more}
    (build / "metadata.json").write_text(json.dumps(facts))
    return folder


def register(**members):
    members = dict(name=NAME, priority=100, dtypes=("float32",), features=()) | members
    members["adapt"] = lambda self, module: module.swiglu
    KernelLoader.register_extension(type("Hub", (HubExtension,), members))


@pytest.fixture(autouse=True)
def downloads(tmp_path, monkeypatch):
    """What was asked of a stand-in for the Hub, which fills the real library's cache."""
    asked = []
    monkeypatch.setenv("KERNELS_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def get_kernel(repository, *, revision, trust_remote_code):
        asked.append((repository, revision, trust_remote_code))
        if repository != REPOSITORY:
            raise FileNotFoundError("there is no such repository")
        snapshot = tmp_path / "kernels--someone--gates" / "snapshots" / revision
        return kernels.get_local_kernel(write_repository(snapshot))

    monkeypatch.setattr(kernels, "get_kernel", get_kernel)
    return asked


def serving(**settings):
    kernel = KernelLoader(**settings).load("silu_and_mul")
    want = GATE.double() * GATE.double().sigmoid() * UP.double()
    assert_close(kernel(GATE, UP), want.float())
    return kernel.select(GATE, UP)


def test_a_folder_is_a_ranked_backend(tmp_path, downloads):
    register(repository=write_repository(tmp_path / "local"))
    assert serving() == NAME and not downloads
    assert KernelLoader().load("silu_and_mul").select(GATE.double(), UP.double()) != NAME


@pytest.mark.parametrize(
    ("written", "reason"),
    [({"formula": WRONG}, "self-check failed"), ({"variant": "torch-cuda"}, "build variant")],
)
def test_a_wrong_or_unfit_repository_gives_way(tmp_path, written, reason):
    register(repository=write_repository(tmp_path / "local", **written))
    with pytest.warns(match=reason):
        assert serving() != NAME


@pytest.mark.parametrize(
    "ask", [lambda: KernelLoader().load(NAME), lambda: serving(prefer=NAME)], ids=["load", "prefer"]
)
def test_it_is_downloaded_only_when_asked_for_by_name(downloads, ask):
    register(repository=REPOSITORY, revision=COMMIT)
    assert NAME not in (serving(), serving(prefer="*_hub"), serving(prefer=NAME, disable=NAME))
    report = " ".join(KernelLoader().report().split())
    assert f"no build of {REPOSITORY}" in report and f"KERNEL_LOADER_PREFER={NAME}" in report
    assert not downloads
    ask()
    register(repository=REPOSITORY, revision=COMMIT)  # as in the next process
    assert serving() == serving(prefer=NAME) == NAME
    assert downloads == [(REPOSITORY, COMMIT, False)]


def test_a_folder_that_needs_other_repositories_waits_to_be_asked(tmp_path):
    needs = {"kernel-depends": [{"repo-id": "someone/else", "version": 1}]}
    register(repository=write_repository(tmp_path / "local", **needs))
    assert "needs other repositories" in KernelLoader().load("silu_and_mul").explain(GATE, UP)


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"repository": "someone/else", "revision": "main"}, "no such repository"),
        ({"repository": REPOSITORY}, "must set repository and revision"),
    ],
)
def test_what_cannot_be_fetched_is_named(members, reason):
    register(**members)
    with pytest.raises(NoKernelError, match=reason):
        KernelLoader().load(NAME)
