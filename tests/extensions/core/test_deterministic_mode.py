"""Deterministic mode steers routing, but is no option to declare and no class of timings."""

from kernel_loader import _Extension
from kernel_loader._dispatch.tuning.evidence import Entrant, Measurement, Tuning
from kernel_loader.extensions.core.call import Call
from tests.support.machines import H100, machine

CALL = Call("cuda", 0, "float16", ("backward", "deterministic"), size="long")


def test_an_outside_extension_need_not_declare_it():
    class Outside(_Extension):
        features = ("backward",)

    assert not list(Outside()._call_refusals(CALL, machine(H100)))


def test_timings_from_outside_the_mode_hold_in_it():
    entrants = (Entrant("slow", 2.0), Entrant("fast", 1.0))
    timed = Measurement("op", f"cuda {H100}", "float16", "long", ("backward",), "sample", entrants)
    evidence = Tuning([timed]).evidence("op", CALL, machine(H100))
    assert evidence.order(["slow", "fast"]) == ["fast", "slow"]
