"""The CPU kernels decode common codes one way, and mend the rest, always or on demand."""

import itertools

import pytest
import torch

import oracle
from oracle import exact

CODES = torch.arange(256, dtype=torch.uint8)
ONE = 0x08
INT8, E4M3, E5M2 = torch.int8, torch.float8_e4m3fn, torch.float8_e5m2


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=0, equal_nan=True)


def product(native, a, b, scale, layout):
    """Takes b as [N, K]."""
    if layout == "NN":
        b, scale = b.t().contiguous(), None if scale is None else scale.t().contiguous()
    if b.dtype == torch.uint8:
        return native.matmul(a, b, None, scale, layout)
    return native._coded_matmul(a, b, None, scale, layout, torch.float32, None, None, 0)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(torch.uint8, "NT"), (torch.uint8, "NN"), (E4M3, "NT"), (E5M2, "NT"), (INT8, "NT")],
    ids=["NT", "NN", "e4m3", "e5m2", "int8"],
)
@pytest.mark.parametrize(
    ("k", "places", "groups"),
    [
        (64 + 13, range(77), 1),
        (128, range(64, 128), 4),
        (128, range(64, 128), 8),
        (2048, [0, 63, 64, 1000, 2047], 1),
    ],
    ids=["short", "groups of 32", "groups of 16", "long"],
)
@pytest.mark.parametrize("m", [1, 2, 3, 4, 8])
def test_every_code_in_every_place_among_common_ones(native, m, k, places, groups, dtype, layout):
    values = exact(CODES) if dtype == torch.uint8 else CODES.view(dtype).double()
    scale = None if groups == 1 else torch.exp2(torch.randint(-2, 3, (256, groups)).float())
    for place in places:
        b = torch.full((256, k), ONE, dtype=torch.uint8)
        b[:, place] = CODES
        a = torch.zeros(m, k)  # with one term, no sum rounds
        a[:, place] = torch.exp2(torch.arange(m))
        factors = 1 if scale is None else scale[:, place * groups // k]
        expected = a[:, place, None].double() * values * factors
        assert_equal(product(native, a, b.view(dtype), scale, layout), expected)


@pytest.mark.parametrize("layout", ["NT", "NN"])
@pytest.mark.parametrize("m", [1, 4])
def test_stretches_with_and_without_zeros_take_turns(native, m, layout):
    b = oracle.encode(torch.randint(1, 4, (300, 1120)).float())
    b[(torch.arange(300) // 7 % 2 == 0)[:, None] & (torch.rand(b.shape) < 0.5)] = 0
    b[150, 700], b[155, 1119], b[299, 0] = 0x80, 0x6F, 0xEF
    a = torch.randint(1, 4, (m, 1120)).float()
    assert_equal(product(native, a, b, None, layout), a.double() @ exact(b).t())


@pytest.mark.parametrize("m", [1, 4])
def test_e4m3_stretches_with_and_without_subnormals_take_turns(native, m):
    b = torch.randint(1, 4, (300, 1120)).float()
    rare = (torch.arange(300) // 7 % 2 == 0)[:, None] & (torch.rand(b.shape) < 0.5)
    b = torch.where(rare, torch.randint(-7, 8, b.shape) / 512, b)
    b[150, 700] = b[155, 1119] = torch.nan
    a = torch.randint(1, 4, (m, 1120)).float()
    assert_equal(product(native, a, b.to(E4M3), None, "NT"), a.double() @ b.double().t())


@pytest.mark.parametrize(("m", "n", "k"), [(8, 20, 4200), (530, 100, 600), (100, 1600, 1200)])
def test_sizes_beyond_the_long_steps_of_k(native, m, n, k):
    a, b = oracle.integer_codes(m, k), oracle.integer_codes(n, k)
    assert_equal(product(native, a, b, None, "NT"), exact(a) @ exact(b).t())


@pytest.mark.parametrize("dtype", [torch.uint8, E4M3, E5M2, INT8], ids=str)
@pytest.mark.parametrize(("k", "group"), [(64, 32), (4224, 32), (4224, 96), (8448, 4224)])
def test_groups_of_whole_registers_across_the_long_steps_of_k(native, k, group, dtype):
    values = torch.randint(-3, 4, (22, k)).float()
    b = oracle.encode(values) if dtype == torch.uint8 else values.to(dtype)
    for m, rows in itertools.product([1, 2, 3, 4, 7], [22, 2]):
        a = torch.randint(-3, 4, (m, k)).float()
        scale = torch.exp2(torch.randint(-2, 3, (rows, k // group)).float())
        scaled = values * torch.from_numpy(oracle.spread(scale, b.shape))
        assert_equal(product(native, a, b, scale, "NT"), a.double() @ scaled.double().t())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dequantize_rounds_at_and_beside_every_tie(native, dtype):
    """The scales are the results. Among them are subnormals, and NaNs that could round to zero."""
    high = torch.arange(-(1 << 15), 1 << 15, 127, dtype=torch.int32)
    high = torch.cat([high, torch.tensor([-1, 0x7F7F, 0x7FFF], dtype=torch.int32)])
    low = torch.tensor([0, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF]).int()
    scale = (high[:, None] << 16 | low).view(torch.float32).reshape(-1, 1)
    codes = torch.full((len(scale), 300), ONE, dtype=torch.uint8)
    oracle.assert_same_bits(native.dequantize(codes, scale, dtype), scale.to(dtype).expand(-1, 300))
