"""The launches on quantized weights on a GPU."""

from torch import Tensor

from kernel_loader.extensions.core.indices import check_range
from kernel_loader.extensions.shared.blocks.formats import Name
from kernel_loader.extensions.shared.triton.products import launches


class _Product:
    def forward(
        self,
        x: Tensor,
        packed: Tensor,
        bias: Tensor | None,
        format: Name,
        outputs: int,
        out: Tensor,
    ) -> None:
        launches.linear(x, launches.matrix_of(x, packed, format, outputs, bias), out)

    def backward(
        self, grad_out: Tensor, packed: Tensor, format: Name, inputs: int, grad_x: Tensor
    ) -> None:
        matrix = launches.blocks_of(packed, format, grad_out.shape[-1], inputs)
        launches.input_gradient(grad_out, matrix, grad_x)


class _Rows:
    def forward(
        self, ids: Tensor, packed: Tensor, format: Name, count: int, width: int, out: Tensor
    ) -> None:
        check_range("ids", ids, count, "rows")
        matrix = launches.blocks_of(packed, format, count, width)
        launches.unpack(matrix, out.view(ids.numel(), width), ids.contiguous())


quantized_linear, quantized_embedding = _Product(), _Rows()
