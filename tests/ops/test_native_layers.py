"""A layer's one native call gives the bits, saved tensors and errors of the public ops."""

import contextlib
import copy
import itertools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

import lowp_ops

from op_calls import calls, tensor_names
from probes import OpCalls

INPUTS = {
    "vector": lambda: torch.randn(32),
    "batch": lambda: torch.randn(2, 3, 32).bfloat16(),
    "strided": lambda: torch.randn(2, 3, 64).half()[:, -1:, ::2],
    "empty": lambda: torch.randn(2, 0, 32),
}


def frozen(**options):
    layer = nn.Linear(32, 5)
    if options.get("activations") == "static":
        lowp_ops.calibrate(layer, [torch.randn(4, 32)])
    lowp_ops.freeze(layer, **options)
    return layer.requires_grad_(False)


def lowp_events(layer, x):
    with torch.profiler.profile(acc_events=True) as profile:
        layer(x)
    return [each.name for each in profile.events() if each.name.startswith("lowp::")]


def test_a_layer_is_one_op():
    x, layer, trained = torch.randn(2, 32), frozen(), lowp_ops.nn.HiFloat8Linear(32, 5)
    for mode in (torch.no_grad, torch.enable_grad, torch.inference_mode):
        with mode():
            assert lowp_events(layer, x) == ["lowp::_cpu_frozen"]
            assert lowp_events(trained, x) == ["lowp::_cpu_tensorwise"]
            with lowp_ops.use_backend("reference"):
                assert "lowp::hifloat8_matmul" in lowp_events(layer, x)
                assert "lowp::hifloat8_matmul" in lowp_events(trained, x)


@pytest.mark.parametrize("group_size", [None, 8])
@pytest.mark.parametrize("activations", [None, "row", "tensor", "static"])
def test_frozen_bits(native, activations, group_size):
    layer = frozen(activations=activations, group_size=group_size)
    for make in INPUTS.values():
        for grad, autocast in itertools.product([False, True], repeat=2):
            x = make()
            with torch.set_grad_enabled(grad), torch.autocast("cpu", enabled=autocast):
                with OpCalls() as seen:
                    expected = layer(x)
                torch.testing.assert_close(layer(x), expected, rtol=0, atol=0)
            assert seen.count["hifloat8_matmul"] == 1


@pytest.mark.parametrize("keep_weight", [True, False])
@pytest.mark.parametrize(("needs_dx", "needs_dw"), [(True, True), (True, False), (False, True)])
def test_trained_bits_and_saved_tensors(native, keep_weight, needs_dx, needs_dw):
    quantizers = lowp_ops.HiFloat8Quantizer(7.0), lowp_ops.HiFloat8Quantizer(224.0)
    strategy = lowp_ops.HiFloat8LinearStrategy(*quantizers, keep_weight=keep_weight)
    layer = lowp_ops.nn.HiFloat8Linear(32, 5, strategy=strategy)
    layer.weight.requires_grad_(needs_dw)

    def run(x, context):
        with context:
            out = layer(x.requires_grad_(needs_dx))
        saved = out.grad_fn.saved_tensors
        sources = [each for each in (x, *layer.parameters()) if each.requires_grad]
        return out, saved, torch.autograd.grad(out.square().sum(), sources)

    for x in (torch.randn(3, 32), torch.randn(32, 3).bfloat16().t(), torch.randn(0, 32)):
        got, expected = run(x, contextlib.nullcontext()), run(x, OpCalls())
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@torch.no_grad()
def test_a_layer_names_the_fault():
    layer, trained = frozen(), lowp_ops.nn.HiFloat8Linear(32, 5)
    with pytest.raises(ValueError, match=r"hifloat8_matmul.*the same K"):
        layer(torch.randn(2, 31))
    with pytest.raises(TypeError, match=r"x must be torch.float32.*got torch.float64"):
        layer(torch.randn(2, 32).double())
    for each, weight in ((layer, layer.frozen_weight.codes), (trained, trained.weight)):
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
            each(torch.randn(2, 32))
        weight.untyped_storage().resize_(8)
        with pytest.raises(ValueError, match=r"\b[bx] needs \d+ bytes of storage, but has 8"):
            each(torch.randn(2, 32))


@torch.no_grad()
def test_hooks_on_the_frozen_weight_still_run():
    layer, x = frozen(), torch.randn(2, 32)
    before, after, replaced = (copy.deepcopy(layer) for _ in range(3))
    before.frozen_weight.register_forward_pre_hook(lambda _, args: (2 * args[0], *args[1:]))
    after.frozen_weight.register_forward_hook(lambda _, args, out: -out)
    replaced.frozen_weight.forward = lambda x, *_: x
    assert torch.equal(before(x), layer(2 * x))
    assert torch.equal(after(x), -layer(x))
    assert replaced(x) is x


@torch.no_grad()
@pytest.mark.parametrize(
    "register", [register_module_forward_hook, register_module_forward_pre_hook]
)
def test_global_hooks_see_the_frozen_weight(register):
    layer, seen = frozen(), []
    with register(lambda module, *_: seen.append(module)):
        layer(torch.randn(2, 32))
    assert set(seen) == {layer, layer.frozen_weight}


def test_a_function_mode_sees_a_trained_layers_public_ops():
    graph = make_fx(lowp_ops.nn.HiFloat8Linear(32, 5), pre_dispatch=True)(torch.randn(2, 32)).graph
    ops = [str(node.target) for node in graph.nodes if str(node.target).startswith("lowp.")]
    assert ops == [*["lowp.hifloat8_quantize.default"] * 2, "lowp.hifloat8_matmul.default"]


@pytest.mark.parametrize("label", ["_cpu_frozen", "_cpu_tensorwise"])
def test_the_kernels_refuse_what_they_cannot_read(label):
    op, arguments = calls()[label]
    op(**arguments)
    for name in tensor_names(arguments):
        good = arguments[name]
        other_kind = good.float() if good.dtype == torch.uint8 else good.byte()
        for bad in (good.double(), other_kind, good.new_ones(7, 7)):
            with pytest.raises((RuntimeError, ValueError), match=r"must|fit|take"):
                op(**arguments | {name: bad})


def test_the_kernels_keep_no_tensor():
    for label in ("_cpu_frozen", "_cpu_tensorwise"):
        op, arguments = calls()[label]
        tensors = [arguments[name] for name in tensor_names(arguments)]
        before = [each._use_count() for each in tensors]
        made = op(**arguments)
        with pytest.raises((RuntimeError, ValueError)):
            op(**arguments, out_dtype=torch.uint8)
        assert [each._use_count() for each in tensors] == before
        assert {each._use_count() for each in (made if type(made) is tuple else [made])} == {1}
