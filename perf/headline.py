"""The README's table. Like its picture, it gives speeds, so higher is better."""

import cells
import rivals
from rows import Row, Run

_RIVALS = {
    "floats": "PyTorch's fastest float type",
    "int8": "the fastest int8 in PyTorch or quanto",
    "FP8": "the fastest FP8 in PyTorch or quanto",
}


def _speed(row: Row) -> str:
    speed = 1 / row.ratio
    return cells.bold(f"{speed:.{2 if speed < 2 else 1}f}\N{MULTIPLICATION SIGN}", speed < 0.995)


def text(run: Run) -> str:
    lines = [
        ["Inference", name, *map(_speed, rivals.llama_layer(run.rows, "layer peers", kind))]
        for kind, name in _RIVALS.items()
    ]
    for kind, name in ("floats", _RIVALS["floats"]), ("FP8", "torchao's float8, emulated"):
        [row] = rivals.llama_layer(run.rows, "training peers", kind)
        lines.append(["Training", name, "", "", _speed(row)])
    return (
        f"How many times as fast HiF8 runs one layer of Llama-3-8B, on one core of an "
        f"{cells.processor(run.setup)}. Bold marks where it is slower.\n\n"
        + cells.table(["", "Compared with", "1 token", "16 tokens", "512 tokens"], lines)
    )
