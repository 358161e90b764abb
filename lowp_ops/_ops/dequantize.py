"""`hifloat8_dequantize`: codes and their scale to floats."""

import torch
from torch import Tensor

from lowp_ops._backends import backend_for
from lowp_ops._ops.checks import CODES, Checks
from lowp_ops._ops.library import kernel_scale, register

_check = Checks("hifloat8_dequantize")


def _outputs(
    codes: Tensor, scale: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    _check.tensor("codes", codes, CODES)
    _check.scale("scale", scale, codes)
    return codes.new_empty(codes.shape, dtype=_check.out_dtype(out_dtype, codes))


def _kernel(
    codes: Tensor, scale: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    out = _outputs(codes, scale, out_dtype)
    backend_for(codes).dequantize(codes, kernel_scale(scale, codes), out)
    return out


register(
    "hifloat8_dequantize(Tensor codes, Tensor? scale=None, ScalarType? out_dtype=None) -> Tensor",
    _outputs,
    _kernel,
)
