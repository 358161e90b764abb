"""hifloat8_encode(x, scale=None, *, rounding="nearest", saturate=True, seed=None)

Divides a tensor by a scale that you give, and rounds it to HiF8 codes.

NaN and Inf always keep their meaning, so that `GradScaler` sees an overflow.

Args:
    x: A float tensor of any rank.
    scale: A float32 tensor with an entry for each block, as in docs/format.md#scales. `None`
        means 1.
    rounding: `"nearest"`, `"hybrid"` or `"stochastic"`. See docs/format.md#rounding.
    saturate: Whether a finite value that is too large becomes ±32768. Otherwise it becomes ±Inf.
    seed: A one-element int64 tensor on the device of `x`, for stochastic rounding only. Without
        one, a seed is drawn from torch's generator.

Returns:
    The uint8 codes, in the shape of `x`.

Example:
    >>> x = torch.tensor([1.1, 100.0, 1e6])
    >>> codes = torch.ops.lowp.hifloat8_encode(x)
    >>> torch.ops.lowp.hifloat8_dequantize(codes).tolist()
    [1.125, 96.0, 32768.0]
"""

import torch
from torch import Tensor

from lowp_ops._backends.interface import Backend
from lowp_ops._ops import seeds
from lowp_ops._ops.checks import Checks
from lowp_ops._ops.library import detached, kernel_scale, register
from lowp_ops._ops.plans import natively, planned

_check = Checks("hifloat8_encode")


def outputs(
    x: Tensor,
    scale: Tensor | None = None,
    *,
    rounding: str = "nearest",
    saturate: bool = True,
    seed: Tensor | None = None,
) -> Tensor:
    _check.tensor("x", x)
    _check.scale("scale", scale, x)
    _check.seeded_rounding(rounding, seed, x)
    return x.new_empty(x.shape, dtype=torch.uint8)


def fill(
    backend: Backend,
    codes: Tensor,
    x: Tensor,
    scale: Tensor | None = None,
    *,
    rounding: str = "nearest",
    saturate: bool = True,
    seed: Tensor | None = None,
) -> None:
    if seed is None and rounding == "stochastic":
        seed = seeds.drawn_by(backend, x)
    backend.encode(detached(x), kernel_scale(scale, x), rounding, saturate, codes, seed)


register(
    'hifloat8_encode(Tensor x, Tensor? scale=None, *, str rounding="nearest", bool saturate=True, '
    "Tensor? seed=None) -> Tensor",
    outputs,
    planned(outputs, fill),
    for_cpu=natively("encode", outputs),
)
seeds.draw_in_graphs("hifloat8_encode")
