"""amax, quantize, encode and dequantize.

The kernels see a contiguous [outer, length, inner] tensor whose blocks run along the middle. Blocks
that span more dimensions than merge into that one are reduced one dimension after another, and
their scales are repeated along all but the innermost.
"""

import math

import torch
from torch import Tensor

from lowp_ops._backends.ascend_ops.device import Device

_Valid = tuple[Tensor | None, int, int]
_PLAIN_AMAX = 0.0  # in place of a target


def _factors(shape: torch.Size, scale: Tensor | None) -> list[int]:
    """A shape of the same memory whose odd dimensions, and only they, lie inside a block."""
    factors = [1]
    for dim, size in enumerate(shape):
        blocks = 1 if scale is None else scale.shape[dim]
        factors[-1] *= blocks
        if size == blocks:
            continue
        if len(factors) > 1 and factors[-1] == 1:
            factors[-2] *= size // blocks
        else:
            factors += [size // blocks, 1]
    return factors if len(factors) > 1 else [1, 1, *factors]


def _innermost(factors: list[int]) -> tuple[int, int, int]:
    return math.prod(factors[:-2]), factors[-2], factors[-1]


def _spread(scale: Tensor | None, factors: list[int]) -> Tensor | None:
    """One scale for each of the innermost blocks."""
    if scale is None:
        return None
    for dim in range(1, len(factors) - 2, 2):
        scale = scale.reshape(math.prod(factors[:dim]), 1, -1).expand(-1, factors[dim], -1)
    return scale.contiguous()


def _valid(x: Tensor, valid_rows: Tensor | None = None) -> _Valid:
    if valid_rows is None:
        return None, 1, x.numel()
    return valid_rows.long(), x.shape[0], x.numel() // x.shape[0]


class Codec:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._kernels = device.kernels

    def amax(self, x: Tensor, valid_rows: Tensor | None, out: Tensor) -> None:
        if x.numel() == 0:
            out.zero_()
            return
        with self._device.holding(x, valid_rows):
            factors = _factors(x.shape, out)
            self._reduce(x.contiguous(), factors, _valid(x, valid_rows), _PLAIN_AMAX, out)

    def quantize(
        self,
        x: Tensor,
        target: float,
        rounding: str,
        valid_rows: Tensor | None,
        codes: Tensor,
        scale: Tensor,
    ) -> None:
        if x.numel() == 0:
            scale.fill_(1)
            return
        with self._device.holding(x, valid_rows):
            x, factors, valid = x.contiguous(), _factors(x.shape, scale), _valid(x, valid_rows)
            dtype, blocks = self._device.types[x.dtype], _innermost(factors)
            if len(factors) == 3 and self._kernels.tile_holds_blocks(dtype, blocks):
                outputs = rounding == "hybrid", codes, scale
                self._device.launch(
                    self._kernels.quantize, dtype, blocks, x, valid, target, *outputs
                )
            else:
                self._reduce(x, factors, valid, target, scale)
                self._encode(x, valid, scale, rounding, True, codes)

    def encode(
        self, x: Tensor, scale: Tensor | None, rounding: str, saturate: bool, codes: Tensor
    ) -> None:
        if x.numel() > 0:
            with self._device.holding(x, scale):
                self._encode(x.contiguous(), _valid(x), scale, rounding, saturate, codes)

    def dequantize(self, codes: Tensor, scale: Tensor | None, out: Tensor) -> None:
        if codes.numel() > 0:
            with self._device.holding(codes, scale):
                factors = _factors(codes.shape, scale)
                layout = self._device.types[out.dtype], _innermost(factors)
                tensors = codes.contiguous(), _spread(scale, factors), out
                self._device.launch(self._kernels.dequantize, *layout, *tensors)

    def _encode(
        self,
        x: Tensor,
        valid: _Valid,
        scale: Tensor | None,
        rounding: str,
        saturate: bool,
        codes: Tensor,
    ) -> None:
        factors = _factors(x.shape, scale)
        layout = self._device.types[x.dtype], _innermost(factors)
        inputs = x, valid, _spread(scale, factors), rounding == "hybrid", saturate
        self._device.launch(self._kernels.encode, *layout, *inputs, codes)

    def _reduce(
        self, x: Tensor, factors: list[int], valid: _Valid, target: float, out: Tensor
    ) -> None:
        """Takes maxima of maxima until `out` is all that is left, and then makes them scales."""
        outer, _, inner = _innermost(factors)
        layout = self._device.types[x.dtype], _innermost(factors)
        parts = self._kernels.amax_parts(*layout)
        if parts == 1 and len(factors) == 3:
            self._device.launch(self._kernels.amax, *layout, x, valid, target, out)
            return
        maxima = out.new_empty(outer * parts * inner)
        self._device.launch(self._kernels.amax, *layout, x, valid, _PLAIN_AMAX, maxima)
        left = [*factors[:-2], parts, inner] if parts > 1 else [*factors[:-3], factors[-3] * inner]
        self._reduce(maxima, left, _valid(maxima), target, out)
