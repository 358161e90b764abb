import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
from oracle import FLOATS, STRIDES, assert_same_bits, assert_within_bound, exact, restride

LAYOUTS = ["NN", "NT", "TN", "TT"]


def stored(matrix, letter):
    return matrix.t().contiguous() if matrix is not None and letter == "T" else matrix


def multiply(ops, a, b, a_scale, b_scale, layout, dtype=None, bias=None, styles=None):
    """Takes a [M, K] and b [K, N], and stores them as the layout says."""
    letters = layout * 2 + "N"
    tensors = map(stored, (a, b, a_scale, b_scale, bias), letters)
    *operands, bias = map(restride, tensors, styles or ["contiguous"] * 5)
    return ops.matmul(*operands, layout, dtype, bias)


def check(ops, a, b, a_scale, b_scale, layout, dtype=None, bias=None, styles=None):
    out = multiply(ops, a, b, a_scale, b_scale, layout, dtype, bias, styles)
    assert out.dtype == (dtype or (a.dtype if a.is_floating_point() else torch.float32))
    assert_within_bound(out, exact(a, a_scale), exact(b, b_scale), bias)


def scales(shape):
    counts = [[n for n in range(1, size + 1) if size % n == 0] or [0, 1] for size in shape]
    return st.none() | st.tuples(*map(st.sampled_from, counts)).map(
        lambda s: oracle.random_scale(*s)
    )


@given(st.data())
def test_shapes_strides_and_scales(ops, data):
    def pick(options):
        return data.draw(st.sampled_from(options))

    m = pick([*range(14), 16, 17, 31, 33, 48, 100])
    n = pick([0, 1, 2, 15, 33, 48, 65, 200])
    k = pick([0, 1, 2, 15, 31, 64, 96, 129, 256])
    a_type = pick([torch.uint8] * 3 + FLOATS)
    a = oracle.normal_codes(m, k) if a_type == torch.uint8 else torch.randn(m, k).to(a_type)
    a_scale = data.draw(scales((m, k))) if a_type == torch.uint8 else None
    bias = torch.randn(n).to(pick(FLOATS)) if pick([True, False]) else None
    styles = [pick(["contiguous"] * 3 + STRIDES) for _ in range(5)]
    b, b_scale = oracle.normal_codes(k, n), data.draw(scales((k, n)))
    check(ops, a, b, a_scale, b_scale, pick(LAYOUTS), pick([None, *FLOATS]), bias, styles)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_tile_edge(ops, layout):
    for m in [*range(1, 34), 63]:
        for n in (m, 30 + m, 60 + m):
            a, b = oracle.normal_codes(m, 67), oracle.normal_codes(67, n)
            a_scale, b_scale = oracle.random_scale(m, 1), oracle.random_scale(1, n)
            check(ops, a, b, a_scale, b_scale, layout, torch.bfloat16, torch.randn(n))


def small_integers(*shape):
    return oracle.encode(torch.randint(-3, 4, shape).float())


def powers_of_two(*shape):
    return torch.exp2(torch.randint(-1, 2, shape).float())


@pytest.mark.sweep
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 37, 20011),
        (3, 4200, 70),
        (6, 130, 9001),
        (11, 1100, 2100),
        (15, 70, 4200),
        (20, 800, 1030),
        (47, 1100, 2100),
        (290, 600, 1030),
        (100, 1600, 130),
        (270, 1300, 40),
        (131, 50, 1100),
        (4200, 3, 300),
        (1100, 30, 260),
    ],
)
def test_sizes_beyond_every_block_are_exact(ops, m, n, k, layout):
    a, b, bias = small_integers(m, k), small_integers(k, n), torch.randint(-9, 9, (n,)).float()
    a_scale, b_scale = powers_of_two(m, 1), powers_of_two(1, n)
    expected = exact(a, a_scale) @ exact(b, b_scale) + bias
    for dtype in (torch.float32, torch.bfloat16):
        out = multiply(ops, a, b, a_scale, b_scale, layout, dtype, bias)
        assert torch.equal(out, expected.to(dtype))


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["NN", "NT", "TN"])
@pytest.mark.parametrize("m", [1, 4, 10, 40, 104])
@pytest.mark.parametrize(
    ("a_group", "b_group"), [(None, 128), (None, 192), (None, 4608), (32, 96), (1, None), (24, 9)]
)
def test_scales_along_a_long_k_are_exact(ops, m, a_group, b_group, layout):
    k, n = 9216, 54
    a, b = small_integers(m, k), small_integers(k, n)
    a_scale = powers_of_two(m, k // (a_group or k))
    b_scale = powers_of_two(k // (b_group or k), n // (3 if m == 4 else 1))
    expected = exact(a, a_scale) @ exact(b, b_scale)
    assert torch.equal(multiply(ops, a, b, a_scale, b_scale, layout), expected.float())


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["NN", "NT"])
@pytest.mark.parametrize(("m", "n"), [(1, 37), (7, 70), (11, 21), (30, 50), (90, 5)])
def test_every_length_of_group_is_exact(ops, m, n, layout):
    k = 1260
    a, b = small_integers(m, k), small_integers(k, n)
    for a_group, b_group in (k, 1), (k, 2), (k, 4), (k, 9), (k, 63), (k, 180), (20, k), (12, 28):
        a_scale, b_scale = powers_of_two(m, k // a_group), powers_of_two(k // b_group, n)
        for scale in b_scale, b_scale[:, :1]:
            expected = (exact(a, a_scale) @ exact(b, scale)).float()
            for style in "contiguous", "transposed":
                styles = ["contiguous"] * 3 + [style] * 2
                assert torch.equal(
                    multiply(ops, a, b, a_scale, scale, layout, styles=styles), expected
                )


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["NN", "NT"])
@pytest.mark.parametrize("m", [1, 10, 16, 20])
@pytest.mark.parametrize("groups", [1, 20])
def test_a_large_strided_b_is_exact(ops, m, groups, layout):
    a, b, b_scale = small_integers(m, 2400), small_integers(2400, 70), powers_of_two(groups, 70)
    expected = (exact(a) @ exact(b, b_scale)).float()
    for style in STRIDES:
        out = multiply(ops, a, b, None, b_scale, layout, styles=[style] * 5)
        assert torch.equal(out, expected)


@pytest.mark.parametrize("m", [2, 40])
@pytest.mark.parametrize("at", [8, 9])
def test_an_inf_at_the_edge_of_an_odd_group_stays_inf(ops, m, at):
    a, b = oracle.encode(torch.ones(m, 27)), oracle.encode(torch.ones(27, 20))
    a[0, at], b[at, 3] = 0x6F, 0x6F
    b_scale = powers_of_two(3, 20)
    out = multiply(ops, a, b, None, b_scale, "NT")
    assert_same_bits(out, (exact(a) @ exact(b, b_scale)).float())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("m", [2, 32, 40])
def test_every_code_against_the_identity(ops, m, layout):
    b = oracle.random_codes(m, 4000)
    assert len(b.unique()) == 253
    assert torch.equal(multiply(ops, oracle.encode(torch.eye(m)), b, None, None, layout), exact(b))


@pytest.mark.parametrize("m", [2, 40])
@pytest.mark.parametrize("groups", [1, 2, 64])
@pytest.mark.parametrize("exponents", [(-60, -60), (40, 40), (-60, 40), (40, -60)])
def test_the_ends_of_the_scale_range(ops, m, groups, exponents):
    a, b = oracle.random_codes(m, 128), oracle.random_codes(128, 20)
    a_scale = torch.full((m, groups), 1.3 * 2.0 ** exponents[0]).clamp(max=2.0**40)
    b_scale = torch.full((groups, 20), 1.7 * 2.0 ** exponents[1]).clamp(max=2.0**40)
    check(ops, a, b, a_scale, b_scale, "NT")


@pytest.mark.parametrize("layout", ["NN", "NT"])
@pytest.mark.parametrize("m", [2, 16, 40])
def test_a_large_float_a_beside_a_large_scale_along_k(ops, m, layout):
    a, b = torch.full((m, 256), 2.0**90), oracle.encode(torch.full((256, 20), 2.0**-15))
    out = multiply(ops, a, b, None, torch.full((256, 1), 2.0**40), layout)
    assert torch.equal(out, torch.full((m, 20), 2.0**123))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("m", [1, 32, 40])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_float_a_keeps_its_full_precision(ops, dtype, m, layout):
    a, identity = torch.randn(m, 70).to(dtype), oracle.encode(torch.eye(70))
    assert_same_bits(multiply(ops, a, identity, None, None, layout), a)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("m", [3, 15, 40])
@pytest.mark.parametrize("code", [0x80, 0x6F, 0xEF])
def test_inf_and_nan_reach_their_own_results_only(ops, m, layout, code):
    a, b = oracle.encode(1 + torch.rand(m, 71)), oracle.encode(1 + torch.rand(71, 50))
    a[1, 70], b[70, 49], b[0, 3] = code, code, code
    out, expected = multiply(ops, a, b, None, None, layout), exact(a) @ exact(b)
    assert_same_bits(out, expected.float())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("m", [3, 15, 40])
@pytest.mark.parametrize("groups", [1, 3, 339])
def test_nan_from_an_earlier_call_leaves_no_trace(ops, m, groups, layout):
    a, b = (torch.full(shape, 0x80, dtype=torch.uint8) for shape in ((m, 384), (384, 64)))
    nan_scale = torch.full((384 if groups == 339 else groups, 64), math.nan)
    assert multiply(ops, a, b, None, nan_scale, layout).isnan().all()
    a, b = oracle.normal_codes(m, 339), oracle.normal_codes(339, 50)
    check(ops, a, b, None, oracle.random_scale(groups, 50), layout)


def test_k_of_zero_gives_the_bias_whatever_the_scales(ops):
    a, b, nan = oracle.random_codes(3, 0), oracle.random_codes(0, 5), torch.tensor(math.nan)
    bias = torch.randn(5)
    assert torch.equal(ops.matmul(a, b, nan, nan, bias=bias), bias.expand(3, 5))
    assert torch.equal(ops.matmul(a, b, nan, nan), torch.zeros(3, 5))


@pytest.mark.parametrize("m", [2, 30])
def test_expanded_operands(ops, m):
    a, b = oracle.normal_codes(1, 1).expand(m, 70), oracle.normal_codes(70, 1).expand(70, 33)
    scale, bias = torch.tensor(0.3).expand(70, 33), torch.tensor(2.0).expand(33)
    assert_within_bound(ops.matmul(a, b, None, scale, bias=bias), exact(a), exact(b, scale), bias)


def test_autocast_and_matmul_precision_change_nothing(ops):
    a, b = torch.randn(40, 64), oracle.normal_codes(64, 48)
    expected = ops.matmul(a, b)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", dtype=torch.bfloat16):
            assert_same_bits(ops.matmul(a, b), expected)
    finally:
        torch.set_float32_matmul_precision("highest")
