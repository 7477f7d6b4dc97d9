import warnings

import pytest


@pytest.fixture(autouse=True)
def _quiet_and_clean(registry):
    """Any warning of ours that a test does not ask for fails it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "kernel-loader")
        yield
