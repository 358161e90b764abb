"""`linear`: three products of quantized operands, under one autograd function."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowp_ops import _saved
from lowp_ops._ops.checks import Checks
from lowp_ops._ops.matmul import bias_grad, input_grad_layout
from lowp_ops._strategy import LinearStrategy, matmul_and_add, strategy_or_default
from lowp_ops._tensor import QuantizedTensor

_check = Checks("linear")
_DEFAULT_STRATEGY = strategy_or_default("linear", None)


class _Call(NamedTuple):
    """All of a call that is not a tensor."""

    strategy: LinearStrategy
    layout: str  # of the forward product: NT for a weight [out, in], NN for [in, out]
    keep_weight: bool
    output_dtype: torch.dtype


def _quantize(
    hook: Callable[..., QuantizedTensor], tensor: Tensor, rowwise: bool, colwise: bool
) -> QuantizedTensor:
    quantized = hook(tensor, rowwise=rowwise, colwise=colwise)
    if not isinstance(quantized, QuantizedTensor):
        raise TypeError(
            "linear: a strategy's quantize hooks must return a QuantizedTensor, "
            f"got {type(quantized).__name__}"
        )
    return quantized


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, call: _Call, keep_x: bool, keep_weight: bool
) -> tuple[Tensor, QuantizedTensor, QuantizedTensor]:
    strategy, by_rows = call.strategy, call.layout == "NT"
    left = _quantize(strategy.quantize_input, x, True, keep_x)
    right = _quantize(
        strategy.quantize_weight, weight, by_rows or keep_weight, not by_rows or keep_weight
    )
    return matmul_and_add(strategy, left, right, call.layout, call.output_dtype, bias), left, right


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: _Call) -> Tensor:
        needs_dx, needs_dw = ctx.needs_input_grad[:2]
        out, left, right = _forward(x, weight, bias, call, needs_dw, needs_dx and call.keep_weight)
        kept_weight = (right if call.keep_weight else weight) if needs_dx else None
        _saved.save(ctx, None, left if needs_dw else None, kept_weight, call.layout == "NN")
        ctx.call = call
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "linear: backward with create_graph=True is not supported, since its gradients "
                "come from quantized operands and have no derivative"
            )
        strategy, layout = ctx.call.strategy, ctx.call.layout
        needs_dx, needs_dw, needs_db = ctx.needs_input_grad[:3]
        x_dtype, weight_dtype, bias_dtype = ctx.dtypes
        _, x, weight = _saved.restore(ctx)
        dx = dw = None
        with _without_autocast(grad):
            if needs_dx or needs_dw:
                dy = _quantize(strategy.quantize_grad_output, grad, needs_dx, needs_dw)
            if needs_dx:
                if isinstance(weight, Tensor):
                    if torch.compiler.is_compiling():
                        weight = torch.ops.lowp._copy_after(weight, grad)
                    by_rows = layout == "NN"
                    weight = _quantize(strategy.quantize_weight, weight, by_rows, not by_rows)
                dx_layout = input_grad_layout(layout)
                dx = strategy.matmul(dy, weight, layout=dx_layout, output_dtype=x_dtype)
            if needs_dw:
                left, right = (dy, x) if layout == "NT" else (x, dy)
                dw = strategy.matmul(left, right, layout="TN", output_dtype=weight_dtype)
            return dx, dw, bias_grad(grad, bias_dtype) if needs_db else None, None


def _autocast_is_on(tensor: Tensor) -> bool:
    device_type = tensor.device.type
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def _without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """A user's hooks compute in the types they choose, the same in forward and in backward."""
    if _autocast_is_on(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()


def apply_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strategy: LinearStrategy,
    *,
    layout: str = "NT",
    sharded: bool = False,
) -> Tensor:
    """`linear` for modules, which know how their weight is stored and whether FSDP2 shards it."""
    _check.tensor("x", x)
    _check.tensor("weight", weight, rank=2, beside=x)
    outputs, inputs = weight.shape if layout == "NT" else (weight.shape[1], weight.shape[0])
    _check.that(
        x.dim() > 0 and x.shape[-1] == inputs,
        lambda: f"x must have the weight's {inputs} input features last, got {list(x.shape)}",
    )
    _check.bias(bias, (outputs,), x)

    keep_weight = not sharded if strategy.keep_weight is None else strategy.keep_weight
    output_dtype = torch.get_autocast_dtype(x.device.type) if _autocast_is_on(x) else x.dtype
    call = _Call(strategy, layout, keep_weight, output_dtype)
    rows = x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), inputs)
    with _without_autocast(x):
        # A Function's needs_input_grad ignores no_grad, and would make forms that nothing reads.
        if torch.is_grad_enabled():
            out: Tensor = _Linear.apply(rows, weight, bias, call)
        else:
            out = _forward(rows, weight, bias, call, False, False)[0]
    return out if x.dim() == 2 else out.reshape(*x.shape[:-1], outputs)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, strategy: LinearStrategy | None = None
) -> Tensor:
    """`torch.nn.functional.linear` with all three of its products in HiF8.

    The output has x's type, or under autocast the autocast type, and each gradient has its
    tensor's type. The bias gradient comes from the unquantized output gradient.
    """
    strategy = _DEFAULT_STRATEGY if strategy is None else strategy_or_default("linear", strategy)
    return apply_linear(x, weight, bias, strategy)
