"""The signature and checks of `rotary_embedding`.

A backend gets `(x, cos, sin)`, and `interleaved=True` by keyword if it is set.
Features: interleaved, partial (R < D), batched_tables (cos is (B, S, R/2) or (1, S, R/2)),
mixed_dtypes (a table's dtype is not x's), table_grad, and those of `rowwise.checks`.
"""

from torch import Tensor

from kernel_loader.extensions.arguments import check_tensors, flag, static
from kernel_loader.extensions.contract import Bound, Contract
from kernel_loader.extensions.rowwise.checks import check_input, check_other_dtype, describe


def bind(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Bound:
    device, index, features = check_tensors(("x", "cos", "sin"), x, cos, sin)
    shape, table = check_input("x", x), cos.shape
    if len(shape) != 4:
        raise ValueError(f"x has shape {tuple(shape)}; it must be (B, S, H, D)")
    batch, length, _, dim = shape
    if sin.shape != table:
        raise ValueError(f"sin has shape {tuple(sin.shape)}, but cos has {tuple(table)}")
    batched = len(table) == 3 and (table[0] == batch or table[0] == 1)
    if not (batched or len(table) == 2) or table[-2] != length or 2 * table[-1] > dim:
        raise ValueError(
            f"cos has shape {tuple(table)}; it must be (S, R/2) or (B, S, R/2), "
            f"with B = {batch}, S = {length} and R at most D = {dim}"
        )
    for name, tensor in (("cos", cos), ("sin", sin)):
        if tensor.dtype is not x.dtype:
            check_other_dtype(name, tensor, x, features)
    if "backward" in features and (cos.requires_grad or sin.requires_grad):
        features.append("table_grad")
    if batched:
        features.append("batched_tables")
    if 2 * table[-1] < dim:
        features.append("partial")
    options = {}
    if interleaved is not False and flag("interleaved", interleaved):
        options["interleaved"] = True
        features.append("interleaved")
    return describe(x, device, index, features, options, static(dim)), (x, cos, sin), options


CONTRACT = Contract("rotary_embedding", bind)
