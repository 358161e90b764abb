"""Symmetric int8, with ties to even."""

import torch
from torch import Tensor

from lowp_ops._formats.cast import CastFormat


class Int8(CastFormat):
    """Symmetric 8-bit integers.

    Its name is `"int8"`, and the target is 127. Ties round to even, and values saturate at -128
    and 127.

    Example:
        >>> x = torch.tensor([127.0, 2.5, 0.02])
        >>> lowp_ops.quantize_activation(x, 1.0, qtype=lowp_ops.qint8).dequantize().tolist()
        [127.0, 2.0, 0.0]
    """

    def encode(self, x: Tensor, scale: Tensor | None) -> Tensor:
        return self._quotient(x, scale).nan_to_num_(0.0).clamp_(-128, 127).round_().to(torch.int8)

    def _cannot_hold(self, x: Tensor) -> Tensor:
        return ~x.isfinite()


qint8 = Int8("int8", torch.int8, bits=8, largest=127.0, target=127.0, tag=b"int8")
