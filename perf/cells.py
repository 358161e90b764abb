"""Rows as Markdown. Bold marks bad news: a baseline that is faster, or a missed target."""

import re
from collections.abc import Callable, Iterable, Sequence

from rows import Row

NOT_MEASURED = "Not measured on this processor."
_CORES = {
    "family 6, model 85": "Skylake",
    "family 25, model 1": "Zen 3",
    "family 25, model 17": "Zen 4",
    "family 26, model 2": "Zen 5",
}


def processor(setup: dict) -> str:
    """With the name by which its core is known, where the system gives only numbers."""
    name = re.sub(r"\((R|TM)\)| Processor| @ \S+", "", setup["hardware"]["processor"])
    return re.sub(r"family \d+, model \d+", lambda match: _CORES.get(match[0], match[0]), name)


def threads(count: int) -> str:
    return "one thread" if count == 1 else f"{count} threads"


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(cells)} |" for cells in (header, *lines))
    return "\n".join([first, "|---" * len(header) + "|", *rest]) if rest else NOT_MEASURED


def figure(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio >= 0.0995 else f"{ratio:.2g}"


def amount(value: float, unit: str) -> str:
    if unit == "s" and value < 0.9995e-3:
        return f"{value * 1e6:.3g} µs"
    if unit == "s":
        return f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.3g} s"
    return f"{value / 1e6:.3g} MB" if unit == "B" else f"{value:.3f}"


def bold(text: str, is_bad: bool) -> str:
    return f"**{text}**" if is_bad else text


def ratio(row: Row) -> str:
    """With a third digit, if two would hide a miss."""
    is_hidden = row.is_missed and round(row.ratio, 2) <= row.target
    return bold(f"{row.ratio:.3f}" if is_hidden else figure(row.ratio), row.is_missed)


def is_loss(row: Row) -> bool:
    return round(row.ratio, 2) > 1


def win_or_loss(row: Row) -> str:
    return bold(figure(row.ratio), is_loss(row))


def pivot(
    rows: Sequence[Row],
    cell: Callable[[Row], str] = win_or_loss,
    line: Callable[[Row], str] = lambda row: row.work,
    column: Callable[[Row], str] = lambda row: row.column,
) -> str:
    """Rows that share a cell differ in their threads, and stand side by side."""
    columns = list(dict.fromkeys(map(column, rows)))
    grid: dict[str, dict[str, list[str]]] = {line(row): {} for row in rows}
    for row in sorted(rows, key=lambda row: row.threads):
        grid[line(row)].setdefault(column(row), []).append(cell(row))
    return table(
        ["", *columns],
        ([name, *(" / ".join(cells.get(x, [])) for x in columns)] for name, cells in grid.items()),
    )
