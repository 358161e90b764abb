"""`hifloat8_encode`: floats to codes, under a given scale."""

import torch
from torch import Tensor

from lowp_ops._backends import backend_for
from lowp_ops._ops.checks import Checks
from lowp_ops._ops.library import detached, kernel_scale, register

_check = Checks("hifloat8_encode")


def _outputs(
    x: Tensor, scale: Tensor | None = None, *, rounding: str = "nearest", saturate: bool = True
) -> Tensor:
    _check.tensor("x", x)
    _check.scale("scale", scale, x)
    _check.rounding(rounding)
    return x.new_empty(x.shape, dtype=torch.uint8)


def _kernel(
    x: Tensor, scale: Tensor | None = None, *, rounding: str = "nearest", saturate: bool = True
) -> Tensor:
    codes = _outputs(x, scale, rounding=rounding)
    backend_for(x).encode(detached(x), kernel_scale(scale, x), rounding, saturate, codes)
    return codes


register(
    'hifloat8_encode(Tensor x, Tensor? scale=None, *, str rounding="nearest", bool saturate=True) '
    "-> Tensor",
    _outputs,
    _kernel,
)
