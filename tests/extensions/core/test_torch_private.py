"""torch's private names stay in one module, and the one that native kernels rely on is probed."""

import ast
from pathlib import Path

import pytest
import torch

from kernel_loader import KernelLoader
from kernel_loader.extensions.core import torch_private
from kernel_loader.extensions.runtime import native

ROOT = Path(__file__).resolve().parents[3]
OF_TENSORS, OF_MODULES = set(dir(torch.Tensor)), set(dir(torch.nn.Module))
IN_TEXT = ("torch._C", "._cdata", "._current_level")  # as generated code would have them


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def may_stay(name):
    """An operator of aten, or a part of every module."""
    return name != "_version" and (name in OF_MODULES or hasattr(torch.ops.aten, name))


def private_uses(source):
    nodes = list(ast.walk(ast.parse(source)))
    from_torch = set()
    for node in nodes:
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            path = ".".join(filter(None, [getattr(node, "module", None), alias.name])).split(".")
            if path[0] == "torch":
                from_torch.add(alias.asname or alias.name.partition(".")[0])
                yield from filter(is_private, path)
    for node in nodes:
        match node:
            case (
                ast.Attribute(value=owner, attr=name)
                | ast.Call(func=ast.Name("getattr"), args=[owner, ast.Constant(str(name)), *_])
            ) if is_private(name) and not may_stay(name):
                root, *path = ast.unparse(owner).split(".")
                if root in from_torch:
                    if path[:1] != ["ops"]:
                        yield name
                elif name in OF_TENSORS and root not in ("self", "cls"):
                    yield name
            case ast.Constant(str(text)):
                yield from (name for name in IN_TEXT if name in text)


def test_only_one_module_uses_them():
    files = [*(ROOT / "extensions").rglob("*.py"), *(ROOT / "op_builder").rglob("*.py")]
    files += (ROOT / "kernel_loader").rglob("*.py")
    found = {path.resolve(): {*private_uses(path.read_text())} for path in files}
    assert found.pop(ROOT / "extensions/core/torch_private.py")
    assert {str(path): names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch._C._is_tracing()",
        "from torch.utils._pytree import tree_map",
        "from torch.autograd import forward_ad as ad; ad._current_level",
        "import torch; getattr(torch.cpu, '_is_avx2_supported')",
        "x._version",
        "f'{x}._cdata'",
    ],
)
def test_the_search_finds_each_kind_of_use(source):
    assert any(private_uses(source))


@pytest.mark.parametrize("handle", ["ndim", "_renamed"], ids=["another value", "gone"])
def test_native_kernels_step_aside_if_a_tensors_handle_changes(registry, monkeypatch, handle):
    assert torch_private.has_known_handles()
    monkeypatch.setattr(torch_private, "HANDLE", handle)
    monkeypatch.setattr(native, "_host", native._host.__wrapped__)
    x = torch.randn(2, 8)

    with pytest.warns(UserWarning, match="has tensors that our kernels cannot read"):
        norm = KernelLoader().load("rms_norm")

    assert norm.select(x) == "rms_norm_reference"
    torch.testing.assert_close(norm(x), torch.nn.functional.rms_norm(x, (8,), eps=1e-6))
