"""The launches of `scaled_masked_softmax` on the CPU, whose kernel takes a mask of x's shape."""

from torch import Tensor

from kernel_loader.extensions.runtime.native import NativeLibrary


class Softmax:
    def __init__(self, library: NativeLibrary) -> None:
        self._forward, self.backward = library.forward, library.backward

    def forward(
        self, x: Tensor, mask: Tensor | None, scale: float, causal: bool, out: Tensor
    ) -> None:
        if mask is not None:
            mask = mask.expand(x.shape)
            if mask.stride(-1) != 1:  # copy each distinct row once
                distinct = tuple(slice(None if stride else 1) for stride in mask.stride()[:-1])
                mask = mask[distinct].contiguous().expand(x.shape)
        self._forward(x=x, mask=mask, out=out, scale=scale, causal=causal)
