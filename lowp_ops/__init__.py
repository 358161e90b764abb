"""HiFloat8 tensors and kernels for PyTorch. Importing this registers `torch.ops.lowp.*`."""

from typing import TYPE_CHECKING

from lowp_ops import _ops, nn  # noqa: F401
from lowp_ops._backends import available_backends, use_backend
from lowp_ops._compress import compress_saved_tensors
from lowp_ops._convert import convert, revert
from lowp_ops._delayed import (
    DelayedScaling,
    load_scaling_state_dict,
    scaling_state_dict,
    update_scales,
)
from lowp_ops._diagnose import diagnose
from lowp_ops._format import GRADIENT_FORMAT_MAX, INPUT_WEIGHT_FORMAT_MAX
from lowp_ops._functional import grouped_linear, linear
from lowp_ops._inference import (
    absmax_scale,
    calibrate,
    freeze,
    load,
    quantize_activation,
    quantize_weight,
    save,
)
from lowp_ops._preserve import preserve_fp32_parameters
from lowp_ops._quantizer import HiFloat8Quantizer
from lowp_ops._strategy import HiFloat8LinearStrategy, LinearStrategy
from lowp_ops._tensor import QuantizedTensor, hifloat8_matmul

__version__ = "0.1.0"

__all__ = [
    "GRADIENT_FORMAT_MAX",
    "INPUT_WEIGHT_FORMAT_MAX",
    "DelayedScaling",
    "HiFloat8LinearStrategy",
    "HiFloat8Quantizer",
    "LinearStrategy",
    "QuantizedTensor",
    "absmax_scale",
    "available_backends",
    "calibrate",
    "compress_saved_tensors",
    "convert",
    "diagnose",
    "freeze",
    "grouped_linear",
    "hifloat8_matmul",
    "linear",
    "load",
    "load_scaling_state_dict",
    "nn",
    "preserve_fp32_parameters",
    "quantize_activation",
    "quantize_weight",
    "revert",
    "save",
    "scaling_state_dict",
    "update_scales",
    "use_backend",
]

if TYPE_CHECKING:
    from lowp_ops import distributed as distributed
else:

    def __getattr__(name):
        """Loads `lowp_ops.distributed` on first use, since torch's DTensor is slow to import."""
        if name != "distributed":
            raise AttributeError(f"module 'lowp_ops' has no attribute {name!r}")
        import lowp_ops.distributed

        return lowp_ops.distributed


del TYPE_CHECKING
