"""Warnings that are given once, and point at the user's code."""

import os
import sys
import warnings
from collections.abc import Hashable

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_given: dict[Hashable, object] = {}


def warn_once(key: Hashable, message: str) -> None:
    mine = object()
    if _given.setdefault(key, mine) is not mine:  # atomic, so racing threads warn once too
        return
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"kernel-loader: {message}", stacklevel=level)
