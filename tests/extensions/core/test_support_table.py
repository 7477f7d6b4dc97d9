"""The manual's support tables follow the declared limits. Run this module to rewrite them."""

import re

from kernel_loader.extensions import all_extensions
from kernel_loader.extensions.core.bases.builtin import BuiltinExtension, ReferenceExtension
from kernel_loader.extensions.core.bases.extension import _describe
from kernel_loader.extensions.core.requirements import AMD_ARCHS
from tests import ROOT

PAGE = ROOT / "docs" / "backends.md"
GENERATED = re.compile(r"(?<=<!-- generated: begin -->\n).*(?=<!-- generated: end -->)", re.S)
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


def rows_of_alike(extensions):
    names = {}
    for extension in extensions:
        names.setdefault(limits(extension), []).append(f"`{extension.name}`")
    return [[", ".join(alike), *shared] for shared, alike in names.items()]


def is_for_accelerators(extension):
    return not issubclass(extension, ReferenceExtension) and extension().devices != ("cpu",)


def tables():
    ranked = sorted(all_extensions(), key=lambda e: (-e.priority, e.name))
    attention = [e for e in ranked if e.op == "flash_attention"]
    others = [e for e in ranked if e not in attention and is_for_accelerators(e)]
    header = ["Extension", "Priority", "Devices", "Dtypes", "Head sizes", "Needs"]
    backends = [f"`{e.name.removeprefix('flash_attention')}`" for e in attention]
    options = [
        [label, *("yes" if e.features is None or feature in e.features else "" for e in attention)]
        for feature, label in OPTIONS.items()
    ]
    first = table(header, rows_of_alike(attention) + rows_of_alike(others))
    return f"\n{first}\n† {', '.join(AMD_ARCHS)}.\n\n{table(['Attention', *backends], options)}\n"


def test_the_manual_has_the_declared_limits():
    printed = GENERATED.search(PAGE.read_text("utf-8"))[0]
    assert printed == tables(), "run: python -m tests.extensions.core.test_support_table"


def test_any_ops_kernel_for_an_accelerator_gets_a_row(monkeypatch):
    members = {"name": "rms_norm_other", "op": "rms_norm", "devices": ("cuda",)}
    extensions = (*all_extensions(), type("Triton", (BuiltinExtension,), members))
    monkeypatch.setitem(globals(), "all_extensions", lambda: extensions)
    assert "| `rms_norm_other` |" in tables()


if __name__ == "__main__":
    PAGE.write_text(GENERATED.sub(lambda _: tables(), PAGE.read_text("utf-8")), "utf-8")
