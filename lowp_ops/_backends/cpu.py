"""Adapter for the native SIMD kernels in csrc/cpu. Importing it fails if they cannot run."""

import ctypes
import os

import torch
from torch import Tensor

from lowp_ops._backends import integer_product
from lowp_ops._backends.group_list import group_ends
from lowp_ops._backends.interface import BackendUnavailableError, Operands, not_built
from lowp_ops._backends.views import optional, view
from lowp_ops._compat import extension_file

try:
    import lowp_ops._backends._cpu as _cpu

    connect = _cpu.connect  # a module built from older sources lacks it
except ModuleNotFoundError as error:
    raise not_built(
        "its native module was not built, as happens when the installer finds no working C++ "
        "compiler. Install GCC 10+ or Clang 12+, then reinstall lowp-ops with pip's "
        "--force-reinstall --no-deps --no-cache-dir"
    ) from error
except (ImportError, AttributeError) as error:
    raise BackendUnavailableError(
        f"its native module does not load ({error}). Rebuild lowp-ops on this machine"
    ) from error

# The tiers that each value of LOWP_CPU_ISA rules out. A cap leaves other architectures alone.
_ABOVE_CAP = {
    "portable": ("neon", "avx2", "avx512bw", "avx512"),
    "neon": (),
    "avx2": ("avx512bw", "avx512"),
    "avx512bw": ("avx512",),
    "avx512": (),
}

_SCALE_RULES = {"quotient": 0, "power of two": 1, "given": 2}  # as in csrc/cpu/cast.h


def _choose_tier() -> None:
    cap = os.environ.get("LOWP_CPU_ISA")
    if cap and cap not in _ABOVE_CAP:
        raise ValueError(f"LOWP_CPU_ISA must be one of {', '.join(_ABOVE_CAP)}, got {cap!r}")
    ruled_out = _ABOVE_CAP[cap] if cap else ()
    _cpu.set_tier([tier for tier in _cpu.supported_tiers() if tier not in ruled_out][-1])


def _connect_to_torch() -> None:
    try:
        library = ctypes.CDLL(extension_file())
        connect(torch, lambda name: ctypes.cast(library[name], ctypes.c_void_p).value)
    except (OSError, AttributeError) as error:
        raise BackendUnavailableError(
            f"torch {torch.__version__} lacks a part of the stable C interface ({error}). "
            "Install torch 2.11 or later"
        ) from error


_choose_tier()
_connect_to_torch()
native_op = _cpu.native_op  # only this backend has it


def describe() -> str:
    return f"tier {_cpu.current_tier()} (this processor runs {', '.join(_cpu.supported_tiers())})"


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _integer(tensor: Tensor | None) -> int | None:
    return None if tensor is None else int(tensor)


def amax(x: Tensor, valid_rows: Tensor | None, out: Tensor) -> None:
    _cpu.amax(view(x), _integer(valid_rows), view(out))


def quantize(
    x: Tensor,
    target: float,
    rounding: str,
    valid_rows: Tensor | None,
    codes: Tensor,
    scale: Tensor,
    seed: Tensor | None = None,
) -> None:
    rows, hybrid = _integer(valid_rows), rounding == "hybrid"
    _cpu.quantize(view(x), target, hybrid, rows, view(codes), view(scale), _integer(seed))


def encode(
    x: Tensor,
    scale: Tensor | None,
    rounding: str,
    saturate: bool,
    codes: Tensor,
    seed: Tensor | None = None,
) -> None:
    scale = _contiguous(scale)  # named, so that a copy outlives the call
    _cpu.encode(
        view(x), optional(scale), rounding == "hybrid", saturate, view(codes), _integer(seed)
    )


def dequantize(codes: Tensor, scale: Tensor | None, out: Tensor) -> None:
    scale = _contiguous(scale)
    _cpu.dequantize(view(codes), optional(scale), view(out))


def cast(
    x: Tensor, rule: str, target: float, valid_rows: Tensor | None, codes: Tensor, scale: Tensor
) -> None:
    """Only this backend has it: `quantize` for the other formats."""
    _cpu.cast(view(x), _SCALE_RULES[rule], target, _integer(valid_rows), view(codes), view(scale))


def adamw_step(
    param: Tensor,
    grad: Tensor,
    mean: Tensor,
    mean_scale: Tensor | None,
    rms: Tensor,
    rms_scale: Tensor | None,
    factors: Tensor,
    seed: Tensor,
) -> None:
    """Every tensor is contiguous. A backend without this gets `adamw.step`."""
    moments = view(mean), optional(mean_scale), view(rms), optional(rms_scale)
    _cpu.adamw_step(view(param), view(grad), *moments, view(factors), int(seed))


def _multiply(operands: Operands, out: Tensor, ends: list[int] | None) -> None:
    a, b, a_scale, b_scale, bias, layout = operands
    _cpu.matmul(
        view(a),
        view(b),
        optional(a_scale),
        optional(b_scale),
        optional(bias),
        layout,
        view(out),
        ends,
    )


def matmul(operands: Operands, out: Tensor) -> None:
    if operands.a.dtype == torch.int8 and _cpu.has_vnni() and integer_product.suits(operands):
        integer_product.matmul(operands, out)
    else:
        _multiply(operands, out, None)


def grouped_matmul(
    operands: Operands, group_list: Tensor, group_list_type: int, out: Tensor
) -> None:
    _multiply(operands, out, group_ends(group_list, group_list_type))
