"""What the kernels assume of the hardware. These run on an NPU too."""

import pytest
import torch

from lowp_ops._backends.ascend_ops.matmul import PANEL_SIDE
from lowp_ops._check.inputs import hardest_divisions

import oracle
from oracle import assert_same_bits, exact, integer_codes


@pytest.mark.parametrize("octaves", [0, -100, 100])
def test_the_hardest_quotients_round_correctly(ops, octaves):
    """These need the exact reciprocal and fused multiply-adds. Random quotients hardly ever do."""
    x, scale = (hardest_divisions() * 2.0**octaves).unbind(1)
    quotient = x / scale
    other = torch.where(
        x.double() / scale > quotient, quotient.nextafter(2 * quotient), quotient.nextafter(0 * x)
    )
    expected = oracle.encode(x, scale, "hybrid")
    assert len(x) > 900
    assert (oracle.encode(other, None, "hybrid") != expected).all()
    assert_same_bits(ops.encode(x, scale, rounding="hybrid"), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_sums_accumulate_over_launches(ops, dtype):
    k = 2 * PANEL_SIDE + 5
    a, b = exact(integer_codes(3, k)), integer_codes(k, 19)
    out = ops.matmul(a.to(dtype), b, out_dtype=torch.float32)
    assert torch.equal(out, (a @ exact(b)).float())


def test_a_group_accumulates_only_after_its_first_launch(ops):
    counts = [7, PANEL_SIDE, 0, 40]
    a, b = integer_codes(sum(counts), 5), integer_codes(sum(counts), 19)
    scale = torch.exp2(torch.randint(-1, 2, (len(a), 1)).float())
    out = ops.grouped_matmul(a, b, torch.tensor(counts), scale, None, "TN", 1)
    pairs = zip((exact(a) * scale).split(counts), exact(b).split(counts), strict=True)
    assert torch.equal(out, torch.stack([left.t() @ right for left, right in pairs]).float())
