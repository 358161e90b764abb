"""Which rows belong to which group. Nothing here reads a group list on the host."""

from typing import NamedTuple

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
        sums = rows.new_zeros((self.entries.shape[0] + 1, rows.shape[1]), dtype=torch.float32)
        return sums.index_add(0, self._group_of_each(rows.shape[0]), rows.float())[:-1]

    def _group_of_each(self, rows: int) -> Tensor:
        """Padding counts as one more group."""
        ends = self.entries.cumsum(0) if self.kind == COUNTS else self.entries.long().contiguous()
        return torch.searchsorted(ends, torch.arange(rows, device=ends.device), right=True)
