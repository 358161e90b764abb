"""The avx512bw tier, beside the one below it and torch's float32, on a processor that picks it."""

import pytest
import torch

import cases
import machine
from inputs import short_name

pytestmark = pytest.mark.skipif(
    machine.best_tier() != "avx512bw", reason="this processor picks another tier"
)


@pytest.fixture
def on_avx2(tier):
    tier("avx512bw")

    def wrap(case):
        def run(turn):
            with tier("avx2"):
                return case(turn)

        return run

    return wrap


@pytest.mark.parametrize("m", [1, 4, 16, 64, 512])
@pytest.mark.parametrize("layout", ["NT", "NN"])
def test_matmul(compare, on_avx2, layout, m):
    ours, mm = cases.matmul(layout, m, dtype=torch.float32)
    _, bf16_mm = cases.matmul(layout, m, dtype=torch.bfloat16)
    compare(
        ours,
        {"float32 `mm`": mm, "bf16 `mm`": bf16_mm, "`avx2`": on_avx2(ours)},
        expected=mm(0),
        table="avx512bw",
        work=f"matmul {layout}, M = {m}",
        rounds=50 if m <= 16 else 16 if m <= 64 else 8,
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short_name)
def test_quantize(compare, on_avx2, dtype):
    ours, copy = cases.quantize(dtype)
    compare(
        ours,
        {"`avx2`": on_avx2(ours), "`copy_`": copy},
        table="avx512bw",
        work=f"quantize per tensor, {short_name(dtype)}",
        rounds=40,
    )
