"""The backends, and the choice between them."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from typing import cast

from torch import Tensor

from lowp_ops._backends.interface import TRITON_INTERPRETS, Backend, BackendUnavailableError

# Each name is a module here. The value is the device types it takes, or None for all.
_DEVICE_TYPES: dict[str, tuple[str, ...] | None] = {
    "reference": None,
    "cpu": ("cpu",),
    # ROCm tensors are of type "cuda" too. Triton's interpreter also runs on CPU tensors.
    "triton": ("cuda", "cpu") if TRITON_INTERPRETS else ("cuda",),
    "ascend": ("npu",),
    "ascend-model": ("cpu",),
}
_TUNED = {"cpu": "cpu", "cuda": "triton", "npu": "ascend"}  # device type -> backend

NAMES = tuple(_DEVICE_TYPES)

_from_environment = os.environ.get("LOWP_BACKEND") or None
# The open use_backend blocks, oldest first. Threads may leave theirs in any order.
_forced: dict[object, str] = {}


class WrongDeviceError(ValueError):
    """The forced backend does not take this type of device."""


@functools.cache
def load(name: str) -> Backend:
    """Imports a backend, or raises an error that says why it cannot run."""
    if name not in _DEVICE_TYPES:
        raise ValueError(
            f"the backend (from LOWP_BACKEND or use_backend) must be one of {', '.join(NAMES)}, "
            f"got {name!r}"
        )
    try:
        return cast(Backend, importlib.import_module(f"{__name__}.{name.replace('-', '_')}"))
    except BackendUnavailableError as error:
        raise BackendUnavailableError(f"the {name!r} backend is unavailable: {error}.") from error


def available_backends() -> list[str]:
    """The names of the backends that can run here."""
    names = []
    for name in NAMES:
        with contextlib.suppress(BackendUnavailableError):
            load(name)
            names.append(name)
    return names


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Forces one backend on every thread of the process, and raises if it is unavailable."""
    load(name)
    block = object()
    _forced[block] = name
    try:
        yield
    finally:
        del _forced[block]


@functools.cache
def _default_name(device_type: str) -> str:
    reason = f"this version has no tuned backend for {device_type} tensors."
    if device_type in _TUNED:
        try:
            load(_TUNED[device_type])
            return _TUNED[device_type]
        except BackendUnavailableError as error:
            reason = str(error)
    warnings.warn(
        f"lowp_ops is running on its slow 'reference' backend, because {reason} "
        "Set LOWP_BACKEND=reference to accept that without this warning.",
        RuntimeWarning,
        stacklevel=2,
    )
    return "reference"


def name_for(device_type: str) -> str:
    """The name of the backend that serves a type of device just now."""
    name = [_from_environment, *_forced.values()][-1]
    if name is None:
        return _default_name(device_type)
    load(name)
    takes = _DEVICE_TYPES[name]
    if takes is not None and device_type not in takes:
        raise WrongDeviceError(
            f"the forced backend {name!r} takes {' or '.join(takes)} tensors, got {device_type}"
        )
    return name


def backend_for(tensor: Tensor) -> Backend:
    return load(name_for("cpu" if tensor.is_cpu else tensor.device.type))
