"""Adapter for the Triton kernels in lowp_triton. Importing it fails if they cannot run."""

import contextlib
import re

import torch
from torch import Tensor

from lowp_ops._backends.groups import COUNTS
from lowp_ops._backends.interface import TRITON_INTERPRETS, BackendUnavailableError, Operands

if not (TRITON_INTERPRETS or torch.cuda.is_available()):
    raise BackendUnavailableError(
        "torch finds no CUDA or ROCm device. TRITON_INTERPRET=1 runs the kernels on CPU tensors"
    )

try:
    import triton
except ImportError as error:
    raise BackendUnavailableError(
        f"Triton does not import ({error}). Install lowp-ops with its 'gpu' extra"
    ) from error

if [int(part) for part in re.findall(r"\d+", triton.__version__)[:2]] < [3, 6]:
    raise BackendUnavailableError(f"it needs Triton 3.6 or later, found {triton.__version__}")
if triton.knobs.runtime.interpret != TRITON_INTERPRETS:
    raise BackendUnavailableError("set TRITON_INTERPRET before importing lowp_ops, not after")
if (
    not TRITON_INTERPRETS
    and torch.version.hip is None
    and torch.cuda.get_device_capability() < (8,)
):
    raise BackendUnavailableError(
        f"it needs compute capability 8.0 or later, which {torch.cuda.get_device_name()} lacks"
    )

try:
    import lowp_triton
except ModuleNotFoundError as error:
    raise BackendUnavailableError(
        f"it needs the module {error.name}. Install it with pip"
    ) from error


def describe() -> str:
    where = "interpreted on the CPU" if TRITON_INTERPRETS else f"on {torch.cuda.get_device_name()}"
    return f"Triton {triton.__version__}, {where}"


def _on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, on that device's current stream."""
    return torch.cuda.device(tensor.get_device()) if tensor.is_cuda else contextlib.nullcontext()


def amax(x: Tensor, valid_rows: Tensor | None, out: Tensor) -> None:
    with _on_device_of(out):
        lowp_triton.amax(x, valid_rows, out)


def quantize(
    x: Tensor, target: float, rounding: str, valid_rows: Tensor | None, codes: Tensor, scale: Tensor
) -> None:
    with _on_device_of(codes):
        lowp_triton.quantize(x, target, rounding == "hybrid", valid_rows, codes, scale)


def encode(x: Tensor, scale: Tensor | None, rounding: str, saturate: bool, codes: Tensor) -> None:
    with _on_device_of(codes):
        lowp_triton.encode(x, scale, rounding == "hybrid", saturate, codes)


def dequantize(codes: Tensor, scale: Tensor | None, out: Tensor) -> None:
    with _on_device_of(out):
        lowp_triton.dequantize(codes, scale, out)


def matmul(operands: Operands, out: Tensor) -> None:
    with _on_device_of(out):
        lowp_triton.matmul(*operands, out)


def grouped_matmul(
    operands: Operands, group_list: Tensor, group_list_type: int, out: Tensor
) -> None:
    with _on_device_of(out):
        lowp_triton.grouped_matmul(*operands, group_list, group_list_type == COUNTS, out)
