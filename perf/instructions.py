"""Counts the instructions that the aarch64 tiers execute for each weight, under qemu.

    python perf/instructions.py

It needs Debian's qemu-user and g++-aarch64-linux-gnu, and prints the table of docs/backends.md.
A count is not a time: it leaves out memory, and what each instruction costs.
"""

import math
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
CROSS_OPTIONS = [
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
]
STAND_ALONE_OPTIONS = [
    "-DCMAKE_EXE_LINKER_FLAGS=-static",
    "-DLOWP_BUILD_PYTHON=OFF",
    "-DLOWP_BUILD_SELF_TEST=ON",
]
TIERS = ("portable", "neon")


class Case(NamedTuple):
    work: str  # as in instructions.cpp
    shape: tuple[int, int] = (16, 4096)  # small, as qemu's log is slow
    rows: int = 1


WEIGHT = (128, 4096)
CASES = {
    "Matmul, 1 row": Case("matmul", WEIGHT),
    "Matmul, 4 rows": Case("matmul", WEIGHT, 4),
    "Matmul, 64 rows": Case("matmul", (192, 512), 64),
    "Matmul, 1 row, groups of 128": Case("matmul-groups", WEIGHT),
    'Matmul, 1 row, layout `"NN"`': Case("matmul-nn", WEIGHT),
    "Matmul, 1 row, e4m3": Case("matmul-e4m3", WEIGHT),
    "Matmul, 1 row, int8": Case("matmul-int8", WEIGHT),
    "Amax": Case("amax"),
    "Quantize": Case("quantize"),
    "Quantize from float16": Case("quantize-float16"),
    "Quantize, hybrid rounding": Case("quantize-hybrid"),
    "Quantize, stochastic rounding": Case("quantize-stochastic"),
    "Quantize to e4m3": Case("quantize-e4m3"),
    "Dequantize": Case("dequantize"),
    "AdamW step": Case("adamw"),
}


def count_between_marks(log: Iterable[str]) -> int:
    """qemu lists a block's instructions before its first run, and logs its address on every run."""
    sizes: dict[str, int] = {}
    listed = total = 0
    marks = []
    for line in log:
        if line.startswith("0x"):
            listed += 1
        elif line.startswith("Trace"):
            _, _, block, *_, symbol = line.split()
            if listed:
                sizes[block], listed = listed, 0
            if symbol == "mark":
                marks.append(total)
            else:
                total += sizes[block]
    start, end = marks
    return end - start


def for_each_weight(program: Path, tier: str, case: Case) -> float:
    arguments = map(str, [program, tier, case.work, *case.shape, case.rows])
    command = ["qemu-aarch64", "-d", "in_asm,exec,nochain", "-D", "/dev/stdout", *arguments]
    log = subprocess.check_output(command, text=True)
    return count_between_marks(log.splitlines()) / math.prod(case.shape)


def main() -> None:
    folder = ROOT / "build" / "aarch64"
    configure = ["-S", ROOT, "-B", folder, "-GNinja", *CROSS_OPTIONS, *STAND_ALONE_OPTIONS]
    for arguments in (configure, ["--build", folder, "--target", "instructions"]):
        subprocess.run(["cmake", *map(str, arguments)], check=True, stdout=sys.stderr)
    print("| Work | `portable` | `neon` | Ratio |\n|---|---|---|---|")
    for name, case in CASES.items():
        portable, neon = (for_each_weight(folder / "instructions", tier, case) for tier in TIERS)
        print(f"| {name} | {portable:.2f} | {neon:.2f} | {neon / portable:.2f} |", flush=True)


if __name__ == "__main__":
    main()
