"""Telling whether a call was replayed."""

import contextlib
import copy

import pytest

from kernel_loader import patch
from kernel_loader._replay import replay
from kernel_loader._replay.program import Program
from kernel_loader.extensions.core.generated import MISS

CALLS_TO_LEARN = 5


@pytest.fixture(autouse=True)
def never_too_slow(monkeypatch):
    """What is recorded must not depend on how busy the machine is."""
    monkeypatch.setattr(replay, "ALLOWANCE", 1e9)
    monkeypatch.setattr(replay, "_SECONDS_FOR_A_LAYER", 1e9)


@contextlib.contextmanager
def counting_replays():
    """A list with each program that ran to its end, trials among them."""
    ran, run = [], Program.run

    def counted(self, *args):
        result = run(self, *args)
        ran.extend([self] * (result is not MISS))
        return result

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(Program, "run", counted)
        yield ran


def twins(model, prepare=patch, replay=None):
    """One that replays, and one that never does."""
    return prepare(copy.deepcopy(model), replay=replay), prepare(copy.deepcopy(model), replay=False)
