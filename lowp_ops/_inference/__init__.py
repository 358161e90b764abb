"""Post-training quantization: of single tensors, of whole models, and their files."""

from lowp_ops._inference.calibration import calibrate
from lowp_ops._inference.checkpoint import load, save
from lowp_ops._inference.freezing import freeze
from lowp_ops._inference.tensors import absmax_scale, quantize_activation, quantize_weight

__all__ = [
    "absmax_scale",
    "calibrate",
    "freeze",
    "load",
    "quantize_activation",
    "quantize_weight",
    "save",
]
