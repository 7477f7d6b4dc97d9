"""Whether the `forward` of a subclass of `Linear` is the product, and would run on blocks.

The layer keeps that `forward`, so whatever it does for other inputs or settings stays right.
"""

from typing import Any

import torch
from torch.nn import Parameter

from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.nn import QuantizedLinear


def multiplies_on_blocks(layer: Any, made: Any) -> bool:
    """Tries a stand-in of the class `made`. Unpacked weights would miss the op's rounding of x."""
    if layer._modules or layer._buffers or layer._parameters.keys() - {"weight", "bias"}:
        return False
    (outputs, inputs), generator = layer.weight.shape, torch.Generator().manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    bias = None if getattr(layer, "bias", None) is None else Parameter(draw(outputs))
    plain = QuantizedLinear(QuantizedWeight.quantize(draw(outputs, inputs)), bias)
    stand_in, x = object.__new__(made), draw(2, 3, inputs)
    vars(stand_in).update(vars(layer) | vars(plain))
    vars(stand_in).pop("forward", None)
    with torch.no_grad(), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
        expected = plain.forward(x)
        try:
            for stand_in.training in (True, False):
                torch.testing.assert_close(stand_in.forward(x), expected, rtol=1e-5, atol=1e-4)
        except Exception:  # foreign code, which may refuse the sample in any way
            return False
    return True
