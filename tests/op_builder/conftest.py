import os

import pytest

from tests.support.build_project import SETTINGS, Project


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A tiny kernel with an empty cache, which this process uses too."""
    made = Project(tmp_path)
    for name in [name for name in os.environ if name.startswith(SETTINGS)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("KERNEL_LOADER_CACHE", str(made.cache))
    yield made
    made.close()


@pytest.fixture
def extension_of(project):
    """Makes an extension of the given base class from source text."""

    def make(base, text=None, file="kernel.cpp", name="tiny_own", **hooks):
        source = project.source.with_name(file)
        if text is not None:
            source.write_text(text)
        hooks = {"sources_files": [source], "include_dirs": [project.header.parent], **hooks}
        methods = {hook: lambda self, value=value: value for hook, value in hooks.items()}
        return type("Own", (base,), methods)(name)

    return make
