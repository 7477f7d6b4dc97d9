"""Importing timm where torchvision cannot be: its builds on PyPI need a CUDA build of torch."""

import importlib.util
import sys
from unittest import mock

import pytest
import torch

# timm imports these for its data loaders and for feature extraction. No model's code uses them.
_MODULES = "datasets models models.feature_extraction ops ops.misc transforms transforms.functional"


def import_timm():
    """The real timm. A missing torchvision has a stand-in, but only during the import."""
    if "timm" in sys.modules or importlib.util.find_spec("torchvision"):
        return pytest.importorskip("timm")
    names = ["torchvision", *(f"torchvision.{name}" for name in _MODULES.split())]
    modules = {name: mock.MagicMock(name=name) for name in names}
    modules["torchvision"].transforms = modules["torchvision.transforms"]
    modules["torchvision.transforms"].ToTensor = type("ToTensor", (), {})
    frozen = type("FrozenBatchNorm2d", (torch.nn.Module,), {})
    modules["torchvision.ops.misc"].FrozenBatchNorm2d = frozen
    sys.modules.update(modules)
    try:
        return pytest.importorskip("timm")
    finally:
        for name in names:
            del sys.modules[name]
