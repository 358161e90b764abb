"""The demo's plot of losses. It needs matplotlib."""

import io
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from lowp_ops._cli.errors import CommandError
from lowp_ops._cli.training import Run


def _format_of(path: Path) -> str:
    return path.suffix.removeprefix(".").lower()


def check_path(path: Path) -> None:
    """Runs before training, so that a slip costs no waiting."""
    if _format_of(path) not in ("png", "svg", "pdf"):
        raise CommandError(f"--plot must end in .png, .svg or .pdf, got {path}")
    if path.is_dir() or not path.parent.is_dir():
        cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise CommandError(f"cannot write {path}: {cause}")


def write(path: Path, title: str, runs: Mapping[str, Run]) -> None:
    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for (name, each), width in zip(runs.items(), (3.0, 1.0), strict=True):  # the curves overlap
        label = f"{name} (held-out loss {each.held_out_after:.3f})"
        axes.plot(range(1, len(each.losses) + 1), each.losses, label=label, lw=width)
    # Names come from the user: dollar signs are not formulas, and undecodable bytes have no glyph.
    title = "".join(char if char.isprintable() else "?" for char in title)
    axes.set_title(title, parse_math=False, usetex=False)
    axes.set(xlabel="step", ylabel="training loss (nats per token)")
    axes.grid(alpha=0.3)
    axes.legend()
    image = io.BytesIO()
    figure.savefig(image, format=_format_of(path))
    try:
        path.write_bytes(image.getvalue())
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error
