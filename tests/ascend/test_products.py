"""The Ascend product kernel, past the edges of its tiles, chunks, runs and slabs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import lowp_ops
from lowp_ops._backends import ascend_model
from lowp_ops._backends.ascend_model import model
from lowp_ops._backends.interface import Operands

import oracle
from case_table import Target, running_on
from oracle import exact, integer_codes

LOWP = torch.ops.lowp
A_TYPES = [torch.uint8, *oracle.FLOATS]


@pytest.fixture(params=["950", "910b"], autouse=True)
def chip(request):
    with running_on(Target("ascend-model", cores=6, chip=request.param)):
        yield request.param


def powers(*shape):
    return torch.exp2(torch.randint(-1, 2, shape).float())


def on_reference(op, *arguments):
    with lowp_ops.use_backend("reference"):
        return op(*arguments)


def agrees(op, *arguments):
    """Returns the model's counts."""
    model.kernels.take_counts()
    torch.testing.assert_close(op(*arguments), on_reference(op, *arguments), rtol=0, atol=0)
    return model.kernels.take_counts()


def floats_or_codes(dtype, *shape):
    codes = integer_codes(*shape)
    return codes if dtype == torch.uint8 else exact(codes).to(dtype)


@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
@pytest.mark.parametrize("dtype", A_TYPES)
@pytest.mark.parametrize("block", [1056, 528, 96, 33, 32, 16, 1])
def test_every_route_beyond_one_tile_and_one_chunk(chip, layout, dtype, block):
    model.choose(chip, 2)
    m, n, k = 273, 275, 1056
    a, a_scale = floats_or_codes(dtype, m, k), powers(m // 3, 3) if dtype == torch.uint8 else None
    b, b_scale = integer_codes(k, n), powers(k // block, n)
    if layout[0] == "T":
        a, a_scale = a.t().contiguous(), None if a_scale is None else a_scale.t()
    if layout[1] == "T":
        b, b_scale = b.t().contiguous(), b_scale.t().contiguous()
    bias = powers(n).to(torch.float32 if dtype == torch.uint8 else dtype)
    counts = agrees(LOWP.hifloat8_matmul, a, b, a_scale, b_scale, layout, torch.float32, bias)
    in_hif8 = chip == "950" and dtype == torch.uint8 and block >= 32
    assert counts["cube_type"] == ("HiF8" if in_hif8 else "bfloat16")
    assert counts["launches"] == (1 if chip == "950" else 2 + (dtype != torch.bfloat16))


def blocks_of(draw, shape, is_split):
    divisors = [[each for each in range(1, size + 1) if size % each == 0] for size in shape]
    if is_split:
        divisors[0] = [1, shape[0]]
    scale = powers(*(draw(st.sampled_from(each)) for each in divisors))
    return oracle.restride(
        scale, draw(st.sampled_from(["contiguous", "transposed", "every other"]))
    )


@pytest.mark.sweep
@given(data=st.data())
def test_groups_with_any_blocks_of_scales(chip, data):
    draw, sizes = data.draw, st.sampled_from([1, 17, 64, 132, 300, 576])
    layout, m, n, k = draw(st.sampled_from(["NN", "NT", "TN"])), *(draw(sizes) for _ in range(3))
    dtype = torch.uint8 if layout == "TN" else draw(st.sampled_from(A_TYPES))
    ends = torch.tensor(sorted(draw(st.lists(st.integers(0, m), min_size=4, max_size=4))))
    a, b = floats_or_codes(dtype, m, k), {"NN": (4, k, n), "NT": (4, n, k), "TN": (m, n)}[layout]
    a_scale = blocks_of(draw, (m, k), True) if dtype == torch.uint8 else None
    scales = a_scale, blocks_of(draw, b, layout == "TN")
    bias, ends = None if layout == "TN" else powers(4, n).half(), ends.int() if m % 2 else ends
    rest = layout, 0, draw(st.sampled_from(oracle.FLOATS)), bias
    agrees(LOWP.hifloat8_grouped_matmul, a, integer_codes(*b), ends, *scales, *rest)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_terms_keep_every_bit_of_a_float(dtype):
    a = oracle.every_pattern(dtype) if dtype == torch.float16 else torch.randn(1 << 14)
    a = a.nan_to_num(0, 0, 0).view(-1, 64)
    identity = LOWP.hifloat8_encode(torch.eye(64))
    assert torch.equal(LOWP.hifloat8_matmul(a, identity), a)


@pytest.mark.parametrize("pitch", [0, 5])
@pytest.mark.parametrize("dtype", A_TYPES)
def test_rows_that_overlap(dtype, pitch):
    a, b = (
        floats_or_codes(each, 400).as_strided((40, 70), (pitch, 1)) for each in (dtype, torch.uint8)
    )
    agrees(LOWP.hifloat8_matmul, a, b, None, powers(1, 2).expand(40, 2), "NT", torch.float32)


def test_an_expert_with_no_rows_costs_no_bytes():
    def moved(experts):
        counts = torch.zeros(experts, dtype=torch.int64).index_fill(0, torch.tensor([0, 1]), 2)
        arguments = (
            floats_or_codes(torch.bfloat16, 4, 512),
            integer_codes(experts, 256, 512),
            counts,
        )
        return agrees(LOWP.hifloat8_grouped_matmul, *arguments, None, None, "NT", 1)["bytes"]

    assert moved(12) - moved(2) < 256 * 512 // 16  # only the longer list


class Allocations(TorchDispatchMode):
    """The bytes of new tensors. Reading a tensor on the host would wait for an NPU."""

    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op == torch.ops.aten.empty.memory_format
        out = op(*args, **(kwargs or {}))
        self.bytes += out.nbytes
        return out


@pytest.mark.sweep
@pytest.mark.parametrize("experts", [1, 3])
def test_large_weights_take_bounded_scratch_and_no_wait(chip, experts):
    """Fine scales make three terms of each code, so the 910B needs panels of columns or experts."""
    n, k = 2560 if experts == 1 else 1024, 9216
    a, b = floats_or_codes(torch.bfloat16, 5, k), integer_codes(64, k).repeat(experts, n // 64, 1)
    scale, bias = powers(experts, n, 1).expand(-1, -1, k // 16).contiguous(), powers(experts, n)
    operands, counts = Operands(a, b, None, scale, bias, "NT"), torch.tensor([2, 0, 1][:experts])
    arguments = a, b, counts, None, scale, "NT", 1, torch.float32, bias
    expected = on_reference(LOWP.hifloat8_grouped_matmul, *arguments)
    out = torch.empty_like(expected)
    model.kernels.take_counts()
    with Allocations() as seen:
        ascend_model.grouped_matmul(operands, counts, 1, out)
    assert torch.equal(out, expected)
    assert model.kernels.take_counts()["launches"] == (1 if chip == "950" else 4)
    assert seen.bytes <= (0 if chip == "950" else 129 << 20)


@pytest.mark.parametrize("layout", ["NN", "TN"])
@pytest.mark.parametrize(
    ("entries", "kind", "counts"),
    [
        ([-7, 4, 2, 2**63 - 1], 0, [0, 4, 0, 5]),
        ([3, -(2**63), 2**63 - 1, 2**63 - 1], 1, [3, 0, 6, 0]),
    ],
)
def test_the_kernels_clamp_a_bad_group_list(layout, entries, kind, counts):
    a, b = integer_codes(9, 8), integer_codes(9, 5) if layout == "TN" else integer_codes(4, 8, 5)
    arguments = a, b, torch.tensor(counts), None, None, layout, 1
    expected = on_reference(LOWP.hifloat8_grouped_matmul, *arguments)
    out = torch.empty_like(expected)
    operands = Operands(a, b, None, None, None, layout)
    ascend_model.grouped_matmul(operands, torch.tensor(entries), kind, out)
    assert torch.equal(out, expected)


@pytest.mark.parametrize("pitch", [2**30 + 16, 2**31 + 16])
def test_offsets_past_32_bits(pitch):
    torch.use_deterministic_algorithms(False)  # which would touch every page
    rows = torch.empty_strided((3, 64), (pitch, 1), dtype=torch.uint8).copy_(integer_codes(3, 64))
    other = integer_codes(64, 5)
    assert torch.equal(LOWP.hifloat8_matmul(rows, other), (exact(rows) @ exact(other)).float())
    experts, a = rows.view(3, 8, 8), integer_codes(3, 8)
    out = LOWP.hifloat8_grouped_matmul(a, experts, torch.tensor([1, 2, 3]))
    assert torch.equal(out, (exact(a)[:, None] @ exact(experts))[:, 0].float())
