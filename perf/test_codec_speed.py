import pytest
import torch

import cases
from inputs import SIZE, normal, rotated, short_name

ops = torch.ops.lowp
BLOCKS = {"tensor": None, "row": [1, -1], "column": [-1, 1], "128": [1, 128]}


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=short_name)
def dtype(request):
    return request.param


@pytest.fixture
def against_copy(compare, dtype):
    def run(ours, copy, work, target=None, is_main=False):
        names = {"table": "codec", "work": work, "column": short_name(dtype)}
        options = {"targets": {"`copy_`": target}, "is_main": is_main, "rounds": 25}
        compare(ours, {"`copy_`": copy}, **options, **names)

    return run


@pytest.mark.parametrize("per", BLOCKS)
def test_quantize(against_copy, dtype, per):
    target = {"target": 1.25, "is_main": True} if per in ("tensor", "row") else {}
    against_copy(*cases.quantize(dtype, BLOCKS[per]), f"quantize per {per}", **target)


def test_hybrid_rounding(against_copy, dtype):
    against_copy(*cases.quantize(dtype, rounding="hybrid"), "quantize per tensor, hybrid rounding")


def test_dequantize(against_copy, dtype):
    x = normal(SIZE, SIZE, dtype=dtype)
    codes, scale = ops.hifloat8_quantize(x)
    codes = rotated(codes)
    against_copy(
        lambda turn: ops.hifloat8_dequantize(codes(turn), scale, dtype),
        cases.copy(x),
        "dequantize",
        target=0.9,
    )


def test_amax(against_copy, dtype):
    x = rotated(normal(SIZE, SIZE, dtype=dtype))
    against_copy(lambda turn: ops.hifloat8_amax(x(turn)), cases.copy(x(0)), "amax")


def test_encode(against_copy, dtype):
    x, scale = rotated(normal(SIZE, SIZE, dtype=dtype)), torch.tensor(0.3)
    against_copy(lambda turn: ops.hifloat8_encode(x(turn), scale), cases.copy(x(0)), "encode")
