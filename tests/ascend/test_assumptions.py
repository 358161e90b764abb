"""What the kernels assume of the hardware and `check` does not reach. These run on an NPU too."""

import pytest
import torch

from lowp_ops._backends.ascend_ops.matmul import PANEL_SIDE

import oracle
from oracle import assert_same_bits, exact

HIDDEN_BIT = 1 << 23


def last_quotients_to_step_up():
    """Significands and exponents of floats whose hybrid fraction just reaches its threshold.

    Fraction and threshold overlap, so they are equal when the dropped bits repeat with a period of
    the distance between them. The next float has a higher threshold, and so another code.
    """
    for exponent, dropped in [(4, 21), (-9, 22)]:
        period = dropped - 14
        for kept in range(1 << 23 - dropped):
            for unit in range(1, (1 << period) - 1):
                repeated = int(f"{unit:0{period}b}" * 4, 2) % (1 << dropped)
                yield HIDDEN_BIT | kept << dropped | repeated, exponent


def hardest_divisions():
    """Quotients within 2^-46 of the middle of two floats that have different codes."""
    for significand, exponent in last_quotients_to_step_up():
        middle = 2 * significand + 1
        for miss in (-3, -1, 1, 3):
            scale = miss * pow(middle, -1, 1 << 25) % (1 << 25)
            if HIDDEN_BIT <= scale < 2 * HIDDEN_BIT:
                yield (scale * middle - miss) * 2.0 ** (exponent - 47), scale * 2.0**-23


@pytest.mark.parametrize("octaves", [0, -100, 100])
def test_the_hardest_quotients_round_correctly(ops, octaves):
    """These need the exact reciprocal and fused multiply-adds. Random quotients hardly ever do."""
    x, scale = (torch.tensor(list(hardest_divisions())) * 2.0**octaves).unbind(1)
    quotient = x / scale
    other = torch.where(
        x.double() / scale > quotient, quotient.nextafter(2 * quotient), quotient.nextafter(0 * x)
    )
    expected = oracle.encode(x, scale, "hybrid")
    assert len(x) > 900
    assert (oracle.encode(other, None, "hybrid") != expected).all()
    assert_same_bits(ops.encode(x, scale, rounding="hybrid"), expected)


def integers(*shape):
    return oracle.encode(torch.randint(-3, 4, shape).float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_sums_accumulate_over_launches(ops, dtype):
    k = 2 * PANEL_SIDE + 5
    a, b = exact(integers(3, k)), integers(k, 19)
    out = ops.matmul(a.to(dtype), b, out_dtype=torch.float32)
    assert torch.equal(out, (a @ exact(b)).float())


def test_a_group_accumulates_only_after_its_first_launch(ops):
    counts = [7, PANEL_SIDE, 0, 40]
    a, b = integers(sum(counts), 5), integers(sum(counts), 19)
    scale = torch.exp2(torch.randint(-1, 2, (len(a), 1)).float())
    out = ops.grouped_matmul(a, b, torch.tensor(counts), scale, None, "TN", 1)
    pairs = zip((exact(a) * scale).split(counts), exact(b).split(counts), strict=True)
    assert torch.equal(out, torch.stack([left.t() @ right for left, right in pairs]).float())
