import pytest
import torch

import cases
from inputs import SIZE, normal, rotated
from machine import FLOAT

ops = torch.ops.lowp
NT_TARGETS = {1: 0.33, 2: 0.4, 3: 0.4, 4: 0.4, 8: None, 16: 0.6, 64: 0.9, 512: 1.1, 2048: 1.1}


def options(m, floats, target=None):
    return {
        "baselines": {"floats": floats},
        "expected": floats[cases.FLOAT_NAME](0),
        "targets": {"floats": target},
        "table": "matmul",
        "work": f"matmul, M = {m}",
        "rounds": 50 if m <= 16 else 20 if m <= 64 else 5 if m <= 512 else 2,
    }


@pytest.mark.parametrize("m", NT_TARGETS)
def test_nt(compare, threads, m):
    """The pictures plot these."""
    ours, floats = cases.matmul_and_floats("NT", m)
    compare(
        ours,
        column="NT",
        is_main=m in (1, 16),
        flops=2 * m * SIZE * SIZE,
        bytes=SIZE * SIZE + (1 + FLOAT.itemsize) * m * SIZE,
        baseline_bytes=2 * SIZE * SIZE + (2 + 2) * m * SIZE,
        **options(m, floats, NT_TARGETS[m]),
    )


@pytest.mark.parametrize("m", [1, 16, 512])
@pytest.mark.parametrize("layout", ["NN", "TN", "TT"])
def test_other_layouts(compare, layout, m):
    ours, floats = cases.matmul_and_floats(layout, m)
    compare(ours, column=layout, **options(m, floats, 1.1 if m == 512 else None))


@pytest.mark.parametrize("m", [1, 16, 512])
def test_weight_only(compare, m):
    a, b = normal(m, SIZE, dtype=FLOAT, seed=1), normal(SIZE, SIZE, dtype=FLOAT).t().contiguous()
    b_codes, b_scale = ops.hifloat8_quantize(b, 15.0, [1, 128])
    b_codes = rotated(b_codes)
    compare(
        lambda turn: ops.hifloat8_matmul(a, b_codes(turn), None, b_scale, "NT"),
        column="NT, float `a`, groups of 128",
        **options(m, cases.matmul_and_floats("NT", m)[1]),
    )


@pytest.mark.parametrize(("rows", "target"), [(4, 0.4), (16, 0.7), (64, 1.0)])
@pytest.mark.parametrize(("groups", "n", "k"), [(8, SIZE, SIZE), (32, 1024, 2048)])
def test_grouped(compare, groups, n, k, rows, target):
    ours, floats = cases.grouped_matmul_and_floats(groups, n, k, rows)
    compare(
        ours,
        {"floats": floats},
        expected=floats[cases.FLOAT_NAME](0),
        table="grouped",
        work=f"grouped NT, [{groups}, {n}, {k}]",
        column=f"{rows} rows a group",
        targets={"floats": target},
        rounds=5,
    )
