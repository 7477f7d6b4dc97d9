import os

import pytest

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # workers share cores; spinning starves them
for _variable in ("PREFER", "DISABLE", "STRICT", "SELF_CHECK", "JIT"):
    os.environ.pop(f"KERNEL_LOADER_{_variable}", None)


@pytest.fixture
def registry(monkeypatch):
    """Lets a test register extensions, and see warnings that are given once, without a trace."""
    from kernel_loader import _warn
    from kernel_loader._registry import REGISTRY

    monkeypatch.setattr(REGISTRY, "_registered", dict(REGISTRY._registered))
    monkeypatch.setattr(_warn, "_given", {})
    return REGISTRY
