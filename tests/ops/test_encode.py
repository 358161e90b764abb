"""encode and dequantize, bit for bit."""

import math

import en_dtypes
import numpy as np
import pytest
import torch

import oracle
from oracle import FLOATS, assert_same_bits

SCALES = [None, 1.0, 0.37, 1 / 15, 3.1e-7, 777.7, 2.0**-100, 1.9 * 2**99, 2.0**-126, 3e38, -0.6]
ODD_SCALES = [0.0, 1e-41, math.inf, math.nan]


def scale_of(value):
    return None if value is None else torch.tensor(value)


def interval_edges():
    """The first and last float32 of each run of 2^19 patterns. No code changes inside a run."""
    starts = torch.arange(-(1 << 12), 1 << 12, dtype=torch.int32) << 19
    return torch.cat([starts, starts + 1, starts + (1 << 19) - 1]).view(torch.float32)


@pytest.mark.parametrize("dtype", FLOATS)
def test_plain_cast_is_en_dtypes(ops, dtype):
    x = interval_edges() if dtype == torch.float32 else oracle.every_pattern(dtype)
    with np.errstate(all="ignore"):
        expected = x.float().numpy().astype(en_dtypes.hifloat8).view(np.uint8)
    assert_same_bits(ops.encode(x, saturate=False), torch.from_numpy(expected))


@pytest.mark.parametrize("rounding", ["nearest", "hybrid"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_pattern(ops, dtype, rounding):
    x = oracle.every_pattern(dtype)
    for scale in map(scale_of, SCALES + ODD_SCALES):
        for saturate in (True, False):
            expected = oracle.encode(x, scale, rounding, saturate)
            assert_same_bits(ops.encode(x, scale, rounding=rounding, saturate=saturate), expected)
            # The same scale once for each element takes other code in a backend.
            each = None if scale is None else scale.expand(x.shape)
            assert_same_bits(ops.encode(x, each, rounding=rounding, saturate=saturate), expected)


def test_every_bfloat16_pattern_at_every_scale_exponent(ops):
    scales = torch.ldexp(1 + torch.rand(254, 1), torch.arange(-126, 128)[:, None])
    x = oracle.every_pattern(torch.bfloat16)
    for some in scales.split(32):
        rows = x.expand(len(some), -1)
        assert_same_bits(ops.encode(rows, some), oracle.encode(rows, some))


@pytest.mark.parametrize("rounding", ["nearest", "hybrid"])
def test_both_edges_of_every_float32_interval(ops, rounding):
    for scale in map(scale_of, SCALES + ODD_SCALES):
        # Multiplying rounds, so the neighbours on either side are needed to hit each edge.
        near = (interval_edges() * (1 if scale is None else scale)).view(torch.int32)
        x = torch.cat([near + step for step in range(-2, 3)]).view(torch.float32)
        for saturate in (True, False):
            actual = ops.encode(x, scale, rounding=rounding, saturate=saturate)
            assert_same_bits(actual, oracle.encode(x, scale, rounding, saturate))


@pytest.mark.parametrize("rounding", ["nearest", "hybrid"])
def test_random_float32_patterns(ops, rounding):
    x = torch.randn(1 << 18) * torch.exp2(torch.randint(-26, 18, (1 << 18,)).float())
    assert_same_bits(ops.encode(x, rounding=rounding), oracle.encode(x, None, rounding))


def test_hybrid_at_the_threshold_of_every_binade(ops):
    # The dropped bits equal the threshold where the mantissa's last 14 bits repeat its first.
    lows = torch.arange(1 << 10, dtype=torch.int32)
    mantissas = []
    for shift in (7, 8, 9, 10):
        tied = lows
        for _ in range(3):
            tied = tied & ((1 << shift) - 1) | (tied & 0x3FFF) << shift
        mantissas += [(tied + step) & 0x7FFFFF for step in (-1, 0, 1)]
    exponents = torch.arange(127 - 25, 127 + 18, dtype=torch.int32)[:, None]
    x = (exponents << 23 | torch.cat(mantissas).unique()).view(torch.float32)
    assert_same_bits(ops.encode(x, rounding="hybrid"), oracle.encode(x, None, "hybrid"))


def test_documented_edges(ops):
    cases = {
        1.0625: 0x09,
        15.5: 0x40,
        -0.0: 0x00,
        2.0**-23: 0x01,
        -(2.0**-23) * 0.999: 0x00,
        40959.0: 0x6E,
        math.inf: 0x6F,
        -math.inf: 0xEF,
        math.nan: 0x80,
    }
    assert ops.encode(torch.tensor(list(cases))).tolist() == list(cases.values())
    large = torch.tensor([40960.0, -3e38])
    assert ops.encode(large).tolist() == [0x6E, 0xEE]
    assert ops.encode(large, saturate=False).tolist() == [0x6F, 0xEF]
    assert ops.encode(large, torch.tensor(0.5)).tolist() == [0x6E, 0xEF]  # an infinite quotient


def test_hybrid_by_hand(ops):
    def rounded(values, dtype):
        codes = ops.encode(torch.tensor(values, dtype=dtype), rounding="hybrid")
        return ops.dequantize(codes).tolist()

    # From 16 to 20, bfloat16 steps by 1/8: even patterns go up from 17, odd ones from 19.
    x = [16.75, 17.0, 17.125, 18.875, 19.0, 19.125]
    assert rounded(x, torch.bfloat16) == [16, 20, 16, 16, 20, 20]
    # 17 has dropped a quarter, or 4096. Its threshold is 8192 as it is, and then its low bits.
    ulp = 2.0**-19
    x = [17.0, 18.0, 17 + ulp, 17 + 4000 * ulp, 17 + 4200 * ulp]
    assert rounded(x, torch.float32) == [16, 20, 20, 20, 16]


@pytest.mark.parametrize("dtype", FLOATS)
def test_hybrid_never_moves_a_representable_value(ops, dtype):
    codes = torch.arange(256, dtype=torch.uint8).repeat(8)
    assert_same_bits(ops.encode(oracle.dequantize(codes, None, dtype), rounding="hybrid"), codes)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("widened", [False, True])
def test_hybrid_mean_bias(ops, dtype, widened):
    # A threshold of 0 would always round widened 16-bit values up, a bias of 4 to 10%.
    x = (16 + 240 * torch.rand(1 << 18)).to(dtype)
    x = x.float() if widened else x
    rounded = ops.dequantize(ops.encode(x, rounding="hybrid"))
    assert abs(rounded.double().mean() / x.double().mean() - 1) < 0.005


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("repeats", [1, 9])
def test_dequantize_every_code(ops, dtype, repeats):
    codes = torch.arange(256, dtype=torch.uint8).repeat(repeats)
    ties = [1 + 2.0**-8, 1 + 3 * 2.0**-8, 1 + 2.0**-11, 65520 / 32768, 2.0**-3 * 1.5]
    for scale in map(scale_of, SCALES + ODD_SCALES + ties + oracle.random_scale(40).tolist()):
        assert_same_bits(
            ops.dequantize(codes, scale, dtype), oracle.dequantize(codes, scale, dtype)
        )


def test_a_nan_scale_with_a_full_payload_stays_nan(ops):
    scale = torch.tensor([0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    for dtype in FLOATS:
        assert ops.dequantize(oracle.random_codes(40), scale, dtype).isnan().all()


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1)])
def test_a_one_element_scale_has_any_rank(ops, shape):
    x, scale = torch.randn(3, 5), torch.full(shape, 0.3)
    codes = ops.encode(x, scale)
    assert_same_bits(codes, oracle.encode(x, scale))
    assert_same_bits(ops.dequantize(codes, scale), oracle.dequantize(codes, scale))
