"""Plots the NT matmuls under the measured ceilings."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from rows import Row, select

_OURS, _THEIRS, _ROOF = "#0b62c4", "#d9730d", "0.35"


def _baseline_bytes(row: Row) -> int:
    return row.baseline_bytes * (2 if row.variant == "float32" else 1)


def _panel(axes: Axes, rows: list[Row]) -> None:
    [bandwidth], [peak] = (select(rows, table="ceilings", unit=x) for x in ("GB/s", "GFLOP/s"))
    products = select(rows, table="matmul", column="NT")
    products = [row for row in products if row.work != "matmul, M = 3"]  # it would crowd the plot
    left, right, ridge = 0.3, 4000, peak.ours / bandwidth.ours
    axes.plot([left, ridge, right], [left * bandwidth.ours, peak.ours, peak.ours], color=_ROOF)
    above = {"textcoords": "offset points", "color": _ROOF, "ha": "right"}
    axes.annotate(f"{peak.ours:.0f} GFLOP/s", (right, peak.ours), (-4, 4), **above)
    on_slope = (ridge / 2, peak.ours / 2)
    axes.annotate(f"{bandwidth.ours:.0f} GB/s", on_slope, (-3, 5), **above)

    ours = [(row.flops / row.bytes, row.flops / row.ours / 1e9) for row in products]
    theirs = [
        (row.flops / _baseline_bytes(row), row.flops / row.baseline / 1e9) for row in products
    ]
    axes.plot(*zip(*ours, strict=True), "o", color=_OURS, ms=5, label="hifloat8_matmul", zorder=3)
    axes.plot(
        *zip(*theirs, strict=True),
        "s",
        color=_THEIRS,
        ms=4,
        label="torch.mm, fastest float type",
        zorder=3,
    )
    for row, here, there in zip(products, ours, theirs, strict=True):
        axes.plot(*zip(here, there, strict=True), color="0.75", lw=0.8)
        m = row.work.rpartition(" ")[2]
        text = f"M = {m}" if m == "1" else m
        axes.annotate(text, here, (3, -11), textcoords="offset points", fontsize=8)
    axes.set(xscale="log", yscale="log", xlim=(left, right), xlabel="FLOP for each byte moved")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ScalarFormatter())
        axis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92")


def draw(rows: list[Row], path: Path) -> None:
    counts = sorted({row.threads for row in select(rows, table="ceilings")})
    figure = Figure(figsize=(4.2 * len(counts), 3.4), dpi=100, layout="constrained")
    [panels] = figure.subplots(1, len(counts), sharey=True, squeeze=False)
    for axes, threads in zip(panels, counts, strict=True):
        _panel(axes, select(rows, threads=threads))
        axes.set_title("One thread" if threads == 1 else f"All {threads} threads", fontsize=10)
    panels[0].set_ylabel("GFLOP/s")
    panels[0].margins(y=0.1)
    panels[0].legend(loc="lower right", frameon=False)
    figure.savefig(path)
