"""The cost of a call: ops and layers so small that their work does not count."""

import pytest
import torch

import lowp_ops

from inputs import normal

WIDTH, CALLS = 16, 100
X, WEIGHT = normal(1, WIDTH).float(), normal(WIDTH, WIDTH, seed=1).float()


def repeated(call):
    def case(turn):
        for _ in range(CALLS):
            call()

    return case


@pytest.fixture
def compare_calls(race, record):
    def run(work, ours, against, baseline, target=None):
        times, _ = race({"ours": repeated(ours), against: repeated(baseline)}, rounds=100)
        figures = {"ours": times["ours"] / CALLS, "baseline": times[against] / CALLS}
        record(table="calls", work=f"tiny {work}", against=against, target=target, **figures)

    return run


def mm():
    return torch.ops.aten.mm(X, WEIGHT)


def test_matmul(compare_calls):
    (a, a_scale), (b, b_scale) = map(torch.ops.lowp.hifloat8_quantize, (X, WEIGHT))

    def matmul():
        return torch.ops.lowp.hifloat8_matmul(a, b, a_scale, b_scale)

    compare_calls("`hifloat8_matmul`", matmul, "`aten.mm`", mm, 3)


def test_quantize(compare_calls):
    compare_calls(
        "`hifloat8_quantize`", lambda: torch.ops.lowp.hifloat8_quantize(X), "`aten.mm`", mm
    )


@torch.no_grad()
def test_frozen_layer(compare_calls):
    ours, plain = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH)
    lowp_ops.freeze(ours)
    compare_calls("frozen layer", lambda: ours(X), "`nn.Linear`", lambda: plain(X), 1.5)


def test_trained_layer(compare_calls):
    """Both record their forward for autograd."""
    ours, plain = lowp_ops.nn.HiFloat8Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH)
    compare_calls("`HiFloat8Linear`", lambda: ours(X), "`nn.Linear`", lambda: plain(X), 6)
