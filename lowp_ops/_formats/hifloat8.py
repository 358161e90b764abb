"""HiF8: its code table, constants and ops. docs/format.md specifies the format."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lowp_ops._formats.qtype import SMALLEST_SCALE as SMALLEST_SCALE
from lowp_ops._formats.qtype import Format

SIGN_BIT = 0x80
NAN_CODE = 0x80
INF_CODE = 0x6F
MAX_VALUE = 32768.0

INPUT_WEIGHT_FORMAT_MAX = 15.0
"""The usual target for inputs and weights: HiF8's largest value with three mantissa bits.

Example:
    >>> lowp_ops.HiFloat8Quantizer().fp8_max == lowp_ops.INPUT_WEIGHT_FORMAT_MAX
    True
"""
GRADIENT_FORMAT_MAX = 224.0
"""The usual target for gradients: HiF8's largest value with two mantissa bits.

Gradients span a wider range than inputs do, and a higher target leaves more room below it.

Example:
    >>> lowp_ops.HiFloat8Quantizer(lowp_ops.GRADIENT_FORMAT_MAX)
    HiFloat8Quantizer(fp8_max=224.0, granularity='tensor', rounding='nearest')
"""
E4M3_MAX = 448.0

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ROUNDINGS = ("nearest", "hybrid", "stochastic")

# The prefix that follows the sign, and how many bits then hold the exponent, its sign included.
_EXPONENT_WIDTHS = {"0001": 0, "001": 1, "01": 2, "10": 3, "11": 4}


def factor_for(target: float) -> float:
    """The largest power of two that keeps values up to `target` within e4m3."""
    return 2.0 ** math.floor(math.log2(E4M3_MAX / target))


def _decode(code: int) -> float:
    if code == NAN_CODE:
        return math.nan
    if code & SIGN_BIT:
        return -_decode(code ^ SIGN_BIT)
    if code == INF_CODE:
        return math.inf
    if code < 8:
        return 2.0 ** (code - 23) if code else 0.0
    bits = f"{code:07b}"
    prefix, width = next(item for item in _EXPONENT_WIDTHS.items() if bits.startswith(item[0]))
    field, mantissa = bits[len(prefix) :][:width], bits[len(prefix) + width :]
    exponent = int("1" + field[1:], 2) * (-1 if field[0] == "1" else 1) if field else 0
    return math.ldexp(int("1" + mantissa, 2), exponent - len(mantissa))


VALUES = tuple(_decode(code) for code in range(256))


class HiFloat8(Format):
    """HiFloat8, the default format.

    Its name is `"hifloat8"`, and its codes are uint8. The target is 15, and the largest value
    32768. Ties round away from zero. See docs/format.md.

    Example:
        >>> x = torch.tensor([15.0, 1.1, 0.02])
        >>> lowp_ops.quantize_activation(x, 1.0, qtype=lowp_ops.qhifloat8).dequantize().tolist()
        [15.0, 1.125, 0.01953125]
    """

    def quantize(
        self,
        x: Tensor,
        block: Sequence[int] | None = None,
        target: float | None = None,
        valid_rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        op = torch.ops.lowp.hifloat8_quantize.default
        codes, scale = op(x, target or self.target, block, valid_rows=valid_rows)
        return codes, scale

    def encode(self, x: Tensor, scale: Tensor | None) -> Tensor:
        codes: Tensor = torch.ops.lowp.hifloat8_encode.default(x, scale)
        return codes

    def dequantize(self, codes: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        values: Tensor = torch.ops.lowp.hifloat8_dequantize.default(codes, scale, dtype)
        return values


qhifloat8 = HiFloat8(
    "hifloat8", torch.uint8, bits=8, largest=MAX_VALUE, target=INPUT_WEIGHT_FORMAT_MAX, tag=b"HiF8"
)
