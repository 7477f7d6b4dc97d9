"""The formula and sample inputs of `rms_norm`."""

from kernel_loader.extensions.call import Call
from kernel_loader.extensions.case import Case
from kernel_loader.extensions.norms.samples import norm_cases, norm_probe, textbook_rms_norm

textbook = textbook_rms_norm
CASES = norm_cases("x", "weight")


def probe(call: Call) -> Case:
    return norm_probe(call, "x")
