"""An operand of a product, and the 16-bit or float32 form in which kernels read it."""

from typing import NamedTuple

import torch
from torch import Tensor

from lowp_triton import tiles
from lowp_triton.dequantize import dequantize
from lowp_triton.terms import three_terms

ALIGNMENT = 16  # elements. With less, Triton gives up vector and asynchronous loads.


class ScaleArguments(NamedTuple):
    """Kernel arguments. `length` of K shares a scale, or all of it if that is None."""

    scale: Tensor | None = None
    group_stride: int = 0
    row_stride: int = 0
    k_stride: int = 0
    length: int | None = None


class Operand(NamedTuple):
    """[groups, rows, K], whatever the order in memory. The rows of b are the result's columns."""

    data: Tensor
    scale: Tensor | None

    @property
    def scale_length(self) -> int | None:
        if self.scale is None or self.scale.shape[2] == 1:
            return None
        return self.data.shape[2] // self.scale.shape[2]

    @property
    def finely_scaled(self) -> bool:
        """Whether its scale changes within the shortest step along K that tensor cores take."""
        return bool((self.scale_length or 0) % tiles.SCALE_STEPS[-1])

    @property
    def k_major(self) -> bool:
        return self.data.stride(2) == 1 or self.data.stride(1) != 1

    @property
    def aligned(self) -> bool:
        return is_aligned(self.data if self.k_major else self.data.mT)

    def rows(self, start: int, count: int) -> "Operand":
        if count >= self.data.shape[1]:
            return self
        some, scale = slice(start, start + count), self.scale
        return Operand(
            self.data[:, some], scale if scale is None or scale.shape[1] == 1 else scale[:, some]
        )

    def scale_arguments(self) -> ScaleArguments:
        if self.scale is None:
            return ScaleArguments()
        group, row, k = (
            stride * (size > 1)
            for size, stride in zip(self.scale.shape, self.scale.stride(), strict=True)
        )
        return ScaleArguments(self.scale, group, row, k, self.scale_length)


def operand(data: Tensor, scale: Tensor | None, k_last: bool) -> Operand:
    """Blocks of several groups or rows get a scale for each, so that kernels need only strides."""

    def oriented(tensor: Tensor) -> Tensor:
        tensor = tensor if k_last else tensor.mT
        return tensor if tensor.dim() == 3 else tensor.unsqueeze(0)

    data = oriented(data)
    if scale is not None:
        scale = oriented(scale)
        for dim in (0, 1):
            if scale.shape[dim] not in (1, data.shape[dim]):
                scale = scale.repeat_interleave(data.shape[dim] // scale.shape[dim], dim)
    return Operand(data, scale)


def is_aligned(data: Tensor) -> bool:
    """Whether rows along the last dimension can be read in whole vectors."""
    steps = data.shape[2], data.stride(1), data.stride(0) * (len(data) > 1), data.data_ptr()
    return data.stride(2) == 1 and not any(step % ALIGNMENT for step in steps)


def as_floats(source: Operand, k_major: bool, dtype: torch.dtype, scaled: bool = False) -> Operand:
    """Decodes or copies to aligned rows that end in zeros, with K or the rows consecutive.

    A scale is applied only if `scaled`, which needs float32: 16 bits would round the product.
    """
    data, scale = source.data, source.scale if scaled else None
    if not k_major:
        data, scale = data.mT, None if scale is None else scale.mT
    groups, rows, columns = data.shape
    if data.dtype == dtype and is_aligned(data) and data.stride(1) >= columns:
        return source
    out = data.new_empty((groups, rows, tiles.round_up(columns, ALIGNMENT)), dtype=dtype)
    if data.dtype == torch.uint8:
        dequantize(data, scale, out)
    else:
        out[..., columns:].zero_()
        out[..., :columns].copy_(data)
    out = out[..., :columns]
    return Operand(out if k_major else out.mT, None if scaled else source.scale)


class Product(NamedTuple):
    """out = a @ b.mT + bias, for a [1, M, K], b [groups, N, K] and bias [groups, N]."""

    a: Operand
    b: Operand
    bias: Tensor | None
    out: Tensor

    @property
    def a_type(self) -> torch.dtype:
        if self.a.finely_scaled or self.b.finely_scaled:
            return torch.float32
        return torch.bfloat16 if self.a.data.dtype == torch.uint8 else self.a.data.dtype

    @property
    def b_type(self) -> torch.dtype:
        if self.b.finely_scaled:
            return torch.float32
        return torch.float16 if self.a_type == torch.float16 else torch.bfloat16

    def float_a(self, k_major: bool) -> Operand:
        """[1, M, K], or the three terms of a float32 a that meets a 16-bit b."""
        a, dtype = self.a, self.a_type
        if dtype != torch.float32 or self.b_type == torch.float32:
            return as_floats(a, k_major, dtype, scaled=dtype == torch.float32)
        if a.data.dtype == torch.uint8:
            a = as_floats(a, k_major, dtype, scaled=True)
        matrix = a.data[0] if k_major else a.data[0].t()
        columns = matrix.shape[1]
        terms = three_terms(matrix, tiles.round_up(columns, ALIGNMENT))[..., :columns]
        return Operand(terms if k_major else terms.mT, None)

    def bias_arguments(self) -> tuple[Tensor | None, int, int]:
        if self.bias is None:
            return None, 0, 0
        return self.bias, self.bias.stride(0), self.bias.stride(1)


def scale_step(a: Operand, b: Operand) -> int | None:
    """The longest step along K within which neither scale changes."""
    lengths = [length for length in (a.scale_length, b.scale_length) if length]
    if not lengths:
        return None
    fitting = (step for step in tiles.SCALE_STEPS if not any(each % step for each in lengths))
    return next(fitting, 1)
