"""A package that is not a folder has no sources that a compiler could read."""

import shutil
import subprocess
import sys
from pathlib import Path

import kernel_loader
from tests.support.build_project import clean_environment

CODE = """
import kernel_loader, torch
kernel, x = kernel_loader.KernelLoader().load("rms_norm"), torch.tensor([3.0, -3.0])
print(".zip" in kernel_loader.__file__, kernel.select(x), kernel(x, eps=0.0).tolist())
"""


def test_the_references_serve_from_a_zip(tmp_path):
    package, copy = Path(kernel_loader.__file__).parent, tmp_path / "copy"
    shutil.copytree(package, copy / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    environment = clean_environment(PYTHONPATH=shutil.make_archive(copy, "zip", copy))

    done = subprocess.run(
        [sys.executable, "-c", CODE], env=environment, cwd=tmp_path, capture_output=True, text=True
    )

    assert done.stdout == "True rms_norm_reference [1.0, -1.0]\n", done.stderr
    assert "rms_norm_cpu is broken, so rms_norm_reference serves" in done.stderr
