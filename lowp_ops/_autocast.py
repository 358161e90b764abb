"""Autocast sets the type of a layer's output, and has no other say in it."""

import contextlib
from typing import Any

import torch
from torch import Tensor


def _is_on(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def output_dtype(x: Tensor) -> torch.dtype:
    device_type = x.device.type
    return torch.get_autocast_dtype(device_type) if _is_on(device_type) else x.dtype


def disabled(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """So that a user's hooks compute in the types they choose, in forward and in backward."""
    device_type = tensor.device.type
    if _is_on(device_type):
        return torch.autocast(device_type, enabled=False)
    return contextlib.nullcontext()
