"""One measured figure, and the files that hold them."""

import dataclasses
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
RESULTS = Path("perf/results/cpu")  # has a file for each processor


@dataclasses.dataclass(frozen=True)
class Row:
    table: str
    work: str
    ours: float
    against: str = ""
    baseline: float | None = None
    variant: str = ""  # of the baseline, such as its float type: the fastest of several counts
    column: str = ""  # the variant of `work`, where a table's columns are not the baselines
    unit: str = "s"
    target: float | None = None  # the most that `ratio` should be
    is_main: bool = False  # one of the few targets that are listed even when met
    threads: int = 1
    allocator: str = "reuse"
    backend: str = ""
    # Each side's distance from the float32 result, over that result's norm.
    error: float | None = None
    baseline_error: float | None = None
    # What the work needs at the least.
    flops: int | None = None
    bytes: int | None = None
    baseline_bytes: int | None = None  # in a 16-bit type

    @property
    def ratio(self) -> float:
        assert self.baseline is not None, f"{self.label} has no baseline"
        return self.ours / self.baseline

    @property
    def is_missed(self) -> bool:
        return self.target is not None and self.ratio > self.target

    @property
    def baseline_name(self) -> str:
        if self.against == "floats":
            return self.variant
        return f"{self.against} ({self.variant})" if self.variant else self.against

    @property
    def label(self) -> str:
        return f"{self.work}, {self.column}" if self.column else self.work


def _line(row: Row) -> str:
    fields = {
        field.name: float(f"{value:.5g}") if isinstance(value, float) else value
        for field in dataclasses.fields(row)
        if (value := getattr(row, field.name)) != field.default
    }
    return json.dumps(fields)


def write(path: Path, setup: dict[str, Any], rows: Iterable[Row]) -> None:
    """JSON with a row to a line, less the fields that have their default."""
    lines = ",\n".join(map(_line, rows))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{"setup": {json.dumps(setup, indent=1)},\n"rows": [\n{lines}\n]}}\n')


class Run(NamedTuple):
    setup: dict[str, Any]
    rows: list[Row]


def read(path: Path) -> Run:
    stored = json.loads(path.read_text())
    return Run(stored["setup"], [Row(**fields) for fields in stored["rows"]])


def file_for(processor: str, suffix: str = "") -> Path:
    words = re.findall(r"[a-z0-9.]+", re.sub(r"\((r|tm)\)", "", f"{processor} {suffix}".lower()))
    return RESULTS / f"{'-'.join(words)}.json"


def runs(root: Path) -> list[Run]:
    """The latest whole run, which the docs describe, and then the others."""
    found = map(read, sorted((root / RESULTS).glob("*.json")))
    return sorted(
        found, key=lambda run: (len(run.setup["seconds"]) > 1, run.setup["date"]), reverse=True
    )


def select(rows: Iterable[Row], **fields: object) -> list[Row]:
    return [row for row in rows if all(getattr(row, key) == each for key, each in fields.items())]
