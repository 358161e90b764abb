"""torch's two float8 types. e4m3 has a NaN but no Inf, and e5m2 has both."""

import math

import torch
from torch import Tensor

from lowp_ops._formats.cast import CastFormat


class E4M3(CastFormat):
    """FP8 with 4 exponent and 3 mantissa bits.

    Its name is `"float8_e4m3fn"`, and its codes have torch's type of that name. The target is 448,
    its largest value. It rounds as torch's cast does, but finite values saturate.

    Example:
        >>> x = torch.tensor([1000.0, 1.1])
        >>> quantized = lowp_ops.quantize_activation(x, 1.0, qtype=lowp_ops.qfloat8_e4m3fn)
        >>> quantized.dequantize().tolist()
        [448.0, 1.125]
    """

    def encode(self, x: Tensor, scale: Tensor | None) -> Tensor:
        return self._quotient(x, scale).clamp_(-self.largest, self.largest).to(self.dtype)

    def _cannot_hold(self, x: Tensor) -> Tensor:
        return x.isinf()


class E5M2(CastFormat):
    """FP8 with 5 exponent and 2 mantissa bits.

    Its name is `"float8_e5m2"`, and its codes have torch's type of that name. The target is 57344,
    its largest finite value. It rounds as torch's cast does, but finite values saturate.

    Example:
        >>> x = torch.tensor([1000.0, 1.1])
        >>> quantized = lowp_ops.quantize_activation(x, 1.0, qtype=lowp_ops.qfloat8_e5m2)
        >>> quantized.dequantize().tolist()
        [1024.0, 1.0]
    """

    def scale_for(self, amax: Tensor, target: float) -> Tensor:
        """1 where amax is not finite, as for HiF8."""
        return super().scale_for(amax, target).nan_to_num(1.0)

    def encode(self, x: Tensor, scale: Tensor | None) -> Tensor:
        saturated = self._quotient(x, scale).clamp_(-self.largest, self.largest)
        kept = torch.where(x.abs() == math.inf, x.detach(), saturated)
        return kept.to(self.dtype).contiguous()

    def quantize_under(self, x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        return self.encode(x, scale), scale


qfloat8_e4m3fn = E4M3(
    "float8_e4m3fn", torch.float8_e4m3fn, bits=8, largest=448.0, target=448.0, tag=b"e4m3"
)
qfloat8_e5m2 = E5M2(
    "float8_e5m2", torch.float8_e5m2, bits=8, largest=57344.0, target=57344.0, tag=b"e5m2"
)
