"""torch's own parallel styles on converted layers, alone and under FSDP2."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import lowp_ops
from lowp_ops.distributed import enable_8bit_all_gather
from lowp_ops.nn import HiFloat8GroupedLinear

from .ranks import mesh, on_ranks
from .runs import (
    Collectives,
    checkpoint_blocks,
    distance,
    language_model,
    mlp,
    parallelize,
    shard,
    train,
    train_alone,
    whole,
)
from oracle import assert_same

DELAYED = lowp_ops.DelayedScaling(warmup=1, interval=1, history=2)
EVEN = {"intermediate_size": 24, "num_hidden_layers": 1}

# Splitting a sum moves its last bits. Now and then that moves a later operand to the next code, a
# step of 6% or more in one element. This allows for a few such steps, and is still well below what
# scales from each rank's own amax cost, since those draw every element's rounding error afresh.
TOLERANCE = 0.01


def _results(layer, x, dy):
    x = x.clone().requires_grad_()
    out = layer(x)
    gradients = torch.autograd.grad(out, (x, *layer.parameters()), dy)
    return [whole(each) for each in (out, *gradients)]


def _split(layer, style):
    replicated = {"input_layouts": Replicate(), "output_layouts": Replicate()}
    return parallelize_module(layer, mesh(tp=2), style(**replicated))


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "direct"])
@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
@on_ranks(2)
def test_one_layer_differs_only_in_the_order_of_sums(style, recipe):
    """With uneven shards, and the largest values on one rank."""
    for index, inputs, outputs in ((0, 12, 25), (2, 25, 7)):
        x, dy = torch.randn(2, 3, inputs), torch.randn(2, 3, outputs)
        x[..., -1] *= 7
        dy[..., 0] *= 7
        expected = _results(mlp(recipe)[index], x, dy)
        actual = _results(_split(mlp(recipe)[index], style), x, dy)
        for one, other in zip(actual, expected, strict=True):
            assert (one - other).norm() < 2**-21 * other.norm()


@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
@on_ranks(2)
def test_one_layer_in_bfloat16(style):
    """Four roundings of 2^-9 lie between them: two partial sums, their sum, and the whole sum."""
    x, dy = torch.randn(2, 3, 12).bfloat16(), torch.randn(2, 3, 25).bfloat16()
    expected = _results(mlp()[0].bfloat16(), x, dy)
    actual = _results(_split(mlp()[0].bfloat16(), style), x, dy)
    for one, other in zip(actual, expected, strict=True):
        assert (one - other).float().norm() < 4 * 2**-9 * other.float().norm()


@on_ranks(2)
def test_only_amaxes_and_partial_sums_travel():
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(mlp(hidden=24), mesh(tp=2), plan)
    with Collectives() as sent:
        model(torch.randn(5, 12, requires_grad=True)).sum().backward()
    assert not sent.gathers
    assert sorted(sent.reductions) == [4, 4, 4, 4, 4 * 5 * 7, 4 * 5 * 12]
    assert all(each.grad.placements == each.placements for each in model.parameters())


@pytest.mark.parametrize(
    ("recipe", "sequence"),
    [("tensorwise", False), ("tensorwise", True), ("rowwise", True), (DELAYED, True)],
    ids=str,
)
@on_ranks(2)
def test_training(recipe, sequence):
    model = parallelize(language_model(recipe=None, **EVEN), mesh(tp=2), sequence)
    lowp_ops.convert(model, recipe)
    error = distance(train(model, 0), train_alone(language_model(recipe=recipe, **EVEN), 1, 0))
    print(f"{recipe}, sequence parallel {sequence}: {error:.1e}")
    assert error < TOLERANCE


@on_ranks(2)
def test_the_tolerance_would_not_hide_local_scales():
    model = parallelize(language_model(**EVEN), mesh(tp=2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lowp_ops.distributed._rules.max_over_ranks", lambda amaxes, group: amaxes)
        error = distance(train(model, 0), train_alone(language_model(**EVEN), 1, 0))
    print(f"local scales: {error:.1e}")
    assert error > 3 * TOLERANCE


class _RoundsEachHalf(lowp_ops.HiFloat8LinearStrategy):
    """In one process, what two ranks do to the product whose sum they split."""

    def __init__(self, layout):
        super().__init__()
        self.layout = layout

    def matmul(self, left, right, *, layout, output_dtype):
        if layout != self.layout:
            return super().matmul(left, right, layout=layout, output_dtype=output_dtype)
        b, b_scale = right.row_data, right.row_scale
        if layout == "NN":
            b, b_scale = right.col_data.t(), right.col_scale
        first, second = (
            torch.ops.lowp.hifloat8_matmul(*pair, left.row_scale, b_scale, "NT", output_dtype)
            for pair in zip(left.row_data.chunk(2, 1), b.chunk(2, 1), strict=True)
        )
        return first + second


def _rounding_each_half(name, module):
    return _RoundsEachHalf("NT" if name.endswith(("o_proj", "down_proj")) else "NN")


@pytest.mark.parametrize(
    ("dtype", "sequence", "recipe"),
    [(torch.float32, True, "tensorwise"), (torch.bfloat16, False, _rounding_each_half)],
    ids=["float32", "bfloat16"],
)
@on_ranks(4)
def test_under_fsdp2(dtype, sequence, recipe):
    """Partial sums in bfloat16 move so many codes that the lone process must round them too."""
    grid = mesh(dp=2, tp=2)
    replica = grid.get_local_rank("dp")
    ordinary, in_8_bits = language_model(**EVEN), language_model(**EVEN)
    enable_8bit_all_gather(in_8_bits)
    checkpoint_blocks(in_8_bits)
    history, other = (
        train(shard(parallelize(model, grid["tp"], sequence), dtype, grid["dp"]), replica)
        for model in (ordinary, in_8_bits)
    )
    assert_same(other, history)
    error = distance(history, train_alone(language_model(recipe=recipe, **EVEN), 2, replica, dtype))
    print(f"2-D mesh, {dtype}: {error:.1e}")
    assert error < TOLERANCE


@pytest.mark.parametrize("order", ["enable first", "parallelize first"])
@on_ranks(4)
def test_uneven_shards_on_both_axes_travel_as_codes(order):
    grid, x = mesh(dp=2, tp=2), torch.randn(5, 12)

    def run(enable):
        model = mlp()
        if order == "enable first":
            enable(model)
        plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
        parallelize_module(model, grid["tp"], plan)
        if order == "parallelize first":
            enable(model)
        fully_shard(model, mesh=grid["dp"])
        for _ in range(2):
            with Collectives() as sent:
                model(x).square().sum().backward()
        return [each.grad.to_local() for each in model.parameters()], sent

    (expected, floats), (actual, codes) = run(lambda model: None), run(enable_8bit_all_gather)
    assert_same(actual, expected)
    assert sum(codes.gathers) < 0.35 * sum(floats.gathers)
    assert codes.reductions.count(8) == 2  # both weights' amaxes, once along each axis


@pytest.mark.parametrize("dim", [0, 1, 2])
@on_ranks(4)
def test_experts_split_on_both_axes(dim):
    grid, x, ends = mesh(dp=2, tp=2), torch.randn(9, 8), torch.tensor([1, 1, 3, 4, 6, 8])

    def results(split=True, enable=False):
        torch.manual_seed(0)
        layer = HiFloat8GroupedLinear(6, 8, 12, bias=True)
        with torch.no_grad():
            layer.weight *= torch.arange(1.0, 7.0).view(6, 1, 1)
        rows = x
        if split:
            for name, placement in (("weight", Shard(dim)), ("bias", Replicate())):
                part = distribute_tensor(getattr(layer, name), grid["tp"], [placement])
                layer.register_parameter(name, torch.nn.Parameter(part))
            if enable:
                enable_8bit_all_gather(layer)
            fully_shard(layer, mesh=grid["dp"])
            rows = DTensor.from_local(x, grid["tp"])
        out = layer(rows, ends)
        out.square().sum().backward()
        return [whole(each) for each in (out, layer.weight.grad, layer.bias.grad)]

    actual = results(enable=True)
    assert_same(actual, results())
    torch.testing.assert_close(actual, results(split=False))


class _OwnHooks(lowp_ops.HiFloat8LinearStrategy):
    """Has the layer zero the padding and add the bias, in place of the ops."""

    def grouped_matmul(self, left, right, **options):
        return super().grouped_matmul(left, right, **options)


@pytest.mark.parametrize("dim", [1, 2])
@on_ranks(2)
def test_split_experts_with_hooks_of_ones_own(dim):
    tp, x, ends = mesh(tp=2), torch.randn(9, 8), torch.tensor([1, 1, 7])
    x[7:] = torch.nan
    weight, bias = torch.randn(3, 12, 8), torch.randn(3, 12)

    def results(x, weight, bias, ends):
        leaves = [each.detach().requires_grad_() for each in (x, weight, bias)]
        out = lowp_ops.grouped_linear(*leaves[:2], ends, leaves[2], strategy=_OwnHooks())
        return list(map(whole, (out, *torch.autograd.grad(out.square().sum(), leaves))))

    parts = [
        distribute_tensor(each, tp, [placement], src_data_rank=None)
        for each, placement in ((x, Replicate()), (weight, Shard(dim)), (bias, Replicate()))
    ]
    for listed in (ends, DTensor.from_local(ends, tp)):
        torch.testing.assert_close(results(*parts, listed), results(x, weight, bias, ends))


class _LocalExperts(HiFloat8GroupedLinear):
    def forward(self, x, ends):
        strategy = lowp_ops.HiFloat8LinearStrategy(keep_weight=False)
        return lowp_ops.grouped_linear(x, self.weight.to_local(), ends, strategy=strategy)


@on_ranks(4)
def test_expert_parallelism_on_local_experts():
    grid, x = mesh(dp=2, tp=2), torch.randn(9, 8, requires_grad=True)

    def results(enable):
        torch.manual_seed(0)
        layer = _LocalExperts(6, 8, 12)
        layer.weight = torch.nn.Parameter(distribute_tensor(layer.weight, grid["tp"], [Shard(0)]))
        enable(layer)
        out = fully_shard(layer, mesh=grid["dp"], reshard_after_forward=True)(
            x, torch.arange(3) * 4
        )
        out.square().sum().backward()
        return out, layer.weight.grad.to_local()

    assert_same(results(enable_8bit_all_gather), results(lambda layer: None))


@on_ranks(2)
def test_compiled_under_fsdp2():
    """The same code is compiled for both gathers, and the compiler's cache must tell them apart."""
    grid, x = mesh(dp=1, tp=2), torch.randn(5, 12, requires_grad=True)
    tp = grid["tp"]  # one object: Inductor fails on an equal mesh out of DTensor's cache

    def gradients(enable, compiled):
        torch.compiler.reset()
        plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
        model = parallelize_module(mlp(), tp, plan)
        if enable:
            enable_8bit_all_gather(model)
        if compiled:
            model.forward = torch.compile(model.forward, fullgraph=True)
        fully_shard(model, mesh=grid["dp"], reshard_after_forward=True)
        model(x).square().sum().backward()
        with torch.no_grad():
            out = model(x) + 0
        return [out, *(each.grad.to_local() for each in model.parameters())]

    ordinary = gradients(enable=False, compiled=True)
    assert_same(gradients(enable=True, compiled=True), ordinary)
    torch.testing.assert_close(ordinary, gradients(enable=False, compiled=False))


@on_ranks(2)
def test_delayed_scaling_must_come_after_parallelize_module():
    with pytest.raises(AttributeError, match="call convert after parallelize_module"):
        _split(mlp("delayed")[0], RowwiseParallel)
    with pytest.raises(ValueError, match="call convert after parallelize_module"):
        _split(mlp("delayed")[0], ColwiseParallel)(torch.randn(2, 12))
