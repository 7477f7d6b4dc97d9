"""The adapter on flash-linear-attention's own kernels, in Triton's interpreter.

`.ci/steps/gpu-backends` installs the package, and sets TRITON_INTERPRET.
"""

import pytest

from kernel_loader.extensions.core.checking.accuracy import mismatches, with_grad
from kernel_loader.extensions.ops.recurrent.samples import conv_case, delta_case, scan_case
from tests.support.conformance import samples_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
HEADS = (1, 2, 16, 32)
CASES = [
    ("causal_conv1d", conv_case("packed", [2, 5], 16, kept=4, grad=("x", "weight", "bias"))),
    ("causal_conv1d", conv_case("plain", (2, 5), 16, plain=True)),
    ("gated_delta_rule", delta_case("packed", [3, 9], HEADS, grad=("k", "g", "beta", "A_log"))),
    ("gated_delta_rule", delta_case("plain", (2, 5), HEADS, state=False, plain=True)),
    ("selective_scan", scan_case("packed", [3, 9], HEADS, grad=("x", "dt", "A", "B", "D"))),
    ("selective_scan", scan_case("plain", (2, 5), HEADS, state=False, plain=True)),
]


class Index(int):
    """A loop's variable, which the interpreter leaves a Python integer."""

    def to(self, dtype):
        return self


def indices(*bounds):
    return map(Index, range(*bounds))


@pytest.fixture
def adapter(monkeypatch):
    from triton.runtime.autotuner import Autotuner

    monkeypatch.setattr(Autotuner, "_bench", lambda *args, **options: [1.0] * 3)
    monkeypatch.setattr(Autotuner, "check_disk_cache", lambda self, key, configs, run: run())
    from kernel_loader.extensions.ops.recurrent import fla_adapter

    for module in ("chunk_h", "chunk_delta_h"):
        monkeypatch.setattr(f"fla.ops.common.{module}.range", indices, raising=False)
    return fla_adapter


@pytest.mark.parametrize(("op", "case"), CASES, ids=str)
def test_it_computes_the_op(adapter, op, case):
    arguments = with_grad(case.arguments("float16"), case.grad)
    assert not mismatches(getattr(adapter, op), samples_of(op).formula, arguments, "float16")
