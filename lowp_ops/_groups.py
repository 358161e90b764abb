"""Which rows belong to which group. Nothing here reads a group list on the host."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowp_ops._backends.groups import COUNTS


class Groups(NamedTuple):
    """A group list and its type. Rows past its total are padding."""

    entries: Tensor
    kind: int

    def total(self) -> Tensor:
        return (self.entries if self.kind == COUNTS else self.entries[-1:]).sum()

    def zero_padding(self, rows: Tensor) -> Tensor:
        """Selects, since multiplying by a mask would keep NaN."""
        is_valid = torch.arange(rows.shape[0], device=rows.device) < self.total()
        return torch.where(is_valid[:, None], rows, 0)

    def spread(self, by_group: Tensor, rows: int) -> Tensor:
        """Each row's entry of `by_group`, and zeros for padding."""
        return torch.nn.functional.pad(by_group, (0, 0, 0, 1))[self._group_of_each(rows)]

    def sum(self, rows: Tensor) -> Tensor:
        """The float32 sum of each group's rows."""
        if type(rows) is not Tensor and hasattr(rows, "device_mesh"):
            return self._sum_of_dtensor(rows)
        sums = rows.new_zeros((self.entries.shape[0] + 1, rows.shape[1]), dtype=torch.float32)
        return sums.index_add(0, self._group_of_each(rows.shape[0]), rows.float())[:-1]

    def _sum_of_dtensor(self, rows: Any) -> Tensor:
        """Split columns stay split."""
        from torch.distributed.tensor import DTensor, Replicate  # slow, but loaded by now

        placements = [each if each.is_shard(1) else Replicate() for each in rows.placements]
        entries = self.entries.full_tensor() if isinstance(self.entries, DTensor) else self.entries
        sums = Groups(entries, self.kind).sum(rows.redistribute(placements=placements).to_local())
        shape, stride = torch.Size([sums.shape[0], rows.shape[1]]), (rows.shape[1], 1)
        return DTensor.from_local(sums, rows.device_mesh, placements, shape=shape, stride=stride)

    def _group_of_each(self, rows: int) -> Tensor:
        """Padding counts as one more group."""
        ends = self.entries.cumsum(0) if self.kind == COUNTS else self.entries.long().contiguous()
        return torch.searchsorted(ends, torch.arange(rows, device=ends.device), right=True)
