"""Registers `torch.ops.lowp.*`, one file an op."""

import torch

from lowp_ops._ops import (
    adamw,
    amax,
    coded_matmul,
    compressed,
    dequantize,
    encode,
    frozen_linear,
    gaps,
    group_sum,
    grouped_matmul,
    matmul,
    moved,
    quantize,
    recompute,
    tensorwise_linear,
    widened,
)

__all__ = [
    "adamw",
    "amax",
    "coded_matmul",
    "compressed",
    "dequantize",
    "encode",
    "frozen_linear",
    "gaps",
    "group_sum",
    "grouped_matmul",
    "matmul",
    "moved",
    "quantize",
    "recompute",
    "tensorwise_linear",
    "widened",
]

# A public op's docstring is that of its file, so that `help` can show it.
for _module in (amax, quantize, encode, dequantize, matmul, grouped_matmul):
    _op = getattr(torch.ops.lowp, f"hifloat8_{_module.__name__.rpartition('.')[2]}")
    _op.__doc__ = _module.__doc__
