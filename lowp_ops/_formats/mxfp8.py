"""MXFP8: e4m3, with a power of two for each 32 elements along the summed dimension.

A last block may be short, so 48 elements have two scales. The matmuls would read those as two
blocks of 24, and so every scale must pass through `product_scale` on its way to one.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lowp_ops._formats.cast import amax_of
from lowp_ops._formats.float8 import E4M3

BLOCK = 32
_MANTISSA, _EXPONENT, _ONE = 0x007FFFFF, 0x7F800000, 0x3F800000


def block_count(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def cut_short(blocks: Tensor, dim: int, size: int) -> Tensor:
    """The first `size` elements along `dim` of what was computed in whole blocks."""
    if blocks.is_cpu and torch.compiler.is_compiling():
        # Inductor would fuse the two into a loop over blocks that leaves out the short one.
        blocks = torch.ops.lowp._copy_after(blocks, blocks)
    return blocks.narrow(dim, 0, size)


def _amax_along(x: Tensor, dim: int) -> Tensor:
    counts = [block_count(size) if each == dim else size for each, size in enumerate(x.shape)]
    if short := counts[dim] * BLOCK - x.shape[dim]:
        x = torch.nn.functional.pad(x, [0, 0] * (x.dim() - 1 - dim) + [0, short])
    return amax_of(x, counts)


class MXFP8(E4M3):
    """e4m3 with a power-of-two scale for each 32 elements.

    Its name is `"mxfp8"`. Blocks run along the dimension that a product sums over, and the last
    may be short. A scale is the block's largest magnitude over 448, rounded up to a power of two.

    Example:
        >>> quantized = lowp_ops.quantize_weight(torch.full((1, 48), 500.0), qtype=lowp_ops.qmxfp8)
        >>> quantized.row_data.dtype, quantized.row_scale.tolist()
        (torch.float8_e4m3fn, [[2.0, 2.0]])
    """

    block_size = BLOCK

    def scale_for(self, amax: Tensor, target: float) -> Tensor:
        """amax / target, rounded up. Subtracting the bits is exact where dividing may not be."""
        bits = amax.view(torch.int32) - amax.new_full((), target).view(torch.int32) + _ONE
        bits = (bits.clamp(1, _EXPONENT - _MANTISSA - 1) + _MANTISSA) & _EXPONENT
        scale = torch.where(amax < math.inf, bits.view(torch.float32), math.nan)
        return torch.where(amax == 0, 1, scale)

    def scale_of(self, x: Tensor, block: Sequence[int] | None, target: float) -> Tensor:
        """The summed dimension is the last in which `block` is not 1. None gives one scale."""
        if block is None:
            return super().scale_of(x, None, target)
        summed = [dim for dim, length in enumerate(block) if length != 1] or [x.dim() - 1]
        return self.scale_for(_amax_along(x, summed[-1]), target)

    def quantize_under(self, x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """`scale` is rounded up to a power of two."""
        scale = self.scale_for(scale, 1.0)
        summed = [dim for dim, size in enumerate(x.shape) if scale.shape[dim] not in (1, size)]
        if not summed:
            return super().quantize_under(x, scale)
        is_lost = _amax_along(self._cannot_hold(x).float(), summed[0])
        return self.encode(x, scale), torch.where(is_lost > 0, math.nan, scale)

    def product_scale(self, scale: Tensor, shape: Sequence[int]) -> Tensor:
        for dim, size in enumerate(shape):
            if scale.shape[dim] != 1 and scale.shape[dim] != size and size % BLOCK:
                step = next(step for step in (16, 8, 4, 2, 1) if size % step == 0)
                scale = cut_short(scale.repeat_interleave(BLOCK // step, dim), dim, size // step)
        return scale


qmxfp8 = MXFP8("mxfp8", torch.float8_e4m3fn, bits=8, largest=448.0, target=448.0, tag=b"MXF8")
