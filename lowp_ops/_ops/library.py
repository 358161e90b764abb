"""Registration with torch's dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowp_ops._compat import any_requires_grad, hidden_from_dynamo, schema_of
from lowp_ops._ops import transforms

_library = torch.library.Library("lowp", "DEF")
_ops: dict[Callable[..., Any], Any] = {}  # by their `outputs`


def _add_shortcut(name: str, kernel: Callable[..., Any], device: str) -> None:
    """Calls the kernel straight from autograd's key when only the device's own key lies below it.

    A second trip through the dispatcher would cost a tenth of a matrix-vector product at 4096.
    """
    general = torch.library.get_kernel(f"lowp::{name}", f"Autograd{device}")
    keys = torch.DispatchKey
    below = torch.DispatchKeySet(getattr(keys, device))
    plain = below.add(getattr(keys, f"Autograd{device}")).raw_repr()

    def shortcut(keyset: torch.DispatchKeySet, *args: Any) -> Any:
        needs_graph = torch.is_grad_enabled() and any_requires_grad(*args)
        if keyset.raw_repr() == plain and not needs_graph:
            return kernel(*args)
        return general.call_boxed(keyset, *args)

    _library.impl(name, hidden_from_dynamo(shortcut), f"Autograd{device}", with_keyset=True)


def register(
    schema: str,
    outputs: Callable[..., Any],
    kernel: Callable[..., Any],
    *,
    for_cpu: Callable[..., Callable[..., Any]] | None = None,
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    whole_batch: Callable[..., Tensor | None] | None = None,
) -> None:
    """Defines an op. Without `backward`, its results never require grad.

    `outputs` checks the arguments and allocates the results. It is the fake, and `kernel` calls it
    for each new signature, so every backend and meta tensors get the same errors. `vmap` calls the
    op for each sample, unless `whole_batch(dims, *arguments)` returns the result for them all.
    `for_cpu(kernel)` returns the kernel for CPU tensors.
    """
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    kernel = hidden_from_dynamo(kernel)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, kernel, "PrivateUse1")  # the NPU's key
    on_cpu = hidden_from_dynamo(for_cpu(kernel)) if for_cpu else kernel
    if for_cpu:
        _library.impl(name, on_cpu, "CPU")
    torch.library.register_fake(f"lowp::{name}", outputs, lib=_library)
    op = _ops[outputs] = getattr(torch.ops.lowp, name).default
    transformed = transforms.transformed(op, setup_context, backward, whole_batch)
    _library.impl(name, hidden_from_dynamo(transformed), transforms.KEY, with_keyset=True)
    if backward is None:
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    else:
        torch.library.register_autograd(
            f"lowp::{name}", backward, setup_context=setup_context, lib=_library
        )
        for device in ("CPU", "CUDA", "PrivateUse1"):
            _add_shortcut(name, on_cpu if device == "CPU" else kernel, device)


def _bytes_needed(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = int(tensor.storage_offset()) + sum((size - 1) * stride for size, stride in steps)
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def check_storage(
    outputs: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """FSDP and offloading free a tensor's storage and keep its shape. Reading that would crash."""
    for key, each in (*enumerate(args), *kwargs.items()):
        if not isinstance(each, Tensor) or each.layout != torch.strided or each.is_nested:
            continue
        if (needed := _bytes_needed(each)) > (held := each.untyped_storage().nbytes()):
            schema = schema_of(_ops[outputs])
            name = schema.arguments[key].name if isinstance(key, int) else key
            raise ValueError(
                f"{schema.name.removeprefix('lowp::')}: {name} needs {needed} bytes of storage, "
                f"but has {held}; it has been freed or shrunk"
            )


def detached(tensor: Tensor) -> Tensor:
    """After an Autograd fallthrough, autograd would still record what a backend does."""
    return tensor.detach() if tensor.requires_grad else tensor


def kernel_scale(scale: Tensor | None, data: Tensor) -> Tensor | None:
    """A checked scale as backends take it: with the rank of its data."""
    if scale is None:
        return None
    scale = detached(scale)
    return scale if scale.dim() == data.dim() else scale.reshape([1] * data.dim())
