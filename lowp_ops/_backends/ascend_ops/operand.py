"""A matmul's operands, and the windows of them that the cube reads."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lowp_ops._backends.ascend_ops.codec import Codec

LARGEST_PITCH = 2**31 - 1

# A tensor or None, the stride from one group's data to the next's, and the stride inside that.
Strided = tuple[Tensor | None, int, int]
ABSENT: Strided = None, 0, 0


def strided(stack: Tensor | None) -> Strided:
    """Describes [groups, n] or [groups, rows, n]. What has only one entry is shared."""
    if stack is None:
        return ABSENT
    groups, length = stack.shape[:2]
    step = stack.stride(1) if length > 1 else stack.shape[2] if stack.dim() == 3 else 0
    return stack, stack.stride(0) if groups > 1 else 0, step


def _is_row_major(stack: Tensor) -> bool:
    _, rows, columns = stack.shape
    has_pitch = rows == 1 or columns <= stack.stride(1) <= LARGEST_PITCH
    return has_pitch and (columns == 1 or stack.stride(2) == 1)


def _scales_of(scale: Tensor, shape: torch.Size, window: tuple[slice, ...]) -> Tensor:
    """The scale of a window of the data, in smaller blocks where the window cuts one."""
    for dim, (size, part) in enumerate(zip(shape, window, strict=True)):
        if scale.shape[dim] == 1:
            continue
        start, stop, _ = part.indices(size)
        block = size // scale.shape[dim]
        piece = math.gcd(start, stop, block)
        if piece == block:
            scale = scale.narrow(dim, start // block, (stop - start) // block)
        else:
            starts = torch.arange(start, stop, piece, device=scale.device)
            scale = scale.index_select(dim, starts // block)
    return scale


class Operand(NamedTuple):
    """A [groups, length, K] view of `a` or `b`, where length is M or N, and its scale."""

    data: Tensor
    scale: Tensor | None

    @classmethod
    def of(cls, data: Tensor, scale: Tensor | None, *, k_is_last: bool) -> "Operand":
        def view(tensor: Tensor) -> Tensor:
            stack = tensor if tensor.dim() == 3 else tensor[None]
            return stack if k_is_last else stack.mT

        return cls(view(data), None if scale is None else view(scale))

    @property
    def is_scaled_along_k(self) -> bool:
        return self.scale is not None and self.scale.shape[2] > 1

    def is_read_in_place(self, dtype: torch.dtype) -> bool:
        return self.data.dtype == dtype and (
            _is_row_major(self.data) or _is_row_major(self.data.mT)
        )

    def without_scale(self) -> tuple["Operand", Tensor | None]:
        """Takes out a scale that is constant along K, as [groups or 1, length or 1]."""
        if self.scale is None:
            return self, None
        scale = self.scale[:, :, 0]
        for dim, blocks in enumerate(scale.shape):
            if blocks not in (1, self.data.shape[dim]):
                repeats = self.data.shape[dim] // blocks
                sizes = [*scale.shape[: dim + 1], repeats, *scale.shape[dim + 1 :]]
                scale = scale.unsqueeze(dim + 1).expand(sizes).flatten(dim, dim + 1)
        return Operand(self.data, None), scale.contiguous()

    def window(self, codec: Codec, dtype: torch.dtype, *window: slice) -> tuple[Strided, bool]:
        """A window as the cube can read it, and whether K is its last dimension in memory."""
        data = self.data[window]
        scale = None if self.scale is None else _scales_of(self.scale, self.data.shape, window)
        k_is_last = _is_row_major(data) or not _is_row_major(data.mT)
        if not k_is_last:
            data, scale = data.mT, None if scale is None else scale.mT
        if data.dtype == torch.uint8 and dtype.is_floating_point:
            values = data.new_empty(data.shape, dtype=dtype)
            codec.dequantize(data, scale, values)
            data = values
        elif data.dtype != dtype or not _is_row_major(data):
            data = data.new_empty(data.shape, dtype=dtype).copy_(data)
        return strided(data), k_is_last
