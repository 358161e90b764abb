"""What the common cases do not reach in the Ascend kernels and their adapter."""

import itertools
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lowp_ops
from lowp_ops import _cli
from lowp_ops._backends import _ascend_model, ascend_model
from lowp_ops._backends.ascend_ops import matmul
from lowp_ops._backends.interface import Operands

import oracle
from case_table import Target, running_on
from oracle import assert_same_bits, exact, integer_codes

LOWP = torch.ops.lowp


@pytest.fixture(params=[1, 5, 64], autouse=True)
def cores(request):
    with running_on(Target("ascend-model", cores=request.param)):
        yield request.param


def powers(*shape):
    return torch.exp2(torch.randint(-1, 2, shape).float())


def on_reference(op, *arguments):
    with lowp_ops.use_backend("reference"):
        return op(*arguments)


def test_the_check_command(cores, capsys):
    assert _cli.main(["check", "--backend", "ascend-model"]) == 0
    assert f"model of {cores} vector" in capsys.readouterr().out


def test_linear_trains():
    def losses():
        torch.manual_seed(0)
        linear = lowp_ops.nn.HiFloat8Linear
        model = torch.nn.Sequential(linear(20, 70), torch.nn.GELU(), linear(70, 3))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        x = torch.randn(90, 20)
        y, seen = x @ torch.randn(20, 3) / 4, []
        for _ in range(40):
            loss = (model(x) - y).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen.append(loss.item())
        return seen

    seen = losses()
    assert seen[-1] < seen[0] / 10
    assert seen == pytest.approx(on_reference(losses), rel=0.05)


@pytest.mark.parametrize("rounding", ["nearest", "hybrid"])
def test_quotients_beside_a_tie_under_any_scale(rounding):
    """A quotient that is 1 ulp off lands on the wrong side of the tie."""
    scale = torch.randint(1, 0x7F800000, (1 << 16, 1), dtype=torch.int32).view(torch.float32)
    grid = exact(torch.arange(128, dtype=torch.uint8)).sort().values[:-1]
    ties = ((grid[1:] + grid[:-1]) / 2)[torch.randint(len(grid) - 1, (len(scale), 3))]
    near = (ties * scale).float().view(torch.int32)
    x = torch.cat([near + step for step in range(-2, 3)], 1).view(torch.float32)
    expected = oracle.encode(x, scale, rounding)
    assert_same_bits(LOWP.hifloat8_encode(x, scale, rounding=rounding), expected)
    by_columns = LOWP.hifloat8_encode(x.t(), scale.t(), rounding=rounding)
    assert_same_bits(by_columns, expected.t())


def test_the_last_finite_quotient_saturates_and_the_next_is_inf():
    scale = torch.randint(1, 0x3F800000, (1 << 14, 1), dtype=torch.int32).view(torch.float32)
    overflowing = (scale.double() * 2.0**128).float()
    x = torch.cat([overflowing.nextafter(torch.zeros(())), overflowing], 1)
    assert LOWP.hifloat8_encode(x, scale).unique(dim=0).tolist() == [[0x6E, 0x6F]]


@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((3, 16384), [1, -1]),
        ((3, 16385), [1, -1]),
        ((2, 32768), [1, -1]),
        ((2, 100_000), [1, -1]),
        ((2500, 3), [1, -1]),
        ((9000, 3), [-1, 1]),
        ((256, 1100), [128, 1]),
        ((2, 700, 300), [1, -1, 1]),
        ((3, 4, 40_000), [-1, 1, -1]),
        ((4, 6, 4, 6), [2, 3, 2, 3]),
        ((3000,), [1]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_blocks_around_the_size_of_a_tile(shape, block, dtype):
    x = (torch.randn(shape) * oracle.random_scale(*shape, octaves=6)).to(dtype)
    valid = shape[0] * 2 // 3
    x[valid:] = 0
    expected_codes, expected_scale = oracle.quantize(x, 15.0, block, "hybrid")
    x[valid:] = math.nan
    options = {"rounding": "hybrid", "valid_rows": torch.tensor(valid)}
    codes, scale = LOWP.hifloat8_quantize(x, 15.0, block, **options)
    assert_same_bits(scale, expected_scale)
    assert_same_bits(codes, expected_codes)
    values = LOWP.hifloat8_dequantize(codes, scale, dtype)
    assert_same_bits(values, oracle.dequantize(codes, scale, dtype))


class Allocations(TorchDispatchMode):
    """The most elements in a new tensor. Reading a tensor on the host would wait for an NPU."""

    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op != torch.ops.aten._local_scalar_dense.default
        out = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.largest = max(self.largest, out.numel())
        return out


def products():
    """Exact products that are larger than a panel of 40 x 40 in every dimension."""
    m, n, k, counts = 150, 90, 120, torch.tensor([0, 70, 1, 0, 60, 0])
    for a_type, k_blocks, style in itertools.product(
        [torch.uint8, *oracle.FLOATS], [1, 5], ["contiguous", "transposed", "every other"]
    ):
        is_codes = a_type == torch.uint8
        a = oracle.restride(
            integer_codes(m, k) if is_codes else exact(integer_codes(m, k)).to(a_type), style
        )
        a_scale = powers(m, k_blocks) if is_codes else None
        b, b_scale = oracle.restride(integer_codes(6, k, n), style), powers(3, k_blocks, 10)
        bias = powers(6, n)
        yield Operands(a, b[0], a_scale, b_scale[0], bias[0], "NN"), None
        yield Operands(a, b, a_scale, b_scale, bias, "NN"), counts
        yield Operands(a, b[..., :7], a_scale, None, None, "NN"), counts
        if is_codes:
            a_scale = powers(m if k_blocks > 1 else 1, 4)
            yield Operands(a, integer_codes(m, n), a_scale, powers(1, n), None, "TN"), counts
            yield Operands(a[:, :20], integer_codes(m, 30), a_scale, None, None, "TN"), counts


@pytest.mark.parametrize("cores", [5], indirect=True)
def test_many_panels_in_bounded_scratch_without_a_wait(monkeypatch):
    monkeypatch.setattr(matmul, "PANEL_SIDE", 40)
    for operands, counts in products():
        a, b, a_scale, b_scale, bias, layout = operands
        rest = (a_scale, b_scale, layout, *([] if counts is None else [1]), torch.float32, bias)
        if counts is None:
            expected = on_reference(LOWP.hifloat8_matmul, a, b, *rest)
        else:
            expected = on_reference(LOWP.hifloat8_grouped_matmul, a, b, counts, *rest)
        out = torch.empty_like(expected)
        with Allocations() as seen, monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "tolist", None)
            ascend_model.grouped_matmul(operands, counts, 1, out)
        assert torch.equal(out, expected)
        assert 0 < seen.largest <= 40 * 40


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


def test_a_freed_scale_is_an_error_and_not_a_scale_of_one():
    scale = torch.ones(4, 1)
    scale.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"shape \[4, 1\] needs 16 bytes of storage, got 0"):
        LOWP.hifloat8_encode(torch.ones(4, 4), scale)


def test_flushing_subnormals_on_the_host_does_not_reach_the_model():
    x, scale = torch.tensor([3e-39]), torch.tensor(1e-39)
    torch.set_flush_denormal(True)
    try:
        codes = LOWP.hifloat8_encode(x, scale)
    finally:
        torch.set_flush_denormal(False)
    assert exact(codes).item() == 3


def test_a_failing_runtime_call_raises_with_its_status():
    x, codes = torch.ones(4, 4), integer_codes(4, 4)
    calls = {
        "amax": lambda: LOWP.hifloat8_amax(x),
        "quantize": lambda: LOWP.hifloat8_quantize(x),
        "encode": lambda: LOWP.hifloat8_encode(x),
        "dequantize": lambda: LOWP.hifloat8_dequantize(codes),
        "multiply": lambda: LOWP.hifloat8_matmul(codes, codes),
        "finish": lambda: LOWP.hifloat8_matmul(codes[:, :0], codes[:0]),
    }
    try:
        for kernel, call in calls.items():
            _ascend_model.set_statuses(0, 507015)
            with pytest.raises(RuntimeError, match=f"_{kernel} failed with ACL status 507015: the"):
                call()
            _ascend_model.set_statuses(107002, 0)
            with pytest.raises(RuntimeError, match="GetDeviceInfo failed with ACL status 107002"):
                call()
    finally:
        _ascend_model.set_statuses(0, 0)


def test_a_launch_is_not_blamed_for_an_earlier_failure():
    _ascend_model.set_statuses(207001, 0)
    try:
        with pytest.raises(RuntimeError, match="207001"):
            _ascend_model.vector_cores()
    finally:
        _ascend_model.set_statuses(0, 0)
    assert LOWP.hifloat8_amax(torch.ones(4, 4)).item() == 1
