"""The backends, and the choice between them."""

import contextlib
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator
from typing import cast

from torch import Tensor
from torch.compiler import is_compiling, is_exporting
from torch.nn import Parameter

from lowp_ops._backends.interface import TRITON_INTERPRETS, Backend, BackendUnavailableError
from lowp_ops._compat import are_transforms_active, count_dispatch_modes, is_tracing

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
_blocks: dict[object, str] = {}
_changing = threading.Lock()
forced = _from_environment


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
    """Lists the backends that can run on this machine.

    `python -m lowp_ops info` says why the others cannot.

    Returns:
        A list of names, each of which `use_backend` accepts.

    Example:
        >>> "reference" in lowp_ops.available_backends()
        True
    """
    names = []
    for name in NAMES:
        with contextlib.suppress(BackendUnavailableError):
            load(name)
            names.append(name)
    return names


def _set_block(block: object, name: str | None) -> None:
    global forced
    with _changing:
        if name is None:
            del _blocks[block]
        else:
            _blocks[block] = name
        forced = [_from_environment, *_blocks.values()][-1]


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Forces one backend inside a `with` block, on every thread of the process.

    Otherwise the tensors' device picks it. See docs/backends.md.

    Args:
        name: `"cpu"`, `"triton"`, `"ascend"`, `"ascend-model"` or `"reference"`.

    Raises:
        RuntimeError: If the backend cannot run here. The message says why.
        ValueError: If the name is unknown, or an op in the block gets tensors on a device that the
            backend does not take.

    Example:
        >>> x = torch.randn(100)
        >>> with lowp_ops.use_backend("reference"):
        ...     expected = torch.ops.lowp.hifloat8_encode(x)
        >>> torch.equal(torch.ops.lowp.hifloat8_encode(x), expected)
        True
    """
    load(name)
    block = object()
    _set_block(block, name)
    try:
        yield
    finally:
        _set_block(block, None)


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
    return choose(forced, device_type)


def choose(name: str | None, device_type: str) -> str:
    """The same, for a value that `forced` had. Another thread may have changed it since."""
    if name is None:
        return _default_name(device_type)
    load(name)
    takes = _DEVICE_TYPES[name]
    if takes is not None and device_type not in takes:
        raise WrongDeviceError(
            f"the forced backend {name!r} takes {' or '.join(takes)} tensors, got {device_type}"
        )
    return name


def is_tritons(tensor: Tensor) -> bool:
    """Whether the Triton backend is meant to serve it. Unlike `name_for`, this can be traced."""
    return tensor.is_cuda if forced is None else forced == "triton"


def is_cpus(tensor: Tensor) -> bool:
    """The same for the `cpu` backend."""
    return tensor.is_cpu and forced in (None, "cpu")


def may_fuse(tensor: Tensor) -> bool:
    """Whether a private op may stand in for public ones. Whatever exports, watches or transforms
    ops knows only those, and so do tensor subclasses."""
    if type(tensor) not in (Tensor, Parameter) or tensor.is_nested:
        return False
    if are_transforms_active():
        return False
    if is_compiling():
        return not is_exporting()
    return not (count_dispatch_modes() or is_tracing())
