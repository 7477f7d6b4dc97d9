"""Made-up extensions, written as another package would write them."""

import contextlib
import os
import subprocess
import sys
import textwrap
import warnings

from kernel_loader import KernelLoader, _Extension
from tests import ROOT


def toy_class(name, function=None, **members):
    """By default its callable answers with its name. `loads` counts calls of `load`."""

    def load(self):
        type(self).loads += 1
        return function or (lambda *args, **kwargs: name)

    return type(name, (_Extension,), {"name": name, "loads": 0, "load": load, **members})


def toy(name, function=None, **members):
    """Registers an extension of the op "toy", or of the op that starts its name."""
    op = {"op": "toy"} if name.startswith("toy_") else {}
    return KernelLoader.register_extension(toy_class(name, function, **op | members))


def raising(error):
    def method(*args, **kwargs):
        raise error

    return method


@contextlib.contextmanager
def our_warnings():
    """Fills the list with our warnings, however often Python's own filter would show them."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [warning for warning in caught if "kernel-loader" in str(warning.message)]


def run_python(code, *options, path=(), cwd=None, **environment):
    """Runs the code in a new interpreter, which must succeed."""
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT, *path]))
    result = subprocess.run(
        [sys.executable, *options, "-c", textwrap.dedent(code)],
        env=os.environ | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result
