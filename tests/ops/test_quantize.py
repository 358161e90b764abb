"""amax and quantize, and all four codec ops over shapes, strides and blocks."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
from oracle import FLOATS, STRIDES, assert_same_bits, restride


def check_codec(ops, x, block, target=15.0, rounding="nearest", valid=None, style="contiguous"):
    x, clean, valid_rows = x.clone(), x.clone(), None
    if valid is not None:
        valid_rows = torch.tensor([valid])
        x[max(valid, 0) :], clean[max(valid, 0) :] = math.nan, 0
    x = restride(x, style)
    before = x.clone()
    assert_same_bits(ops.amax(x, block, valid_rows=valid_rows), oracle.amax(clean, block))
    codes, scale = ops.quantize(x, target, block, rounding=rounding, valid_rows=valid_rows)
    expected_codes, expected_scale = oracle.quantize(clean, target, block, rounding)
    assert_same_bits(scale, expected_scale)
    assert_same_bits(codes, expected_codes)
    assert_same_bits(x, before)

    scale = restride(scale, style)
    assert_same_bits(ops.encode(restride(clean, style), scale, rounding=rounding), codes)
    values = ops.dequantize(restride(codes, style), scale, x.dtype)
    assert_same_bits(values, oracle.dequantize(codes, scale, x.dtype))


def uneven(shape, dtype):
    """Values whose blocks have different maxima."""
    return (torch.randn(shape) * oracle.random_scale(*shape, octaves=6)).to(dtype)


@st.composite
def shapes_and_blocks(draw):
    rank = draw(st.integers(0, 4))
    sizes = st.sampled_from([0, 1, 2, 3, 6, 8] + [17, 64, 96, 130] * (rank < 3))
    shape = draw(st.lists(sizes, min_size=rank, max_size=rank))
    divisors = [[-1] + [n for n in range(1, 131) if size % n == 0] for size in shape]
    return shape, draw(st.none() | st.tuples(*map(st.sampled_from, divisors)).map(list))


@given(
    shapes_and_blocks(),
    st.sampled_from(FLOATS),
    st.sampled_from([1.0, 15.0, 224.0, 100.1, 32768.0]),
    st.sampled_from(["nearest", "hybrid"]),
    st.none() | st.integers(-1, 20),
    st.sampled_from(STRIDES),
)
def test_shapes_strides_and_blocks(ops, shape_and_block, dtype, target, rounding, valid, style):
    shape, block = shape_and_block
    check_codec(ops, uneven(shape, dtype), block, target, rounding, valid if shape else None, style)


@pytest.mark.sweep
@pytest.mark.parametrize("style", ["contiguous", "transposed", "padded"])
@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((301, 517), None),
        ((301, 517), [1, -1]),
        ((301, 517), [-1, 1]),
        ((3, 40001), [1, -1]),
        ((3, 40000), [1, 2000]),
        ((20, 4200), [-1, 1]),
        ((20, 4200), [5, 7]),
        ((12, 9000), [1, 3]),
        ((12, 9000), [1, 200]),
        ((384, 384), [1, 32]),
        ((384, 384), [128, 128]),
        ((6, 150, 130), [1, -1, -1]),
        ((6, 150, 130), [2, -1, 1]),
    ],
)
def test_tensors_of_many_tiles(ops, shape, block, style):
    check_codec(ops, uneven(shape, torch.bfloat16), block, style=style)
    check_codec(ops, uneven(shape, torch.float32), block, valid=shape[0] // 2 + 1, style=style)


NATIVE_WALKS = {
    "short rows, joined": ((4099, 17), [-1, 1]),
    "short rows in blocks": ((3000, 12), [50, 4]),
    "short rows in groups": ((3000, 12), [1, 4]),
    "short rows, a scale for several": ((3000, 12), [6, -1]),
    "maxima merged down and across": ((520, 4163), [-1, 1]),
    "blocks that straddle tiles": ((260, 4200), [-1, 600]),
    "groups of a register": ((9, 4112), [1, 16]),
    "groups just past a register": ((9, 4125), [1, 33]),
    "groups down the columns": ((256, 1100), [32, 1]),
    "blocks across a third axis": ((4, 6, 10, 300), [2, 3, -1, 100]),
}


@pytest.mark.parametrize("walk", NATIVE_WALKS)
def test_each_native_walk(native, walk):
    shape, block = NATIVE_WALKS[walk]
    x = uneven(shape, torch.float32)
    cases = [("contiguous", None), ("transposed", shape[0] // 2 + 1), ("padded", None)]
    for dtype, (style, valid) in zip(FLOATS, cases, strict=True):
        check_codec(native, x.to(dtype), block, valid=valid, style=style)


@pytest.mark.parametrize("rows", [1024, 1031])
def test_a_transposed_output_too_large_for_the_cache(native, rows):
    x = uneven((3, rows), torch.bfloat16)
    expected, scale = oracle.quantize(x)
    codes = native.quantize(x.repeat(2752, 1).t())[0]
    assert torch.equal(codes, expected.repeat(2752, 1).t())
    values = native.dequantize(codes.t(), scale, x.dtype)
    assert torch.equal(values, oracle.dequantize(expected, scale, x.dtype).repeat(2752, 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_output_too_large_for_the_cache(native, dtype):
    rows = uneven((3, 1031), dtype)
    for block in (None, [1, -1]):
        expected = oracle.quantize(rows, 15.0, block)[0].repeat(2800, 1)
        assert torch.equal(native.quantize(rows.repeat(2800, 1), 15.0, block)[0], expected)


@pytest.mark.parametrize("block", [None, [1, -1], [-1, 1]])
def test_expanded_input(ops, block):
    for source in (torch.randn(()), torch.randn(70, 1), torch.randn(90)):
        x = source.expand(70, 90)
        for actual, expected in zip(
            ops.quantize(x, 15.0, block), oracle.quantize(x, 15.0, block), strict=True
        ):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("at", [0, -1])
def test_non_finite_input_reaches_the_codes(ops, dtype, special, at):
    x = torch.randn(5, 333).to(dtype)
    x[at, at] = special
    for block in (None, [1, -1], [-1, 1]):
        check_codec(ops, x, block)
        codes, scale = ops.quantize(x, 15.0, block)
        assert scale[at, at] == 1
        assert not ops.dequantize(codes)[at, at].isfinite()


def test_nan_wins_over_inf(ops):
    for dtype in FLOATS:
        assert ops.amax(torch.tensor([math.inf, -math.nan, math.inf], dtype=dtype)).isnan()


def test_zero_and_tiny_blocks(ops):
    x = torch.tensor([[0.0, -0.0], [1e-44, -3e-39], [3e38, 1.0]])
    codes, scale = ops.quantize(x, 15.0, [1, -1])
    assert scale[:2, 0].tolist() == [1.0, 2.0**-126]
    assert codes[0].tolist() == [0, 0]
    check_codec(ops, x, [1, -1])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_valid_rows_of_any_integer_type_and_rank(ops, dtype):
    x = torch.arange(300.0)
    assert ops.amax(x, valid_rows=torch.tensor(200, dtype=dtype)) == 199
    assert ops.amax(x, valid_rows=torch.tensor([[5]], dtype=dtype)) == 4


def test_valid_rows_is_clamped(ops):
    x = torch.arange(6.0)
    assert ops.amax(x, valid_rows=torch.tensor(2**63 - 1)) == 5
    assert ops.amax(x, valid_rows=torch.tensor(-(2**63))) == 0


def test_results_never_require_grad(ops):
    x, scale = torch.randn(4, 4, requires_grad=True), torch.ones(1, 1, requires_grad=True)
    codes, found = ops.quantize(x)
    results = [ops.amax(x), codes, found, ops.encode(x, scale), ops.dequantize(codes, scale)]
    assert not any(result.requires_grad for result in results)
