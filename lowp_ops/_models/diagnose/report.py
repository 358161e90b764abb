"""What `diagnose` found."""

import dataclasses
import importlib.util
import math
import os
from typing import TYPE_CHECKING

from lowp_ops._models.diagnose.measure import EXPONENTS, Tally
from lowp_ops._models.report import shown_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Row:
    """What `diagnose` measured for one operand of one layer.

    It pools all the calls of that layer, and under `"rowwise"` both forms of the operand.

    Attributes:
        layer: The layer's name. A layer with several weights, such as experts, has rows for each.
        tensor: `"input"`, `"weight"` or `"gradient"`.
        snr_db: The tensor's power over that of its rounding error, in decibels. Three mantissa bits
            give about 31, and each bit less costs 6. It is -Inf after an overflow, and NaN if the
            tensor was not finite.
        flushed: The share of the nonzero elements that became zero.
        saturated: The share of them that were too large, and so were clipped or became Inf. In HiF8
            that is from 40960 on, after scaling.
        histogram: A dict that counts the nonzero elements by `floor(log2(abs(x) / scale))`.
        qtype: The name of the format that is multiplied.

    Example:
        >>> layer = torch.nn.Linear(2, 2)
        >>> rows = lowp_ops.diagnose(layer, torch.tensor([[1.0, 1e-12]]), torch.sum).rows
        >>> [row.flushed for row in rows if row.tensor == "input"]
        [0.5]
    """

    layer: str
    tensor: str  # "input", "weight" or "gradient"
    snr_db: float
    flushed: float
    saturated: float
    histogram: dict[int, int] = dataclasses.field(repr=False)  # by floor(log2(|x| / scale))
    qtype: str = dataclasses.field(default="hifloat8", repr=False)


def row_of(layer: str, tensor: str, tally: Tally) -> Row:
    count = max(tally.nonzero, 1)
    histogram = dict(zip(EXPONENTS, tally.histogram.tolist(), strict=True))
    shares = tally.flushed / count, tally.saturated / count
    return Row(layer, tensor, tally.snr_db(), *shares, histogram, tally.qtype)


def worst_first(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (0, 0) if math.isnan(row.snr_db) else (1, row.snr_db))


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. It prints as a table.

    Attributes:
        rows: A `Row` for each operand of each layer, with the noisiest first.
        notes: Sentences on what the rows do not cover, such as layers that did not run.

    Example:
        >>> diagnosis = lowp_ops.diagnose(torch.nn.Linear(64, 32), torch.randn(8, 64), torch.std)
        >>> diagnosis.notes
        ['The model is not converted; this is what "tensorwise" would do.']
        >>> figure = diagnosis.plot("magnitudes.png")
    """

    rows: list[Row]
    notes: list[str]

    def __repr__(self) -> str:
        width = max(len(name) for name in ("Layer", *(shown_name(row.layer) for row in self.rows)))
        lines = [f"{'Layer':<{width}}  Tensor    SNR (dB)   Flushed  Saturated"]
        lines += [
            f"{shown_name(row.layer):<{width}}  {row.tensor:<8}  {row.snr_db:8.1f}  "
            f"{row.flushed:8.3%}  {row.saturated:9.3%}"
            for row in self.rows
        ]
        return "\n".join([*lines, *self.notes])

    def plot(self, path: str | os.PathLike[str] | None = None, *, worst: int = 20) -> "Figure":
        """Draws the histograms of the noisiest rows. It needs the `plot` extra.

        Behind them it shows how many mantissa bits HiF8 has, unless a row has another format.

        Args:
            path: A file to save the figure to.
            worst: How many rows to draw.

        Returns:
            The matplotlib figure.
        """
        if not isinstance(worst, int) or worst < 1:
            raise ValueError(f"plot: worst must be an integer of 1 or more, got {worst!r}")
        if importlib.util.find_spec("matplotlib") is None:
            raise ImportError("plot: matplotlib is missing; install lowp-ops with its 'plot' extra")
        from lowp_ops._models.diagnose.plot import draw

        figure = draw(
            [
                (f"{shown_name(row.layer)} {row.tensor}, {row.snr_db:.1f} dB", row.histogram)
                for row in self.rows[:worst]
            ],
            all(row.qtype == "hifloat8" for row in self.rows[:worst]),
        )
        if path is not None:
            figure.savefig(path)
        return figure
