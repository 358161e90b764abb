"""The private names of torch that we use. Those for training across devices are in `distributed`.

Any release of torch may drop one, and that must not break the import. A name that a feature needs
then raises where it is used. One that we can do without warns once, and a fallback takes its place.
"""

import contextlib
import pkgutil
import sys
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _find(path: str) -> Any:
    """`path` is "module:attribute". None if it has gone."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def gone(name: str, consequence: str) -> str:
    return (
        f"torch {torch.__version__} has no {name.replace(':', '.')}, so {consequence}. "
        "Upgrade lowp-ops, or install an older torch"
    )


def needed(path: str, feature: str) -> Any:
    """The function or class, or else a function that raises."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(gone(path, f"lowp_ops cannot {feature}"))

    return _find(path) or refuse


def needed_attribute(name: str, feature: str) -> Callable[[Any], Any]:
    """Reads an attribute that only instances have."""

    def read(owner: Any) -> Any:
        if not hasattr(owner, name):
            raise RuntimeError(gone(f"{type(owner).__name__}.{name}", f"lowp_ops cannot {feature}"))
        return getattr(owner, name)

    return read


def has(*paths: str, otherwise: str) -> bool:
    """Whether all these names exist. If not, warns of what follows from that."""
    missing = next((path for path in paths if _find(path) is None), None)
    if missing is not None:
        warnings.warn(gone(missing, otherwise), RuntimeWarning, stacklevel=2)
    return missing is None


def optional(path: str, fallback: Any, otherwise: str) -> Any:
    return _find(path) if has(path, otherwise=otherwise) else fallback


_NESTED = "find the tensors in nested arguments"
_COMPRESS = "compress saved tensors"
_POOL = "share an amax between ranks"
_UNFUSED = "layers run without their fused ops, more slowly"
_FRAMES = "torch:_C._dynamo.eval_frame"
_PASSES = "torch._inductor.custom_graph_pass"
_PYTREE = "torch.utils._pytree"

make_wrapper_subclass = needed(
    "torch:Tensor._make_wrapper_subclass", "read a frozen weight, or gather weights in 8 bits"
)
schema_of = needed_attribute("_schema", "read a frozen weight, or take DTensors")
tree_leaves = needed(f"{_PYTREE}:tree_leaves", _NESTED)
tree_map_only = needed(f"{_PYTREE}:tree_map_only", _NESTED)
forward_hooks_of = needed_attribute("_forward_hooks", "watch for layers that are never called")
forward_pre_hooks_of = needed_attribute("_forward_pre_hooks", "spread experts across ranks")
FORWARD_HOOKS, FORWARD_PRE_HOOKS = "_forward_hooks", "_forward_pre_hooks"  # in `vars(module)`
base_of = needed_attribute("_base", _COMPRESS)
version_of = needed_attribute("_version", _COMPRESS)
top_saved_tensors_hooks: Callable[[bool], tuple[Any, Any] | None] = needed(
    "torch:_C._autograd._top_saved_tensors_default_hooks", _COMPRESS
)
int_mm = needed("torch:_int_mm", "multiply int8 codes on integer units")
foreach_add_ = needed("torch:_foreach_add_", "count an optimizer's steps")
# Unlike the public collectives, these can be traced below autograd.
all_reduce = needed("torch:ops._c10d_functional.all_reduce", _POOL)
wait_tensor = needed("torch:ops._c10d_functional.wait_tensor", _POOL)

are_transforms_active = optional(
    "torch:_C._are_functorch_transforms_active", lambda: True, _UNFUSED
)
count_dispatch_modes = optional("torch:_C._len_torch_dispatch_stack", lambda: 1, _UNFUSED)
# The public functions take several times as long, on every call of a layer.
is_any_autocast_on = optional("torch:_C._is_any_autocast_enabled", lambda: True, _UNFUSED)
is_tracing = optional("torch:_C._is_tracing", lambda: True, _UNFUSED)
GLOBAL_FORWARD_HOOKS = optional("torch.nn.modules.module:_global_forward_hooks", True, _UNFUSED)
GLOBAL_FORWARD_PRE_HOOKS = optional(
    "torch.nn.modules.module:_global_forward_pre_hooks", True, _UNFUSED
)
FUNCTIONAL_MODE = optional(
    "torch._subclasses.functional_tensor:FunctionalTensorMode",
    None,
    "compiled code must pass a seed for stochastic rounding",
)
any_requires_grad = optional(
    "torch:_C._any_requires_grad",
    lambda *args: any(getattr(each, "requires_grad", False) for each in args),
    "each matmul takes a little longer to start",
)
empty_on_cpu = optional(  # what compiled code allocates with, in half the time
    "torch:_C._dynamo.guards._empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
    "each op takes a little longer to start",
)


def _check_known_value(condition: Any, message: Callable[[], str]) -> None:
    if not condition:
        raise ValueError(message())


check_value = optional(
    "torch:_check_value", _check_known_value, "sizes that depend on data cannot be compiled"
)

if has("torch.autograd.forward_ad:_current_level", otherwise="each op takes longer to start"):

    def in_forward_mode() -> bool:
        return forward_ad._current_level >= 0

else:
    _PROBE = torch.empty(0, device="cpu")

    def in_forward_mode() -> bool:
        return forward_ad.unpack_dual(_PROBE).primal is not _PROBE


_HAS_PYTREE = has(
    f"{_PYTREE}:register_pytree_node",
    f"{_PYTREE}:GetAttrKey",
    otherwise="a QuantizedTensor is not a pytree",
)


def register_pytree(
    cls: type, flatten: Callable[[Any], tuple[list[Any], Any]], unflatten: Callable[..., Any]
) -> None:
    """The last entry of the context that `flatten` returns is the leaves' attribute names."""
    if not _HAS_PYTREE:
        return
    pytree = _find(_PYTREE)

    def with_keys(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
        leaves, context = flatten(node)
        return list(zip(map(pytree.GetAttrKey, context[-1]), leaves, strict=True)), context

    pytree.register_pytree_node(cls, flatten, unflatten, flatten_with_keys_fn=with_keys)


_CAN_SKIP_FRAMES = has(
    f"{_FRAMES}.set_code_exec_strategy",
    f"{_FRAMES}._FrameExecStrategy",
    f"{_FRAMES}._FrameAction.SKIP",
    otherwise="importing lowp_ops and calling its ops take longer",
)


def hidden_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, Dynamo would try to compile the kernel's Python.

    `torch.compiler.disable` prevents that too, but imports Dynamo and Triton, and slows each call.
    """
    if _CAN_SKIP_FRAMES:
        frames = _find(_FRAMES)
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        kernel = torch.compiler.disable(kernel)
    return kernel


def run_while_tracing(function: _Function) -> _Function:
    """Has Dynamo call the function, on constants, instead of tracing it.

    `torch.compiler.assume_constant_result` sets the same mark, but imports Dynamo and Triton.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def _in_inductor(path: str) -> Any:
    return needed(path, "compress what compiled code saves")


class _Partitioner:
    """Splits a joint graph as inductor would have, and then rewrites the two halves."""

    def __init__(self, choose: Callable[[], Any], sources: tuple[str, ...], inner: Any) -> None:
        self._choose, self._sources, self._inner = choose, sources, inner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        default = "torch._functorch.partitioners:min_cut_rematerialization_partition"
        forward, backward = (self._inner or _in_inductor(default))(*args, **kwargs)
        if rewrite := self._choose():
            rewrite(forward, backward, kwargs["num_fwd_outputs"])
        return forward, backward

    def uuid(self) -> Any:
        """Part of the key in torch's caches. None turns them off."""
        inner = self._inner.uuid() if self._inner else "default"
        code = _in_inductor(f"{_PASSES}:get_hash_for_files")(self._sources)
        return inner and (inner, code, self._choose() is not None)


def after_partitioning(
    choose: Callable[[], Any], sources: tuple[str, ...]
) -> contextlib.AbstractContextManager[Any]:
    """Within it, inductor calls `choose()(forward, backward, number of results)`, unless None.

    Graphs in torch's caches are used only while the files in `sources` stay as they are.
    """
    _in_inductor(f"{_PASSES}:CustomPartitionerFn.register")(_Partitioner)
    inner = _find("torch._inductor.config:custom_partitioner_fn")
    if isinstance(inner, _Partitioner):
        return contextlib.nullcontext()
    patch: contextlib.AbstractContextManager[Any] = _in_inductor("torch._inductor.config:patch")(
        custom_partitioner_fn=_Partitioner(choose, sources, inner)
    )
    return patch


def extension_file() -> str:
    """The shared library through which torch's C functions can be found."""
    return torch._C.__file__


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP2 manages the module. `fully_shard` marks all that it does."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_compiled(module: nn.Module) -> bool:
    """Whether calling the module goes through torch.compile."""
    in_place = getattr(module, "_compiled_call_impl", None) is not None
    return in_place or hasattr(getattr(module, "forward", None), "_torchdynamo_orig_callable")


_frame_callback = optional(
    f"{_FRAMES}.get_eval_frame_callback",
    lambda: True,
    "lowp_ops cannot tell you of a converted layer that is never called",
)


def is_under_compile() -> bool:
    """Whether a compiled function is running, even if this frame has fallen out of its graph."""
    return _frame_callback() is not None


def is_dynamo_loaded() -> bool:
    """If not, nothing has been compiled."""
    return "torch._dynamo" in sys.modules


def overrides_convolution(cls: type) -> bool:
    """Subclasses of `nn.Conv1d` and `nn.Conv2d` often replace this method rather than `forward`."""
    own, *stock = (getattr(each, "_conv_forward", None) for each in (cls, nn.Conv1d, nn.Conv2d))
    return own not in stock


# Torch 2.11's Dynamo cannot list an object's attributes, and gives a Function zero gradients if its
# result comes from a cast to the same type.
IS_OLD_DYNAMO = torch.__version__ < "2.13.0a0"
