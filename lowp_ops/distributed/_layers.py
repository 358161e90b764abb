"""What `linear` and `grouped_linear` need, beyond the ops' rules, for a DTensor weight."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lowp_ops.distributed._gathered import GatheredWeight
from lowp_ops.distributed._shard import WeightShard


def told_apart(weight: Tensor) -> Tensor:
    """The same weight, behind a no-op that names the class of its local part.

    The compiler's disk cache ignores that class, and would run code for floats on gathered codes.
    """
    if not (torch.compiler.is_compiling() and isinstance(weight, DTensor)):
        return weight
    if isinstance(weight._local_tensor, GatheredWeight):
        return weight.view_as(weight)
    return weight.view(weight.shape) if isinstance(weight._local_tensor, WeightShard) else weight
