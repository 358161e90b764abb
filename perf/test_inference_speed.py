"""Frozen layers in each mode."""

import pytest
import torch

import lowp_ops

import cases
import peers
from inputs import SIZE, linear_layer, normal, rotated
from machine import FLOAT

MODES = {'`"row"`': "row", '`"tensor"`': "tensor", '`"static"`': "static", "`None`": None}
LAYER_TARGETS = {"floats": 0.5, "quanto qint8": 1.0}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def weight():
    return normal(SIZE, SIZE, dtype=FLOAT)


@pytest.fixture(scope="module")
def baselines(weight):
    return peers.Layers(weight)


@pytest.mark.parametrize("mode", MODES, ids=map(str, MODES.values()))
@pytest.mark.parametrize("group_size", [None, 128])
def test_frozen_layer(compare, weight, baselines, group_size, mode):
    """One mode at a time: a second would find the first one's code in the cache."""
    x, layer = normal(1, SIZE, dtype=FLOAT, seed=1), linear_layer(weight)
    if MODES[mode] == "static":
        lowp_ops.calibrate(layer, [x])
    lowp_ops.freeze(layer, activations=MODES[mode], group_size=group_size)
    compare(
        cases.forward(rotated(layer, weight.numel()), x),
        baselines.on(x, LAYER_TARGETS),
        expected=x.float() @ weight.float().t(),
        table="frozen modes",
        work=f"frozen layer, groups of {group_size}" if group_size else "frozen layer",
        column=mode,
        targets=LAYER_TARGETS,
        rounds=40,
    )
