"""The time for each token of a prompt, and for each new one, beside llama.cpp and floats."""

import itertools
import os
import time
from unittest import mock

import pytest
import torch

import generation
import llamacpp
import machine
from inputs import short_name

TARGETS = {"Llama 1B": 0.9, "SmolLM2": 1.25}  # for decoding the fast way, over llama.cpp's time
PATIENCE = 10  # seconds, after which a float model gets no further round


@pytest.fixture(autouse=True)
def _restore_environment():
    """The fast way sets a variable, which must not reach the next model's other ways."""
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.parametrize("name", generation.SHAPES)
def test_generate(record, set_threads, quick, name):
    """One model at a time, since together they would not fit in memory."""
    if not llamacpp.programs():
        pytest.fail(llamacpp.MISSING, pytrace=False)
    set_threads(generation.THREADS)
    torch.compiler.reset()
    rounds, tokens = (1, 2) if quick else (generation.ROUNDS[name], generation.NEW_TOKENS)

    def fastest(model, patience=float("inf"), **options):
        deadline, times = time.monotonic() + patience, []
        while len(times) < rounds and time.monotonic() < deadline:
            times.append(generation.seconds(model, tokens, **options))
        return generation.Seconds(*map(min, zip(*times, strict=True)))

    types = dict.fromkeys([machine.FLOAT, torch.bfloat16])  # decoding gains from fewer bytes
    baselines = {
        "floats": {short_name(x): fastest(generation.plain(name, x), PATIENCE) for x in types}
    }
    file = llamacpp.model_file(name)
    for build, program in llamacpp.programs().items():
        baselines[build] = {"": llamacpp.seconds(program, file, rounds, tokens)}
    model = generation.frozen(name, machine.FLOAT)
    ours = {"plain": fastest(model)}
    options = generation.fast(model)
    generation.seconds(model, tokens, **options)  # compiles
    ours["fast"] = fastest(model, **options)

    for phase, way, against in itertools.product(["decoding", "prompt"], ours, baselines):
        theirs = {variant: getattr(each, phase) for variant, each in baselines[against].items()}
        has_target = (phase, way) == ("decoding", "fast") and against != "floats"
        record(
            table="tokens",
            work=f"{name}, {phase}",
            column=way,
            ours=getattr(ours[way], phase),
            against=against,
            baseline=min(theirs.values()),
            variant=min(theirs, key=theirs.get),
            target=TARGETS[name] if has_target else None,
        )
