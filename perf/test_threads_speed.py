"""Two threads against one, in turns, for our kernels and for torch's."""

import functools

import pytest
import torch

import cases
import machine
import measure
from inputs import LAYERS

pytestmark = pytest.mark.skipif(machine.ALL_THREADS < 2, reason="this needs two cores")
SPEEDUP = 1.7
SPELLS = 2


def grouped():
    ours, floats = cases.grouped_matmul_and_floats(32, 1024, 2048, 128)
    return ours, floats[cases.FLOAT_NAME]


def linear():
    training = cases.Training(512)
    return training.ours(), training.case()


# The cases, their rounds in a spell, and whether compute is their limit.
WORK = {
    "matmul NT, M = 512": (functools.partial(cases.matmul, "NT", 512), 3, True),
    "matmul NN, M = 512": (functools.partial(cases.matmul, "NN", 512), 3, True),
    "matmul TN, M = 512": (functools.partial(cases.matmul, "TN", 512), 3, True),
    "matmul NT, SmolLM2 layer, M = 512": (
        functools.partial(cases.matmul, "NT", 512, *LAYERS["SmolLM2"]),
        50,
        True,
    ),
    "grouped NT, [32, 1024, 2048], 128 rows a group": (
        grouped,
        3,
        True,
    ),
    "`linear` forward and backward": (linear, 2, True),
    "matmul NT, M = 1": (functools.partial(cases.matmul, "NT", 1), 50, False),
    "quantize per tensor, bf16": (functools.partial(cases.quantize, torch.bfloat16), 20, False),
}


@pytest.mark.parametrize("work", WORK)
def test_two_threads(record, set_threads, quick, work):
    """The counts take turns in spells, since changing them also empties oneDNN's caches."""
    build, rounds, is_compute_bound = WORK[work]
    pair, spells = build(), {2: [], 1: []}
    for _ in range(1 if quick else SPELLS):
        for threads, times in spells.items():
            set_threads(threads)
            times.append(measure.fastest(pair, 0, 1 if quick else rounds))
    for index, side in enumerate(["HiF8", "torch"]):
        two, one = (min(spell[index] for spell in times) for times in spells.values())
        has_target = is_compute_bound and side == "HiF8"
        record(
            table="threads",
            work=f"{work}, two threads",
            column=side,
            ours=two,
            against="one thread",
            baseline=one,
            target=1 / SPEEDUP if has_target else None,
            is_main=has_target,
            threads=2,
        )
