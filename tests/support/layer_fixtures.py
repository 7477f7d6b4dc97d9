import pytest

from kernel_loader import record_calls


@pytest.fixture
def served(monkeypatch):
    """The names of the extensions that have run."""
    names = set()
    with record_calls() as calls:
        monkeypatch.setattr(calls, "_add", lambda name, passed_over: names.add(name))
        yield names
