"""hifloat8_grouped_matmul(a, b, group_list, a_scale=None, b_scale=None, layout="NN",
    group_list_type=0, out_dtype=None, bias=None)

Computes one product for each of E groups of rows, as a mixture of experts needs.

In layouts `"NN"` and `"NT"`, each group of the rows of `a` is multiplied by its own matrix of `b`.
In layout `"TN"`, which gives the weights' gradient, the groups split the rows of both operands,
and each group gives a matrix of its own. Precision and gradients are as in
`torch.ops.lowp.hifloat8_matmul`.

Groups may be empty. Rows after the last group never reach a result, even if they or their scales
hold NaN.

Args:
    a: Codes or floats [M, K], with the rows sorted by group. In `"TN"`, codes [T, M].
    b: Codes: [E, K, N] in `"NN"`, [E, N, K] in `"NT"`, and [T, N] in `"TN"`.
    group_list: An int64 or int32 tensor [E], on the operands' device.
    a_scale: The float32 scale of `a`, or `None`. Along the rows that the groups split, its size
        must be 1 or the number of rows. An [E, 1] scale would mean E blocks of equal length, and
        not one scale for each group, so it is refused.
    b_scale: The scale of `b`, or `None`. In `"TN"` it follows the same rule.
    layout: `"NN"`, `"NT"` or `"TN"`.
    group_list_type: 0 if `group_list` holds where each group ends, with no leading zero, or 1 if
        it holds how many rows each has.
    out_dtype: A float type. The default is the type of a float `a`, and otherwise float32.
    bias: A float tensor [E, N]. It must be `None` in `"TN"`.

Returns:
    A float matrix [M, N], in which the rows after the last group are zero. In `"TN"` it is a stack
    [E, M, N], in which an empty group's matrix is zero.

Raises:
    ValueError: On the CPU, if an end falls, a count is negative, or the groups need more rows than
        there are. Other devices clamp the list instead, since reading it would make them wait.

Example:
    >>> experts = torch.ops.lowp.hifloat8_encode(torch.tensor([[[2.0]], [[10.0]]]))
    >>> rows, counts = torch.ones(4, 1), torch.tensor([2, 1])
    >>> out = torch.ops.lowp.hifloat8_grouped_matmul(rows, experts, counts, group_list_type=1)
    >>> out.flatten().tolist()
    [2.0, 2.0, 10.0, 0.0]
"""

from typing import Any

import torch
from torch import Tensor

from lowp_ops._backends.group_list import COUNTS, ENDS, group_ends
from lowp_ops._backends.interface import Backend, Operands
from lowp_ops._formats.hifloat8 import FLOAT_DTYPES
from lowp_ops._ops.checks import CODES, Checks
from lowp_ops._ops.library import kernel_scale, register
from lowp_ops._ops.matmul import input_grad_layout
from lowp_ops._ops.plans import planned
from lowp_ops._ops.row_groups import Groups

_check = Checks("hifloat8_grouped_matmul")


def _check_split_scale(check: Checks, name: str, scale: Tensor | None, data: Tensor) -> None:
    # An [E, 1] scale means one for each group elsewhere, and must not pass as E equal blocks.
    if scale is not None and scale.dim() == data.dim():
        blocks, rows = scale.shape[0], data.shape[0]
        check.that(
            (blocks == 1) | (blocks == rows),
            lambda: (
                f"{name} must have size 1 or {rows} along the rows that the groups split, got "
                f"{list(scale.shape)}; repeat a scale per group for each row of that group"
            ),
        )


def check_groups(
    group_list: Tensor, group_list_type: int, rows: int, check: Checks = _check
) -> None:
    if not group_list.is_cpu:  # reading it would wait for the device
        return
    ends = group_ends(group_list, group_list_type)
    starts = [0, *ends]
    if starts != sorted(starts):
        group = next(i for i, end in enumerate(ends) if end < starts[i])
        expected = "counts of 0 or more" if group_list_type == COUNTS else "ends that rise from 0"
        check.that(
            False,
            lambda: (
                f"group_list must hold {expected} with group_list_type={group_list_type}, "
                f"got {int(group_list[group])} at index {group}"
            ),
        )
    check.that(
        starts[-1] <= rows,
        lambda: (
            f"group_list must cover at most the {rows} rows of a, got a total of {starts[-1]} "
            f"with group_list_type={group_list_type}"
        ),
    )


def outputs(
    a: Tensor,
    b: Tensor,
    group_list: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    layout: str = "NN",
    group_list_type: int = ENDS,
    out_dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
    *,
    check: Checks = _check,
    codes: tuple[torch.dtype, ...] = CODES,
) -> Tensor:
    check.no_forward_mode()
    check.choice("layout", layout, ("NN", "NT", "TN"))
    check.choice("group_list_type", group_list_type, (ENDS, COUNTS))
    splits_k = layout == "TN"
    check.tensor("a", a, codes if splits_k else (*codes, *FLOAT_DTYPES), rank=2)
    check.tensor("b", b, codes, rank=2 if splits_k else 3, beside=a)
    check.tensor("group_list", group_list, (torch.int64, torch.int32), rank=1, beside=a)
    m, n = check.contraction(a, b, layout)
    check.matmul_scales(a, b, a_scale, b_scale)
    _check_split_scale(check, "a_scale", a_scale, a)
    groups = group_list.shape[0]
    dtype = check.out_dtype(out_dtype, a)
    if splits_k:
        _check_split_scale(check, "b_scale", b_scale, b)
        check.that(bias is None, lambda: "bias must be None in layout TN, got a tensor")
        return a.new_empty((groups, m, n), dtype=dtype)
    check.that(
        groups == b.shape[0],
        lambda: f"group_list must have one entry for each of b's {b.shape[0]} groups, got {groups}",
    )
    check.bias(bias, (groups, n), a)
    return a.new_empty((m, n), dtype=dtype)


def fill(
    backend: Backend,
    out: Tensor,
    a: Tensor,
    b: Tensor,
    group_list: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    layout: str = "NN",
    group_list_type: int = ENDS,
    out_dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
) -> None:
    operands = Operands(a, b, kernel_scale(a_scale, a), kernel_scale(b_scale, b), bias, layout)
    backend.grouped_matmul(operands, group_list, group_list_type, out)


def _check_values(a: Tensor, b: Tensor, group_list: Tensor, *rest: Any) -> None:
    check_groups(group_list, rest[3] if len(rest) > 3 else ENDS, a.shape[0])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, group_list, _, b_scale, ctx.layout, ctx.group_list_type, _, bias = inputs
    ctx.a_dtype = a.dtype if a.requires_grad else None
    ctx.bias_dtype = bias.dtype if bias is not None and bias.requires_grad else None
    ctx.save_for_backward(group_list, *((b, b_scale) if a.requires_grad else (None, None)))


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    group_list, b, b_scale = ctx.saved_tensors
    grad_a = grad_bias = None
    if ctx.a_dtype is not None:
        layout = input_grad_layout(ctx.layout)
        grad_a = torch.ops.lowp.hifloat8_grouped_matmul(
            grad, b, group_list, None, b_scale, layout, ctx.group_list_type, ctx.a_dtype
        )
    if ctx.bias_dtype is not None:
        grad_bias = Groups(group_list, ctx.group_list_type).sum(grad).to(ctx.bias_dtype)
    return grad_a, None, None, None, None, None, None, None, grad_bias


register(
    "hifloat8_grouped_matmul(Tensor a, Tensor b, Tensor group_list, Tensor? a_scale=None, "
    'Tensor? b_scale=None, str layout="NN", int group_list_type=0, ScalarType? out_dtype=None, '
    "Tensor? bias=None) -> Tensor",
    outputs,
    planned(outputs, fill, check_values=_check_values),
    setup_context=_setup_context,
    backward=_backward,
)
