"""The manual's reference follows the ops' declarations. Run this module to rewrite it."""

import importlib
import inspect
import re
import textwrap

import pytest

from kernel_loader.extensions import all_extensions, builtin_ops
from kernel_loader.extensions.core.bases.builtin import BuiltinExtension, ReferenceExtension
from kernel_loader.extensions.core.bases.extension import _describe
from kernel_loader.extensions.core.requirements import AMD_ARCHS
from tests import ROOT

GENERATED = re.compile(r"(?<=<!-- generated: begin -->\n).*(?=<!-- generated: end -->)", re.S)
MOST_NAMES = 8
PARTS = {  # the families of ops under each heading
    "Attention": ("attention",),
    "Linear layers": ("linear", "quantized", "fused"),
    "Norms and activations": ("norms", "rotary", "gated", "softmax"),
    "Mixtures of experts": ("experts",),
    "Convolutions and recurrences": ("recurrent",),
    "Sampling": ("sampling",),
    "Training": ("losses", "optimizers"),
}
OPTIONS = {
    "causal": "`causal`",
    "window": "`window`",
    "bool_mask": "bool mask",
    "float_mask": "float mask",
    "dropout": "`dropout_p`",
    "softcap": "`softcap`",
    "alibi": "`alibi_slopes`",
    "sinks": "`sinks`",
    "return_lse": "`return_lse`",
    "packed": "packed sequences",
    "padded": "padded sequences",
    "gqa": "grouped heads",
    "value_dim": "`Dv` unlike `D`",
    "backward": "backward",
    "mask_grad": "gradient of the mask",
    "alibi_grad": "gradient of the slopes",
}


def table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def limits(extension):
    return (
        str(extension.priority),
        ", ".join(extension().devices or ["any"]),
        ", ".join(extension.dtypes or ["any"]),
        _describe(extension.head_dims) if extension.head_dims else "any",
        "; ".join(map(str, extension._requires)).replace(f" ({', '.join(AMD_ARCHS)})", " †"),
    )


def suffix(extension):
    return extension.name.removeprefix(extension.op)


def rows_of_alike(extensions):
    """The largest group of each kind of backend is named last, as all the others."""
    groups = {}
    for extension in extensions:
        groups.setdefault((suffix(extension), limits(extension)), []).append(extension.name)
    rows = []
    for (kind, shared), names in sorted(groups.items(), key=lambda g: (g[0][0], len(g[1]))):
        is_rest = len(names) > MOST_NAMES
        assert not is_rest or [f"Any other `{kind}`"] not in [row[:1] for row in rows]
        label = f"Any other `{kind}`" if is_rest else ", ".join(f"`{name}`" for name in names)
        rows.append([label, *shared])
    return rows


def lacked_options(extension):
    has = OPTIONS if extension.features is None else extension.features
    return ", ".join(label for feature, label in OPTIONS.items() if feature not in has)


def backends():
    ranked = sorted(all_extensions(), key=lambda e: (-e.priority, e.name))
    attention = [e for e in ranked if e.op == "flash_attention"]
    others = [e for e in ranked if e not in attention and not issubclass(e, ReferenceExtension)]
    header = ["Extension", "Priority", "Devices", "Dtypes", "Head sizes", "Needs"]
    rows = [[f"`{e.name}`", *limits(e)] for e in attention] + rows_of_alike(others)
    lacking = [[f"`{e.name}`", lacked] for e in attention if (lacked := lacked_options(e))]
    lacks = table(["Attention backend", "Options that it lacks"], lacking)
    return f"\n{table(header, rows)}\n† {', '.join(AMD_ARCHS)}.\n\n{lacks}\n"


def signature(function):
    whole = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in whole.parameters.values()]
    return str(inspect.Signature(plain)).replace("'", '"')


def section(op):
    formula = op._contract().reference
    assert formula.__doc__, f"the reference of {op.name} needs a docstring for its users"
    call = textwrap.fill(op.name + signature(formula), 96, subsequent_indent="    ")
    ranked = sorted(op._extensions, key=lambda e: (-e.priority, e.name))
    kinds = ", ".join(f"`{suffix(e)}`" for e in ranked if not issubclass(e, ReferenceExtension))
    text = inspect.getdoc(formula)
    return f"\n### `{op.name}`\n\n```text\n{call}\n```\n\n{text}\n\nBackends: {kinds}.\n"


def family(name):
    return importlib.import_module(f"kernel_loader.extensions.ops.{name}").OPS


def ops():
    parts = {title: [op for name in names for op in family(name)] for title, names in PARTS.items()}
    missing = {*builtin_ops().values()}.difference(*parts.values())
    assert not missing, f"give the families of {missing} a place in PARTS"
    index = [
        [title, ", ".join(f"[`{op.name}`](#{op.name})" for op in part)]
        for title, part in parts.items()
    ]
    texts = (f"\n## {title}\n{''.join(map(section, part))}" for title, part in parts.items())
    return f"\n{table(['Kind', 'Ops'], index)}{''.join(texts)}\n"


PAGES = {ROOT / "docs" / "ops.md": ops, ROOT / "docs" / "backends.md": backends}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_reference_follows_the_declarations(page):
    printed = GENERATED.search(page.read_text("utf-8"))[0]
    assert printed == PAGES[page](), "run: python -m tests.test_reference"


def test_any_ops_kernel_for_an_accelerator_gets_a_row(monkeypatch):
    members = {"name": "rms_norm_other", "op": "rms_norm", "devices": ("cuda",)}
    extensions = (*all_extensions(), type("Triton", (BuiltinExtension,), members))
    monkeypatch.setitem(globals(), "all_extensions", lambda: extensions)
    assert "| `rms_norm_other` |" in backends()


if __name__ == "__main__":
    for path, generate in PAGES.items():
        before, after = GENERATED.split(path.read_text("utf-8"))
        path.write_text(before + generate() + after, "utf-8")
