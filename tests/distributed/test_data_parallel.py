"""DDP and FSDP2, with the ordinary and the 8-bit all-gather, against one process."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import lowp_ops
from lowp_ops.distributed import enable_8bit_all_gather

from .ranks import COLLECTIVE_TIMEOUT, mesh, on_ranks
from .runs import (
    Collectives,
    batch,
    checkpoint_blocks,
    distance,
    language_model,
    mlp,
    saved_for_backward,
    shard,
    shard_mlp,
    train,
    train_alone,
)
from oracle import assert_same

DELAYED = lowp_ops.DelayedScaling(warmup=1, interval=1, history=2)
FAMILIES = ["Llama", "Mixtral", "GptOss"]


def in_8_bits(model):
    assert not any("layers" in name for name in enable_8bit_all_gather(model).skipped)
    return model


@pytest.mark.parametrize("engine", [DistributedDataParallel, shard])
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "direct", DELAYED], ids=str)
@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
@on_ranks(2)
def test_two_ranks_have_the_bits_of_one_process(family, recipe, engine):
    model, alone = language_model(family, recipe), language_model(family, recipe)
    assert_same(train(engine(model)), train_alone(alone))
    assert_same(lowp_ops.scaling_state_dict(model), lowp_ops.scaling_state_dict(alone))


@on_ranks(2)
def test_ddp_keeps_each_ranks_maxima_while_gradients_accumulate():
    """DDP broadcasts rank 0's buffers before each of these passes but the first."""
    sizes = [[1.0, 2.0], [8.0, 1.0]]  # by rank, then by pass
    model, alone = mlp(DELAYED), mlp(DELAYED)
    replica = DistributedDataParallel(model)
    for size in sizes[dist.get_rank()]:
        replica(torch.full((3, 12), size)).square().sum().backward()
    for size in (*sizes[0], *sizes[1]):
        alone(torch.full((3, 12), size)).square().sum().backward()
    lowp_ops.update_scales(model, group=dist.group.WORLD)
    lowp_ops.update_scales(alone)
    state = lowp_ops.scaling_state_dict(model)
    assert state["0.strategy.input_quantizer.history"][0] == 8
    assert_same(state, lowp_ops.scaling_state_dict(alone))


@pytest.mark.parametrize("pooled", [True, False])
@on_ranks(2)
def test_the_trainer_callback_pools_maxima(pooled):
    from lowp_ops.integrations.transformers import DelayedScalingCallback

    rank = dist.get_rank()
    own = [dist.new_group([each], COLLECTIVE_TIMEOUT) for each in range(2)][rank]
    callback = DelayedScalingCallback() if pooled else DelayedScalingCallback(group=own)
    model = mlp(DELAYED)
    model(torch.full((3, 12), 1.0 + rank))
    callback.on_optimizer_step(SimpleNamespace(world_size=2), None, None, model=model)
    recorded = lowp_ops.scaling_state_dict(model)["0.strategy.input_quantizer.history"][0]
    assert recorded == (2 if pooled else 1 + rank)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
@on_ranks(2)
def test_the_8bit_gather_changes_no_bit(family, dtype):
    history = train(shard(in_8_bits(language_model(family)), dtype))
    assert_same(history, train(shard(language_model(family), dtype)))
    assert_same(history, train_alone(language_model(family), dtype=dtype))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("prepare", [in_8_bits, None])
@on_ranks(2)
def test_activation_checkpointing(prepare, reentrant):
    model = language_model("Mixtral")
    checkpoint_blocks(model, reentrant)
    history = train(shard(prepare(model) if prepare else model, torch.bfloat16))
    assert_same(history, train_alone(language_model("Mixtral"), dtype=torch.bfloat16))


def _last_dimension(parameter):
    return Shard(parameter.dim() - 1)


@pytest.mark.parametrize(
    "options",
    [
        {"reshard_after_forward": False},
        {"reshard_after_forward": True},
        {"shard_placement_fn": _last_dimension},
        {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
    ],
    ids=lambda options: next(iter(options)),
)
@on_ranks(2)
def test_options_of_fully_shard(options):
    history = train(shard(in_8_bits(language_model("Mixtral")), **options))
    assert_same(history, train_alone(language_model("Mixtral")))


@pytest.mark.parametrize("kind", ["foreach", "fused"])
@on_ranks(2)
def test_optimizers_that_update_many_tensors_at_once(kind):
    def adamw(parameters):
        return torch.optim.AdamW(parameters, lr=0.01, **{kind: True})

    histories = [
        train(shard(model), optimizer=adamw)
        for model in (in_8_bits(language_model()), language_model())
    ]
    assert_same(*histories)


@pytest.mark.parametrize("sizes", [{"dp": 4}, {"replicate": 2, "dp": 2}, {"replicate": 4, "dp": 1}])
@on_ranks(4)
def test_four_ranks(sizes):
    """Over four ranks, three experts leave one shard empty."""
    history = train(shard(in_8_bits(language_model("Mixtral")), on=mesh(**sizes)))
    assert_same(history, train(shard(language_model("Mixtral"), on=mesh(**sizes))))
    # Four gradients are summed in another order. The first step has the same codes.
    assert distance(history[:1], train_alone(language_model("Mixtral"), 4)[:1]) < 2**-22


@on_ranks(2)
def test_compiled_blocks():
    torch.compiler.reset()
    family = "Mixtral"  # dense attention, and experts
    histories = []
    for model in (language_model(family), in_8_bits(language_model(family))):
        for block in model.model.layers:
            block.compile(backend="aot_eager", fullgraph=True)
        histories.append(train(shard(model, torch.bfloat16)))
    assert_same(*histories)
    assert_same(histories[0], train_alone(language_model(family), dtype=torch.bfloat16))


@pytest.mark.parametrize("backend", [None, "inductor"])
@on_ranks(2)
def test_no_unsharded_weight_lives_until_backward(backend):
    torch.compiler.reset()
    x = torch.randn(5, 12, requires_grad=True)
    expected = torch.autograd.grad(mlp()(x).square().sum(), x)

    def bytes_of_weights(model):
        for layer in (model[0], model[2]) if backend else ():
            layer.compile(backend=backend, fullgraph=True)
        with saved_for_backward() as saved:
            loss = model(x).square().sum()
        assert_same(torch.autograd.grad(loss, x), expected)
        return sum(size for shape, size in saved if shape in ((25, 12), (7, 25)))

    assert bytes_of_weights(shard_mlp(mlp())) == 0
    assert bytes_of_weights(shard_mlp(in_8_bits(mlp()))) == 0
    if backend is None:
        keeping = mlp(None)
        lowp_ops.convert(keeping, keep_weight=True)
        assert bytes_of_weights(shard_mlp(keeping)) == 25 * 12 + 7 * 25


@on_ranks(2)
def test_nor_do_unsharded_experts():
    def bytes_of_experts(model):
        with saved_for_backward() as saved:
            loss = model(**batch(0, 0)).loss
        loss.backward()
        return sum(size for shape, size in saved if shape in ((3, 48, 32), (3, 32, 24)))

    assert bytes_of_experts(language_model("Mixtral")) == 2 * 3 * 72 * 32
    assert bytes_of_experts(shard(language_model("Mixtral"))) == 0
    assert bytes_of_experts(shard(in_8_bits(language_model("Mixtral")))) == 0


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
@on_ranks(2)
def test_half_the_bytes_and_one_reduction_a_step(family):
    def second_step(prepare):
        sizes = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 255}
        model = shard(prepare(language_model(family, **sizes)), torch.bfloat16)
        for step in range(2):
            with Collectives() as sent:
                model(**batch(step, dist.get_rank())).loss.backward()
        return sent

    ordinary, codes = second_step(lambda model: model), second_step(in_8_bits)
    assert len(codes.gathers) == len(ordinary.gathers) == 5
    assert (len(codes.reductions), len(ordinary.reductions)) == (1, 0)
    sent = sum(codes.gathers) + sum(codes.reductions)
    print(f"{family}: {sent} bytes against {sum(ordinary.gathers)}")
    assert 0.5 < sent / sum(ordinary.gathers) <= 0.52
