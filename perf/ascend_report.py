"""Prints what the Ascend host model counts for each case, beside the least possible.

It needs no NPU. Only the host's time is measured; the rest is counted, not timed.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import bfloat16, float16, uint8

import lowp_ops
from lowp_ops._backends.ascend_model import VECTOR_CORES, model

import measure

LOWP = torch.ops.lowp
SIZE = 4096
CUBE_RATE = 16**3  # multiply-adds a cycle on each cube core in 16 bits. HiF8 has twice as many.
CALLS, SECONDS = 200, 4  # calls in a round, and the time for all rounds


class Work(NamedTuple):
    run: Callable[[], object]
    least_bytes: int  # of the inputs that it needs, and of the results
    multiply_adds: int = 0
    all_codes: bool = False


def operand(*shape, dtype=uint8):
    return torch.zeros(shape, dtype=dtype)


def product(rows, dtype, group_size=SIZE, n=SIZE, k=SIZE, counts=None):
    """A weight [n, k], or one for each count, with a scale for each row or each `group_size`."""
    experts = [] if counts is None else [len(counts)]
    a, b = operand(rows, k, dtype=dtype), operand(*experts, n, k)
    a_scale = torch.ones(rows, 1) if dtype == uint8 else None
    b_scale = torch.ones(*experts, n, max(1, k // group_size))
    if counts is None:
        run = functools.partial(LOWP.hifloat8_matmul, a, b, a_scale, b_scale, "NT", bfloat16)
        share = 1
    else:
        arguments = a, b, torch.tensor(counts), a_scale, b_scale, "NT", 1, bfloat16
        run = functools.partial(LOWP.hifloat8_grouped_matmul, *arguments)
        share = sum(map(bool, counts)) / len(counts)
    least = a.nbytes + share * (b.nbytes + b_scale.nbytes) + 2 * rows * n
    return Work(run, int(least), rows * n * k, dtype == uint8)


def quantize_by_rows():
    x = torch.randn(SIZE, SIZE).bfloat16()
    return Work(functools.partial(LOWP.hifloat8_quantize, x, block=[1, -1]), 3 * x.numel())


def few_experts():
    return product(8, bfloat16, n=768, k=2048, counts=[1, *[0] * 15] * 8)


CASES = {
    "950": {
        "4096³, codes": lambda: product(SIZE, uint8),
        "4096³, float16 `a`": lambda: product(SIZE, float16),
        "4096³, bfloat16 `a`, groups of 128": lambda: product(SIZE, bfloat16, 128),
        "1024³, bfloat16 `a`, groups of 32": lambda: product(1024, bfloat16, 32, 1024, 1024),
        "1024³, bfloat16 `a`, groups of 16": lambda: product(1024, bfloat16, 16, 1024, 1024),
        "One row, weights only, 4096²": lambda: product(1, bfloat16),
        "One row, weights only, groups of 128": lambda: product(1, bfloat16, 128),
        "One row, weights only, groups of 16": lambda: product(1, bfloat16, 16),
        "8 of 128 experts [768, 2048], weights only": few_experts,
        "Quantize bfloat16 4096², by rows": quantize_by_rows,
    },
    "910b": {
        "4096³, codes": lambda: product(SIZE, uint8),
        "One row, weights only, 4096²": lambda: product(1, bfloat16),
        "8 of 128 experts [768, 2048], weights only": few_experts,
        "Quantize bfloat16 4096², by rows": quantize_by_rows,
    },
}


@contextlib.contextmanager
def modelling(chip, mode):
    with lowp_ops.use_backend("ascend-model"), contextlib.ExitStack() as stack:
        stack.callback(model.choose, model.chip, model.vector_cores)
        model.choose(chip, VECTOR_CORES[chip])
        stack.callback(model.kernels.set_mode, model.kernels.Mode.EXACT)
        model.kernels.set_mode(getattr(model.kernels.Mode, mode))
        yield model.kernels


class Row(NamedTuple):
    launches: int
    mib: float
    least_mib: float
    cube_type: str
    cube_us: float
    cycles: float
    least_cycles: float
    us: float


def count(chip, name):
    work = CASES[chip][name]()
    with modelling(chip, "COUNTING") as kernels:
        kernels.take_counts()
        work.run()
        counts = kernels.take_counts()
        rate = CUBE_RATE * model.cube_cores * (2 if work.all_codes and chip == "950" else 1)
    return Row(
        counts["launches"],
        counts["bytes"] / 2**20,
        work.least_bytes / 2**20,
        counts["cube_type"],
        counts["cube_cycles"] / kernels.HERTZ * 1e6,
        counts["cycles"],
        max(work.multiply_adds / rate, work.least_bytes / kernels.HBM_BYTES_A_CYCLE),
        counts["cycles"] / kernels.HERTZ * 1e6,
    )


def line(chip, name, row):
    cube = f"{row.cube_type}, {row.cube_us:.0f}" if row.cube_type else ""
    return (
        f"| {chip.upper()} | {name} | {row.launches} | {row.mib:.1f} | {row.least_mib:.1f} "
        f"| {cube} | {row.cycles / 1e3:.0f} | {row.least_cycles / 1e3:.0f} | {row.us:.0f} |"
    )


def host_times():
    """Of a tiny nn.Linear, and of one row of codes and of floats with kernels that do nothing."""
    tiny = functools.partial(torch.nn.Linear(16, 16), torch.zeros(1, 16))
    calls = [tuple, tiny, product(1, uint8).run, product(1, bfloat16).run]
    with modelling("950", "IDLE"), torch.no_grad():
        idle, *times = measure.fastest([functools.partial(_round, each) for each in calls], SECONDS)
    return [(each - idle) / CALLS for each in times]


def _round(call, _):
    for _ in range(CALLS):
        call()


def main():
    torch.set_num_threads(1)
    print("Counted on the host model, not timed. Every case could be one launch.\n")
    print(
        "| Chip | Work | Launches | MiB | Ideal MiB | Cube, µs | 1000 cycles | Ideal cycles | µs |"
    )
    print("|---" * 9 + "|")
    for chip, cases in CASES.items():
        for name in cases:
            print(line(chip, name, count(chip, name)), flush=True)
    unit, codes, floats = host_times()
    print(
        f"\nHost time of a one-row product, in calls of nn.Linear(16, 16) at {unit * 1e6:.1f} µs: "
        f"{codes / unit:.1f} for codes, and {floats / unit:.1f} for weights only."
    )


if __name__ == "__main__":
    main()
