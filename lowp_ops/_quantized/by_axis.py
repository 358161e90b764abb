"""Quantizing one tensor of any rank. The same elements share a scale as in optimum-quanto."""

import math

import torch
from torch import Tensor

from lowp_ops._formats import Format, QType, format_of, qhifloat8
from lowp_ops._formats.mxfp8 import block_count
from lowp_ops._ops.checks import Checks
from lowp_ops._quantized.groups import check_group_size, count_groups
from lowp_ops._quantized.tensor import QuantizedTensor

_Form = tuple[Tensor, Tensor]  # codes and their scale


def check_block_size(owner: str, qtype: Format, group_size: int | None) -> None:
    check_group_size(owner, group_size)
    if qtype.block_size and group_size not in (None, qtype.block_size):
        raise ValueError(
            f"{owner}: {qtype.name} has a scale for each {qtype.block_size} elements, so "
            f"group_size must be None or {qtype.block_size}, got {group_size}"
        )


def _check(check: Checks, x: Tensor, axis: int | None, qtype: Format, target: float | None) -> None:
    if target is not None:
        check.that(
            (target >= 1) & (target <= qtype.largest),
            lambda: f"target must lie in [1, {qtype.largest:g}], got {target}",
        )
    check.choice("axis", axis, (None, 0, -1))
    check.that(axis is None or x.dim() > 0, lambda: f"axis must be None for 0-D data, got {axis}")


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), math.prod(x.shape[-1:]))


def _holding(
    source: Tensor, qtype: Format, row: _Form | None, column: _Form | None
) -> QuantizedTensor:
    rows = {"row_data": row[0], "row_scale": row[1]} if row else {}
    columns = {"col_data": column[0], "col_scale": column[1]} if column else {}
    return QuantizedTensor(source.shape, source.dtype, qtype=qtype, **rows, **columns)


def quantize_weight(
    w: Tensor,
    *,
    axis: int | None = 0,
    group_size: int | None = None,
    target: float | None = None,
    qtype: QType | str = qhifloat8,
) -> QuantizedTensor:
    """Quantizes a tensor with scales that come from its own largest magnitudes.

    The same elements share a scale as in optimum-quanto.

    Args:
        w: A float tensor of any rank.
        axis: 0 or -1 gives each index of that axis a scale. `None` gives the whole tensor one.
        group_size: Splits the elements at each index of the axis, flattened in order, into runs of
            this length, and gives each run a scale. MXFP8 always has runs of 32.
        target: The value that a largest magnitude has after scaling. The default is the format's.
        qtype: The format, as a `QType` or its name.

    Returns:
        A `QuantizedTensor` whose codes are a matrix. It has the row form for axis 0, the column
        form for axis -1, and both for `None`.

    Raises:
        ValueError: If `group_size` comes with no axis, or does not divide an index's elements.

    Example:
        >>> quantized = lowp_ops.quantize_weight(torch.randn(4, 64), group_size=32)
        >>> quantized.row_data.dtype, quantized.row_scale.shape
        (torch.uint8, torch.Size([4, 2]))
    """
    check, qtype = Checks("quantize_weight"), format_of("quantize_weight", qtype)
    check.tensor("w", w)
    _check(check, w, axis, qtype, target)
    check_block_size("quantize_weight", qtype, group_size)
    check.that(
        axis is not None or not group_size, lambda: "group_size needs an axis of 0 or -1, got None"
    )
    matrix = w.reshape(w.shape[0], math.prod(w.shape[1:])) if axis == 0 else _rows(w)
    if axis is None and not qtype.block_size:
        shared = qtype.quantize(matrix, None, target)
        return _holding(w, qtype, shared, shared)
    if axis is not None and group_size and not qtype.block_size:
        count_groups("quantize_weight", "w", w.shape, axis, group_size)
    row = qtype.quantize(matrix, [1, group_size or -1], target) if axis != -1 else None
    column = qtype.quantize(matrix, [group_size or -1, 1], target) if axis != 0 else None
    return _holding(w, qtype, row, column)


def absmax_scale(
    x: Tensor,
    axis: int | None = None,
    *,
    target: float | None = None,
    qtype: QType | str = qhifloat8,
) -> Tensor:
    """Finds the scale that takes a tensor's largest magnitude to a target.

    Args:
        x: A float tensor of any rank.
        axis: 0 or -1 gives each index of that axis a scale. `None` gives the whole tensor one.
        target: The value that a largest magnitude has after scaling. The default is the format's.
        qtype: The format, as a `QType` or its name.

    Returns:
        A float32 tensor with the rank of `x`. For MXFP8 it has an entry for each 32 elements of the
        last dimension, or with `axis=-1` for each 32 rows.

    Example:
        >>> lowp_ops.absmax_scale(torch.tensor([[1.0, -30.0], [60.0, 2.0]]), axis=0)
        tensor([[2.],
                [4.]])
    """
    check, qtype = Checks("absmax_scale"), format_of("absmax_scale", qtype)
    check.tensor("x", x)
    _check(check, x, axis, qtype, target)
    if qtype.block_size:
        scale = qtype.quantize(_rows(x), [-1, 1] if axis == -1 else [1, -1], target)[1]
        shape = [*[1] * x.dim(), *scale.shape] if axis == -1 else [*x.shape[:-1], scale.shape[1]]
        return scale.view(shape[len(shape) - x.dim() :])
    block = [-1] * x.dim()
    if axis is not None:
        block[axis] = 1
    return qtype.quantize(x, block, target)[1]


def _in_blocks(check: Checks, x: Tensor, scale: Tensor, qtype: Format) -> QuantizedTensor:
    matrix = _rows(x)
    rows, columns = matrix.shape
    along, down = (*x.shape[:-1], block_count(columns)), (block_count(rows), columns)
    is_single, has_rank = scale.numel() == 1, scale.dim() == x.dim()
    row = column = None
    if is_single or (
        has_rank and all(size in (1, full) for size, full in zip(scale.shape, along, strict=True))
    ):
        each = scale.reshape(()) if is_single else scale
        row = qtype.quantize_under(matrix, _rows(each.expand(along)))
    if is_single or (row is None and has_rank and _rows(scale).shape in (down, (1, columns))):
        column = qtype.quantize_under(matrix, _rows(scale).expand(down))
    check.that(
        row is not None or column is not None,
        lambda: (
            f"{qtype.name} needs one scale for each {qtype.block_size} elements of x "
            f"{list(x.shape)}, such as the {list(along)} of absmax_scale, got {list(scale.shape)}"
        ),
    )
    return _holding(x, qtype, row, column)


def quantize_activation(
    x: Tensor, scale: Tensor | float, *, qtype: QType | str = qhifloat8
) -> QuantizedTensor:
    """Quantizes a tensor under a scale that you give. Values that are too large saturate.

    Args:
        x: A float tensor of any rank.
        scale: A positive number, or a float32 tensor such as `absmax_scale` returns. MXFP8 rounds
            it up to a power of two, and repeats it for each block of 32 that it covers.
        qtype: The format, as a `QType` or its name.

    Returns:
        A `QuantizedTensor` whose codes are a matrix with the last dimension of `x`. One scale gives
        both forms. A scale for each index of the last dimension gives the column form, and any
        other the row form.

    Example:
        >>> quantized = lowp_ops.quantize_activation(torch.tensor([[0.55, 3.0]]), 0.5)
        >>> quantized.dequantize().tolist()
        [[0.5625, 3.0]]
    """
    check, qtype = Checks("quantize_activation"), format_of("quantize_activation", qtype)
    check.tensor("x", x)
    if isinstance(scale, int | float):
        number = scale
        check.that(
            2.0**-149 <= number <= torch.finfo(torch.float32).max,
            lambda: f"scale must be positive and within float32's range, got {number}",
        )
        scale = x.new_full((), number, dtype=torch.float32)
    check.tensor("scale", scale, (torch.float32,), beside=x)
    if qtype.block_size:
        return _in_blocks(check, x, scale.detach(), qtype)
    check.scale("scale", scale, x)
    codes, scale = qtype.quantize_under(x, scale.detach().clone())
    codes = _rows(codes)
    if scale.numel() == 1:
        shared = codes, scale.reshape(1, 1)
        return _holding(x, qtype, shared, shared)
    if math.prod(scale.shape[:-1]) == 1:
        form, is_by_column = (codes, _rows(scale)), scale.shape[-1] == x.shape[-1]
        return _holding(x, qtype, None, form) if is_by_column else _holding(x, qtype, form, None)
    for dim, size in enumerate(x.shape[:-1]):
        scale = scale.repeat_interleave(size // max(1, scale.shape[dim]), dim)
    return _holding(x, qtype, (codes, _rows(scale)), None)
