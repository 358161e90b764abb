import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
from oracle import FLOATS, STRIDES, assert_same_bits, assert_within_bound, exact, restride


def slices(counts):
    ends = torch.tensor(counts, dtype=torch.int64).cumsum(0).tolist()
    return [slice(end - count, end) for end, count in zip(ends, counts, strict=True)]


def poison_padding(total, *tensors):
    for tensor in tensors:
        if tensor is not None and tensor.shape[0] > 1:
            tensor[total:] = math.nan if tensor.is_floating_point() else 0x80


def both_encodings(ops, a, b, counts, a_scale, b_scale, layout, dtype=None, bias=None):
    counts = torch.tensor(counts, dtype=torch.int64)
    ends = restride(counts.cumsum(0).int(), "every other")
    out = ops.grouped_matmul(a, b, ends, a_scale, b_scale, layout, 0, dtype, bias)
    assert_same_bits(
        ops.grouped_matmul(a, b, counts, a_scale, b_scale, layout, 1, dtype, bias), out
    )
    return out


def check_rows(out, a, b, counts, a_scale, b_scale, layout, bias):
    a, b = exact(a, a_scale), exact(b, b_scale)
    assert out.shape == (a.shape[0], b.shape[1 if layout == "NT" else 2])
    for group, rows in enumerate(slices(counts)):
        weight = b[group].t() if layout == "NT" else b[group]
        assert_within_bound(out[rows], a[rows], weight, None if bias is None else bias[group])
    assert (out[sum(counts) :] == 0).all()


def check_k(out, a, b, counts, a_scale, b_scale):
    a, b = exact(a, a_scale), exact(b, b_scale)
    assert out.shape == (len(counts), a.shape[1], b.shape[1])
    for group, rows in enumerate(slices(counts)):
        assert_within_bound(out[group], a[rows].t(), b[rows])
        assert counts[group] or (out[group] == 0).all()


def scales(shape, split):
    options = [[n for n in range(1, size + 1) if size % n == 0] or [1] for size in shape]
    options[0] = [1, shape[0]] if split else options[0]
    shapes = st.tuples(*map(st.sampled_from, options))
    return st.none() | shapes.map(lambda sizes: oracle.random_scale(*sizes))


COUNTS = st.lists(st.sampled_from([0, 0, 1, 2, 5, 9, 20, 41]), max_size=6)
SIZES = st.sampled_from([0, 1, 6, 33, 64, 128])


@given(COUNTS, st.integers(0, 5), SIZES, SIZES, st.sampled_from(["NN", "NT"]), st.data())
def test_groups_of_rows(ops, counts, padding, n, k, layout, data):
    groups, m = len(counts), sum(counts) + padding
    a_type = data.draw(st.sampled_from([torch.uint8] * 3 + FLOATS))
    a = oracle.normal_codes(m, k) if a_type == torch.uint8 else torch.randn(m, k).to(a_type)
    b = oracle.normal_codes(groups, *((n, k) if layout == "NT" else (k, n)))
    a_scale = data.draw(scales(a.shape, True)) if a_type == torch.uint8 else None
    b_scale = data.draw(scales(b.shape, False))
    bias = torch.randn(groups, n) if data.draw(st.booleans()) else None
    poison_padding(sum(counts), a, a_scale)
    a, b, a_scale, b_scale, bias = (
        restride(tensor, data.draw(st.sampled_from(STRIDES)))
        for tensor in (a, b, a_scale, b_scale, bias)
    )
    dtype = data.draw(st.sampled_from([None, *FLOATS]))
    out = both_encodings(ops, a, b, counts, a_scale, b_scale, layout, dtype, bias)
    check_rows(out, a, b, counts, a_scale, b_scale, layout, bias)


@given(COUNTS, st.integers(0, 5), SIZES, SIZES, st.sampled_from([None, *FLOATS]), st.data())
def test_groups_of_k(ops, counts, padding, m, n, dtype, data):
    tokens = sum(counts) + padding
    a, b = oracle.normal_codes(tokens, m), oracle.normal_codes(tokens, n)
    a_scale, b_scale = data.draw(scales(a.shape, True)), data.draw(scales(b.shape, True))
    poison_padding(sum(counts), a, b, a_scale, b_scale)
    a, b, a_scale, b_scale = (
        restride(tensor, data.draw(st.sampled_from(STRIDES))) for tensor in (a, b, a_scale, b_scale)
    )
    out = both_encodings(ops, a, b, counts, a_scale, b_scale, "TN", dtype)
    check_k(out, a, b, counts, a_scale, b_scale)


@pytest.mark.parametrize("counts", [[0, 3, 0, 2, 0], [0, 0], [300, 0, 1, 17], [0] * 255 + [4]])
def test_all_three_products_of_a_routing(ops, counts):
    groups, m = len(counts), sum(counts) + 3
    n, k = (420, 270) if groups == 4 else (9, 20)
    x, dy, w = (
        oracle.normal_codes(m, k),
        oracle.normal_codes(m, n),
        oracle.normal_codes(groups, n, k),
    )
    row_scale, w_scale = oracle.random_scale(m, 1), oracle.random_scale(groups, 1, 1)
    poison_padding(sum(counts), x, dy, row_scale)
    for a, layout in ((x, "NT"), (dy, "NN")):
        out = both_encodings(ops, a, w, counts, row_scale, w_scale, layout)
        check_rows(out, a, w, counts, row_scale, w_scale, layout, None)
    out = both_encodings(ops, dy, x, counts, row_scale, None, "TN")
    check_k(out, dy, x, counts, row_scale, None)


def test_an_empty_group_ignores_its_nan_weights_and_scale(ops):
    a, b = oracle.normal_codes(4, 8), oracle.normal_codes(3, 8, 5)
    b_scale = torch.tensor([1.0, math.nan, 2.0]).view(3, 1, 1)
    b[1] = 0x80
    out = both_encodings(ops, a, b, [3, 0, 1], None, b_scale, "NN")
    check_rows(out, a, b, [3, 0, 1], None, b_scale, "NN", None)
