"""`hifloat8_amax`: the largest magnitude of each block."""

import torch
from torch import Tensor

from lowp_ops._backends import backend_for
from lowp_ops._ops.checks import Checks
from lowp_ops._ops.library import detached, register

_check = Checks("hifloat8_amax")


def _outputs(
    x: Tensor, block: list[int] | None = None, *, valid_rows: Tensor | None = None
) -> Tensor:
    _check.tensor("x", x)
    _check.valid_rows(valid_rows, x)
    return x.new_empty(_check.scale_shape(x, block), dtype=torch.float32)


def _kernel(
    x: Tensor, block: list[int] | None = None, *, valid_rows: Tensor | None = None
) -> Tensor:
    out = _outputs(x, block, valid_rows=valid_rows)
    backend_for(x).amax(detached(x), valid_rows, out)
    return out


register(
    "hifloat8_amax(Tensor x, int[]? block=None, *, Tensor? valid_rows=None) -> Tensor",
    _outputs,
    _kernel,
)
