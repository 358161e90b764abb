"""Each op on DTensors, in every placement, against the same op on whole tensors."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import lowp_ops.distributed  # noqa: F401

from .ranks import mesh, on_ranks
from .runs import Collectives, whole
from oracle import assert_same

ops = torch.ops.lowp
PLACEMENTS = (Replicate(), Shard(0), Shard(1))


def spread(tensor, *placements):
    on = mesh(tp=2) if len(placements) == 1 else mesh(dp=2, tp=2)
    return None if tensor is None else distribute_tensor(tensor, on, placements, src_data_rank=None)


def _check_codec(x, block, placements, **options):
    codes, scale = ops.hifloat8_quantize(x, 224.0, block, **options)
    parts = spread(x, *placements)
    actual = ops.hifloat8_quantize(parts, 224.0, block, **options)
    assert_same(list(map(whole, actual)), [codes, scale])
    assert_same(whole(ops.hifloat8_dequantize(*actual)), ops.hifloat8_dequantize(codes, scale))
    assert_same(whole(ops.hifloat8_encode(parts, scale)), ops.hifloat8_encode(x, scale))
    rows = {"valid_rows": options.get("valid_rows")}
    assert_same(whole(ops.hifloat8_amax(parts, block, **rows)), ops.hifloat8_amax(x, block, **rows))


@pytest.mark.parametrize(
    "options", [{}, {"rounding": "hybrid"}, {"valid_rows": torch.tensor([2])}], ids=str
)
@on_ranks(2)
def test_codec(options):
    blocks = None, [1, -1], [-1, 1], [1, 4], [1, 6], [1, 1]
    for rows, block, placement in itertools.product((0, 1, 5), blocks, PLACEMENTS):
        _check_codec(torch.randn(rows, 12).bfloat16(), block, [placement], **options)
    for dim in range(3):
        _check_codec(torch.randn(3, 5, 7), [1, -1, -1], [Shard(dim)], **options)


@on_ranks(4)
def test_codec_on_two_axes():
    blocks = None, [1, -1], [1, 6], [1, 3]
    for block, *placements in itertools.product(blocks, PLACEMENTS, PLACEMENTS):
        _check_codec(torch.randn(5, 12), block, placements)


@pytest.mark.parametrize("value", [float("nan"), -float("nan"), -float("inf")])
@on_ranks(2)
def test_a_special_value_on_either_rank_reaches_both(value):
    for row in (0, -1):
        x = torch.randn(4, 3)
        x[row, 0] = value
        amax = ops.hifloat8_amax(spread(x, Shard(0))).to_local()
        torch.testing.assert_close(amax, torch.tensor([[abs(value)]]), equal_nan=True)


@on_ranks(2)
def test_partial_sums_are_added_before_quantizing():
    parts = torch.randn(2, 4, 6)
    x = DTensor.from_local(parts[dist.get_rank()], mesh(tp=2), [Partial()])
    assert_same(tuple(map(whole, ops.hifloat8_quantize(x))), ops.hifloat8_quantize(parts.sum(0)))


def _operand(shape, block):
    """Small integers under powers of two, whose products are exact in any order."""
    codes = ops.hifloat8_encode(torch.randint(-4, 5, shape).float())
    scale = ops.hifloat8_amax(torch.zeros(shape), block)
    return codes, 2.0 ** torch.randint(-2, 3, scale.shape)


def _check_matmul(layout, blocks, a_placements, b_placements):
    a, a_scale = _operand((5, 12) if layout[0] == "N" else (12, 5), blocks[layout[0] == "T"])
    b, b_scale = _operand((7, 12) if layout[1] == "T" else (12, 7), blocks[layout[1] == "N"])
    bias = torch.arange(7.0)
    out = ops.hifloat8_matmul(
        spread(a, *a_placements),
        spread(b, *b_placements),
        a_scale,
        spread(b_scale, *b_placements),
        layout,
        bias=spread(bias, *[Replicate()] * len(a_placements)),
    )
    assert_same(whole(out), ops.hifloat8_matmul(a, b, a_scale, b_scale, layout, bias=bias))


@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
@on_ranks(2)
def test_matmul(layout):
    along_k = [(None, None), *(([1, size], [size, 1]) for size in (-1, 4, 6))]
    for blocks, a, b in itertools.product(along_k, PLACEMENTS, PLACEMENTS):
        _check_matmul(layout, blocks, [a], [b])


@on_ranks(4)
def test_matmul_on_two_axes():
    for placements in itertools.product(PLACEMENTS[1:], repeat=4):
        _check_matmul("NT", ([1, 6], [6, 1]), placements[:2], placements[2:])


@pytest.mark.parametrize("layout", ["NN", "NT", "TN"])
@on_ranks(2)
def test_grouped_matmul(layout):
    ends = torch.tensor([2, 2, 5])
    a, a_scale = _operand((6, 9), [1, -1])
    shape = {"NN": (3, 9, 7), "NT": (3, 7, 9), "TN": (6, 7)}[layout]
    b, b_scale = _operand(shape, [1, *[-1] * (len(shape) - 1)])
    bias = None if layout == "TN" else torch.arange(21.0).view(3, 7)
    expected = ops.hifloat8_grouped_matmul(a, b, ends, a_scale, b_scale, layout, bias=bias)
    for left, right in itertools.product(PLACEMENTS, (Replicate(), *map(Shard, range(b.dim())))):
        parts = spread(a, left), spread(b, right), ends, a_scale, b_scale, layout
        out = ops.hifloat8_grouped_matmul(*parts, bias=spread(bias, Replicate()))
        assert_same(whole(out), expected)


@on_ranks(2)
def test_floats_times_codes_has_gradients():
    x, bias = torch.randint(-4, 5, (5, 12)).float(), torch.arange(7.0)
    codes, scale = _operand((7, 12), [1, -1])

    def gradients(x, codes, bias):
        leaves = x.requires_grad_(), bias.requires_grad_()
        out = ops.hifloat8_matmul(x, codes, None, scale, "NT", bias=bias)
        return list(map(whole, torch.autograd.grad(out.square().sum(), leaves)))

    for placement in PLACEMENTS:
        parts = spread(x, Replicate()), spread(codes, placement), spread(bias, Replicate())
        assert_same(gradients(*parts), gradients(x.clone(), codes, bias.clone()))


@pytest.mark.parametrize("group_list_type", [0, 1])
@on_ranks(2)
def test_grouped_floats_times_codes_has_gradients(group_list_type):
    x, bias = torch.randint(-4, 5, (6, 12)).float(), torch.arange(21.0).view(3, 7)
    codes, scale = _operand((3, 7, 12), [1, -1, -1])
    groups = torch.tensor([2, 0, 3] if group_list_type else [2, 2, 5])

    def gradients(x, codes, groups, bias):
        leaves = x.requires_grad_(), bias.requires_grad_()
        options = {"layout": "NT", "group_list_type": group_list_type, "bias": bias}
        out = ops.hifloat8_grouped_matmul(x, codes, groups, None, scale, **options)
        return list(map(whole, torch.autograd.grad(out.square().sum(), leaves)))

    expected = gradients(x.clone(), codes, groups, bias.clone())
    for placement in (*PLACEMENTS, Shard(2)):
        for listed in (groups, spread(groups, Replicate())):
            parts = spread(x, Replicate()), spread(codes, placement), listed
            assert_same(gradients(*parts, spread(bias, Replicate())), expected)


@on_ranks(2)
def test_bad_arguments_raise_on_every_rank_before_any_collective():
    x, codes = spread(torch.randn(5, 12), Shard(1)), torch.zeros(7, 12, dtype=torch.uint8)
    elsewhere = distribute_tensor(codes, mesh(dp=2), src_data_rank=None)
    with Collectives() as sent:
        with pytest.raises(ValueError, match=r"block must have .* of x \[5, 12\]"):
            ops.hifloat8_quantize(x, 15.0, [1, 5])
        with pytest.raises(ValueError, match="same K in layout NN, got 12"):
            ops.hifloat8_matmul(x, spread(codes, Shard(0)))
        with pytest.raises(TypeError, match="b must be a DTensor like a, got a plain tensor"):
            ops.hifloat8_matmul(x, codes, layout="NT")
        with pytest.raises(ValueError, match=r"b must be on .*tp=2.* like a, got .*dp=2"):
            ops.hifloat8_matmul(x, elsewhere, layout="NT")
    assert not sent.gathers + sent.reductions
