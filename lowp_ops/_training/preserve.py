"""Keeping scales and other control state out of a module's dtype casts."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn


def _named_tensor(module: nn.Module, name: object) -> Tensor | None:
    if not isinstance(name, str):
        raise TypeError(f"preserve_fp32_parameters: names must hold strings, got {name!r}")
    path, _, attribute = name.rpartition(".")
    owner = dict(module.named_modules(remove_duplicate=False)).get(path)
    tensors: dict[str, Tensor | None] = (
        {**owner._parameters, **owner._buffers} if owner is not None else {}
    )
    if attribute not in tensors:
        raise ValueError(
            f"preserve_fp32_parameters: {type(module).__name__} has no parameter or buffer {name!r}"
        )
    return tensors[attribute]


def preserve_fp32_parameters(
    module: nn.Module, transform: Callable[[Tensor], Tensor], names: Iterable[str]
) -> Callable[[Tensor], Tensor]:
    """Keeps some of a module's tensors in float32 when the module is cast, as by `.half()`.

    Call it in an override of `Module._apply`. The named tensors, and their gradients, then follow a
    move to another device, but keep their type and bits. One that `to_empty` takes off the meta
    device starts as zeros.

    Args:
        module: The module that holds the tensors.
        transform: The function that `_apply` was given.
        names: The names of the parameters and buffers to protect.

    Returns:
        The function to hand to `super()._apply` in its place, for this one call.

    Raises:
        ValueError: If the module has no parameter or buffer of such a name.

    Example:
        >>> class Scaled(torch.nn.Linear):
        ...     def _apply(self, fn, recurse=True):
        ...         fn = lowp_ops.preserve_fp32_parameters(self, fn, ["bias"])
        ...         return super()._apply(fn, recurse)
        >>> layer = Scaled(4, 4).half()
        >>> layer.weight.dtype, layer.bias.dtype
        (torch.float16, torch.float32)
    """
    named = [_named_tensor(module, name) for name in ([names] if isinstance(names, str) else names)]
    protected = [tensor for tensor in named if tensor is not None]
    protected += [each.grad for each in protected if each.is_leaf and each.grad is not None]

    def preserving(tensor: Tensor) -> Tensor:
        result = transform(tensor)
        if result is tensor or not any(tensor is each for each in protected):
            return result
        if result.device == tensor.device:
            return tensor
        if tensor.is_meta:
            return torch.zeros_like(result, dtype=tensor.dtype)
        return tensor.to(result.device)

    return preserving
