"""hifloat8_amax(x, block=None, *, valid_rows=None)

Finds the largest magnitude in each block of a tensor.

Args:
    x: A float tensor of any rank.
    block: Which elements form a block, as in `torch.ops.lowp.hifloat8_quantize`.
    valid_rows: A one-element integer tensor on the device of `x`. Rows of dimension 0 from that
        index on count as zeros.

Returns:
    A float32 tensor with the rank of `x`, and an entry for each block. A block that holds a NaN
    gives NaN, and an empty one gives 0.

Example:
    >>> x = torch.tensor([[1.0, -3.0], [2.0, 0.5]])
    >>> torch.ops.lowp.hifloat8_amax(x, [1, -1])
    tensor([[3.],
            [2.]])
"""

import torch
from torch import Tensor

from lowp_ops._backends.interface import Backend
from lowp_ops._ops.checks import Checks
from lowp_ops._ops.library import detached, register
from lowp_ops._ops.plans import natively, planned

_check = Checks("hifloat8_amax")


def outputs(
    x: Tensor, block: list[int] | None = None, *, valid_rows: Tensor | None = None
) -> Tensor:
    _check.tensor("x", x)
    _check.valid_rows(valid_rows, x)
    return x.new_empty(_check.scale_shape(x, block), dtype=torch.float32)


def fill(
    backend: Backend,
    out: Tensor,
    x: Tensor,
    block: list[int] | None = None,
    *,
    valid_rows: Tensor | None = None,
) -> None:
    backend.amax(detached(x), valid_rows, out)


register(
    "hifloat8_amax(Tensor x, int[]? block=None, *, Tensor? valid_rows=None) -> Tensor",
    outputs,
    planned(outputs, fill),
    for_cpu=natively("amax", outputs),
)
