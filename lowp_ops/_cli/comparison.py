"""What `compare` found, as a table and as JSON."""

import json
import math
from typing import Any, NamedTuple

from lowp_ops._cli.results import printable
from lowp_ops._formats import FORMATS
from lowp_ops._inference.evaluation import Evaluation


class Row(NamedTuple):
    format: str
    method: str
    activations: str
    bytes: int
    results: dict[str, Evaluation]  # by text


def _finite(value: float | None) -> float | None:
    """JSON has no NaN or Inf."""
    return value if value is not None and math.isfinite(value) else None


def _aligned(cells: list[list[str]], words: int) -> list[str]:
    """The first columns hold words, and the rest numbers."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if column < words else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        for line in cells
    ]


class Comparison(NamedTuple):
    model: str
    device: str
    dtype: str
    stored_dtype: str
    bytes: int
    layers: int
    share: float
    group_size: int | None
    layers_without_groups: int  # since group_size does not divide their inputs
    context: int
    calibration_tokens: int
    rows: list[Row]

    def _header(self) -> list[str]:
        scales = f"each {self.group_size} inputs" if self.group_size else "each output channel"
        if self.layers_without_groups:
            scales += (
                f", except in {self.layers_without_groups} layer(s) that it does not divide, "
                "which have one for each output channel"
            )
        blocks = {row.format: FORMATS[row.format].block_size for row in self.rows}
        return [
            f"{self.model}, run in {self.dtype} on {self.device}",
            f"{self.layers} layers frozen, which hold {self.share:.1%} of the matmul weights "
            "outside the head, embeddings and routers",
            f"Weights have a scale for {scales}"
            + "".join(f"; {name} has one for each {n}" for name, n in blocks.items() if n),
            f"Calibration: {self.calibration_tokens:,} tokens of {next(iter(self.rows[0].results))}"
            f", in windows of {self.context}",
        ]

    def _lines(self, text: str) -> list[str]:
        first = self.rows[0].results[text]
        cells = [["Format", "Method", "Activations", "KL", "Perplexity", "Top-1", "Bytes", "Ratio"]]
        plain = Evaluation(0, 1, first.tokens, first.reference_perplexity)
        for row in (Row(self.stored_dtype, "", "", self.bytes, {text: plain}), *self.rows):
            found = row.results[text]
            figures = f"{found.kl:#.3g}" if found.kl else "0", f"{found.perplexity:.3f}"
            sizes = f"{row.bytes:,}", f"{row.bytes / self.bytes:.3f}"
            cells.append([*row[:3], *figures, f"{found.top1:.1%}", *sizes])
        return ["", f"Test: {first.tokens:,} held-out tokens of {text}", *_aligned(cells, 3)]

    def as_table(self) -> str:
        tables = (line for text in self.rows[0].results for line in self._lines(text))
        return "\n".join(map(printable, [*self._header(), *tables]))

    def as_json(self) -> str:
        def entry(row: Row, text: str) -> dict[str, Any]:
            found = row.results[text]
            names = "kl", "perplexity", "top1"
            labels = {key: value for key, value in row._asdict().items() if key != "results"}
            return {"text": text, **labels, **{key: _finite(getattr(found, key)) for key in names}}

        texts = [
            {"name": name, "tokens": each.tokens, "perplexity": _finite(each.reference_perplexity)}
            for name, each in self.rows[0].results.items()
        ]
        rows = [entry(row, text) for text in self.rows[0].results for row in self.rows]
        settings = {key: value for key, value in self._asdict().items() if key != "rows"}
        return json.dumps({**settings, "texts": texts, "rows": rows}, indent=2)
