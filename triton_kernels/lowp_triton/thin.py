"""Products with few rows, whose cost is reading the weight: it is decoded in the K loop."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowp_triton import groups, splits, tiles
from lowp_triton.chip import chip_of
from lowp_triton.groups import planned_tile
from lowp_triton.operands import Product, scale_step
from lowp_triton.scales import final_scale, load_line, step_scale
from lowp_triton.tables import value_table


@triton.jit
def _decoded(codes: tl.tensor, values: tl.tensor, K_MAJOR: tl.constexpr) -> tl.tensor:
    """`tl.gather` reads the table from shared memory, so the codes' loads stay asynchronous.

    The tile is flattened in its order in memory, in which no code moves between threads.
    """
    stored = codes.trans() if K_MAJOR else codes
    found = tl.gather(values, stored.reshape(stored.numel).to(tl.int32), 0).reshape(stored.shape)
    return found.trans() if K_MAJOR else found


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
    B_K_MAJOR: tl.constexpr,
    SCALED_STEPS: tl.constexpr,
    TERMS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    # Programs that run together share what is larger: the weights, or each group's own rows.
    program, split = tl.program_id(0), tl.program_id(1).to(tl.int64)
    if plan is None:
        row_tile, column_tile = program % down, program // down
        group, first_row, end_row = tl.zeros((), tl.int64), row_tile.to(tl.int64) * M, m
    else:
        across = tl.num_programs(0) // down
        row_tile, column_tile = program // across, program % across
        if row_tile >= tl.load(plan):
            return
        group, first_row, end_row = planned_tile(plan, row_tile)
    row = first_row + tl.arange(0, M)[:, None]
    column = column_tile.to(tl.int64) * N + tl.arange(0, N)[None, :]
    b_scales = None if b_scale is None else b_scale + group * b_scale_group_stride

    start_k, depth = split * split_length, tl.arange(0, K)
    length = tl.minimum(split_length, k - start_k).to(tl.int32)
    padded_length = (length + 15) // 16 * 16  # a's rows are, and this keeps its loads wide
    a += row * a_stride + start_k + depth[None, :]
    b += group * b_group_stride + column * b_row_stride + (start_k + depth[:, None]) * b_k_stride
    values = tl.load(table + tl.arange(0, 256)).to(B_TYPE)
    sums = tl.zeros((M, N), tl.float32)
    tl.assume(length > 0)
    for done in range(0, length, K):
        codes = tl.load(b, (column < n) & (depth[:, None] < length - done), other=0)
        right, at = _decoded(codes, values, B_K_MAJOR), start_k + done
        if tl.float32 == B_TYPE:
            each = tl.minimum(at + depth[:, None], k - 1)
            right *= step_scale(
                b_scales, column, n, b_scale_row_stride, each, b_scale_k_stride, b_scale_length
            )
        inside = (row < end_row) & (depth[None, :] < padded_length - done)
        part = tl.zeros_like(sums) if SCALED_STEPS else sums
        for term in tl.static_range(TERMS):
            left = tl.load(a + term * m.to(tl.int64) * a_stride, inside, other=0.0)
            part = tl.dot(left, right, part, input_precision="ieee")
        if SCALED_STEPS:
            factor = step_scale(
                a_scale, row, m, a_scale_row_stride, at, a_scale_k_stride, a_scale_length
            ) * step_scale(
                b_scales, column, n, b_scale_row_stride, at, b_scale_k_stride, b_scale_length
            )
            part = sums + part * factor
        sums = part
        a += K
        b += tl.cast(b_k_stride, tl.int64) * K

    row_factor = final_scale(a_scale, row, m, a_scale_row_stride, a_scale_length)
    sums *= row_factor * final_scale(b_scales, column, n, b_scale_row_stride, b_scale_length)
    if bias is not None:
        biases = load_line(bias + group * bias_group_stride, column, n, bias_stride)
        sums += tl.where(split == 0, biases, 0.0)
    tl.store(out + (split * m + row) * n + column, sums, (row < end_row) & (column < n))


_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


def multiply(product: Product, group_list: Tensor | None = None, counts: bool = False) -> None:
    a, b, out = product.float_a(k_major=True), product.b, product.out
    (m, n), (group_count, _, k) = out.shape, b.data.shape
    chip = chip_of(out.device)
    rows, step = tiles.rows_to_expect(m, group_count), scale_step(a, b)
    tile = tiles.thin_tile(chip, rows, len(a.data), step, b.aligned)
    down = groups.most_row_tiles(m, group_count, tile.m)
    programs = down * tiles.ceil_div(n, tile.n)
    split_length = tiles.thin_split_length(chip, programs, k, tile)
    parts = splits.parts_for(out, tiles.ceil_div(k, split_length))
    plan = None if group_list is None else groups.row_plan(group_list, counts, tile.m, parts)
    a_scale, _, *a_scale_rest = a.scale_arguments()
    thin[(programs, len(parts))](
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
        B_TYPE=_TYPES[product.b_type],
        B_K_MAJOR=b.k_major,
        SCALED_STEPS=step not in (None, 1),
        TERMS=len(a.data),
        M=tile.m,
        N=tile.n,
        K=tile.k,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    splits.add_parts(parts, out)
