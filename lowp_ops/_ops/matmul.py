"""hifloat8_matmul(a, b, a_scale=None, b_scale=None, layout="NN", out_dtype=None, bias=None)

Multiplies a matrix of HiF8 codes or of floats by a matrix of HiF8 codes.

Products are summed in float32, the scales and the bias are applied in float32, and the result is
rounded once. docs/ops.md#matmul bounds the error. It is differentiable in a float `a` and in
`bias`.

Args:
    a: The left matrix, [M, K] after any transpose. It holds uint8 codes, or floats, which keep
        their full precision.
    b: The right matrix of uint8 codes, [K, N] after any transpose.
    a_scale: The float32 scale of `a` as it is stored, with blocks of any size. `None` means 1. It
        must be `None` if `a` holds floats.
    b_scale: The same for `b`.
    layout: `"NN"`, `"NT"`, `"TN"` or `"TT"`. A T transposes that operand, so `"NT"` is `a @ b.T`.
    out_dtype: A float type. The default is the type of a float `a`, and otherwise float32.
    bias: A float tensor [N], which is added to each row.

Returns:
    A float matrix [M, N]. If K is 0, it holds the bias, or zeros.

Example:
    >>> weight = torch.tensor([[1.0, 2.0], [3.0, 15.0]])
    >>> codes, scale = torch.ops.lowp.hifloat8_quantize(weight)
    >>> torch.ops.lowp.hifloat8_matmul(torch.ones(1, 2), codes, None, scale, "NT")
    tensor([[ 3., 18.]])
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from lowp_ops._backends.interface import Backend, Operands
from lowp_ops._formats.hifloat8 import FLOAT_DTYPES
from lowp_ops._ops.checks import CODES, Checks
from lowp_ops._ops.library import kernel_scale, register
from lowp_ops._ops.plans import natively, planned
from lowp_ops._ops.transforms import Dims

LAYOUTS = ("NN", "NT", "TN", "TT")
_PIECE_ELEMENTS = 1 << 18

check = Checks("hifloat8_matmul")


def input_grad_layout(layout: str) -> str:
    """The layout that multiplies the result's gradient by `b` transposed."""
    return "NN" if layout[1] == "T" else "NT"


def bias_grad(grad: Tensor, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(grad.dtype, dtype)
    if wide != grad.dtype and grad.is_cpu and type(grad) is Tensor and not is_compiling():
        # On the CPU a widening sum first copies its whole input, so feed it a piece at a time.
        pieces = grad.split(max(16, _PIECE_ELEMENTS // max(1, grad.shape[1])))
        grad = torch.stack([piece.sum(0, dtype=wide) for piece in pieces])
    return grad.sum(0, dtype=wide).to(dtype)


def outputs(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    layout: str = "NN",
    out_dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
    *,
    check: Checks = check,
    codes: tuple[torch.dtype, ...] = CODES,
) -> Tensor:
    check.no_forward_mode()
    check.choice("layout", layout, LAYOUTS)
    check.tensor("a", a, (*codes, *FLOAT_DTYPES), rank=2)
    check.tensor("b", b, codes, rank=2, beside=a)
    m, n = check.contraction(a, b, layout)
    check.matmul_scales(a, b, a_scale, b_scale)
    check.bias(bias, (n,), a)
    return a.new_empty((m, n), dtype=check.out_dtype(out_dtype, a))


def fill(
    backend: Backend,
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    layout: str = "NN",
    out_dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
) -> None:
    operands = Operands(a, b, kernel_scale(a_scale, a), kernel_scale(b_scale, b), bias, layout)
    backend.matmul(operands, out)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, _, b_scale, ctx.layout, _, bias = inputs
    ctx.a_dtype = a.dtype if a.requires_grad else None
    ctx.bias_dtype = bias.dtype if bias is not None and bias.requires_grad else None
    if a.requires_grad:
        ctx.save_for_backward(b, b_scale)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_a = None
    if ctx.a_dtype is not None:
        b, b_scale = ctx.saved_tensors
        layout = input_grad_layout(ctx.layout)
        grad_a = torch.ops.lowp.hifloat8_matmul(grad, b, None, b_scale, layout, ctx.a_dtype)
        grad_a = grad_a.t() if ctx.layout[0] == "T" else grad_a
    grad_bias = None if ctx.bias_dtype is None else bias_grad(grad, ctx.bias_dtype)
    return grad_a, None, None, None, None, None, grad_bias


def whole_batch(
    multiply: Callable[..., Tensor],
    dims: Dims,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    layout: str,
    *rest: Any,
) -> Tensor | None:
    """Samples that differ only in `a` and its scale are more rows of one product."""
    a_dim, b_dim, scale_dim, *others = dims
    if any(each is not None for each in (b_dim, *others)) or layout[:1] != "N":
        return None
    if a_dim is None or a.dim() != 3:
        return None
    a = a.movedim(a_dim, 0)
    if a_scale is not None:
        if scale_dim is None or a_scale.dim() != 3 or a.shape[1] == 0:
            return None
        a_scale = a_scale.movedim(scale_dim, 0).flatten(0, 1)
    rows = multiply(a.flatten(0, 1), b, a_scale, b_scale, layout, *rest)
    out: Tensor = rows.unflatten(0, a.shape[:2])
    return out


def _whole_batch(*args: Any) -> Tensor | None:
    return whole_batch(torch.ops.lowp.hifloat8_matmul, *args)


register(
    "hifloat8_matmul(Tensor a, Tensor b, Tensor? a_scale=None, Tensor? b_scale=None, "
    'str layout="NN", ScalarType? out_dtype=None, Tensor? bias=None) -> Tensor',
    outputs,
    planned(outputs, fill),
    for_cpu=natively("matmul", outputs),
    setup_context=_setup_context,
    backward=_backward,
    whole_batch=_whole_batch,
)
