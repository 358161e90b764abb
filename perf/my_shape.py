"""A benchmark to edit: `pytest perf/my_shape.py`. `make bench` leaves it out."""

import pytest
import torch

import lowp_ops

import cases
from inputs import linear_layer, normal, rotated


@pytest.mark.parametrize("tokens", [1, 32])
@torch.no_grad()
def test_my_layer(compare, tokens):
    weight, x = normal(2048, 1024, dtype=torch.float32), normal(tokens, 1024, seed=1).float()

    def case(dtype, change=lambda layer: None):
        change(layer := linear_layer(weight.to(dtype)))
        return cases.forward(rotated(layer, weight.numel()), x.to(dtype))

    ours, floats = case(torch.float32, lowp_ops.freeze), cases.in_each_float(tokens, case)
    compare(ours, {"floats": floats}, expected=x @ weight.T, table="mine", work=f"M = {tokens}")
