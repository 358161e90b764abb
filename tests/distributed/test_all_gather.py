"""The 8-bit all-gather in the corners of a training script."""

import contextlib
import functools
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from transformers.pytorch_utils import Conv1D

import lowp_ops
from lowp_ops.distributed import enable_8bit_all_gather

from .ranks import mesh, on_ranks
from .runs import Collectives, mlp, shard_mlp, whole
from oracle import assert_same

X = torch.linspace(-2, 3, 5 * 12).sin().view(5, 12)


def step(model):
    out = model(X + dist.get_rank())
    out.square().sum().backward()
    return [out.detach(), *(whole(each.grad) for each in model.parameters() if each.requires_grad)]


def shard_root(model):
    """The root's weights stay gathered after forward."""
    return fully_shard(model, mesh=mesh(dp=2))


def compare(script, make=mlp, shard=shard_mlp):
    """Runs `script(model)` under both gathers, and checks that one of them really sent codes."""
    results, bytes_sent = [], []
    for enable in (lambda model: None, enable_8bit_all_gather):
        torch.manual_seed(0)
        model = make()
        enable(model)
        results.append(script(shard(model)))
        with Collectives() as sent, torch.no_grad():
            model.reshard()
            model(X)
        bytes_sent.append(sum(sent.gathers))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    assert bytes_sent[1] < 0.6 * bytes_sent[0]
    return results[1]


@pytest.mark.parametrize("rank", [0, 1])
@on_ranks(2)
def test_a_nan_on_one_rank_reaches_all(rank):
    """Its amax makes every rank's scale 1, as in one process. The other features show the scale."""

    def script(model):
        if dist.get_rank() == rank:
            model.weight.detach().to_local()[0, 0] = -torch.nan
        return model(X).detach()

    out = compare(script, lambda: mlp()[0], lambda model: fully_shard(model, mesh=mesh(dp=2)))
    assert out.isnan().any(0).nonzero().tolist() == [[13 * rank]]


@on_ranks(2)
def test_scales_follow_weights_however_they_change():
    def script(model):
        results = []
        for run in (model, model, model[0], model, model.forward):
            if dist.get_rank() == 1:
                model.state_dict()["0.weight"].to_local().mul_(3)
            out = run(X)
            out.sum().backward()
            results.append(out.detach())
        model.state_dict()["2.weight"].mul_(5)
        model[2].unshard()
        return results + step(model)

    compare(script)


@on_ranks(2)
def test_a_failed_forward_leaves_no_scale_behind():
    def script(model):
        step(model)
        hook = model[1].register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(X)
        hook.remove()
        model.reset_iter_state()
        model.state_dict()["0.weight"].mul_(5)
        return model[0](X).detach()

    compare(script)


@on_ranks(2)
def test_weights_of_the_root_share_the_reduction():
    model = mlp()
    enable_8bit_all_gather(model)
    fully_shard(model, mesh=mesh(dp=2), reshard_after_forward=True)
    step(model)
    with Collectives() as sent:
        model(X).sum().backward()
    assert sent.reductions == [8]


@on_ranks(2)
def test_a_call_on_one_rank_before_sharding():
    model = mlp()
    enable_8bit_all_gather(model)
    if dist.get_rank() == 0:
        assert lowp_ops.diagnose(model, X).rows == lowp_ops.diagnose(mlp(), X).rows
    step(shard_root(model))
    with Collectives() as sent:
        model(X).sum().backward()
    assert sent.reductions == [8]


@pytest.mark.parametrize("assign", [False, True])
@on_ranks(2)
def test_loading_while_an_evaluation_has_left_weights_gathered(assign):
    def script(model):
        state = {key: 3 * value for key, value in model.state_dict().items()}
        with torch.no_grad():
            model(X)
        model.load_state_dict(state, assign=assign)
        return step(model)

    compare(script, shard=shard_root)


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(2)
def test_training_on_weights_gathered_in_inference_mode(compiled):
    """Both ways save the gathered scale for backward."""

    def make():
        model = mlp(None)
        lowp_ops.convert(model, keep_weight=not compiled)
        if compiled:
            torch.compiler.reset()
            model[2].compile(backend="aot_eager")
        return model

    def script(model):
        step(model)
        with torch.inference_mode():
            model(X)
        return step(model)

    compare(script, make, shard_root)


@on_ranks(2)
def test_accumulation_clipping_prefetching_and_evaluation():
    def script(model):
        model[0].set_modules_to_forward_prefetch([model[2]])
        optimizer = torch.optim.Adam(model.parameters())
        for sync in (False, True):
            model.set_requires_gradient_sync(sync)
            model(X * sync + 1).sum().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        with torch.no_grad():
            evaluated = model(X)
        with torch.inference_mode():
            inferred = model(X)
        return [whole(norm), evaluated, inferred, *step(model)]

    compare(script)


@pytest.mark.parametrize(
    "context",
    [
        torch.autograd.graph.save_on_cpu,
        lowp_ops.compress_saved_tensors,
        contextlib.nullcontext,
    ],
)
@pytest.mark.parametrize("keep_weight", [None, True])
@on_ranks(2)
def test_saved_tensor_hooks_and_autocast(keep_weight, context):
    def make():
        model = mlp(None)
        lowp_ops.convert(model, keep_weight=keep_weight)
        return model

    def script(model):
        with context(), torch.autocast("cpu"):
            return step(model) + step(model)

    compare(script, make)


@on_ranks(2)
def test_pinned_offloading_needs_kept_weights():
    def run(keep_weight):
        model = mlp(None)
        lowp_ops.convert(model, keep_weight=keep_weight)
        enable_8bit_all_gather(model)
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return step(shard_mlp(model))

    assert_same(run(keep_weight=True), step(shard_mlp(mlp())))
    with pytest.raises(RuntimeError, match="needs a weight's float values"):
        run(keep_weight=None)


@on_ranks(2)
def test_selective_checkpointing_in_a_wrapper():
    kept = [torch.ops.lowp.hifloat8_quantize.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, kept)

    def shard(model):
        for index in (0, 2):
            model[index] = checkpoint_wrapper(model[index], context_fn=contexts)
        return shard_mlp(model)

    compare(lambda model: [step(model), list(map(whole, model.state_dict().values()))], shard=shard)


@on_ranks(2)
def test_compiling_the_whole_sharded_model():
    def script(model):
        compiled = torch.compile(model, backend="aot_eager")
        first = step(compiled)
        torch.optim.SGD(model.parameters(), lr=0.5).step()
        return first + step(compiled)

    def shard(model):
        return fully_shard(model, mesh=mesh(dp=2), reshard_after_forward=True)

    torch.compiler.reset()
    compare(script, shard=shard)


@on_ranks(2)
def test_a_layer_that_is_never_called():
    def make():
        model = mlp()
        model[0].spare = lowp_ops.nn.HiFloat8Linear(12, 4)
        return model

    def script(model):
        model.set_reduce_scatter_unused_params(True)
        return step(model)

    compare(script, make)


@on_ranks(2)
def test_frozen_weights_conv1d_and_other_quantizer_settings():
    def make():
        model = nn.Sequential(Conv1D(25, 12), nn.ReLU(), nn.Linear(25, 1))  # one shard is empty
        model[2].weight.requires_grad_(False)
        quantizer = lowp_ops.HiFloat8Quantizer(224, rounding="hybrid")
        lowp_ops.convert(model, lambda *_: lowp_ops.HiFloat8LinearStrategy(None, quantizer))
        return model

    policy = MixedPrecisionPolicy(torch.float16)
    compare(step, make, lambda model: shard_mlp(model, mp_policy=policy))


@pytest.mark.parametrize("assign", [False, True])
@on_ranks(2)
def test_a_model_built_on_the_meta_device(assign):
    def make():
        with torch.device("meta"):
            return mlp()

    def script(model):
        if not assign:
            model.to_empty(device="cpu")
            model[0].reset_parameters()
        model.load_state_dict(shard_mlp(mlp()).state_dict(), assign=assign)
        return step(model)

    assert_same(compare(script, make), step(shard_mlp(mlp())))


@on_ranks(2)
def test_an_early_state_dict_follows_training_on_short_shards_too():
    def script(model):
        state = model.state_dict()
        step(model)
        torch.optim.SGD(model.parameters(), lr=0.5).step()
        assert_same(list(map(whole, state.values())), list(map(whole, model.parameters())))
        assert all(type(each.to_local()) is torch.Tensor for each in state.values())
        return list(map(whole, state.values()))

    compare(script)


@pytest.mark.parametrize("change", ["revert", "rowwise", "delayed", "read", "save"])
@on_ranks(2)
def test_codes_never_pass_for_floats(change):
    model = mlp()
    enable_8bit_all_gather(model)
    error = pytest.raises(RuntimeError, match="needs a weight's float values")
    if change == "revert":
        lowp_ops.revert(model)
    elif change == "read":
        model[0].register_forward_hook(lambda layer, x, out: out / layer.weight.norm())
    elif change == "save":
        model[0].register_forward_hook(lambda layer, x, out: torch.save(layer.weight, io.BytesIO()))
        error = pytest.raises(TypeError, match="holds only codes")
    else:
        lowp_ops.convert(model, change)
    fully_shard(model, mesh=mesh(dp=2))
    with error:
        model(X)


@on_ranks(2)
def test_calling_it_after_sharding_is_refused():
    model = shard_mlp(mlp())
    with pytest.raises(ValueError, match="layer '0' is sharded already"):
        enable_8bit_all_gather(model)
    assert all(isinstance(each, DTensor) for each in model.parameters())
    assert_same(step(model), step(shard_mlp(mlp())))


@on_ranks(2)
def test_tying_a_weight_afterwards_is_refused():
    model = nn.Sequential(nn.Embedding(25, 12), mlp()[0])
    enable_8bit_all_gather(model)
    model[0].weight = model[1].weight
    with pytest.raises(ValueError, match=r"tied or moved to another module \(Embedding\)"):
        fully_shard(model, mesh=mesh(dp=2))(torch.arange(3))


@on_ranks(4)
def test_resharding_to_fewer_ranks_is_refused():
    model = mlp()
    enable_8bit_all_gather(model)
    with pytest.raises(ValueError, match="reshard_after_forward must be True, False or None"):
        shard_mlp(model, reshard_after_forward=2)(X)
