"""Installs three top-level folders under the one import name `kernel_loader`."""

import os
import sys

from setuptools import find_namespace_packages, setup

sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))

from kernel_loader.extensions import all_extensions
from kernel_loader.extensions.shared.probes import Probes
from kernel_loader.extensions.shared.runner import Runner
from kernel_loader.packaging import setup_options

FOLDERS = {
    "kernel_loader": "kernel_loader",
    "kernel_loader.extensions": "extensions",
    "kernel_loader.op_builder": "op_builder",
}
SKIPPED = ["extensions", "extensions.*", "op_builder", "op_builder.*", "_prebuilt*", "*__pycache__"]
SUBPACKAGES = [
    f"{package}.{subpackage}"
    for package, folder in FOLDERS.items()
    for subpackage in find_namespace_packages(folder, SKIPPED)
]

setup(
    packages=[*FOLDERS, *SUBPACKAGES],
    package_dir=FOLDERS,
    package_data={"": ["py.typed", "*.h", "*.cpp", "*.cu", "*.cuh", "*.json"]},
    include_package_data=False,
    **setup_options([*all_extensions(), Probes, Runner]),
)
