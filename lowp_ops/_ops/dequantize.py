"""hifloat8_dequantize(codes, scale=None, out_dtype=None)

Turns HiF8 codes back into floats.

Args:
    codes: A uint8 tensor of any rank.
    scale: A float32 tensor with an entry for each block, as in docs/format.md#scales. `None`
        means 1.
    out_dtype: A float type. The default is float32.

Returns:
    `decode(codes) * scale`, computed in float32 and then rounded to `out_dtype`.

Example:
    >>> codes = torch.tensor([0x00, 0x08, 0x09, 0x88], dtype=torch.uint8)
    >>> torch.ops.lowp.hifloat8_dequantize(codes, torch.tensor(8.0))
    tensor([ 0.,  8.,  9., -8.])
"""

import torch
from torch import Tensor

from lowp_ops._backends.interface import Backend
from lowp_ops._ops.checks import CODES, Checks
from lowp_ops._ops.library import kernel_scale, register
from lowp_ops._ops.plans import natively, planned

_check = Checks("hifloat8_dequantize")


def outputs(
    codes: Tensor, scale: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    _check.tensor("codes", codes, CODES)
    _check.scale("scale", scale, codes)
    return codes.new_empty(codes.shape, dtype=_check.out_dtype(out_dtype, codes))


def fill(
    backend: Backend,
    out: Tensor,
    codes: Tensor,
    scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> None:
    backend.dequantize(codes, kernel_scale(scale, codes), out)


register(
    "hifloat8_dequantize(Tensor codes, Tensor? scale=None, ScalarType? out_dtype=None) -> Tensor",
    outputs,
    planned(outputs, fill),
    for_cpu=natively("dequantize", outputs),
)
