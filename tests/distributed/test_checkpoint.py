"""torch.distributed.checkpoint across world sizes, and into a model that knows nothing of HiF8."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.utils._pytree import tree_map_only

import lowp_ops
from lowp_ops.distributed import enable_8bit_all_gather

from .ranks import mesh, on_ranks, run_on
from .runs import batch, language_model, mlp, parallelize, shard, shard_mlp, whole
from oracle import assert_same

DELAYED = lowp_ops.DelayedScaling(warmup=1, interval=1, history=2)


def _build(family, recipe):
    model = language_model(family, recipe, intermediate_size=26, num_hidden_layers=1)
    if recipe == "tensorwise":
        enable_8bit_all_gather(model)
    if family == "Llama" and dist.get_world_size() == 4:
        grid = mesh(dp=2, tp=2)
        shard(parallelize(model, grid["tp"]), on=grid["dp"])
    elif recipe is not None:
        shard(model)
    return model, torch.optim.AdamW(model.parameters())


def _state(model, optimizer):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "scaling": lowp_ops.scaling_state_dict(model)}


def _tensors(state):
    parts = state["model"], state["optimizer"]["state"], state["scaling"]
    return tree_map_only(torch.Tensor, whole, parts)


def _save(folder, family, recipe):
    model, optimizer = _build(family, recipe)
    replica = dist.get_rank() * 2 // dist.get_world_size()
    model(**batch(0, replica)).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    lowp_ops.update_scales(model, group=dist.group.WORLD)
    state = _state(model, optimizer)
    dcp.save(state, checkpoint_id=folder / "checkpoint")
    expected = _tensors(state), model(**batch(1, 0)).logits.detach()
    if dist.get_rank() == 0:
        torch.save(expected, folder / "expected")


def _load(folder, family, recipe):
    model, optimizer = _build(family, recipe)
    model(**batch(1, 0)).loss.backward()  # so that scales and gather buffers exist already
    optimizer.zero_grad()
    state = _state(model, optimizer)
    dcp.load(state, checkpoint_id=folder / "checkpoint")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    lowp_ops.load_scaling_state_dict(model, state["scaling"])
    tensors, logits = torch.load(folder / "expected")
    assert_same(_tensors(_state(model, optimizer)), tensors)
    if family != "Llama":  # which sums in another order on the 2-D mesh
        assert_same(model(**batch(1, 0)).logits, logits)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("family", "recipe", "saving", "loading"),
    [("Mixtral", "tensorwise", 2, 4), ("Llama", "tensorwise", 4, 2), ("Mixtral", DELAYED, 4, 2)],
    ids=["to more ranks", "from a 2-D mesh", "delayed scaling"],
)
def test_another_world_size_and_a_plain_model(tmp_path, family, recipe, saving, loading):
    run_on(saving, _save, folder=tmp_path, family=family, recipe=recipe)
    files = list((tmp_path / "checkpoint").iterdir())
    assert len(files) == saving + 1
    assert not any(b"lowp_ops" in file.read_bytes() for file in files)
    run_on(loading, _load, folder=tmp_path, family=family, recipe=recipe)

    plain = language_model(family, None, intermediate_size=26, num_hidden_layers=1)
    dcp.load({"model": plain.state_dict()}, checkpoint_id=tmp_path / "checkpoint", no_dist=True)
    assert_same(dict(plain.state_dict()), dict(torch.load(tmp_path / "expected")[0][0]))


@on_ranks(2)
def test_other_ways_to_save_and_load(tmp_path):
    model, expected = mlp(), mlp().state_dict()
    enable_8bit_all_gather(model)
    shard_mlp(model)
    dcp.save(dict(model.named_parameters()), checkpoint_id=tmp_path / "parameters")
    dcp.async_save(model.state_dict(), checkpoint_id=tmp_path / "async").result()
    for name in ("parameters", "async"):
        assert not any(b"lowp_ops" in file.read_bytes() for file in (tmp_path / name).iterdir())
        loaded = {key: torch.zeros_like(value) for key, value in expected.items()}
        dcp.load(loaded, checkpoint_id=tmp_path / name)
        assert_same(loaded, dict(expected))

    doubled = {key: 2 * value for key, value in expected.items()}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, dict(doubled) if dist.get_rank() == 0 else {}, options=options)
    full = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert all(type(each) is torch.Tensor for each in full.values())
    assert_same(dict(full), doubled)
