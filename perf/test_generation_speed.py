"""The time for each token of a prompt, and for each new one, beside llama.cpp and floats."""

import collections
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


def fastest(times):
    return generation.Seconds(*map(min, zip(*times, strict=True)))


@pytest.mark.parametrize("name", generation.SHAPES)
def test_generate(record, set_threads, quick, name):
    if not llamacpp.programs():
        pytest.fail(llamacpp.MISSING, pytrace=False)
    set_threads(generation.THREADS)
    torch.compiler.reset()
    rounds, tokens = (1, 2) if quick else (generation.ROUNDS[name], generation.NEW_TOKENS)

    def in_floats(dtype):
        """One model at a time, since together they would not fit in memory."""
        model, deadline, times = generation.plain(name, dtype), time.monotonic() + PATIENCE, []
        while len(times) < rounds and (not times or time.monotonic() < deadline):
            times.append(generation.seconds(model, tokens))
        return fastest(times)

    types = dict.fromkeys([machine.FLOAT, torch.bfloat16])  # decoding gains from fewer bytes
    baselines = {"floats": {short_name(x): in_floats(x) for x in types}}

    # A shared machine's speed drifts within seconds, so the 8-bit sides take turns.
    plain, compiled = (generation.frozen(name, machine.FLOAT) for _ in range(2))
    options, file = generation.fast(compiled), llamacpp.model_file(name)
    times = collections.defaultdict(list)
    for _ in range(rounds):
        for _ in range(1 if quick else 2):  # as many warm calls as llama.cpp gets
            times["plain"].append(generation.seconds(plain, tokens))
            with mock.patch.dict(os.environ, generation.FAST_ENVIRONMENT):
                times["fast"].append(generation.seconds(compiled, tokens, **options))
        for build, program in llamacpp.programs().items():
            times[build].append(llamacpp.seconds(program, file, 1 if quick else 2, tokens))
    ours = {way: fastest(times.pop(way)) for way in ("plain", "fast")}
    baselines |= {build: {"": fastest(each)} for build, each in times.items()}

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
