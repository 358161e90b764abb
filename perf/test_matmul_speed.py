import pytest
import torch

import cases
from inputs import SIZE, normal, rotated

ops = torch.ops.lowp
MM = "bf16 `mm`"
NT_TARGETS = {1: 0.33, 2: 0.4, 3: 0.4, 4: 0.4, 8: None, 16: 0.6, 64: 0.9, 512: 1.1, 2048: 1.1}


def options(m):
    rounds = 200 if m <= 16 else 60 if m <= 64 else 10 if m <= 512 else 3
    return {"table": "matmul", "work": f"matmul, M = {m}", "rounds": rounds}


@pytest.mark.parametrize("m", NT_TARGETS)
def test_nt(compare, threads, m):
    """The roofline plots these."""
    ours, mm = cases.matmul("NT", m)
    compare(
        ours,
        {MM: mm},
        expected=mm(0),
        column="NT",
        targets={MM: NT_TARGETS[m]},
        is_main=m in (1, 16),
        flops=2 * m * SIZE * SIZE,
        bytes=SIZE * SIZE + (1 + 2) * m * SIZE,
        baseline_bytes=2 * SIZE * SIZE + (2 + 2) * m * SIZE,
        **options(m),
    )


@pytest.mark.parametrize("m", [1, 16, 512, 2048])
@pytest.mark.parametrize("layout", ["NN", "TN", "TT"])
def test_other_layouts(compare, layout, m):
    ours, mm = cases.matmul(layout, m)
    targets = {MM: 1.1} if m >= 512 else None
    compare(ours, {MM: mm}, expected=mm(0), column=layout, targets=targets, **options(m))


@pytest.mark.parametrize("m", [1, 16, 512])
def test_weight_only(compare, m):
    a, b = normal(m, SIZE, seed=1), normal(SIZE, SIZE)
    b_codes, b_scale = ops.hifloat8_quantize(b, 15.0, [1, 128])
    b, b_codes = rotated(b), rotated(b_codes)
    compare(
        lambda turn: ops.hifloat8_matmul(a, b_codes(turn), None, b_scale, "NT"),
        {MM: lambda turn: torch.mm(a, b(turn).t())},
        expected=a @ b(0).t(),
        column="NT, bf16 `a`, groups of 128",
        **options(m),
    )


@pytest.mark.parametrize(("rows", "target"), [(4, 0.4), (16, 0.7), (64, 1.0)])
@pytest.mark.parametrize(("groups", "n", "k"), [(8, SIZE, SIZE), (32, 1024, 2048)])
def test_grouped(compare, groups, n, k, rows, target):
    ours, grouped_mm = cases.grouped_matmul(groups, n, k, rows)
    compare(
        ours,
        {"bf16 `_grouped_mm`": grouped_mm},
        expected=grouped_mm(0),
        table="grouped",
        work=f"grouped NT, [{groups}, {n}, {k}]",
        column=f"{rows} rows a group",
        targets={"bf16 `_grouped_mm`": target},
        rounds=12,
    )
