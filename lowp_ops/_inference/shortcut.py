"""From a frozen layer straight to its native op, for the usual call on the CPU.

The way through the weight's module takes longer than a small layer's work. So does reading a
module's attributes, which is why this reads its dictionary.
"""

from typing import Any

from torch import Tensor, is_grad_enabled

from lowp_ops import _backends
from lowp_ops._compat import (
    FORWARD_HOOKS,
    FORWARD_PRE_HOOKS,
    GLOBAL_FORWARD_HOOKS,
    GLOBAL_FORWARD_PRE_HOOKS,
    are_transforms_active,
    count_dispatch_modes,
    in_forward_mode,
    is_any_autocast_on,
    is_tracing,
)
from lowp_ops._formats import qhifloat8
from lowp_ops._inference.codes import ARE_PARAMETERS, Codes
from lowp_ops._inference.frozen_weight import FrozenWeight
from lowp_ops._ops.frozen_linear import MODES, cpu_frozen

_CODES_TABLE = "_parameters" if ARE_PARAMETERS else "_buffers"
_PLAIN = Codes, Tensor


def multiply(frozen: Any, x: Tensor, bias: Tensor | None) -> Tensor | None:
    """What `frozen(x, bias)` gives, or None if it needs the long way."""
    own = frozen.__dict__
    if (
        type(x) is not Tensor
        or not x.is_cpu
        or is_grad_enabled()
        or type(frozen) is not FrozenWeight
        or own["qtype"] is not qhifloat8
        or own["precision"] != "exact"
        or (held := own["_buffers"])["smoothing"] is not None
        or "forward" in own
        or own.get(FORWARD_HOOKS, True)
        or own.get(FORWARD_PRE_HOOKS, True)
        or GLOBAL_FORWARD_HOOKS
        or GLOBAL_FORWARD_PRE_HOOKS
        or type(codes := own[_CODES_TABLE]["codes"]) not in _PLAIN
        or _backends.forced not in (None, "cpu")
        or is_any_autocast_on()
        or are_transforms_active()
        or count_dispatch_modes()
        or is_tracing()
        or in_forward_mode()
    ):
        return None
    mode = MODES.index(own["activations"])
    try:
        return cpu_frozen(x, codes, held["scale"], held["input_scale"], bias, mode)
    except (RuntimeError, ValueError, TypeError):
        return None  # the long way says better what is wrong
