"""Checks the arguments, picks the backend and plans its work once for each signature.

A signature is all that those three depend on: the shapes, strides, types, devices and alignment of
the tensors, the other arguments, and the forced backend. It holds no tensor and no address.
The usual calls on the CPU take the same steps, much faster, in csrc/cpu/native_ops.cpp.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowp_ops import _backends
from lowp_ops._compat import empty_on_cpu, in_forward_mode
from lowp_ops._ops.library import check_storage

# A model needs a few dozen for each token count.
MOST_PLANS = 2048
# Freed storage is at address 0, so its views lie below this, where little else does.
_LOW_ADDRESS = 1 << 40
_SIMPLE = frozenset(
    {type(None), str, int, float, bool, torch.dtype}
)  # `isinstance` is slow to say no


Kernel = Callable[..., Any]


class _Plan(NamedTuple):
    allocators: list[Callable[[], Tensor]]  # one for each result
    fill: Callable[..., None] | None  # takes the results and the arguments, or else
    replay: Callable[[list[Tensor]], None] | None  # takes the tensors among them


@functools.lru_cache(MOST_PLANS)
def _slot(*signature: Any) -> list[_Plan]:
    return []


forget = _slot.cache_clear


def _results(made: Any) -> list[Tensor]:
    return list(made) if isinstance(made, tuple) else [] if made is None else [made]


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    layout = tuple(like.shape), like.stride()
    if like.is_cpu:
        return functools.partial(empty_on_cpu, *layout, like.dtype)
    return functools.partial(torch.empty_strided, *layout, dtype=like.dtype, device=like.device)


@functools.cache
def _native(name: str, outputs: Callable[..., Any], forced: str | None) -> Any:
    """None unless the `cpu` backend serves CPU tensors."""
    if forced not in (None, "cpu") or _backends.choose(forced, "cpu") != "cpu":
        return None
    backend: Any = _backends.load("cpu")
    return backend.native_op(
        name, lambda *args: tuple(map(_allocator, _results(outputs(*args)))), MOST_PLANS
    )


def natively(name: str, outputs: Callable[..., Any]) -> Callable[[Kernel], Kernel]:
    """Makes an op's CPU kernel, which first offers each call to native_ops.cpp."""

    def before(kernel: Kernel) -> Kernel:
        def on_cpu(*args: Any, **kwargs: Any) -> Any:
            if not (kwargs or in_forward_mode()):
                run = _native(name, outputs, _backends.forced)
                if run and (done := run(*args)) is not None:
                    return done
            return kernel(*args, **kwargs)

        return on_cpu

    return before


def _plan(
    forced: str | None,
    fill: Callable[..., None],
    on_triton: Callable[..., None],
    results: list[Tensor],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> _Plan:
    name = _backends.choose(forced, (results or args)[0].device.type)
    backend: Any = _backends.load(name)
    allocators = [_allocator(each) for each in results]
    if name == "triton":
        return _Plan(allocators, None, backend.record(on_triton, *results, *args, **kwargs))
    return _Plan(allocators, functools.partial(fill, backend), None)


def planned(
    outputs: Callable[..., Any],
    fill: Callable[..., None],
    *,
    on_triton: Callable[..., None] | None = None,
    check_values: Callable[..., None] | None = None,
) -> Callable[..., Any]:
    """An op's kernel.

    `outputs` checks the arguments and allocates the results. `fill` takes a backend, the results
    and the arguments, and `on_triton` replaces it where that backend has more to offer.
    `check_values` is for what a signature does not tell, and runs on every call.
    """

    def kernel(*args: Any, **kwargs: Any) -> Any:
        forced = _backends.forced
        signature: list[Any] = [outputs, forced, in_forward_mode(), *kwargs]
        tensors = []
        try:
            for each in (*args, *kwargs.values()) if kwargs else args:
                if type(each) in _SIMPLE:
                    signature.append(each)
                elif isinstance(each, Tensor):
                    tensors.append(each)
                    address = each.data_ptr()
                    if address < _LOW_ADDRESS and not each.untyped_storage().nbytes():
                        check_storage(outputs, args, kwargs)
                    signature += each.shape, each.stride(), each.dtype, each.device, address & 15
                else:
                    signature.append(tuple(each) if type(each) is list else each)
            slot = _slot(*signature)
        except RuntimeError:  # a sparse tensor, say, has no strides. The checks will name it.
            slot = []
        if slot:
            allocators, bound, replay = slot[0]
            results = [allocate() for allocate in allocators]
        else:
            check_storage(outputs, args, kwargs)
            results = _results(outputs(*args, **kwargs))
            slot.append(_plan(forced, fill, on_triton or fill, results, args, kwargs))
            _, bound, replay = slot[0]
        if check_values:
            check_values(*args, **kwargs)
        if bound:
            bound(*results, *args, **kwargs)
        elif replay:
            replay(results + tensors)
        return results[0] if len(results) == 1 else tuple(results) or None

    return kernel
