"""Products with few rows, whose cost is reading the weight: its codes are decoded in the K loop.

A program computes a transposed tile [N, M], since wgmma can take only its left operand from
registers. Where the tiles would leave the chip idle, K is split: each part writes float32 sums of
its own, and a second kernel adds them in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowp_triton import groups, tiles
from lowp_triton.accumulate import dot, final_scale, step_scale
from lowp_triton.chip import chip_of
from lowp_triton.groups import planned_tile
from lowp_triton.operands import Product, is_aligned, scale_step
from lowp_triton.tables import value_table

_SUM_BLOCK = 512


@triton.jit(do_not_specialize=["m", "down", "a_scale_row_stride", "a_scale_k_stride"])
def thin(
    a: tl.tensor,
    a_stride: tl.tensor,
    b: tl.tensor,
    b_group_stride: tl.tensor,
    b_row_stride: tl.tensor,
    b_k_stride: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    split_length: tl.tensor,
    plan: tl.tensor,
    down: tl.tensor,
    a_scale: tl.tensor,
    a_scale_row_stride: tl.tensor,
    a_scale_k_stride: tl.tensor,
    a_scale_length: tl.constexpr,
    b_scale: tl.tensor,
    b_scale_group_stride: tl.tensor,
    b_scale_row_stride: tl.tensor,
    b_scale_k_stride: tl.tensor,
    b_scale_length: tl.constexpr,
    bias: tl.tensor,
    bias_group_stride: tl.tensor,
    bias_stride: tl.tensor,
    B_TYPE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    row_tile, split = tl.program_id(0) % down, tl.program_id(1).to(tl.int64)
    if plan is None:
        group, first_row, end_row = tl.zeros((), tl.int64), row_tile.to(tl.int64) * M, m
    else:
        if row_tile >= tl.load(plan):
            return
        group, first_row, end_row = planned_tile(plan, row_tile)
    row = first_row + tl.arange(0, M)
    column = (tl.program_id(0) // down).to(tl.int64) * N + tl.arange(0, N)
    a_scales = (tl.minimum(row, m - 1) * a_scale_row_stride)[None, :]
    b_scales = tl.minimum(column, n - 1) * b_scale_row_stride + group * b_scale_group_stride
    b_scales = b_scales[:, None]
    row, column, depth = row[None, :], column[:, None], tl.arange(0, K)

    start_k = split * split_length
    length = tl.minimum(split_length, k - start_k)
    padded_length = (length + 15) // 16 * 16  # a's rows are, and this keeps its loads wide
    a += row * a_stride + start_k + depth[:, None]
    b += group * b_group_stride + column * b_row_stride + (start_k + depth[None, :]) * b_k_stride
    values = tl.load(table + tl.arange(0, 256)).to(B_TYPE)
    sums = tl.zeros((N, M), tl.float32)
    tl.assume(length > 0)
    for done in range(0, length, K):
        inputs = tl.load(a, (row < end_row) & (depth[:, None] < padded_length - done), other=0.0)
        codes = tl.load(b, (column < n) & (depth[None, :] < length - done), other=0)
        weights = tl.gather(values, codes.reshape(N * K).to(tl.int32), 0).reshape(N, K)
        at = start_k + done
        if tl.float32 == B_TYPE:
            each = tl.minimum(at + depth[None, :], k - 1)
            scales = step_scale(b_scale, b_scales, each, b_scale_k_stride, b_scale_length)
            sums = dot(weights * scales, inputs, sums)
        elif a_scale_length is None and b_scale_length is None:
            sums = dot(weights, inputs, sums)
        else:
            factor = step_scale(a_scale, a_scales, at, a_scale_k_stride, a_scale_length)
            factor *= step_scale(b_scale, b_scales, at, b_scale_k_stride, b_scale_length)
            sums += dot(weights, inputs, tl.zeros_like(sums)) * factor
        a += K
        b += tl.cast(b_k_stride, tl.int64) * K

    sums *= final_scale(a_scale, a_scales, a_scale_length) * final_scale(
        b_scale, b_scales, b_scale_length
    )
    if bias is not None:
        offsets = group * bias_group_stride + column * bias_stride
        sums += tl.load(bias + offsets, (column < n) & (split == 0), other=0.0).to(tl.float32)
    tl.store(out + (split * m + row) * n + column, sums, (row < end_row) & (column < n))


@triton.jit(do_not_specialize=["count", "splits"])
def add_splits(
    parts: tl.tensor, out: tl.tensor, count: tl.tensor, splits: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for _ in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(parts + at, at < count, other=0.0)
        parts += count
    tl.store(out + at, total, at < count)


_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


def multiply(product: Product, group_list: Tensor | None = None, counts: bool = False) -> None:
    a, b, out = product.float_a(k_major=True), product.b, product.out
    (m, n), (group_count, _, k) = out.shape, b.data.shape
    chip = chip_of(out.device)
    aligned = is_aligned(b.data if b.k_major else b.data.mT)
    rows = tiles.ceil_div(m, group_count)
    tile = tiles.thin_tile(chip, rows, a.data.element_size(), scale_step(a, b), aligned)
    down = groups.most_row_tiles(m, group_count, tile.m)
    programs = down * tiles.ceil_div(n, tile.n)
    split_length = tiles.split_length(chip, programs, k, tile)
    splits = tiles.ceil_div(k, split_length)
    parts = out[None] if splits == 1 else out.new_empty((splits, m, n), dtype=torch.float32)
    plan = None if group_list is None else groups.row_plan(group_list, counts, tile.m, parts)
    a_scale, _, *a_scale_rest = a.scale_arguments()
    thin[(programs, splits)](
        a.data,
        a.data.stride(1),
        b.data,
        b.data.stride(0) if group_count > 1 else 0,
        *b.data.stride()[1:],
        value_table(out.device),
        parts,
        m,
        n,
        k,
        split_length,
        plan,
        down,
        a_scale,
        *a_scale_rest,
        *b.scale_arguments(),
        *product.bias_arguments(),
        _TYPES[product.b_type],
        tile.m,
        tile.n,
        tile.k,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        add_splits[(tiles.ceil_div(m * n, _SUM_BLOCK),)](parts, out, m * n, splits, _SUM_BLOCK)
