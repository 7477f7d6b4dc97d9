"""A stand-in for a release of transformers that lacks some names."""

import contextlib
import importlib
import pkgutil
import sys
import warnings

import pytest


@contextlib.contextmanager
def without(name, reimporting=()):
    """Removes `"module:attribute.path"`, and forgets our modules that had imported it."""
    module, _, path = name.partition(":")
    holder, _, attribute = path.rpartition(".")
    for ours in reimporting:  # so that there is one to put back
        importlib.import_module(ours)
    with pytest.MonkeyPatch.context() as changes:
        changes.delattr(pkgutil.resolve_name(f"{module}:{holder}"), attribute)
        for ours in reimporting:
            package, _, child = ours.rpartition(".")
            changes.delattr(sys.modules[package], child)
            changes.delitem(sys.modules, ours)
        yield


@contextlib.contextmanager
def told(*phrases):
    """Exactly one warning of ours for each phrase. Use it with the fixture `registry`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(one.message) for one in caught if "kernel-loader" in str(one.message)]
    assert len(messages) == len(phrases), messages
    assert all(phrase in text for phrase, text in zip(phrases, messages, strict=True)), messages
