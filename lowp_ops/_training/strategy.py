"""Strategies: what `linear` does to each of its three operands, and how it multiplies them."""

import abc

import torch
from torch import Tensor

from lowp_ops._formats.hifloat8 import GRADIENT_FORMAT_MAX, INPUT_WEIGHT_FORMAT_MAX
from lowp_ops._ops.checks import Checks
from lowp_ops._ops.matmul import LAYOUTS, check
from lowp_ops._ops.row_groups import Groups
from lowp_ops._quantized.moved import PRECISIONS, is_bounded, moved
from lowp_ops._quantized.products import multiply
from lowp_ops._quantized.quantizer import HiFloat8Quantizer
from lowp_ops._quantized.tensor import QuantizedTensor

_ROLES = "input", "weight", "grad_output"


class LinearStrategy(abc.ABC):
    """The abstract base of strategies, for trying a recipe or a format of your own.

    A subclass defines three hooks that quantize, and `matmul`. To change only some of them,
    subclass `HiFloat8LinearStrategy` instead. Hooks run with autocast off. See docs/strategies.md.

    Attributes:
        keep_weight: As in `HiFloat8LinearStrategy`. The default is `None`.
        precision: As in `HiFloat8LinearStrategy`. The default is `"exact"`.

    Example:
        >>> class Int8(lowp_ops.LinearStrategy):
        ...     def quantize_input(self, tensor, *, rowwise, colwise):
        ...         return lowp_ops.quantize_weight(tensor, axis=None, qtype="int8")  # both forms
        ...
        ...     quantize_weight = quantize_grad_output = quantize_input
        ...
        ...     def matmul(self, left, right, *, layout, output_dtype):
        ...         a, b = left.dequantize(output_dtype), right.dequantize(output_dtype)
        ...         return (a.T if layout[0] == "T" else a) @ (b.T if layout[1] == "T" else b)
        >>> layer = lowp_ops.nn.HiFloat8Linear(64, 32, strategy=Int8())
        >>> layer(torch.randn(8, 64)).sum().backward()
        >>> layer.weight.grad.shape
        torch.Size([32, 64])
    """

    keep_weight: bool | None = None
    precision: str = "exact"

    @abc.abstractmethod
    def quantize_input(self, tensor: Tensor, *, rowwise: bool, colwise: bool) -> QuantizedTensor:
        """Quantizes the layer's input.

        Args:
            tensor: The input, flattened to a matrix. In a grouped layer, padding rows are zero.
            rowwise: Whether the row form is needed.
            colwise: Whether the column form is needed.

        Returns:
            A `QuantizedTensor` with at least those forms.
        """

    @abc.abstractmethod
    def quantize_weight(self, tensor: Tensor, *, rowwise: bool, colwise: bool) -> QuantizedTensor:
        """Quantizes the layer's weight. With `keep_weight=False`, it runs again in backward.

        Args:
            tensor: The weight as it is stored: a matrix, or a grouped layer's whole stack.
            rowwise: Whether the row form is needed.
            colwise: Whether the column form is needed.

        Returns:
            A `QuantizedTensor` with at least those forms.
        """

    @abc.abstractmethod
    def quantize_grad_output(
        self, tensor: Tensor, *, rowwise: bool, colwise: bool
    ) -> QuantizedTensor:
        """Quantizes the gradient of the layer's output, once for both products of backward.

        Args:
            tensor: The gradient, as a matrix. In a grouped layer, padding rows are zero.
            rowwise: Whether the row form is needed.
            colwise: Whether the column form is needed.

        Returns:
            A `QuantizedTensor` with at least those forms.
        """

    @abc.abstractmethod
    def matmul(
        self,
        left: QuantizedTensor,
        right: QuantizedTensor,
        *,
        layout: str,
        output_dtype: torch.dtype,
    ) -> Tensor:
        """Multiplies two results of the other hooks. The layer adds its bias afterwards.

        Args:
            left: The left operand.
            right: The right operand.
            layout: `"NT"`, `"NN"` or `"TN"`. A T transposes that operand.
            output_dtype: The float type of the result.

        Returns:
            The product, as a float matrix.
        """

    def grouped_matmul(
        self,
        left: QuantizedTensor,
        right: QuantizedTensor,
        *,
        group_list: Tensor,
        group_list_type: int,
        layout: str,
        output_dtype: torch.dtype,
    ) -> Tensor:
        """Takes the place of `matmul` in a grouped layer.

        If you override `matmul` and not this, `grouped_linear` raises a `TypeError`, and `convert`
        skips grouped layers.

        Args:
            left: The left operand.
            right: The right operand.
            group_list: Where each group of rows ends, or how many rows it has.
            group_list_type: 0 for ends, or 1 for counts.
            layout: `"NT"`, `"NN"` or `"TN"`.
            output_dtype: The float type of the result.

        Returns:
            The products, shaped as by `torch.ops.lowp.hifloat8_grouped_matmul`.
        """
        groups = Groups(group_list, group_list_type)
        return stock_product(self, left, right, groups, layout, output_dtype, None)


class HiFloat8LinearStrategy(LinearStrategy):
    """The built-in strategy, which has a quantizer for each of a layer's three operands.

    With no arguments it is the strategy of the `"tensorwise"` recipe. It implements every hook of
    `LinearStrategy`, and a subclass may override any of them. The arguments are also attributes.

    Args:
        input_quantizer: A `HiFloat8Quantizer` for the input. The default has one scale, and a
            target of 15.
        weight_quantizer: One for the weight, with the same default.
        grad_output_quantizer: One for the output's gradient. The default has a target of 224.
        keep_weight: `True` saves the weight's codes for backward. `False` saves memory, and
            quantizes the weight again there. `None` means `True`, except under FSDP2.
        precision: `"exact"`, or `"fp8"` to multiply on a GPU's FP8 tensor cores. For that, all
            three quantizers must have scales.

    Example:
        >>> hybrid = lowp_ops.HiFloat8Quantizer(224.0, rounding="hybrid")
        >>> strategy = lowp_ops.HiFloat8LinearStrategy(grad_output_quantizer=hybrid)
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32))
        >>> lowp_ops.convert(model, lambda name, module: strategy).converted
        ['0']
    """

    def __init__(
        self,
        input_quantizer: HiFloat8Quantizer | None = None,
        weight_quantizer: HiFloat8Quantizer | None = None,
        grad_output_quantizer: HiFloat8Quantizer | None = None,
        *,
        keep_weight: bool | None = None,
        precision: str = "exact",
    ) -> None:
        self.input_quantizer = _or_default("input", input_quantizer, INPUT_WEIGHT_FORMAT_MAX)
        self.weight_quantizer = _or_default("weight", weight_quantizer, INPUT_WEIGHT_FORMAT_MAX)
        self.grad_output_quantizer = _or_default(
            "grad_output", grad_output_quantizer, GRADIENT_FORMAT_MAX
        )
        check_keep_weight("HiFloat8LinearStrategy", keep_weight)
        self.keep_weight = keep_weight
        if precision != "exact":
            check_precision("HiFloat8LinearStrategy", self, precision)
            self.precision = precision

    def __repr__(self) -> str:
        def brief(quantizer: object) -> str:
            if type(quantizer) is not HiFloat8Quantizer:
                return repr(quantizer)
            scaling = f"{quantizer.granularity} to {quantizer.fp8_max:g}"
            rounding = "" if quantizer.rounding == "nearest" else f" {quantizer.rounding}"
            return ("direct" if quantizer.granularity == "none" else scaling) + rounding

        precision = ", precision='fp8'" if self.precision == "fp8" else ""
        return (
            f"{type(self).__name__}(input: {brief(self.input_quantizer)}, "
            f"weight: {brief(self.weight_quantizer)}, "
            f"gradient: {brief(self.grad_output_quantizer)}, "
            f"keep_weight={self.keep_weight}{precision})"
        )

    def quantize_input(self, tensor: Tensor, *, rowwise: bool, colwise: bool) -> QuantizedTensor:
        return self.input_quantizer.quantize(tensor, rowwise=rowwise, colwise=colwise)

    def quantize_weight(self, tensor: Tensor, *, rowwise: bool, colwise: bool) -> QuantizedTensor:
        return self.weight_quantizer.quantize(tensor, rowwise=rowwise, colwise=colwise)

    def quantize_grad_output(
        self, tensor: Tensor, *, rowwise: bool, colwise: bool
    ) -> QuantizedTensor:
        return self.grad_output_quantizer.quantize(tensor, rowwise=rowwise, colwise=colwise)

    def matmul(
        self,
        left: QuantizedTensor,
        right: QuantizedTensor,
        *,
        layout: str,
        output_dtype: torch.dtype,
    ) -> Tensor:
        check.choice("layout", layout, LAYOUTS)
        return stock_product(self, left, right, None, layout, output_dtype, None)


def stock_product(
    strategy: LinearStrategy,
    left: QuantizedTensor,
    right: QuantizedTensor,
    groups: Groups | None,
    layout: str,
    dtype: torch.dtype,
    bias: Tensor | None,
) -> Tensor:
    if strategy.precision == "fp8":
        left, right = moved(left, layout[0] == "N"), moved(right, layout[1] == "T")
    return multiply(left, right, groups, layout, dtype, bias)


def _or_default(role: str, quantizer: HiFloat8Quantizer | None, target: float) -> HiFloat8Quantizer:
    if quantizer is None:
        return HiFloat8Quantizer(target)
    if isinstance(quantizer, type) or not hasattr(quantizer, "quantize"):
        raise TypeError(
            f"HiFloat8LinearStrategy: {role}_quantizer must be a HiFloat8Quantizer or None, "
            f"got {quantizer!r}"
        )
    return quantizer


def check_keep_weight(owner: str, keep_weight: object) -> None:
    if keep_weight is not None and not isinstance(keep_weight, bool):
        raise TypeError(f"{owner}: keep_weight must be True, False or None, got {keep_weight!r}")


def check_precision(owner: str, strategy: LinearStrategy, precision: str) -> None:
    """For a precision other than the default."""
    Checks(owner).choice("precision", precision, PRECISIONS)
    if not isinstance(strategy, HiFloat8LinearStrategy):
        raise ValueError(
            f'{owner}: precision="fp8" needs a HiFloat8LinearStrategy, got {strategy!r}'
        )
    for role in _ROLES:
        if not is_bounded(getattr(strategy, f"{role}_quantizer", None)):
            raise ValueError(
                f'{owner}: precision="fp8" needs HiF8 codes that cannot exceed their target, as '
                f'those of "tensorwise" and "rowwise", but the {role} of {strategy!r} has others'
            )


def strategy_or_default(owner: str, strategy: LinearStrategy | None) -> LinearStrategy:
    if strategy is None:
        return HiFloat8LinearStrategy()
    if not isinstance(strategy, LinearStrategy):
        raise TypeError(f"{owner}: strategy must be a LinearStrategy instance, got {strategy!r}")
    return strategy
