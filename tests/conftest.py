import os

import pytest

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # workers share cores; spinning starves them
os.environ["KERNEL_LOADER_TUNING"] = "0"  # a developer's own timings must not change the suite
for _variable in ("PREFER", "DISABLE", "STRICT", "SELF_CHECK", "JIT"):
    os.environ.pop(f"KERNEL_LOADER_{_variable}", None)


@pytest.fixture
def registry(monkeypatch):
    """Lets a test register extensions, and see warnings that are given once, without a trace."""
    from kernel_loader._dispatch import warn
    from kernel_loader._dispatch.registry import REGISTRY

    monkeypatch.setattr(REGISTRY, "_registered", dict(REGISTRY._registered))
    monkeypatch.setattr(REGISTRY, "_registered_ops", dict(REGISTRY._registered_ops))
    monkeypatch.setattr(warn, "_given", {})
    return REGISTRY


def pytest_addoption(parser):
    parser.addoption(
        "--target", help="run our CPU kernels as tests/extensions/shared/csrc/targets.py describes"
    )


@pytest.fixture(scope="session", autouse=True)
def runner(request, tmp_path_factory):
    """With --target, the process in which our CPU kernels run; otherwise None."""
    name = request.config.getoption("--target")
    if name is None:
        yield None
        return
    from tests.extensions.shared.csrc.remote import session_on

    with session_on(name, tmp_path_factory.mktemp("runner")) as remote:
        yield remote
