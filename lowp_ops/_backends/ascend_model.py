"""Adapter for the Ascend C kernels on their host model. Importing it fails if that is unbuilt."""

import contextlib
import os

from torch import Tensor

from lowp_ops._backends.ascend_ops import Codec, Device, Matmuls
from lowp_ops._backends.ascend_ops.device import spanned_bytes
from lowp_ops._backends.interface import BackendUnavailableError

try:
    import lowp_ops._backends._ascend_model as _ascend_model
except ModuleNotFoundError as error:
    raise BackendUnavailableError(
        "it is for development, and is built only when LOWP_BUILD_ASCEND_MODEL=1 at install time"
    ) from error
except ImportError as error:
    raise BackendUnavailableError(
        f"its native module does not load ({error}). Rebuild lowp-ops on this machine"
    ) from error

_MOST_CORES = 1024


class _Model(Device):
    def _select(self, tensors: list[Tensor]) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def _stream_for(self, tensors: list[Tensor]) -> int:
        regions = [(tensor.data_ptr(), spanned_bytes(tensor)) for tensor in tensors]
        _ascend_model.set_global_memory(regions)
        return 0


def set_cores(vector_cores: int) -> None:
    """As on the chip, each cube core has two vector cores."""
    _ascend_model.set_cores(vector_cores, (vector_cores + 1) // 2)


def _choose_cores() -> None:
    text = os.environ.get("LOWP_ASCEND_MODEL_CORES") or "64"
    if not (text.isdecimal() and 1 <= int(text) <= _MOST_CORES):
        raise ValueError(
            f"LOWP_ASCEND_MODEL_CORES must be a number from 1 to {_MOST_CORES}, got {text!r}"
        )
    set_cores(int(text))


_choose_cores()
_model = _Model(_ascend_model)
_codec, _matmuls = Codec(_model), Matmuls(_model)
amax, quantize, encode, dequantize = _codec.amax, _codec.quantize, _codec.encode, _codec.dequantize
matmul, grouped_matmul = _matmuls.matmul, _matmuls.grouped_matmul


def describe() -> str:
    vector, cube = _ascend_model.vector_cores(), _ascend_model.cube_cores()
    return f"the Ascend C kernels on a host model of {vector} vector and {cube} cube core(s)"
