"""What `linear` and `grouped_linear` need, beyond the ops' rules, when given DTensors."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from lowp_ops._groups import Groups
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


def sum_by_group(rows: DTensor, groups: Groups) -> DTensor:
    """A grouped layer's bias gradient. Split columns stay split."""
    placements = [each if each.is_shard(1) else Replicate() for each in rows.placements]
    entries = groups.entries
    groups = Groups(entries.full_tensor() if isinstance(entries, DTensor) else entries, groups.kind)
    sums = groups.sum(rows.redistribute(placements=placements).to_local())
    shape = torch.Size([sums.shape[0], rows.shape[1]])
    return DTensor.from_local(sums, rows.device_mesh, placements, shape=shape, stride=(shape[1], 1))
