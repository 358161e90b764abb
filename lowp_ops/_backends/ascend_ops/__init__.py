"""The six ops as launches of the Ascend C kernels, shared by the NPU and its host model."""

from lowp_ops._backends.ascend_ops.codec import Codec
from lowp_ops._backends.ascend_ops.device import Device
from lowp_ops._backends.ascend_ops.matmul import Matmuls

__all__ = ["Codec", "Device", "Matmuls"]
