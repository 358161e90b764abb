"""What `sensitivity` found."""

import dataclasses
import importlib.util
import os
from typing import TYPE_CHECKING

from lowp_ops._models.report import shown_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Cost:
    """What `sensitivity` estimated for one layer.

    Attributes:
        layer: The layer's name.
        cost: The KL divergence that freezing it alone would add, in nats for each token.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 10))
        >>> row = lowp_ops.sensitivity(model, [torch.randn(32, 64)]).rows[0]
        >>> row.layer, 0 < row.cost < 0.01
        ('0', True)
    """

    layer: str
    cost: float  # in nats for each token
    _position: int = dataclasses.field(repr=False)  # in the model


@dataclasses.dataclass(frozen=True, repr=False)
class Sensitivity:
    """What `sensitivity` found. It prints as a table.

    Attributes:
        rows: A `Cost` for each layer that `freeze` would take, with the highest first.
        notes: Sentences that name any layers which no batch reached. Their cost is 0.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 10))
        >>> costs = lowp_ops.sensitivity(model, [torch.randn(32, 64)])
        >>> costs.worst(1)
        ['0']
        >>> figure = costs.plot("costs.png")
    """

    rows: list[Cost]
    notes: list[str]

    def worst(self, n: int) -> list[str]:
        """Names the layers that cost most.

        Args:
            n: How many to name.

        Returns:
            A list of names, as `freeze` gives them to its `filter`.
        """
        if not isinstance(n, int) or n < 0:
            raise ValueError(f"worst: n must be an integer of 0 or more, got {n!r}")
        return [row.layer for row in self.rows[:n]]

    def __repr__(self) -> str:
        names = [shown_name(row.layer) for row in self.rows]
        width, total = max(map(len, ["Layer", *names])), sum(row.cost for row in self.rows)
        lines, so_far = [f"{'Layer':<{width}}  Cost (KL)    Share  Cumulative"], 0.0
        for name, row in zip(names, self.rows, strict=True):
            share = row.cost / (total or 1)
            so_far += share
            lines.append(f"{name:<{width}}  {row.cost:9.2e}  {share:7.1%}  {so_far:10.1%}")
        return "\n".join([*lines, f"{'All':<{width}}  {total:9.2e}", *self.notes])

    def plot(self, path: str | os.PathLike[str] | None = None, *, worst: int = 10) -> "Figure":
        """Draws every layer's cost in the model's order. It needs the `plot` extra.

        Args:
            path: A file to save the figure to.
            worst: How many of the highest costs to show by name.

        Returns:
            The matplotlib figure.
        """
        if not isinstance(worst, int) or worst < 1:
            raise ValueError(f"plot: worst must be an integer of 1 or more, got {worst!r}")
        if importlib.util.find_spec("matplotlib") is None:
            raise ImportError("plot: matplotlib is missing; install lowp-ops with its 'plot' extra")
        from lowp_ops._inference.cost_plot import draw

        in_order = sorted(self.rows, key=lambda row: row._position)
        figure = draw([(shown_name(row.layer), row.cost) for row in in_order], worst)
        if path is not None:
            figure.savefig(path)
        return figure
