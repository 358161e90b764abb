"""What `enable_8bit_all_gather` chooses, and what it leaves of a model that is not sharded yet."""

import copy
import io

import pytest
import torch
from torch import nn

import lowp_ops
from lowp_ops.distributed import enable_8bit_all_gather

from .runs import mlp
from oracle import assert_same


class _OwnWeights(lowp_ops.HiFloat8LinearStrategy):
    def quantize_weight(self, tensor, **forms):
        return super().quantize_weight(tensor.clamp(-1, 1), **forms)


def is_plain(model):
    return [type(each) is nn.Parameter for each in model.parameters()]


def test_the_report_gives_each_reason():
    recipes = {name: name for name in ("tensorwise", "rowwise", "direct", "delayed")}
    recipes |= dict.fromkeys(("tied", "computed", "filtered"), "tensorwise")
    recipes["custom"] = lambda *_: _OwnWeights()
    model = nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in (*recipes, "plain")})
    for name, recipe in recipes.items():
        lowp_ops.convert(model[name], recipe)
    model["table"] = nn.Embedding(4, 4)
    model["table"].weight = model["tied"].weight
    nn.utils.parametrizations.weight_norm(model["computed"])

    report = enable_8bit_all_gather(model, filter=lambda name, module: name != "filtered")
    other_recipe = 'its weight is not scaled as in the "tensorwise" recipe'
    assert report.converted == ["tensorwise"]
    assert report.skipped == dict.fromkeys(("rowwise", "direct", "delayed"), other_recipe) | {
        "tied": "its weight is tied to table.weight",
        "computed": "its weight is computed, and not a parameter",
        "filtered": "left out by filter",
        "custom": "its strategy has a quantize_weight of its own",
        "plain": "it is not converted to HiF8",
    }
    assert is_plain(model).count(False) == 1
    assert model["table"].weight is model["tied"].weight


def test_bad_arguments_change_nothing():
    model = mlp()
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got list"):
        enable_8bit_all_gather([model])
    with pytest.raises(TypeError, match="filter must be a function"):
        enable_8bit_all_gather(model, filter="0")
    with pytest.raises(KeyError):
        enable_8bit_all_gather(model, filter=lambda name, module: {"0": True}[name])
    with pytest.raises(TypeError, match="group must be a ProcessGroup or None, got 'dp'"):
        lowp_ops.update_scales(model, group="dp")
    assert all(is_plain(model))


def test_calling_it_again_replaces_the_choice():
    model = mlp()
    model[0].weight.no_weight_decay = True
    enable_8bit_all_gather(model)
    enable_8bit_all_gather(model, filter=lambda name, module: name == "2")
    assert is_plain(model) == [True, True, False, True]
    lowp_ops.revert(model)
    with pytest.warns(UserWarning, match="no layer can use it"):
        enable_8bit_all_gather(model)
    assert all(is_plain(model))
    assert model[0].weight.no_weight_decay
    assert_same(model.state_dict(), mlp().state_dict())


def test_freeze_skips_the_chosen_layers():
    model = mlp()
    enable_8bit_all_gather(model, filter=lambda name, module: name == "2")
    report = lowp_ops.freeze(model)
    assert (report.converted, list(report.skipped)) == (["0"], ["2"])


def test_a_replaced_weight_is_reported():
    model = mlp()
    enable_8bit_all_gather(model)
    model[0].weight = nn.Parameter(torch.ones(25, 12))
    with pytest.warns(UserWarning, match="1 of 2 weights were replaced"):
        model(torch.ones(12))


def test_an_unsharded_model_trains_as_before_after_a_copy_and_a_cast():
    model, x = mlp(), torch.randn(5, 12)
    enable_8bit_all_gather(model)
    models = copy.deepcopy(model).bfloat16(), mlp().bfloat16()
    for each in models:
        each[0].weight.data = each[0].weight.data * 2
        each(x).sum().backward()
        torch.optim.Adam(each.parameters()).step()
    assert is_plain(models[0]) == [False, True, False, True]
    assert_same(*(each.state_dict() for each in models))
    assert_same(model.state_dict(), mlp().state_dict())
    weight, floats = model[0].weight.detach(), model.state_dict()["0.weight"]
    assert weight.tolist() == weight.numpy().tolist() == floats.tolist()
    assert weight.data_ptr() == floats.data_ptr()


def test_parameters_are_pickled_as_plain_ones():
    model, file = mlp(), io.BytesIO()
    enable_8bit_all_gather(model)
    torch.save(dict(model.named_parameters()), file)
    assert b"lowp" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert all(type(each) is nn.Parameter for each in loaded.values())
    assert_same(loaded, dict(mlp().named_parameters()))
