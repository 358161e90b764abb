"""`_cpu_tensorwise`, a private op: a layer's two quantizes and its matmul as one call.

Loading the `cpu` backend gives it a kernel that never enters Python.
"""

from typing import Any

import torch
from torch import Tensor

from lowp_ops._backends.interface import Backend
from lowp_ops._ops import matmul, quantize
from lowp_ops._ops.library import detached, register
from lowp_ops._ops.plans import planned


def _outputs(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    x_target: float,
    weight_target: float,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    (a, a_scale), (b, b_scale) = (
        quantize.outputs(x, x_target),
        quantize.outputs(weight, weight_target),
    )
    out = matmul.outputs(a, b, a_scale, b_scale, "NT", out_dtype or x.dtype, bias)
    return out, a, a_scale, b, b_scale


def _fill(backend: Backend, *args: Any) -> None:
    out, a, a_scale, b, b_scale, x, weight, bias, x_target, weight_target, *_ = args
    quantize.fill(backend, a, a_scale, x, x_target)
    quantize.fill(backend, b, b_scale, weight, weight_target)
    matmul.fill(
        backend, out, a, b, a_scale, b_scale, "NT", None, None if bias is None else detached(bias)
    )


register(
    "_cpu_tensorwise(Tensor x, Tensor weight, Tensor? bias, float x_target, float weight_target, "
    "ScalarType? out_dtype=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _outputs,
    planned(_outputs, _fill),
)
