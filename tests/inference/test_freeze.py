import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from transformers.pytorch_utils import Conv1D

import lowp_ops
from lowp_ops import calibrate, convert, freeze, revert

import oracle
from models import MOE_FAMILIES, causal_lm, token_batch
from oracle import FLOATS, assert_same, assert_same_bits, assert_within_bound
from probes import OpCalls, saved_tensors
from recipes import FourHooks

MODES = ["row", "tensor", "static", None]
KINDS = ["linear", "conv1d", "grouped"]
ENDS = torch.tensor([2, 2, 5])  # and two rows of padding


def build(kind, dtype=torch.float32):
    """A layer from 16 features to 6, its inputs, and its weight as [groups, out, in]."""
    layers = {
        "linear": lambda: nn.Linear(16, 6),
        "conv1d": lambda: Conv1D(6, 16),
        "grouped": lambda: lowp_ops.nn.HiFloat8GroupedLinear(3, 16, 6, bias=True),
    }
    layer = layers[kind]().to(dtype)
    nn.init.normal_(layer.bias)
    x = torch.randn(7, 16).to(dtype)
    if kind == "grouped":
        x[5:] = torch.nan
    weight = layer.weight.detach().clone()
    weight = weight.t() if kind == "conv1d" else weight
    return layer, (x, ENDS) if kind == "grouped" else (x,), weight.reshape(-1, 6, 16)


def frozen(kind, activations="row", group_size=None, dtype=torch.float32):
    layer, inputs, weight = build(kind, dtype)
    if activations == "static":
        calibrate(layer, [(inputs[0] * 2, *inputs[1:])])
    freeze(layer, activations=activations, group_size=group_size)
    return layer, inputs, oracle.fake_quantize(weight, 15.0, [1, 1, group_size or -1])


def row_groups(kind):
    return {0: slice(0, 2), 2: slice(2, 5)} if kind == "grouped" else {0: slice(0, 7)}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("group_size", [None, 8])
@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_output_and_gradients(kind, activations, group_size, dtype):
    layer, (x, *rest), weight = frozen(kind, activations, group_size, dtype)
    valid = x[:5] if kind == "grouped" else x
    static_scale = oracle.quantize(valid * 2)[1]
    rounded = {
        "row": oracle.fake_quantize(valid, 15.0, [1, -1]),
        "tensor": oracle.fake_quantize(valid),
        "static": oracle.exact(oracle.encode(valid, static_scale), static_scale),
        None: valid.double(),
    }[activations]
    with saved_tensors() as saved:
        y = layer(x.requires_grad_(), *rest)
    assert all(each.numel() != x.numel() for each in saved)
    dy = torch.randn_like(y)
    dx, dbias = torch.autograd.grad(y, (x, layer.bias), dy)
    assert y.dtype == dx.dtype == dtype
    tolerance = {"rtol": 0, "atol": 4 * torch.finfo(dtype).eps}
    for group, rows in row_groups(kind).items():
        bias = layer.bias.view(-1, 6)[group]
        assert_within_bound(y[rows], rounded[rows], weight[group].t(), bias)
        torch.testing.assert_close(
            dx[rows].double(), dy[rows].double() @ weight[group], **tolerance
        )
        torch.testing.assert_close(dbias.view(-1, 6)[group], dy[rows].sum(0))
    assert not y[len(valid) :].any()
    assert not dx[len(valid) :].any()
    with torch.no_grad():
        assert_same_bits(layer(x, *rest), y)


@pytest.mark.parametrize("name", ["codes", "scale", "input_scale", "bias"])
@pytest.mark.parametrize(
    "spoil", [lambda t: t[..., :0], lambda t: t.to("meta"), torch.Tensor.double]
)
def test_a_spoiled_buffer_is_an_error(name, spoil):
    layer, (x,), _ = frozen("linear", "static")
    owner = layer if name == "bias" else layer.frozen_weight
    spoiled = spoil(getattr(owner, name))
    setattr(owner, name, nn.Parameter(spoiled) if name == "bias" else spoiled)
    with torch.no_grad(), pytest.raises((ValueError, TypeError), match=r"must|same K"):
        layer(x)


def test_the_input_gradient_meets_no_scale_along_its_sum(monkeypatch):
    backend, seen = lowp_ops._backends.load("reference"), []
    layer, (x,), _ = frozen("linear")
    y = layer(x.requires_grad_())
    monkeypatch.setattr(backend, "matmul", lambda operands, out: seen.append(operands))
    with lowp_ops.use_backend("reference"):
        y.sum().backward()
    assert [(each.layout, each.b_scale) for each in seen] == [("NN", None)]


@pytest.mark.parametrize("shape", [(16,), (2, 3, 16), (0, 16), (2, 0, 16)])
def test_input_shapes_and_autocast(shape):
    layer, _, _ = frozen("linear")
    x = torch.randn(shape)
    assert_same_bits(layer(x), layer(x.reshape(-1, 16)).view(*shape[:-1], 6))
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="same K"):
        layer(torch.ones(2, 15))


@pytest.mark.parametrize("kind", KINDS)
def test_a_frozen_layer_keeps_its_class_and_reads_as_floats(kind):
    layer, _, weight = frozen(kind)
    assert isinstance(layer, type(build(kind)[0]))
    expected = weight.float() if kind == "grouped" else weight[0].float()
    expected = expected.t() if kind == "conv1d" else expected
    with OpCalls() as calls:
        assert (layer.weight.dtype, layer.weight.shape) == (torch.float32, expected.shape)
    assert not calls.count["hifloat8_dequantize"]
    assert_same_bits(layer.weight.clone(), expected)
    assert layer.weight[1].tolist() == expected[1].tolist() == layer.weight.numpy()[1].tolist()
    held = layer.weight
    with torch.inference_mode():
        assert f"{held.flatten()[1]:.3f}" == f"{expected.flatten()[1]:.3f}"
        assert_same_bits(held.mT.clone(), expected.mT)
    assert type(layer.weight + 1) is type(copy.deepcopy(layer.weight)) is torch.Tensor
    assert [name for name, each in layer.named_parameters() if each.is_floating_point()] == ["bias"]
    assert "activations='row'" in repr(layer)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.add_(1),
        lambda layer: layer.weight.data.copy_(torch.zeros(6, 16)),
        lambda layer: layer.weight.t()[0].zero_(),
        lambda layer: layer.weight.detach().__setitem__(0, 1.0),
        lambda layer: torch.ones(6, 16, out=layer.weight),
        lambda layer: setattr(layer.weight, "data", torch.zeros(6, 16)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.zeros(6, 16))),
        lambda layer: layer.weight.requires_grad_(),
        lambda layer: layer.reset_parameters(),
    ],
)
def test_a_change_to_the_weight_is_refused(change):
    with pytest.raises(RuntimeError, match="cannot be changed"):
        change(frozen("linear")[0])


@pytest.mark.parametrize("kind", KINDS)
def test_casts_copies_and_moves_keep_the_bits(kind):
    layer, (x, *rest), _ = frozen(kind, "static", 8)
    before = copy.deepcopy(layer.frozen_weight.state_dict())
    model = nn.Sequential(layer).half().double().type(torch.float16).to(torch.bfloat16)
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(model))[0]):
        assert_same(each.frozen_weight.state_dict(), before)
        assert each.weight.dtype == each(x.bfloat16(), *rest).dtype == torch.bfloat16
    model.to("meta", torch.float16)
    assert {(each.device.type, each.dtype) for each in layer.frozen_weight.tensors().values()} == {
        ("meta", torch.uint8),
        ("meta", torch.float32),
    }


def test_state_dicts_load_only_into_their_own_kind():
    (layer, inputs, _), (other, _, _), plain = frozen("linear"), frozen("linear"), nn.Linear(16, 6)
    other.load_state_dict(layer.state_dict())
    assert_same_bits(other(*inputs), layer(*inputs))
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        plain.load_state_dict(layer.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="weight is frozen, and takes no floats"):
        layer.load_state_dict(plain.state_dict(), strict=False)
    halved = {k: v.half() if v.is_floating_point() else v for k, v in layer.state_dict().items()}
    with pytest.raises(RuntimeError, match=r"scale must be torch\.float32"):
        other.load_state_dict(halved)


def test_floats_are_freed_layer_by_layer(monkeypatch):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    floats, alive = [weakref.ref(layer.weight) for layer in model], []
    backend = lowp_ops._backends.load("reference")
    quantize = backend.quantize

    def counting(*arguments):
        alive.append(sum(each() is not None for each in floats))
        quantize(*arguments)

    monkeypatch.setattr(backend, "quantize", counting)
    gc.disable()
    try:
        with lowp_ops.use_backend("reference"):
            freeze(model)
    finally:
        gc.enable()
    assert alive == [4, 3, 2, 1]
    assert not any(each() is not None for each in floats)


def test_the_report_names_fallbacks_and_what_is_left():
    model = nn.Sequential(*(nn.Linear(size, 8) for size in (16, 12, 8, 8)))
    prune.identity(model[2], "weight")
    report = freeze(model, group_size=8, filter=lambda name, module: name != "3")
    assert report.converted == ["0", "1"]
    assert [model[i].frozen_weight.scale.shape for i in (0, 1)] == [(8, 2), (8, 1)]
    assert list(report.notes) == ["1"]
    assert "one scale for each channel, since 8 does not divide the 12 inputs" in str(report)
    assert "computed on each call" in report.skipped["2"]
    assert freeze(model).skipped["0"] == convert(model).skipped["0"] == "it is frozen"
    with pytest.raises(ValueError, match="revert: layer '0' is frozen"):
        revert(model)


def test_a_layer_that_fsdp2_manages_is_left_alone():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1]._is_fsdp_managed_module = True  # its weight looks plain while it is gathered
    assert "FSDP2 manages it" in freeze(model).skipped["1"]


def test_diagnose_leaves_a_partly_frozen_model_as_it_was():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    freeze(model, filter=lambda name, _: name == "0")
    lowp_ops.diagnose(model, torch.randn(4, 8), lambda out: out.sum())
    assert type(model[1]) is nn.Linear


def test_what_is_made_in_inference_mode_can_be_trained_over(tmp_path):
    frozen, loaded, delayed = (nn.Linear(8, 8) for _ in range(3))
    with torch.inference_mode():
        freeze(frozen)
        lowp_ops.save(frozen, tmp_path / "file")
        lowp_ops.load(loaded, tmp_path / "file")
        convert(delayed, "delayed")
    x = torch.randn(2, 8, requires_grad=True)
    delayed(loaded(frozen(x))).sum().backward()
    assert x.grad.abs().sum() > 0


def test_layers_that_share_a_weight_share_its_codes():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    freeze(model)
    assert model[0].frozen_weight is model[1].frozen_weight


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"activations": "static"}, ValueError, r"First call lowp_ops\.calibrate"),
        ({"activations": "token"}, ValueError, "activations must be 'row', 'tensor', 'static' or"),
        ({"group_size": -1}, ValueError, "group_size must be 1 or more"),
        ({"include": ["head"]}, ValueError, "freeze: the include pattern 'head' matches no"),
        ({"filter": lambda name, module: 1 / int(name == "0")}, ZeroDivisionError, "zero"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(options, error, words):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    with pytest.raises(error, match=words):
        freeze(model, **options)
    assert {type(layer) for layer in model} == {nn.Linear}


@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("family", [*MOE_FAMILIES, "GPT2"])
def test_transformers_models(family, activations):
    model, batch = causal_lm(family).eval(), token_batch()
    expected = model(**batch).logits
    converted = copy.deepcopy(model)
    convert(converted, "delayed")
    for each in (model, converted):
        if activations == "static":
            calibrate(each, [batch])
        report = freeze(each, activations=activations, group_size=8)
    assert "lm_head" in report.skipped
    with OpCalls() as calls:
        logits = model(**batch).logits
    grouped = sum("experts" in name for name in report.converted)
    assert grouped == (0 if family == "GPT2" else 2)
    assert calls.count["hifloat8_grouped_matmul"] == 2 * grouped
    assert calls.count["hifloat8_matmul"] == len(report.converted) - grouped
    assert 0 < (logits - expected).norm() / expected.norm() < 0.1
    assert not lowp_ops.scaling_state_dict(converted)
    assert_same_bits(pickle.loads(pickle.dumps(converted))(**batch).logits, logits)


@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_compile_and_export(kind, activations):
    torch.compiler.reset()
    layer, (x, *rest), _ = frozen(kind, activations)
    expected = layer(x.requires_grad_(), *rest)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")(x, *rest)
    assert_same_bits(compiled, expected)
    assert_same_bits(*(torch.autograd.grad(y.sum(), x)[0] for y in (compiled, expected)))
    inputs = (x.detach(), *rest)
    assert_same_bits(torch.export.export(layer, inputs).module()(*inputs), expected)


@pytest.mark.slow
def test_a_whole_model_compiles_and_exports(tmp_path):
    model, ids = causal_lm("Mixtral", use_cache=False).eval(), token_batch()["input_ids"]
    freeze(model)
    with torch.no_grad():
        expected = model(ids).logits
        compiled = torch.compile(model, fullgraph=True)(ids).logits
        program = torch.export.export(model, (ids,), {"return_dict": False})
    assert (compiled - expected).norm() / expected.norm() < 0.02  # an ulp can flip a code
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    assert_same_bits(loaded(ids, return_dict=False)[0], expected)


def test_backward_through_groups_of_scales_on_the_meta_device():
    layer, x = nn.Linear(8, 4), torch.empty(3, 8, device="meta", requires_grad=True)
    freeze(layer, group_size=4)
    layer.to("meta")(x).sum().backward()
    assert x.grad.shape == x.shape


def test_a_frozen_grouped_layer_names_its_bad_argument():
    layer = lowp_ops.nn.HiFloat8GroupedLinear(2, 8, 4)
    freeze(layer, activations="tensor")
    with pytest.raises(TypeError, match="group_list must be a tensor, got list"):
        layer(torch.ones(3, 8), [1, 3])
    with pytest.raises(ValueError, match=r"x must be 2-D, got shape \[1, 3, 8\]"):
        layer(torch.ones(1, 3, 8), torch.tensor([1, 3]))


def test_the_report_says_that_a_users_format_is_dropped():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    convert(
        model, lambda name, _: FourHooks() if name == "0" else lowp_ops.HiFloat8LinearStrategy()
    )
    assert freeze(model).notes == {"0": "plain HiF8 in place of its FourHooks"}


def test_a_second_report_counts_frozen_weights_once():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 24))
    lowp_ops.freeze(model, filter=lambda name, _: name == "0")
    report = lowp_ops.freeze(model)
    assert (report.converted, list(report.skipped), report.share) == (["1"], ["0"], 1.0)
