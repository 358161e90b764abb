"""`linear` and `grouped_linear`: three products of quantized operands."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from lowp_ops._backends.group_list import COUNTS, ENDS
from lowp_ops._ops.checks import Checks
from lowp_ops._ops.matmul import input_grad_layout
from lowp_ops._ops.row_groups import Groups
from lowp_ops._quantized import widened
from lowp_ops._quantized.convolution import Convolution
from lowp_ops._quantized.tensor import QuantizedTensor
from lowp_ops._training import autocast, saved, seeded, tensorwise
from lowp_ops._training.convolving import Convolving
from lowp_ops._training.function import Gradients
from lowp_ops._training.strategy import LinearStrategy, strategy_or_default
from lowp_ops._training.strategy_calls import (
    groups_obstacle,
    multiply,
    quantize,
    read_floats,
    requantize,
)
from lowp_ops._training.transformed import project

_check = Checks("linear")
_check_grouped = Checks("grouped_linear")
DEFAULT_STRATEGY = strategy_or_default("linear", None)
DTENSOR_HOOKS: list[Callable[[Tensor], Tensor]] = []  # a weight that is a DTensor goes through each


def _widen(tensor: Tensor, rows: Tensor, row: bool, column: bool) -> widened.Forms:
    """Which forms should bring their values to a product over `rows`."""
    return widened.Forms(row, column) if widened.pays(tensor, rows.shape[0]) else widened.NEITHER


def refuse_second_derivative(owner: str) -> None:
    """Call it in backward."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"{owner}: backward with create_graph=True is not supported, since its gradients come "
            "from quantized operands and have no derivative"
        )


class _Trained(NamedTuple):
    """The three products of a layer that trains."""

    strategy: LinearStrategy
    layout: str  # of the forward product: NT for a weight [out, in], NN for [in, out]
    keep_weight: bool
    output_dtype: torch.dtype
    group_list_type: int

    def groups(self, group_list: Tensor | None) -> Groups | None:
        return None if group_list is None else Groups(group_list, self.group_list_type)

    def output(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        group_list: Tensor | None,
        keep_x: bool = False,
        keep_weight: bool = False,
    ) -> tuple[Tensor, QuantizedTensor, QuantizedTensor, Tensor | None]:
        strategy, by_rows, groups = self.strategy, self.layout == "NT", self.groups(group_list)
        widen_x = widen_weight = widened.NEITHER
        if not torch.compiler.is_compiling():  # selective checkpointing's policies name public ops
            widen_x = _widen(x, x, True, False)
            widen_weight = _widen(weight, x, by_rows, not by_rows)
        left = quantize(strategy, "input", x, True, keep_x, groups, widen_x)
        forms = by_rows or keep_weight, not by_rows or keep_weight
        if (seed := seeded.draw(strategy, weight)) is None:
            right = quantize(strategy, "weight", weight, *forms, None, widen_weight)
        else:
            right = seeded.quantize(strategy, weight, *forms, widen_weight, seed)
        out = multiply(strategy, left, right, groups, self.layout, self.output_dtype, bias)
        return out, left, right, seed

    def forward(self, ctx: Any, *tensors: Any) -> Tensor:
        x, weight, bias, group_list, _, _ = tensors
        if (
            group_list is None
            and (out := tensorwise.forward(ctx, self, x, weight, bias)) is not None
        ):
            return out
        needs_dx, needs_dw = ctx.needs_input_grad[:2]
        out, left, right, seed = self.output(
            x, weight, bias, group_list, needs_dw, needs_dx and self.keep_weight
        )
        kept_weight = (right if self.keep_weight else weight) if needs_dx else None
        saved.save(
            ctx, group_list, left if needs_dw else None, kept_weight, self.layout == "NN", seed
        )
        return out

    def backward(self, ctx: Any, grad: Tensor) -> Gradients:
        group_list, x, weight, seed = saved.restore(ctx)
        strategy, layout, groups = self.strategy, self.layout, self.groups(group_list)
        refuse_second_derivative("linear" if groups is None else "grouped_linear")
        needs_dx, needs_dw = ctx.needs_input_grad[:2]
        dx = dw = None
        if needs_dx or needs_dw:
            widen = _widen(grad, grad, needs_dx, needs_dw)
            dy = quantize(strategy, "grad_output", grad, needs_dx, needs_dw, groups, widen)
        if isinstance(weight, Tensor):
            if torch.compiler.is_compiling():
                weight = torch.ops.lowp._copy_after(weight, grad)
            forms = layout == "NN", layout == "NT"
            widen = _widen(weight, grad, *forms)
            if seed is None:
                weight = requantize(strategy, weight, *forms, widen)
            else:
                weight = seeded.quantize(strategy, weight, *forms, widen, seed)
        if isinstance(weight, QuantizedTensor):  # kept only if dx is needed
            dx = multiply(strategy, dy, weight, groups, input_grad_layout(layout), ctx.x_dtype)
        if isinstance(x, QuantizedTensor):  # likewise for dw
            left, right = (dy, x) if layout == "NT" else (x, dy)
            dw = multiply(strategy, left, right, groups, "TN", ctx.weight_dtype)
        return dx, dw, groups


def _apply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strategy: LinearStrategy,
    layout: str,
    sharded: bool,
    group_list: Tensor | None = None,
    group_list_type: int = ENDS,
) -> Tensor:
    if type(weight) is not Parameter and hasattr(weight, "device_mesh"):
        for prepare in DTENSOR_HOOKS:
            weight = prepare(weight)
    keep_weight = not sharded if strategy.keep_weight is None else strategy.keep_weight
    products = _Trained(strategy, layout, keep_weight, autocast.output_dtype(x), group_list_type)
    with autocast.disabled(x):
        # A Function's needs_input_grad ignores no_grad, and would make forms that nothing reads.
        if not torch.is_grad_enabled():
            out = (
                tensorwise.forward(None, products, x, weight, bias) if group_list is None else None
            )
            return products.output(x, weight, bias, group_list)[0] if out is None else out
        if torch.compiler.is_compiling():
            read_floats(strategy.strategy if isinstance(strategy, Convolving) else strategy)
        return project(x, weight, bias, group_list, None, None, products)


def _output_features(check: Checks, x: Tensor, weight: Tensor, layout: str) -> int:
    """Checks that x has the weight's input features."""
    rows, columns = weight.shape[-2:]
    outputs, inputs = (rows, columns) if layout == "NT" else (columns, rows)
    check.that(
        x.dim() > 0 and x.shape[-1] == inputs,
        lambda: f"x must have the weight's {inputs} input features last, got {list(x.shape)}",
    )
    return outputs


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
    outputs = _output_features(_check, x, weight, layout)
    _check.bias(bias, (outputs,), x)
    rows = x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    out = _apply(rows, weight, bias, strategy, layout, sharded)
    return out if x.dim() == 2 else out.reshape(*x.shape[:-1], outputs)


def apply_grouped_linear(
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    bias: Tensor | None,
    strategy: LinearStrategy,
    *,
    group_list_type: int = ENDS,
    layout: str = "NT",
    sharded: bool = False,
) -> Tensor:
    """The same for `grouped_linear`."""
    check_grouped(x, weight, group_list, bias, strategy, group_list_type, layout)
    return _apply(x, weight, bias, strategy, layout, sharded, group_list, group_list_type)


def check_grouped(
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    bias: Tensor | None,
    strategy: LinearStrategy,
    group_list_type: int,
    layout: str,
) -> None:
    check = _check_grouped
    check.tensor("x", x, rank=2)
    check.tensor("weight", weight, rank=3, beside=x)
    check.tensor("group_list", group_list, (torch.int64, torch.int32), rank=1, beside=x)
    check.choice("group_list_type", group_list_type, (ENDS, COUNTS))
    groups, entries = weight.shape[0], group_list.shape[0]
    check.that(
        entries == groups,
        lambda: f"group_list must have one entry for each of the {groups} groups, got {entries}",
    )
    check.bias(bias, (groups, _output_features(check, x, weight, layout)), x)
    if obstacle := groups_obstacle(strategy):
        raise TypeError(f"grouped_linear: {obstacle}")


def apply_convolution(
    pixels: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strategy: LinearStrategy,
    shape: Convolution,
    *,
    sharded: bool = False,
) -> Tensor:
    """The same for a convolution, on its matrices."""
    convolving = Convolving(strategy, shape, autocast.output_dtype(pixels))
    return _apply(pixels, weight, bias, convolving, "NT", sharded)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, strategy: LinearStrategy | None = None
) -> Tensor:
    """Computes `torch.nn.functional.linear`, and both its gradients, from HiF8 operands.

    The input, the weight and the output's gradient are each quantized as they come, with no cast
    first. The gradient of the bias comes from the output's gradient before it is quantized.

    Args:
        x: A float tensor [..., in_features]. It may not be sparse or nested.
        weight: A float matrix [out_features, in_features].
        bias: A float tensor [out_features].
        strategy: A `LinearStrategy`. The default is that of the `"tensorwise"` recipe.

    Returns:
        A tensor [..., out_features] with the type of `x`, or under autocast with autocast's type.
        Each gradient has the type of its own tensor.

    Raises:
        RuntimeError: In a backward pass with `create_graph=True`. There is no second derivative.

    Example:
        >>> weight = torch.randn(32, 64, requires_grad=True)
        >>> y = lowp_ops.linear(torch.randn(8, 64), weight)
        >>> y.sum().backward()
        >>> y.shape, weight.grad.shape
        (torch.Size([8, 32]), torch.Size([32, 64]))
    """
    strategy = DEFAULT_STRATEGY if strategy is None else strategy_or_default("linear", strategy)
    return apply_linear(x, weight, bias, strategy)


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    bias: Tensor | None = None,
    *,
    group_list_type: int = ENDS,
    strategy: LinearStrategy | None = None,
) -> Tensor:
    """Computes `linear` with one weight for each group of rows, as in a mixture of experts.

    Each group's weight has its own scales, while `x` is scaled as one matrix. An empty group's
    weight gets a gradient of zero. Rows after the last group are padding: they are zero in the
    result and in the gradient of `x`, and what they hold never matters, even if it is NaN.

    Args:
        x: A float matrix [M, in_features], with its rows sorted by group.
        weight: A float stack [E, out_features, in_features].
        group_list: An int64 or int32 tensor [E], on the same device.
        bias: A float tensor [E, out_features].
        group_list_type: 0 if `group_list` holds where each group ends, or 1 if it holds how many
            rows each has.
        strategy: A `LinearStrategy`. The default is that of the `"tensorwise"` recipe.

    Returns:
        A matrix [M, out_features], with the type that `linear` would give.

    Raises:
        TypeError: If the strategy overrides `matmul`, but not `grouped_matmul`.

    Example:
        >>> x, weight = torch.randn(8, 64), torch.randn(3, 32, 64)
        >>> y = lowp_ops.grouped_linear(x, weight, torch.tensor([5, 5, 7]))
        >>> y.shape, y[7].any()  # the last row is padding
        (torch.Size([8, 32]), tensor(False))
    """
    if strategy is None:
        strategy = DEFAULT_STRATEGY
    strategy = strategy_or_default("grouped_linear", strategy)
    return apply_grouped_linear(
        x, weight, group_list, bias, strategy, group_list_type=group_list_type
    )
