"""What the common cases do not reach in the Ascend codec and host code."""

import math

import pytest
import torch

import lowp_ops
from lowp_ops import _cli
from lowp_ops._backends.ascend_model import model

import oracle
from case_table import Target, running_on
from oracle import assert_same_bits, exact, integer_codes

LOWP = torch.ops.lowp


@pytest.fixture(params=[("950", 1), ("950", 64), ("910b", 1), ("910b", 48)], ids=str, autouse=True)
def cores(request):
    chip, count = request.param
    with running_on(Target("ascend-model", cores=count, chip=chip)):
        yield count


def on_reference(op, *arguments):
    with lowp_ops.use_backend("reference"):
        return op(*arguments)


@pytest.mark.sweep
def test_the_check_command(cores, capsys):
    assert _cli.main(["check", "--backend", "ascend-model"]) == 0
    assert f"model of {cores} vector" in capsys.readouterr().out


@pytest.mark.sweep
def test_linear_trains():
    def losses():
        torch.manual_seed(0)
        linear = lowp_ops.nn.HiFloat8Linear
        network = torch.nn.Sequential(linear(20, 70), torch.nn.GELU(), linear(70, 3))
        optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
        x = torch.randn(90, 20)
        y, seen = x @ torch.randn(20, 3) / 4, []
        for _ in range(40):
            loss = (network(x) - y).square().mean()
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
        ((4, 9000, 2), [2, 1, 2]),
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


def test_a_freed_scale_is_an_error_and_not_a_scale_of_one():
    scale = torch.ones(4, 1)
    scale.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="needs 16 bytes of storage, but"):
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
        "product": lambda: LOWP.hifloat8_matmul(codes[:, :0], codes[:0]),
    }
    try:
        for kernel, call in calls.items():
            model.kernels.set_statuses(0, 507015)
            with pytest.raises(RuntimeError, match=f"_{kernel} failed with ACL status 507015: the"):
                call()
            model.kernels.set_statuses(107002, 0)
            with pytest.raises(RuntimeError, match="GetDeviceInfo failed with ACL status 107002"):
                call()
    finally:
        model.kernels.set_statuses(0, 0)


def test_a_launch_is_not_blamed_for_an_earlier_failure():
    model.kernels.set_statuses(207001, 0)
    try:
        with pytest.raises(RuntimeError, match="207001"):
            LOWP.hifloat8_amax(torch.ones(4, 4))
    finally:
        model.kernels.set_statuses(0, 0)
    assert LOWP.hifloat8_amax(torch.ones(4, 4)).item() == 1
