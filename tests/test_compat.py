"""Each private name of torch that we use does what we rely on, and none is needed to import."""

import ast
import collections
import ctypes
import re

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.jit._trace import trace  # torch 2.16 has no public name for it
from torch.utils import _pytree

from lowp_ops import QuantizedTensor, _compat
from lowp_ops.distributed import _compat as distributed_compat
from lowp_ops.distributed._shard import WeightShard

from probes import ROOT, OpCalls, run_python

MODULE_PROTOCOL = {
    *("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"),
    *("_apply", "_load_from_state_dict", "_save_to_state_dict"),
}
OF_INSTANCES = {
    *dir(Tensor),
    *dir(nn.Module()),
    *dir(DTensor),
    *dir(torch.ops.aten.add.Tensor),
} - {*MODULE_PROTOCOL, "_values"}  # a class of ours has that one too


def private_uses(source):
    """Attribute chains and imports from torch, and attributes that torch's objects have."""
    nodes, origins = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for each in node.names:
                path = f"{node.module}.{each.name}" if hasattr(node, "module") else each.name
                origins[each.asname or each.name] = path
    paths, found = set(origins.values()), set()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            if re.fullmatch(r"[\w.]+", rest):
                paths.add(f"{({'aten': 'torch.ops.aten'} | origins).get(root, root)}.{rest}")
            if node.attr in OF_INSTANCES and re.match("_[^_]", node.attr):
                found.add(node.attr)
    return found | {each for each in paths if re.match(r"torch(?!\.ops\.lowp)\b.*\._[^_]", each)}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from torch._C import Size",
        "torch._C.Size",
        "from torch.autograd import forward_ad as ad; ad._current_level",
        "aten._to_copy.default",
        "x.detach()._version",
    ],
)
def test_the_scan_finds(source):
    assert private_uses(source)


def test_private_names_stay_in_the_compat_modules():
    files = [each for each in (ROOT / "lowp_ops").rglob("*.py") if each.name != "_compat.py"]
    assert len(files) > 100
    assert {str(each): uses for each in files if (uses := private_uses(each.read_text()))} == {}


@pytest.mark.slow
def test_with_every_name_gone():
    """torch itself needs them, so they are hidden from our look-up alone."""
    run_python(
        """
import copy, pkgutil, warnings, pytest, torch
from unittest import mock
with mock.patch.object(pkgutil, "resolve_name", side_effect=AttributeError):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import lowp_ops, lowp_ops.distributed
messages = [str(each.message) for each in caught if "Upgrade lowp-ops" in str(each.message)]
assert len(messages) == len(set(messages)) == 14, messages
warnings.filterwarnings("error", ".*Upgrade lowp-ops")

layer, x = torch.nn.Linear(32, 8), torch.randn(4, 32)
for change in lowp_ops.convert, lowp_ops.freeze:
    changed = torch.nn.Sequential(copy.deepcopy(layer))
    change(changed)
    for run in changed, changed.requires_grad_(False):
        assert 0 < (run(x) - layer(x)).norm() < 0.1 * layer(x).norm()
        jacobians = [torch.autograd.functional.jacobian(each, x) for each in (run, layer)]
        assert torch.dist(*jacobians) < 0.1 * jacobians[1].norm()
codes = torch.ops.lowp.hifloat8_encode(x)
with pytest.raises(ValueError, match="the same K"):
    torch.ops.lowp.hifloat8_matmul(x, codes)
with pytest.raises(NotImplementedError, match="forward-mode"):
    torch.func.jvp(lambda x: torch.ops.lowp.hifloat8_matmul(x, codes.t()), (x,), (x,))
with pytest.raises(RuntimeError, match="has no torch._C.*cannot compress saved tensors"):
    lowp_ops.compress_saved_tensors().__enter__()
"""
    )


@pytest.mark.parametrize("path", ["torch._gone:name", "torch:_C._gone"])
def test_a_name_that_has_gone(path):
    function = _compat.needed(path, "fly")
    with pytest.raises(RuntimeError, match=r"has no torch.*_gone.*, so lowp_ops cannot fly"):
        function()
    with pytest.warns(RuntimeWarning, match="so it walks"):
        assert _compat.optional(path, len, "it walks") is len


def test_an_attribute_that_has_gone():
    with pytest.raises(RuntimeError, match=r"has no Tensor\._gone, so lowp_ops cannot fly"):
        _compat.needed_attribute("_gone", "fly")(torch.ones(1))


def test_the_protocol_for_subclasses_of_module():
    calls = []

    def noting(name):
        return lambda *args: (calls.append(name), getattr(nn.Module, name)(*args))[1]

    methods = ["_apply", "_save_to_state_dict", "_load_from_state_dict"]
    module = type("Noting", (nn.Module,), {name: noting(name) for name in methods})()
    module.child, module.weight = nn.ReLU(), nn.Parameter(torch.ones(1))
    module.register_buffer("count", torch.ones(1), persistent=False)
    module.load_state_dict(module.float().state_dict())
    assert calls == methods
    tables = module._modules, module._parameters, module._buffers
    assert [list(each) for each in tables] == [["child"], ["weight"], ["count"]]
    assert module._non_persistent_buffers_set == {"count"}


def test_the_integer_matmul():
    a, b = (torch.randint(-128, 128, (size, 300), dtype=torch.int8) for size in (17, 5))
    assert torch.equal(_compat.int_mm(a, b.t()), a.int() @ b.int().t())


def test_forward_hooks():
    module = nn.ReLU()
    handle = module.register_forward_hook(print)
    assert _compat.forward_hooks_of(module) == {handle.id: print}
    handle = module.register_forward_pre_hook(print)
    assert _compat.forward_pre_hooks_of(module) == {handle.id: print}


def test_the_names_that_wrappers_add():
    wrapped = torch.compile(checkpoint_wrapper(nn.ReLU()), backend="eager")
    assert list(dict(wrapped.named_modules()))[-1] == "_orig_mod._checkpoint_wrapped_module"


def test_a_wrapper_subclass_gets_aten_ops_and_no_torch_function():
    class Wrapper(Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return torch.tensor(op is distributed_compat.TO_COPY)

    wrapper = _compat.make_wrapper_subclass(Wrapper, (2, 3), dtype=torch.int16)
    assert (type(wrapper), wrapper.shape, wrapper.dtype) == (Wrapper, (2, 3), torch.int16)
    assert type(wrapper.long()) is Tensor
    assert [wrapper.long().item(), wrapper.neg().item()] == [True, False]
    assert distributed_compat.PIN_MEMORY.name() == "aten::_pin_memory"


def test_a_subclass_is_tagged_as_a_parameter():
    shard = WeightShard(torch.ones(1), "weight")
    assert vars(nn.Parameter(shard)).keys() - vars(shard) == {distributed_compat.PARAMETER_TAG}


def test_schemas():
    this, _, alpha = _compat.schema_of(torch.ops.aten.add_.Tensor).arguments
    assert (this.name, this.alias_info.is_write, alpha.default_value) == ("self", True, 1)
    assert _compat.schema_of(torch.ops.lowp.hifloat8_amax.default).name == "lowp::hifloat8_amax"


def test_trees():
    tree = collections.OrderedDict(a=(1, "b"), c=[2])
    assert _compat.tree_leaves(tree) == [1, "b", 2]
    assert _compat.tree_map_only(int, str, tree) == {"a": ("1", "b"), "c": ["2"]}
    tensor = QuantizedTensor((1,), torch.float32, col_data=torch.zeros(1, dtype=torch.uint8))
    [(path, leaf)] = _pytree.tree_leaves_with_path(tensor)
    assert (_pytree.keystr(path), leaf is tensor.col_data) == (".col_data", True)


def test_bases_and_versions():
    x = torch.ones(2)
    assert _compat.base_of(x) is None
    assert _compat.base_of(x[1:]) is x
    assert [_compat.version_of(x), _compat.version_of(x.detach().add_(1))] == [0, 1]


def test_the_innermost_saved_tensors_hooks():
    assert _compat.top_saved_tensors_hooks(False) is None
    with torch.autograd.graph.saved_tensors_hooks(abs, len):
        assert _compat.top_saved_tensors_hooks(False) == (abs, len)


def under(context):
    def run(function, x):
        with context():
            function(x)

    return run


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("probe", "run"),
    [
        ("are_transforms_active", lambda f, x: torch.vmap(f)(x)),
        ("count_dispatch_modes", under(OpCalls)),
        ("in_forward_mode", under(forward_ad.dual_level)),
        ("is_tracing", lambda f, x: trace(f, x, check_trace=False)),
    ],
)
def test_what_is_running(probe, run):
    seen = []

    def function(x):
        seen.append(bool(getattr(_compat, probe)()))
        return x + 1

    run(function, torch.ones(1))
    function(torch.ones(1))
    assert seen == [True, False]


def test_any_autocast():
    assert not _compat.is_any_autocast_on()
    with torch.autocast("cpu"):
        assert _compat.is_any_autocast_on()


def test_empty_on_cpu():
    made = _compat.empty_on_cpu((2, 3), (1, 2), torch.uint8)
    assert (made.shape, made.stride(), made.dtype) == ((2, 3), (1, 2), torch.uint8)
    assert made.is_cpu
    assert made.untyped_storage().resizable()


def test_any_requires_grad():
    assert not _compat.any_requires_grad(torch.ones(1), None, "NN")
    assert _compat.any_requires_grad(None, torch.ones(1, requires_grad=True))


def test_check_value_takes_sizes_that_depend_on_data():
    _compat.check_value(ShapeEnv().create_unbacked_symint() == 3, str)
    with pytest.raises(ValueError, match="why"):
        _compat.check_value(False, lambda: "why")


def test_dynamo_skips_a_hidden_kernel():
    def kernel(x):
        return x + 1, torch.compiler.is_compiling()

    assert _compat.hidden_from_dynamo(kernel) is kernel
    assert not torch.compile(kernel, backend="eager")(torch.ones(1))[1]
    assert _compat.is_dynamo_loaded()


def test_a_frame_that_fell_out_of_its_graph_is_under_compile():
    uncompiled = torch.compiler.disable(lambda: _compat.is_under_compile(), recursive=False)
    assert torch.compile(lambda: uncompiled(), backend="eager")()
    assert not uncompiled()


def test_compiled_modules():
    in_place, by_forward = nn.ReLU(), nn.ReLU()
    in_place.compile(backend="eager")
    by_forward.forward = torch.compile(by_forward.forward, backend="eager")
    modules = in_place, by_forward, torch.compile(nn.ReLU(), backend="eager"), nn.ReLU()
    assert [_compat.is_compiled(each) for each in modules] == [True, True, True, False]


def test_the_extension_leads_to_the_thread_pool():
    assert hasattr(ctypes.CDLL(_compat.extension_file()), "torch_parallel_for")


@pytest.fixture
def mesh():
    """Rank 3 of 4, whose collectives move nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=4)
    yield init_device_mesh("cpu", (4,))
    dist.destroy_process_group()


def test_functional_collectives(mesh):
    x = torch.arange(3)
    reduced = _compat.wait_tensor(_compat.all_reduce(x, "max", mesh.get_group().group_name))
    assert (reduced.tolist(), reduced.is_set_to(x)) == ([0, 1, 2], False)


def test_dtensors_and_their_parts(mesh):
    local, shape = torch.ones(1, 2), torch.Size([7, 2])
    whole = distributed_compat.globalize(local, mesh, [Shard(0)], shape)
    for each in whole, distributed_compat.like(whole, local):
        assert (each.shape, each.stride(), each.placements) == (shape, (2, 1), (Shard(0),))
        assert distributed_compat.local_tensor_of(each) is local
    assert distributed_compat.local_shape_and_offset(shape, mesh, [Shard(0)]) == ((1, 2), (6, 0))


@pytest.mark.parametrize(("reshard", "count"), [(True, 0), (2, 2)])
def test_what_fsdp2_manages(mesh, reshard, count):
    model = nn.Sequential(nn.Linear(8, 8))
    assert not _compat.is_sharded(model[0])
    fully_shard(model, mesh=mesh, reshard_after_forward=reshard)
    assert _compat.is_sharded(model[0])
    assert len(distributed_compat.partly_resharded(model)) == count
    assert list(map(id, distributed_compat.sharded_parameters(model))) == list(
        map(id, model.parameters())
    )


def test_the_check_of_resharding_switches_off_with_one_warning():
    with pytest.warns(RuntimeWarning, match="_get_fsdp_state.*goes unchecked") as caught:
        assert [distributed_compat.partly_resharded(object()) for _ in range(2)] == [[], []]
    assert len(caught) == 1
