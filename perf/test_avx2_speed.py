"""The avx2 tier. Processors that need it have no bf16 instructions, so float32 is the baseline."""

import os

import pytest
import torch

import cases
import machine
from inputs import SIZE, normal, rotated, short_name

pytestmark = pytest.mark.skipif(
    not machine.AVX2_ONLY.items() <= os.environ.items(),
    reason="torch must be held to AVX2 too: make bench ARGS='--only avx2_speed'",
)
ops = torch.ops.lowp
MM = "float32 `mm`"


@pytest.fixture(autouse=True)
def _held_to_avx2(tier):
    tier("avx2")
    assert torch.backends.cpu.get_cpu_capability() == "AVX2"


@pytest.mark.parametrize(("m", "target"), [(1, 0.7), (4, 0.7), (16, None), (64, 1.15), (512, 1.15)])
@pytest.mark.parametrize("layout", ["NT", "NN"])
def test_matmul(compare, layout, m, target):
    ours, mm = cases.matmul(layout, m, dtype=torch.float32)
    compare(
        ours,
        {MM: mm},
        expected=mm(0),
        table="avx2",
        work=f"`avx2` matmul {layout}",
        column=f"M = {m}",
        targets={MM: target} if layout == "NT" or m >= 64 else None,
        tier="avx2",
        rounds=50 if m <= 16 else 16 if m <= 64 else 4,
    )


@pytest.mark.parametrize("m", [1, 4])
def test_against_int8pack(compare, m):
    """Both sides take bf16 rows, and a weight with a scale for each row."""
    x, weight = normal(m, SIZE, seed=1), normal(SIZE, SIZE)
    codes, scale = ops.hifloat8_quantize(weight, 15.0, [1, -1])
    steps = weight.abs().amax(1) / 127
    integers = (weight.float() / steps[:, None]).round().clamp(-127, 127).to(torch.int8)
    codes, integers = rotated(codes), rotated(integers)
    compare(
        lambda turn: ops.hifloat8_matmul(x, codes(turn), None, scale, "NT"),
        {"int8pack": lambda turn: torch._weight_int8pack_mm(x, integers(turn), steps)},
        expected=x.float() @ weight.float().t(),
        table="avx2",
        work="`avx2` matmul NT, bf16 rows",
        column=f"M = {m}",
        targets={"int8pack": 1.15},
        tier="avx2",
        rounds=50,
    )


@pytest.mark.parametrize(
    ("dtype", "target"), [(torch.bfloat16, 3.5), (torch.float32, 2.2)], ids=["bf16", "float32"]
)
def test_quantize(compare, dtype, target):
    ours, copy = cases.quantize(dtype)
    compare(
        ours,
        {"`copy_`": copy},
        table="avx2 codec",
        work="`avx2` quantize per tensor",
        column=short_name(dtype),
        targets={"`copy_`": target},
        tier="avx2",
        rounds=40,
    )
