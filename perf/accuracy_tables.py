"""The docs' blocks on frozen models, from what `accuracy.py` has stored."""

import json
from pathlib import Path

import cells

ACCURACY_RESULTS = Path("perf/results/accuracy.json")

_FORMATS = {
    "hifloat8": "HiF8",
    "int8": "int8",
    "float8_e4m3fn": "e4m3",
    "mxfp8": "MXFP8",
    "float8_e5m2": "e5m2",
}
_METHODS = {"nearest": "Nearest", "smooth": "Smoothed", "gptq": "GPTQ"}
_MODES = {"none": "floats", "row": "a scale for each token", "static": "one fixed scale"}
_DETAILED = ("hifloat8", "nearest"), ("hifloat8", "gptq"), ("int8", "smooth")

Found = dict[tuple[str, str, str], list[dict]]  # by format, method and activations: one a text


def _pair(rows: list[dict], key: str = "kl", style: str = ".4f") -> str:
    return " / ".join(format(row[key], style) for row in rows)


def _divergences(found: Found) -> str:
    lines = (
        [mode_name, name, *(_pair(found.get((qtype, each, mode), [])) for each in _METHODS)]
        for mode, mode_name in _MODES.items()
        for qtype, name in _FORMATS.items()
        if (qtype, "nearest", mode) in found
    )
    return cells.table(["Activations", "Format", *_METHODS.values()], lines)


def _details(found: Found, run: dict) -> str:
    lines = [["float32", "", _pair(run["texts"], "perplexity", ".2f"), "", ""]]
    for qtype, method in _DETAILED:
        rows = found[qtype, method, "row"]
        figures = _pair(rows, "perplexity", ".2f"), _pair(rows, "top1", ".1%")
        share = f"{rows[0]['bytes'] / run['bytes']:.3f}"
        lines.append([_FORMATS[qtype], _METHODS[method], *figures, share])
    header = "Format", "Method", "Perplexity", "Top-1 agreement", "Bytes over bf16's"
    return cells.table(header, lines)


def _kept(found: Found, kept: dict) -> str:
    before = (row["kl"] for row in found["hifloat8", "nearest", "row"])
    first, second = (1 - new / old for new, old in zip(kept["kl"], before, strict=True))
    return (
        f"The {len(kept['kept'])} worst hold {1 - kept['share']:.1%} of those layers' weights. "
        "Leaving them in floats cuts HiF8's divergence, with a scale for each token,\n"
        f"by {first:.0%} on the first text and by {second:.0%} on the second."
    )


def _headline(found: Found) -> str:
    def kl(qtype: str, method: str) -> str:
        return f"{found[qtype, method, 'row'][0]['kl']:.4f}"

    return (
        "With 8-bit weights and activations, SmolLM2's KL divergence from float32 (lower is closer)"
        " is "
        f"{kl('hifloat8', 'nearest')} in HiF8, or {kl('hifloat8', 'gptq')} with GPTQ.\n"
        f"FP8 e4m3 gives {kl('float8_e4m3fn', 'nearest')} and {kl('float8_e4m3fn', 'gptq')}, "
        f"and smoothed int8 gives {kl('int8', 'smooth')}."
    )


def blocks(file: Path) -> dict[str, str]:
    results = json.loads(file.read_text(encoding="utf-8"))
    found: Found = {}
    for row in (row for run in results.values() for row in run.get("rows", ())):
        found.setdefault((row["format"], row["method"], row["activations"]), []).append(row)
    return {
        "frozen headline": _headline(found),
        "frozen divergences": _divergences(found),
        "frozen details": _details(found, results["methods"]),
        "frozen kept": _kept(found, results["sensitivity"]),
    }
