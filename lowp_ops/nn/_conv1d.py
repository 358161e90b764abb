"""transformers' `Conv1D` in HiF8. Import this only once transformers is in use."""

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from lowp_ops._functional import apply_linear
from lowp_ops._models import is_sharded
from lowp_ops._strategy import LinearStrategy


class HiFloat8Conv1D(Conv1D):
    """Made by `convert`. The weight stays [in, out], and is never transposed."""

    strategy: LinearStrategy

    def forward(self, x: Tensor) -> Tensor:
        return apply_linear(
            x, self.weight, self.bias, self.strategy, layout="NN", sharded=is_sharded(self)
        )

    def __repr__(self) -> str:
        return f"HiFloat8Conv1D(nf={self.nf}, nx={self.nx}, strategy={self.strategy!r})"
