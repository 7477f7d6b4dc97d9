"""Quantized weights on a CPU, packed as on a GPU."""

from unittest import mock

from kernel_loader.extensions.shared.blocks import planes


def in_planes():
    """For the weights that are made or moved inside. Our C++ kernels cannot read them."""
    return mock.patch.object(planes, "uses_planes", lambda device: device.type == "cpu")
