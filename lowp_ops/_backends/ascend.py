"""Adapter for the Ascend C kernels in csrc/ascend. Importing it fails if they cannot run."""

import importlib
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType

from torch import Tensor

from lowp_ops._backends.ascend_ops import Codec, Device, Matmuls
from lowp_ops._backends.interface import BackendUnavailableError

_BUILD_LOG = Path(__file__).with_name("_ascend_build.log")  # setup.py leaves it after a failure
_CHIP_WITH_HIF8 = "Ascend950"
_REBUILD = (
    "Source CANN's set_env.sh, then reinstall lowp-ops with pip's --force-reinstall --no-deps "
    "--no-cache-dir"
)
# NCHW, NHWC, ND and NCDHW. In other formats, such as FRACTAL_NZ, strides do not describe memory.
_PLAIN_FORMATS = (0, 1, 2, 30)


def _build_failure() -> str | None:
    if not _BUILD_LOG.exists():
        return None
    cause = _BUILD_LOG.read_text(encoding="utf-8").partition("\n")[0]
    return f"its kernels failed to build: {cause} (the whole log is {_BUILD_LOG})"


def _import_torch_npu() -> ModuleType:
    try:
        module = importlib.import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "torch_npu"
        problem = "is not installed" if is_absent else f"does not load ({error})"
        reasons = [_build_failure(), f"torch-npu {problem}"]
        raise BackendUnavailableError(", and ".join(filter(None, reasons))) from error
    if not module.npu.is_available():
        reasons = [_build_failure(), "torch-npu finds no NPU"]
        raise BackendUnavailableError(", and ".join(filter(None, reasons)))
    if not (chip := module.npu.get_device_name(0)).startswith(_CHIP_WITH_HIF8):
        raise BackendUnavailableError(f"the {chip} has no HiF8 instructions; an Ascend 950 has")
    return module


def _import_kernels() -> ModuleType:
    try:
        return importlib.import_module("lowp_ops._backends._ascend")
    except ModuleNotFoundError as error:
        unbuilt = "its kernels were not built, since the installer saw no ASCEND_HOME_PATH"
        raise BackendUnavailableError(f"{_build_failure() or unbuilt}. {_REBUILD}") from error
    except ImportError as error:
        raise BackendUnavailableError(f"its kernels do not load ({error}). {_REBUILD}") from error


_torch_npu = _import_torch_npu()


class _Npu(Device):
    def _select(self, tensors: list[Tensor]) -> AbstractContextManager[object]:
        for tensor in tensors:
            if (found := _torch_npu.get_npu_format(tensor)) not in _PLAIN_FORMATS:
                raise ValueError(
                    f"the 'ascend' backend takes tensors in ND format, got one in format {found}; "
                    "convert it with torch_npu.npu_format_cast(tensor, 2)"
                )
        guard: AbstractContextManager[object] = _torch_npu.npu.device(tensors[0].device)
        return guard

    def _stream_for(self, tensors: list[Tensor]) -> int:
        # Reading the handle drains torch_npu's queue of launches, so it is never cached.
        return int(_torch_npu.npu.current_stream().npu_stream)


_npu = _Npu(_import_kernels())
_codec, _matmuls = Codec(_npu), Matmuls(_npu)
amax, quantize, encode, dequantize = _codec.amax, _codec.quantize, _codec.encode, _codec.dequantize
matmul, grouped_matmul = _matmuls.matmul, _matmuls.grouped_matmul


def describe() -> str:
    return f"Ascend C kernels on an {_torch_npu.npu.get_device_name(0)}"
