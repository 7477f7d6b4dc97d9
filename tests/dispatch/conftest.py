import warnings

import pytest
import torch

from kernel_loader.extensions.core.checking.case import Draw


@pytest.fixture(autouse=True)
def _quiet_and_clean(registry):
    """Any warning of ours that a test does not ask for fails it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "kernel-loader")
        yield


@pytest.fixture
def qkv():
    draw = Draw(0, torch.float32)
    return draw(2, 5, 4, 8), draw(2, 9, 4, 8), draw(2, 9, 4, 8)
