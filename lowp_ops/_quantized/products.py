"""Multiplying two `QuantizedTensor`s."""

import torch
from torch import Tensor

from lowp_ops._formats import Format, qhifloat8
from lowp_ops._formats.mxfp8 import cut_short
from lowp_ops._ops.checks import Checks
from lowp_ops._ops.matmul import LAYOUTS
from lowp_ops._ops.product import product
from lowp_ops._ops.row_groups import Groups
from lowp_ops._quantized.float8 import in_whole_blocks
from lowp_ops._quantized.tensor import QuantizedTensor
from lowp_ops._quantized.widened import values_of

_check = Checks("hifloat8_matmul")


def _form_of(
    name: str, tensor: QuantizedTensor, row: bool, layout: str
) -> tuple[Tensor, Tensor | None]:
    if not isinstance(tensor, QuantizedTensor):
        raise TypeError(
            f"hifloat8_matmul: {name} must be a QuantizedTensor, got {type(tensor).__name__}; "
            "torch.ops.lowp.hifloat8_matmul takes plain tensors"
        )
    data, scale = (
        (tensor.row_data, tensor.row_scale) if row else (tensor.col_data, tensor.col_scale)
    )
    if data is None:
        form, flag = ("row", "rowwise") if row else ("column", "colwise")
        raise ValueError(
            f"hifloat8_matmul: layout {layout} needs the {form} form of {name}, which is missing; "
            f"quantize it with {flag}=True"
        )
    return data, scale


def _in_equal_blocks(
    data: Tensor, scale: Tensor | None, qtype: Format, sums_tokens: bool, groups: Groups | None
) -> tuple[Tensor, Tensor | None]:
    """An operand whose last block may be short, as the matmuls take it."""
    if scale is None or qtype.block_size is None:
        return data, scale
    if not sums_tokens:
        return data, qtype.product_scale(scale, data.shape)
    if groups is not None:  # they cut through blocks, so each row needs scales of its own
        return data, cut_short(scale.repeat_interleave(qtype.block_size, 0), 0, data.shape[0])
    # Odd counts of tokens are common, and would otherwise mean a scale for each element.
    return in_whole_blocks(data.view(torch.uint8).mT, -1).mT.view(data.dtype), scale


def multiply(
    left: QuantizedTensor,
    right: QuantizedTensor,
    groups: Groups | None,
    layout: str,
    dtype: torch.dtype | None,
    bias: Tensor | None,
) -> Tensor:
    """The stock product of a layer."""
    a_rows, b_rows = layout[0] == "N", layout[1] == "T"
    a, a_scale = _form_of("left", left, a_rows, layout)
    b, b_scale = _form_of("right", right, b_rows, layout)
    if left.qtype.block_size or right.qtype.block_size:
        sums_tokens = layout == "TN" and left.qtype is right.qtype
        a, a_scale = _in_equal_blocks(a, a_scale, left.qtype, sums_tokens, groups)
        b, b_scale = _in_equal_blocks(b, b_scale, right.qtype, sums_tokens, groups)
    a_values, b_values = values_of(left, a_rows), values_of(right, b_rows)
    dtype = dtype or left.dtype
    if (a_values is None and b_values is None) or type(a) is not type(b):
        return product(a, a_scale, b, b_scale, layout, dtype, bias, groups)
    out: Tensor = torch.ops.lowp._matmul_widened.default(
        a, b, a_values, b_values, a_scale, b_scale, layout, dtype, bias, *(groups or (None, 0))
    )
    return out


def hifloat8_matmul(
    left: QuantizedTensor,
    right: QuantizedTensor,
    *,
    layout: str,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Multiplies two quantized matrices.

    This is `torch.ops.lowp.hifloat8_matmul` for operands that carry their own scales. It takes an
    operand's row form if the product sums along its last dimension, and otherwise its column form.

    Args:
        left: A `QuantizedTensor` in HiF8.
        right: Another.
        layout: `"NN"`, `"NT"`, `"TN"` or `"TT"`. A T transposes that operand.
        output_dtype: A float type. The default is `left.dtype`.

    Returns:
        The product, as a float matrix.

    Raises:
        ValueError: If an operand lacks the form that the layout needs.
        TypeError: If an operand has another format.

    Example:
        >>> x = lowp_ops.quantize_weight(torch.randn(8, 64))
        >>> w = lowp_ops.quantize_weight(torch.randn(32, 64))
        >>> lowp_ops.hifloat8_matmul(x, w, layout="NT").shape
        torch.Size([8, 32])
    """
    _check.choice("layout", layout, LAYOUTS)
    for name, operand in (("left", left), ("right", right)):
        if isinstance(operand, QuantizedTensor) and operand.qtype is not qhifloat8:
            raise TypeError(
                f"hifloat8_matmul: {name} must hold HiF8 codes, got {operand.qtype.name}"
            )
    return multiply(left, right, None, layout, output_dtype, None)
