"""Frozen layers in the other formats, on the query projection of Llama-3-8B."""

import pytest
import torch

import lowp_ops

import cases
import machine
import peers
from inputs import SIZE, linear_layer, normal, rotated

TARGET = 1.1
ROWS = pytest.mark.parametrize("m", [1, 16, 512])


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def weight():
    return normal(SIZE, SIZE, dtype=machine.FLOAT)


def inputs(m):
    return normal(m, SIZE, dtype=machine.FLOAT, seed=1)


def frozen(weight, qtype, m):
    layer = linear_layer(weight)
    lowp_ops.freeze(layer, qtype=qtype)
    return cases.forward(rotated(layer, weight.numel()), inputs(m))


def options(weight, m):
    return {
        "expected": inputs(m).float() @ weight.float().t(),
        "table": "formats",
        "work": f"frozen layer, M = {m}",
        "tier": machine.best_tier(),
        "rounds": 4 if m > 16 else 40,
    }


@ROWS
def test_int8(compare, weight, m):
    rivals = peers.Layers(weight).on(inputs(m), ["int8pack", "`_int_mm`"])
    ours = {"int8": frozen(weight, "int8", m)}
    compare(ours, rivals, targets=dict.fromkeys(rivals, TARGET), **options(weight, m))


@ROWS
@pytest.mark.parametrize(
    ("qtype", "target"), [("int8", None), ("float8_e4m3fn", TARGET), ("mxfp8", None)]
)
def test_beside_hifloat8(compare, weight, m, qtype, target):
    ours, hifloat8 = {qtype: frozen(weight, qtype, m)}, {"HiF8": frozen(weight, "hifloat8", m)}
    compare(ours, hifloat8, targets={"HiF8": target}, **options(weight, m))
