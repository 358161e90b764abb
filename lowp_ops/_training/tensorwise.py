"""The default recipe's forward on the CPU, as one native call.

On a small layer, the way through the hooks and three public ops takes three times as long.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import has_torch_function_unary

from lowp_ops._backends import is_cpus, may_fuse
from lowp_ops._compat import in_forward_mode
from lowp_ops._formats import qhifloat8
from lowp_ops._quantized.quantizer import HiFloat8Quantizer
from lowp_ops._quantized.tensor import QuantizedTensor
from lowp_ops._training.saved import Description
from lowp_ops._training.strategy import HiFloat8LinearStrategy, LinearStrategy
from lowp_ops._training.strategy_calls import is_stock

_op: Callable[..., tuple[Tensor, ...]] = torch.ops.lowp._cpu_tensorwise.default
_ABSENT = None, None


def _is_plain(quantizer: object) -> bool:
    return (
        type(quantizer) is HiFloat8Quantizer
        and quantizer.granularity == "tensor"
        and quantizer.rounding == "nearest"
    )


def _serves(strategy: LinearStrategy, x: Tensor, weight: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and is_cpus(x)
        and type(strategy) is HiFloat8LinearStrategy
        and type(weight) in (Parameter, Tensor)
        and strategy.precision == "exact"
        and _is_plain(strategy.input_quantizer)
        and _is_plain(strategy.weight_quantizer)
        and is_stock(strategy, "quantize_input")
        and is_stock(strategy, "quantize_weight")
        and is_stock(strategy, "matmul")
        and may_fuse(x)
        and not has_torch_function_unary(x)  # a TorchFunctionMode knows only the public ops
        and not in_forward_mode()
    )


def forward(
    ctx: Any, products: Any, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor | None:
    """None for a call that must take the general way. With a `ctx`, it saves what that would."""
    strategy, layout, keep_weight, dtype, _ = products
    if layout != "NT" or not _serves(strategy, x, weight):
        return None
    for_x, for_weight = strategy.input_quantizer, strategy.weight_quantizer
    try:
        out, *buffers = _op(x, weight, bias, for_x.fp8_max, for_weight.fp8_max, dtype)
    except (RuntimeError, ValueError):
        return None  # the public ops say better what is wrong
    if ctx is None:
        return out
    needs_dx, needs_dw = ctx.needs_input_grad[:2]
    is_kept = needs_dx and keep_weight
    ctx.input_description = _describe(x, for_x) if needs_dw else None
    ctx.weight_description = _describe(weight, for_weight) if is_kept else None
    ctx.save_for_backward(
        None,
        *_ABSENT,
        *(buffers[:2] if needs_dw else _ABSENT),
        weight if needs_dx and not is_kept else None,
        None,
        *(buffers[2:] if is_kept else _ABSENT),
    )
    return out


def _describe(tensor: Tensor, quantizer: HiFloat8Quantizer) -> Description:
    return Description(QuantizedTensor, tensor.shape, tensor.dtype, quantizer, qhifloat8)
