"""Support for transformers.

Importing this also registers `experts_implementation="hifloat8"` and the quantization method
"lowp_hifloat8".
"""

from lowp_ops.integrations._hf_quantizer import HiFloat8Config
from lowp_ops.integrations._hf_trainer import DelayedScalingCallback
from lowp_ops.nn import _experts  # noqa: F401

__all__ = ["DelayedScalingCallback", "HiFloat8Config"]
