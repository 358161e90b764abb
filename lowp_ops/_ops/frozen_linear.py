"""`_frozen_linear`, a private op: a frozen layer's quantize and matmul as one call on the CPU.

With a token or two, Python's share of two public ops is more than the work. The bits are the same.
"""

from typing import Any

import torch
from torch import Tensor

from lowp_ops._backends import load, name_for
from lowp_ops._format import FLOAT_DTYPES
from lowp_ops._ops.library import register

_MOST_ELEMENTS = 1 << 16  # beyond this, the cost of a call no longer shows


def serves(
    x: Tensor, codes: Tensor, scale: Tensor, input_scale: Tensor | None, bias: Tensor | None
) -> bool:
    """Whatever traces, transforms or casts gets the public ops, and so do bad arguments."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.is_cpu
        and codes.is_cpu
        and codes.dtype == torch.uint8
        and scale.is_cpu
        and scale.dtype == torch.float32
        and x.dtype in FLOAT_DTYPES
        and not x.is_nested
        and x.is_contiguous()
        and 0 < x.numel() <= _MOST_ELEMENTS
        and x.shape[-1:] == codes.shape[-1:]
        and (bias is None or (bias.is_cpu and bias.dtype in FLOAT_DTYPES))
        and (input_scale is None or (input_scale.is_cpu and input_scale.dtype == torch.float32))
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._is_any_autocast_enabled()
        and not torch._C._is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
        and name_for("cpu") == "cpu"
    )


def _outputs(x: Tensor, codes: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0]))


def _kernel(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    activations: str | None,
) -> Tensor:
    """Only for arguments that `serves` accepts. The native code checks the shapes."""
    out = _outputs(x, codes)
    backend: Any = load("cpu")
    backend.linear(x, activations, input_scale, codes, scale, bias, out)
    return out


register(
    "_frozen_linear(Tensor x, Tensor codes, Tensor scale, Tensor? input_scale, Tensor? bias, "
    "str? activations) -> Tensor",
    _outputs,
    _kernel,
)
