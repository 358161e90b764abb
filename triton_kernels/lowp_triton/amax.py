"""The largest magnitude of each block.

A pass views its input as [outer, length, inner] and reduces the middle. Programs join their results
by an integer atomic maximum, whose order cannot change it. Most blocks take one pass.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowp_triton import tiles
from lowp_triton.blocks import (
    Padding,
    flat_grid,
    padding_of,
    row_multiple,
    tail_piece,
    tile_origin,
    without_padding,
)
from lowp_triton.rounding import magnitude_bits


@triton.jit(do_not_specialize=["count", "padded_rows", "row_size"])
def amax_flat(
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    valid_rows: tl.tensor,
    padded_rows: tl.tensor,
    row_size: tl.tensor,
    BLOCK: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    if program < count // BLOCK:
        start, offsets = program * BLOCK, tl.arange(0, BLOCK)
        block = tl.load(x + start + offsets)
        block = without_padding(block, start, offsets, valid_rows, padded_rows, row_size)
        largest = tl.max(magnitude_bits(block))
    else:
        first, few, inside = tail_piece(program, count, BLOCK, TAIL)
        piece = tl.load(x + first + few, inside, other=0.0)
        piece = without_padding(piece, first, few, valid_rows, padded_rows, row_size)
        largest = tl.max(magnitude_bits(piece))
    tl.atomic_max(out, largest, sem="relaxed")


@triton.jit(do_not_specialize=["rows", "padded_rows", "row_size"])
def amax_rows(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    valid_rows: tl.tensor,
    padded_rows: tl.tensor,
    row_size: tl.tensor,
    ROW_MULTIPLE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    rows = rows // ROW_MULTIPLE * ROW_MULTIPLE
    first_row, first_column = tile_origin(columns, HEIGHT, WIDTH * STEPS)
    row, offsets = first_row + tl.arange(0, HEIGHT), tl.arange(0, WIDTH)[None, :]
    largest = tl.zeros((HEIGHT, WIDTH), tl.int32)
    for start in range(first_column, tl.minimum(first_column + WIDTH * STEPS, columns), WIDTH):
        column = start + offsets.to(tl.int64)
        inside = (row[:, None] < rows) & (column < columns)
        tile = tl.load(x + row[:, None] * row_stride + column * column_stride, inside, other=0.0)
        starts = row[:, None] * columns + start
        tile = without_padding(tile, starts, offsets, valid_rows, padded_rows, row_size)
        largest = tl.maximum(largest, magnitude_bits(tile))
    tl.atomic_max(out + row, tl.max(largest, 1), row < rows, sem="relaxed")


@triton.jit(do_not_specialize=["rows", "padded_rows", "row_size"])
def amax_columns(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    matrix_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    valid_rows: tl.tensor,
    padded_rows: tl.tensor,
    row_size: tl.tensor,
    ROW_MULTIPLE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    rows = rows // ROW_MULTIPLE * ROW_MULTIPLE
    band, first_column = tile_origin(columns, 1, WIDTH)
    bands = tl.cdiv(rows.to(tl.int64), HEIGHT * STEPS)
    matrix, first_row = band // bands, band % bands * (HEIGHT * STEPS)
    column, offsets = first_column + tl.arange(0, WIDTH), tl.arange(0, HEIGHT)[:, None]
    x += matrix * matrix_stride + column[None, :] * column_stride
    largest = tl.zeros((HEIGHT, WIDTH), tl.int32)
    for start in range(first_row, tl.minimum(first_row + HEIGHT * STEPS, rows), HEIGHT):
        row = start + offsets.to(tl.int64)
        tile = tl.load(x + row * row_stride, (row < rows) & (column[None, :] < columns), other=0.0)
        first = matrix * rows + start
        tile = without_padding(tile, first, offsets, valid_rows, padded_rows, row_size)
        largest = tl.maximum(largest, magnitude_bits(tile))
    out += matrix * columns + column
    tl.atomic_max(out, tl.max(largest, 0), column < columns, sem="relaxed")


def _reduce_middle(x: Tensor, padding: Padding, out: Tensor) -> None:
    outer, length, inner = x.shape
    bits, steps = out.zero_().view(torch.int32), tiles.AMAX_STEPS
    if inner > 1:
        height, width, warps = tiles.SQUARE_TILE
        programs = outer * tiles.ceil_div(length, height * steps) * tiles.ceil_div(inner, width)
        strides = x.stride(0) if outer > 1 else 0, x.stride(1), x.stride(2)
        padding = padding._replace(row_size=padding.row_size // inner)
        amax_columns[(programs,)](
            x, bits, length, inner, *strides, *padding, row_multiple(length, x.stride(1)),
            height, width, steps, num_warps=warps,
        )  # fmt: skip
    elif outer == 1 and x.is_contiguous():
        block = tiles.FLAT_BLOCK * steps
        amax_flat[flat_grid(length, block)](
            x, bits, length, *padding, block, tiles.FLAT_TAIL_BLOCK, num_warps=8
        )
    else:
        height, width, warps = tiles.matrix_tile(length, x.stride(1))
        programs = tiles.ceil_div(outer, height) * tiles.ceil_div(length, width * steps)
        amax_rows[(programs,)](
            x, bits, outer, length, *x.stride()[:2], *padding, row_multiple(outer, x.stride(0)),
            height, width, steps, num_warps=warps,
        )  # fmt: skip


def amax(x: Tensor, valid_rows: Tensor | None, out: Tensor) -> None:
    if x.numel() == 0:
        out.zero_()
        return
    padding = padding_of(x, valid_rows)
    if out.numel() == 1 and x.is_contiguous():
        _reduce_middle(x.view(1, -1, 1), padding, out)
        return
    # Each dimension splits into its blocks, which stay, and a block's length, which is reduced.
    sizes, reduced = [], []
    for size, blocks in zip(x.shape, out.shape, strict=True):
        for part, is_reduced in ((blocks, False), (size // blocks, True)):
            if part > 1:
                sizes.append(part)
                reduced.append(is_reduced)
    if not any(reduced):
        sizes, reduced = [*sizes, 1], [*reduced, True]
    x = x.view(sizes)
    while any(reduced):
        end = len(reduced) - reduced[::-1].index(True)
        start = end - 1
        while (
            start and reduced[start - 1] and x.stride(start - 1) == x.stride(start) * sizes[start]
        ):
            start -= 1
        view = x.reshape(math.prod(sizes[:start]), -1, math.prod(sizes[end:]))
        del sizes[start:end], reduced[start:end]
        x = out.new_empty(sizes) if any(reduced) else out
        _reduce_middle(view, padding, x)
        padding = Padding()
