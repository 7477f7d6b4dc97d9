"""Installs three top-level folders under the one import name `kernel_loader`."""

from setuptools import find_namespace_packages, setup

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
)
