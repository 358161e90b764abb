"""`compress_saved_tensors`: storing other ops' saved activations as HiF8.

A pack hook is not told which op is saving, and rounding is safe for only some. So a function mode
notes the op that is running, and the hook asks it. While Dynamo traces, the same mode has
inductor compress inside its graphs.
"""

import contextlib
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from lowp_ops._compat import (
    after_partitioning,
    base_of,
    hidden_from_dynamo,
    run_while_tracing,
    top_saved_tensors_hooks,
    version_of,
)
from lowp_ops._formats.hifloat8 import FLOAT_DTYPES
from lowp_ops._ops import compressed
from lowp_ops._training import compress_graphs, compress_nodes
from lowp_ops._training import compress_rules as rules

_CASTS_AND_VIEWS = frozenset(
    f"{name}Backward0"
    for name in (
        *("ToCopy", "Clone", "Alias", "T", "Transpose", "Permute", "View", "UnsafeView"),
        *("Expand", "Unsqueeze", "Select", "Slice", "Split", "SplitWithSizes", "Unbind"),
    )
)
# Writes to what these return go unnoticed by the source's version.
_UNTRACKED_ALIASES = (
    Tensor.data.__get__,  # type: ignore[attr-defined]
    *(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__),
    *(Tensor.unsafe_chunk, Tensor.unsafe_split, torch.unsafe_chunk, torch.unsafe_split),
)

_Rule = Callable[[Tensor], bool]  # whether a tensor that the running op saves may be rounded


def _leaf_behind(tensor: Tensor) -> Tensor | None:
    """The leaf that the tensor is, or is a cast or view of. Constants are leaves too."""
    node = tensor.grad_fn
    while node is not None and node.name() in _CASTS_AND_VIEWS:
        node = node.next_functions[0][0]
    return tensor if node is None else getattr(node, "variable", None)


def _is_computed(tensor: Tensor) -> bool:
    return _leaf_behind(tensor) is None


def _is_activation(tensor: Tensor) -> bool:
    """Computed, or a copy of an input. The input itself stays in memory anyway."""
    base = base_of(tensor)
    owner = tensor if base is None else base
    return not owner.is_leaf and not isinstance(_leaf_behind(tensor), torch.nn.Parameter)


def _rule_for(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Rule | None:
    if name in rules.LINEAR:  # any leaf may be the weight that autocast has copied
        return _is_computed
    if name == "pow" and len(args) == 2 and isinstance(args[1], int | float):
        return _is_activation if args[1] >= rules.LOWEST_POWER else None
    if name == "scaled_dot_product_attention":
        # Queries, keys and log-sum-exp are exponentiated in backward. Values and output are not.
        value = args[2] if len(args) > 2 else kwargs.get("value")
        return lambda tensor: (
            _is_activation(tensor) and (tensor is value or _is_attention_output(tensor))
        )
    return _is_activation if name in rules.POINTWISE or name in rules.NORMS else None


def _is_attention_output(tensor: Tensor) -> bool:
    node = tensor.grad_fn
    return node is not None and node.name().startswith("ScaledDotProduct") and not tensor.output_nr


def _innermost_hooks() -> "_Hooks | None":
    """Ours, unless others lie inside them, as a checkpoint's do."""
    pack, _ = top_saved_tensors_hooks(True) or (None, None)
    owner = getattr(pack, "__self__", None)
    return owner if isinstance(owner, _Hooks) else None


class _Now(types.ModuleType):
    """Dynamo reads a module's attribute anew on each call, and recompiles if it has changed.

    A checkpoint recomputes outside the context, and needs its forward to have saved the same.
    """

    @property
    def is_compressing(self) -> bool:
        return _innermost_hooks() is not None


_NOW = _Now("now")


def _graph_pass() -> Callable[..., None] | None:
    return compress_graphs.compress_saved if _NOW.is_compressing else None


@run_while_tracing
def _reach_into_inductor() -> None:
    """Done no sooner, since it imports inductor."""
    hooks = _innermost_hooks()
    if hooks is not None and not hooks.is_in_inductor:
        sources = tuple(
            str(each.__file__) for each in (compress_graphs, compress_nodes, rules, compressed)
        )
        hooks.on_exit.enter_context(after_partitioning(_graph_pass, sources))
        hooks.is_in_inductor = True


class _RunningOp(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.rule: _Rule | None = None
        self.untracked: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    # Compiled as a frame of its own, it would take one property's getter for another's.
    @hidden_from_dynamo
    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            if _NOW.is_compressing:
                _reach_into_inductor()
            return function(*args, **kwargs)
        if function in _UNTRACKED_ALIASES and args and _is_large(args[0]):
            self.untracked.add(args[0].untyped_storage())
        self.rule = _rule_for(getattr(function, "__name__", ""), args, kwargs)
        try:
            return function(*args, **kwargs)
        finally:
            self.rule = None


def _is_large(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.dtype in FLOAT_DTYPES
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.numel() >= rules.SMALLEST
    )


def _would_shrink(tensor: Tensor) -> bool:
    """An expanded or unfolded view may take less memory than its codes."""
    row = tensor.shape[rules.memory_order(tensor.shape, tensor.stride())[-1]]
    return row >= rules.SHORTEST_ROW and tensor.numel() < tensor.untyped_storage().nbytes()


def _keep(tensor: Tensor) -> tuple[Tensor, int]:
    # An op's own result would refer back to the op, and never be freed.
    return tensor.detach() if tensor.requires_grad else tensor, version_of(tensor)


def _check_unchanged(kept: tuple[Tensor, int]) -> Tensor:
    """Any pack hook turns off autograd's own check."""
    tensor, version = kept
    if (now := version_of(tensor)) != version:
        raise RuntimeError(
            "compress_saved_tensors: a tensor needed for gradient computation has been modified by "
            f"an inplace operation: it is at version {now}, and was saved at {version}"
        )
    return tensor


class _Compressed(NamedTuple):
    buffers: list[Any]
    dtype: torch.dtype
    shape: torch.Size
    order: list[int]


class _Hooks:
    _store: Callable[[Tensor], Any]
    _load: Callable[[Any], Tensor]

    def __init__(self, running: _RunningOp) -> None:
        self._running = running
        # Hooks do not nest by themselves, so offloading around ours would be lost.
        outer = top_saved_tensors_hooks(False)
        self._store, self._load = outer or (_keep, _check_unchanged)
        # For each storage: None once it is saved whole, or else the buffers made from its views.
        self._made: weakref.WeakKeyDictionary[UntypedStorage, Any] = weakref.WeakKeyDictionary()
        self.met_large = self.compressed_any = self.is_in_inductor = self._is_marked = False
        self.on_exit = contextlib.ExitStack()

    @hidden_from_dynamo
    def pack(self, tensor: Tensor) -> Any:
        rule = _is_computed if self._is_marked else self._running.rule
        self._is_marked = compress_graphs.is_input_mark(tensor)
        self.compressed_any |= compress_graphs.is_exponents(tensor)
        if not _is_large(tensor):
            return self._store(tensor)
        self.met_large, storage = True, tensor.untyped_storage()
        made = self._made.setdefault(storage, {})
        if made is None or rule is None or not (rule(tensor) and _would_shrink(tensor)):
            self._made[storage] = None  # codes beside it would only add to it
            return self._store(tensor)
        self.compressed_any, order = True, rules.memory_order(tensor.shape, tensor.stride())
        if storage in self._running.untracked:
            made.clear()
        buffers = self._shared(tensor.detach().permute(order), made)
        return _Compressed(list(map(self._store, buffers)), tensor.dtype, tensor.shape, order)

    @staticmethod
    def _shared(tensor: Tensor, made: dict[Any, list[weakref.ref[Tensor]]]) -> list[Any]:
        """Views that read the same values from the same run of memory share their buffers."""
        extent = tensor.numel() if tensor.is_contiguous() else (tensor.shape, tensor.stride())
        view = tensor.storage_offset(), extent, tensor.dtype, tensor.is_neg(), version_of(tensor)
        buffers: list[Any] = [each() for each in made.get(view, ())]
        if not buffers or any(each is None for each in buffers):
            row = tensor.shape[-1]
            buffers = compressed.compress(
                tensor, compressed.rows_to_pool(tensor.numel() // row, row)
            )
            made[view] = list(map(weakref.ref, buffers))
        return buffers

    @hidden_from_dynamo
    def unpack(self, packed: Any) -> Tensor:
        if not isinstance(packed, _Compressed):
            return self._load(packed)
        values = compressed.decompress(packed.dtype, *map(self._load, packed.buffers))
        order = packed.order
        return values.view([packed.shape[dim] for dim in order]).movedim(
            [*range(len(order))], order
        )


@contextlib.contextmanager
def compress_saved_tensors() -> Iterator[None]:
    """Stores the large activations that forward saves for backward as HiF8, inside a `with` block.

    Forward's results do not change, and gradients take on the rounding error. The model need not be
    converted. A model that Inductor has compiled is compressed too, if it is called inside the
    block. It warns if it could compress nothing. docs/memory.md#compressing-saved-tensors says
    which tensors are taken.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.SiLU())
        >>> x = torch.randn(128, 64)
        >>> with lowp_ops.compress_saved_tensors():
        ...     y = model(x)
        >>> y.sum().backward()
        >>> torch.equal(y, model(x))
        True
    """
    running = _RunningOp()
    hooks = _Hooks(running)
    with hooks.on_exit, running, torch.autograd.graph.saved_tensors_hooks(hooks.pack, hooks.unpack):
        yield
    if hooks.met_large and not hooks.compressed_any:
        warnings.warn(
            "compress_saved_tensors: none of the saved tensors could be compressed; in compiled "
            "code, that takes the inductor backend",
            stacklevel=3,
        )
