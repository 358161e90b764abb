"""`HiFloat8Linear`."""

import torch
from torch import Tensor

from lowp_ops._compat import is_sharded
from lowp_ops._training.linear import apply_linear
from lowp_ops._training.strategy import LinearStrategy, strategy_or_default
from lowp_ops.nn._idle import note_call


def describe_strategy(strategy: LinearStrategy) -> str:
    """For `extra_repr`. A strategy that is a module is printed anyway, as a child."""
    return "" if isinstance(strategy, torch.nn.Module) else f", strategy={strategy!r}"


class HiFloat8Linear(torch.nn.Linear):
    """A `torch.nn.Linear` that computes through `linear`.

    It is a subclass with the same parameters and `state_dict`. To switch the layers of a model that
    exists already, use `convert`.

    Args:
        in_features: The size of each input.
        out_features: The size of each output.
        bias: Whether it has a bias.
        device: Where to make the parameters.
        dtype: Their float type.
        strategy: A `LinearStrategy`. The default is that of the `"tensorwise"` recipe.

    Attributes:
        weight: The float parameter [out_features, in_features].
        bias: The float parameter [out_features], or `None`.

    Example:
        >>> layer = lowp_ops.nn.HiFloat8Linear(64, 32)
        >>> layer(torch.randn(2, 8, 64)).shape
        torch.Size([2, 8, 32])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        strategy: LinearStrategy | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.strategy = strategy_or_default("HiFloat8Linear", strategy)

    def forward(self, input: Tensor) -> Tensor:
        note_call(self)
        return apply_linear(input, self.weight, self.bias, self.strategy, sharded=is_sharded(self))

    def extra_repr(self) -> str:
        return super().extra_repr() + describe_strategy(self.strategy)
