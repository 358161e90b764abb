import pytest
import torch

import lowp_ops  # noqa: F401

from inputs import SIZE, normal, rotated, short_name

ops = torch.ops.lowp
BLOCKS = {"tensor": None, "row": [1, -1], "column": [-1, 1], "128": [1, 128]}


def copy_baseline(x):
    source, target = rotated(x), rotated(x)
    return lambda turn: target(turn).copy_(source(turn))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short_name)
@pytest.mark.parametrize(
    ("per", "rounding"), [*((per, "nearest") for per in BLOCKS), ("tensor", "hybrid")]
)
def test_quantize(compare, dtype, per, rounding):
    x = rotated(normal(SIZE, SIZE, dtype=dtype))
    has_target = rounding == "nearest" and per in ("tensor", "row")
    compare(
        lambda turn: ops.hifloat8_quantize(x(turn), 15.0, BLOCKS[per], rounding=rounding),
        copy_baseline(x(0)),
        work=f"quantize {short_name(dtype)} per {per}, {rounding}",
        against="copy_",
        target={torch.bfloat16: 1.5, torch.float32: 1.25}[dtype] if has_target else None,
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short_name)
def test_dequantize(compare, dtype):
    x = normal(SIZE, SIZE, dtype=dtype)
    codes, scale = ops.hifloat8_quantize(x)
    codes = rotated(codes)
    compare(
        lambda turn: ops.hifloat8_dequantize(codes(turn), scale, dtype),
        copy_baseline(x),
        work=f"dequantize to {short_name(dtype)}",
        against="copy_",
        target=0.9,
    )


def test_amax(compare):
    x = rotated(normal(SIZE, SIZE))
    compare(
        lambda turn: ops.hifloat8_amax(x(turn)),
        copy_baseline(x(0)),
        work="amax bf16",
        against="copy_",
    )


def test_encode(compare):
    x, scale = rotated(normal(SIZE, SIZE)), torch.tensor(0.3)
    compare(
        lambda turn: ops.hifloat8_encode(x(turn), scale),
        copy_baseline(x(0)),
        work="encode bf16",
        against="copy_",
    )
