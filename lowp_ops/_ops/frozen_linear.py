"""`_frozen_linear` and `_cpu_frozen`, private ops: a frozen layer's forward as one call.

With few tokens, the host's share of two public ops is more than the work.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from lowp_ops import _backends
from lowp_ops._compat import in_forward_mode
from lowp_ops._formats.hifloat8 import INPUT_WEIGHT_FORMAT_MAX
from lowp_ops._ops import encode, grouped_matmul, matmul, moved, quantize
from lowp_ops._ops.library import detached, register
from lowp_ops._ops.plans import planned
from lowp_ops._ops.product import product
from lowp_ops._ops.row_groups import Groups

MODES = (None, "row", "tensor", "static")  # as in csrc/cpu/linear.cpp

_lowp = torch.ops.lowp


def as_rows(x: Tensor, group_list: Tensor | None) -> Tensor:
    if x.dim() == 2 or group_list is not None:
        return x
    if x.dim() == 0:
        raise ValueError("a frozen linear layer needs an input with features, got a 0-D one")
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def quantized_input(
    rows: Tensor, input_scale: Tensor | None, activations: str | None, groups: Groups | None
) -> tuple[Tensor, Tensor | None]:
    if activations == "row":
        rows, input_scale = _lowp.hifloat8_quantize.default(rows, block=[1, -1])
    elif activations == "tensor":
        valid_rows = None if groups is None else groups.total()
        rows, input_scale = _lowp.hifloat8_quantize.default(rows, valid_rows=valid_rows)
    elif activations == "static":
        rows = _lowp.hifloat8_encode.default(rows, input_scale)
    return rows, input_scale


def composed(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    activations: str | None,
    dtype: torch.dtype | None = None,
    group_list: Tensor | None = None,
    kind: int = 0,
) -> Tensor:
    """The same from public ops."""
    groups = None if group_list is None else Groups(group_list, kind)
    a, input_scale = quantized_input(as_rows(x, group_list), input_scale, activations, groups)
    if codes.dtype == moved.E4M3 and input_scale is not None:
        a, input_scale = moved.move(a, input_scale, INPUT_WEIGHT_FORMAT_MAX)
    out = product(a, input_scale, codes, scale, "NT", dtype or x.dtype, bias, groups)
    return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[1])


def frozen_linear(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    activations: str | None,
    dtype: torch.dtype | None,
    group_list: Tensor | None,
    kind: int,
) -> Tensor:
    """Without a gradient. A `dtype` of None means that of x. Codes in e4m3 are moved HiF8."""
    op: Callable[..., Tensor] = composed
    if _backends.may_fuse(x) and (type(codes) is Tensor or issubclass(type(codes), Parameter)):
        if _backends.is_tritons(x):
            op = _op
        elif (
            _backends.is_cpus(x)
            and group_list is None
            and codes.dtype == torch.uint8
            and not in_forward_mode()
        ):
            mode = MODES.index(activations)
            try:
                return cpu_frozen(x, codes, scale, input_scale, bias, mode, dtype)
            except (RuntimeError, ValueError):
                pass  # the public ops say better what is wrong
    return op(x, codes, scale, input_scale, bias, activations, dtype, group_list, kind)


def _outputs(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    activations: str | None,
    dtype: torch.dtype | None = None,
    group_list: Tensor | None = None,
    kind: int = 0,
) -> Tensor:
    """With the errors of the public ops."""
    a = as_rows(x, group_list)
    if activations in ("row", "tensor"):
        a, input_scale = quantize.outputs(a)
    elif activations == "static":
        a = encode.outputs(a, input_scale)
    dtype = dtype or x.dtype
    if codes.dtype == moved.E4M3:
        codes = codes.view(torch.uint8)
    if group_list is None:
        out = matmul.outputs(a, codes, input_scale, scale, "NT", dtype, bias)
    else:
        out = grouped_matmul.outputs(
            a, codes, group_list, input_scale, scale, "NT", kind, dtype, bias
        )
    return out.new_empty((*x.shape[:-1], out.shape[1]))


def _fill(
    backend: Any,
    out: Tensor,
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    activations: str | None,
    *rest: Any,
) -> None:
    """For a graph that was compiled for another backend."""
    bias = None if bias is None else detached(bias)
    out.copy_(composed(detached(x), codes, scale, input_scale, bias, activations, *rest))


def _with_named_mode(args: tuple[Any, ...]) -> list[Any]:
    return [*args[:5], MODES[args[5]], *args[6:]]


def _cpu_outputs(*args: Any) -> Tensor:
    return _outputs(*_with_named_mode(args))


def _cpu_fill(backend: Any, out: Tensor, *args: Any) -> None:
    _fill(backend, out, *_with_named_mode(args))


def _on_triton(planner: Any, *args: Any) -> None:
    planner.frozen_linear(*args)


def _check_groups(x: Tensor, *args: Any) -> None:
    if len(args) > 6 and args[6] is not None:
        grouped_matmul.check_groups(args[6], args[7] if len(args) > 7 else 0, x.shape[0])


register(
    "_frozen_linear(Tensor x, Tensor codes, Tensor scale, Tensor? input_scale, Tensor? bias, "
    "str? activations, ScalarType? out_dtype=None, Tensor? group_list=None, int group_list_type=0) "
    "-> Tensor",
    _outputs,
    planned(_outputs, _fill, on_triton=_on_triton, check_values=_check_groups),
)
# Loading the `cpu` backend gives this one a kernel that never enters Python.
register(
    "_cpu_frozen(Tensor x, Tensor codes, Tensor scale, Tensor? input_scale, Tensor? bias, "
    "int activations, ScalarType? out_dtype=None) -> Tensor",
    _cpu_outputs,
    planned(_cpu_outputs, _cpu_fill),
)
_op = _lowp._frozen_linear.default
cpu_frozen: Callable[..., Tensor] = _lowp._cpu_frozen.default
