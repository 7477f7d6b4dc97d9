import json
import os
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch

from kernel_loader._cli import main
from tests import ROOT


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, registry):
    """Runs a command line in this process."""

    def run(*words):
        try:
            status = main(words)
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


@pytest.fixture
def python(tmp_path):
    """Runs Python outside the checkout, with `tmp_path` on its path for plugins."""

    def run(*words, **variables):
        path = os.pathsep.join([str(ROOT), str(tmp_path), os.environ.get("PYTHONPATH", "")])
        environment = os.environ | {"PYTHONPATH": path.rstrip(os.pathsep)} | variables
        done = subprocess.run(
            [sys.executable, *words], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return Outcome(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture
def plugin(tmp_path):
    """Installs a module as a package with an entry point, for the `python` fixture."""

    def install(name, source, version="1.0"):
        (tmp_path / f"{name}.py").write_text(source)
        info = tmp_path / f"{name}-0.dist-info"
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (info / "entry_points.txt").write_text(f"[kernel_loader.extensions]\n{name} = {name}\n")

    return install
