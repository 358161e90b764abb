"""The README's picture: tokens a second, beside llama.cpp and floats."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

import cells
import tables
from rows import Row, Run, select

_OURS, _OURS_PLAIN, _THEIRS = "#0b62c4", "#7fb0e8", "0.68"
_PHASES = {"decoding": "writing new tokens", "prompt": "reading the prompt"}
_MODELS = {"Llama 1B": "Llama 3.2 1B", "SmolLM2": "SmolLM2-135M"}


def _bars(axes: Axes, rows: list[Row], title: str, is_labelled: bool) -> None:
    rates = tables.tokens_a_second(rows)
    colors = [_OURS, _OURS_PLAIN, *[_THEIRS] * (len(rates) - 2)]
    bars = axes.barh([name.replace("`", "") for name in rates], rates.values(), 0.7, color=colors)
    axes.bar_label(bars, [f"{x:.{0 if x >= 100 else 1}f}" for x in rates.values()], padding=3)
    axes.set(xticks=[], xlim=(0, 1.2 * max(rates.values())))
    axes.set_title(title, loc="left", fontsize=10)
    axes.invert_yaxis()
    axes.tick_params(left=False, labelleft=is_labelled)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(run: Run, path: Path) -> None:
    figure = Figure(figsize=(8.4, 3.9), dpi=130, layout="constrained")
    for panels, (name, model) in zip(figure.subplots(2, 2), _MODELS.items(), strict=True):
        for axes, (phase, doing) in zip(panels, _PHASES.items(), strict=True):
            rows = select(run.rows, table="tokens", work=f"{name}, {phase}")
            _bars(axes, rows, f"{model}: {doing}", is_labelled=axes is panels[0])
    title = f"Tokens a second on two cores of an {cells.processor(run.setup)}"
    figure.suptitle(title, weight="bold", fontsize=11, parse_math=False)
    figure.savefig(path)
