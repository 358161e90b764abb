"""hifloat8_quantize(x, target=15.0, block=None, *, rounding="nearest", valid_rows=None, seed=None)

Finds a scale for each block of a tensor, and rounds the tensor to HiF8 codes under it.

The scale is `max(amax * (1 / target), 2^-126)`, computed in float32. Where amax is 0, NaN or Inf,
the scale is 1. The codes are those of `torch.ops.lowp.hifloat8_encode` under that scale.

Args:
    x: A float tensor of any rank.
    target: The value that a block's largest magnitude has after scaling, from 1 to 32768. Use 15
        for inputs and weights, and 224 for gradients.
    block: How many elements share a scale along each dimension, where -1 means all of them. So
        `[1, -1]` gives each row of a matrix a scale. Each size must divide its dimension. `None`
        gives the whole tensor one scale.
    rounding: `"nearest"`, `"hybrid"` or `"stochastic"`. See docs/format.md#rounding.
    valid_rows: A one-element integer tensor on the device of `x`, which is clamped to [0, rows].
        Rows of dimension 0 from that index on count as zeros, so padding cannot spoil a scale.
    seed: A one-element int64 tensor on the device of `x`, for stochastic rounding only. Without
        one, a seed is drawn from torch's generator.

Returns:
    The uint8 codes, in the shape of `x`, and a float32 scale with an entry for each block.

Example:
    >>> x = torch.tensor([[15.0, 1.0], [30.0, -4.2]])
    >>> codes, scale = torch.ops.lowp.hifloat8_quantize(x, block=[1, -1])
    >>> codes.dtype, scale.shape
    (torch.uint8, torch.Size([2, 1]))
    >>> torch.ops.lowp.hifloat8_dequantize(codes, scale)
    tensor([[15.,  1.],
            [30., -4.]])
"""

import torch
from torch import Tensor

from lowp_ops._backends.interface import Backend
from lowp_ops._ops import seeds
from lowp_ops._ops.checks import Checks
from lowp_ops._ops.library import detached, register
from lowp_ops._ops.plans import natively, planned

_check = Checks("hifloat8_quantize")


def outputs(
    x: Tensor,
    target: float = 15.0,
    block: list[int] | None = None,
    rounding: str = "nearest",
    valid_rows: Tensor | None = None,
    seed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    _check.tensor("x", x)
    _check.target("target", target)
    _check.seeded_rounding(rounding, seed, x)
    _check.valid_rows(valid_rows, x)
    scale = x.new_empty(_check.scale_shape(x, block), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=torch.uint8), scale


def fill(
    backend: Backend,
    codes: Tensor,
    scale: Tensor,
    x: Tensor,
    target: float = 15.0,
    block: list[int] | None = None,
    rounding: str = "nearest",
    valid_rows: Tensor | None = None,
    seed: Tensor | None = None,
) -> None:
    if seed is None and rounding == "stochastic":
        seed = seeds.drawn_by(backend, x)
    backend.quantize(detached(x), target, rounding, valid_rows, codes, scale, seed)


register(
    "hifloat8_quantize(Tensor x, float target=15.0, int[]? block=None, *, "
    'str rounding="nearest", Tensor? valid_rows=None, Tensor? seed=None) '
    "-> (Tensor codes, Tensor scale)",
    outputs,
    planned(outputs, fill),
    for_cpu=natively("quantize", outputs),
)
seeds.draw_in_graphs("hifloat8_quantize")
