"""`HiFloat8GroupedLinear`."""

import torch
from torch import Tensor, nn

from lowp_ops._compat import is_sharded
from lowp_ops._ops.row_groups import Groups
from lowp_ops._training.linear import apply_grouped_linear
from lowp_ops._training.strategy import LinearStrategy, strategy_or_default
from lowp_ops._training.strategy_calls import groups_obstacle
from lowp_ops.nn._idle import note_call
from lowp_ops.nn._linear import describe_strategy
from lowp_ops.nn._spread import spread_of


class HiFloat8GroupedLinear(nn.Module):
    """Several linear layers in one weight, which compute through `grouped_linear`.

    Args:
        num_groups: How many layers, or experts, it holds.
        in_features: The size of each input.
        out_features: The size of each output.
        bias: Whether each group has a bias.
        device: Where to make the parameters.
        dtype: Their float type.
        strategy: A `LinearStrategy`. The default is that of the `"tensorwise"` recipe.

    Attributes:
        weight: The float parameter [num_groups, out_features, in_features]. Each group starts as
            the weight of a `torch.nn.Linear` would.
        bias: The float parameter [num_groups, out_features], or `None`.

    Example:
        >>> experts = lowp_ops.nn.HiFloat8GroupedLinear(3, 64, 32)
        >>> experts(torch.randn(8, 64), torch.tensor([5, 0, 3]), group_list_type=1).shape
        torch.Size([8, 32])
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        strategy: LinearStrategy | None = None,
    ) -> None:
        super().__init__()
        shape = (num_groups, out_features, in_features)
        if min(shape) < 0:
            raise ValueError(
                "HiFloat8GroupedLinear: num_groups, in_features and out_features must be 0 or "
                f"more, got {num_groups}, {in_features} and {out_features}"
            )
        self.num_groups, self.out_features, self.in_features = shape
        self.strategy = strategy_or_default("HiFloat8GroupedLinear", strategy)
        if obstacle := groups_obstacle(self.strategy):
            raise TypeError(f"HiFloat8GroupedLinear: {obstacle}")
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        biases = nn.Parameter(self.weight.new_empty(shape[:2])) if bias else None
        self.register_parameter("bias", biases)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws each group from `nn.Linear`'s distribution."""
        bound = self.in_features**-0.5 if self.in_features else 0.0
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, x: Tensor, group_list: Tensor, group_list_type: int = 0) -> Tensor:
        """Multiplies each group of rows by its own weight. Call the module itself, as usual.

        Args:
            x: A float matrix [M, in_features], with its rows sorted by group.
            group_list: An int64 or int32 tensor [num_groups].
            group_list_type: 0 if that holds where each group ends, or 1 if it holds their counts.

        Returns:
            A matrix [M, out_features]. Rows after the last group are zero.
        """
        note_call(self)
        if (spread := spread_of(self)) is not None:
            groups = Groups(group_list, group_list_type)
            out: Tensor = spread.project(
                x, self.weight, self.bias, groups, self.strategy, "NT", is_sharded(self)
            )
            return out
        return apply_grouped_linear(
            x,
            self.weight,
            group_list,
            self.bias,
            self.strategy,
            group_list_type=group_list_type,
            sharded=is_sharded(self),
        )

    def extra_repr(self) -> str:
        return (
            f"num_groups={self.num_groups}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}"
            f"{describe_strategy(self.strategy)}"
        )
