"""Reads a group list on the device, and clamps it so that no group leaves the rows.

Ends become max(0, every end so far), counts max(0, count), and the total stops at the rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowp_triton import tiles
from lowp_triton.chip import chip_of

_CHUNK = 64  # groups, and tiles, that a program looks at together
_ZERO_BLOCK = 1024


@triton.jit
def _bounds(
    group_list: tl.tensor,
    stride: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    covered: tl.tensor,
    COUNTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The starts and ends of a chunk of groups, where those before it end at `covered`."""
    entry = tl.load(group_list + group.to(tl.int64) * stride, group < groups, other=0)
    entry = tl.minimum(tl.maximum(entry.to(tl.int64), 0), rows)
    if COUNTS:
        ends = covered + tl.cumsum(entry, 0)
        starts = ends - entry
    else:
        earlier = tl.where(group[None, :] < group[:, None], entry[None, :], 0)
        starts = tl.maximum(tl.max(earlier, 1), covered)
        ends = tl.maximum(starts, entry)
    return tl.minimum(starts, rows), tl.minimum(ends, rows)


@triton.jit(do_not_specialize=["stride", "groups", "rows"])
def find_ends(
    group_list: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    COUNTS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    covered = tl.zeros((), tl.int64)
    tl.store(out, covered)
    for first in range(0, groups, CHUNK):
        group = first + tl.arange(0, CHUNK)
        _, ends = _bounds(group_list, stride, group, groups, rows, covered, COUNTS)
        tl.store(out + 1 + group, ends, group < groups)
        covered = tl.max(ends)


@triton.jit(do_not_specialize=["stride", "groups", "rows", "columns", "planes", "height"])
def plan_rows(
    group_list: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    planes: tl.tensor,
    height: tl.tensor,
    COUNTS: tl.constexpr,
    CHUNK: tl.constexpr,
    ZERO_BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    slot = (program * CHUNK + tl.arange(0, CHUNK))[:, None]
    covered, listed = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    for first in range(0, groups, CHUNK):
        group = first + tl.arange(0, CHUNK)
        starts, ends = _bounds(group_list, stride, group, groups, rows, covered, COUNTS)
        counts = tl.cdiv(ends - starts, height)
        within = slot - (listed + tl.cumsum(counts, 0) - counts)[None, :]
        owns = (within >= 0) & (within < counts[None, :])
        entry = tl.broadcast_to(plan + 1 + 3 * slot, (CHUNK, CHUNK))
        tl.store(entry, group[None, :], owns)
        tl.store(entry + 1, starts[None, :] + within * height, owns)
        tl.store(entry + 2, ends[None, :], owns)
        covered, listed = tl.max(ends), listed + tl.sum(counts)
    tl.store(plan, listed, program == 0)

    size, step = rows.to(tl.int64) * columns, tl.num_programs(0) * ZERO_BLOCK
    for _ in range(planes):
        for start in range(covered * columns + program * ZERO_BLOCK, size, step):
            at = start + tl.arange(0, ZERO_BLOCK).to(tl.int64)
            tl.store(out + at, 0.0, at < size)
        out += size


@triton.jit
def planned_tile(plan: tl.tensor, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row tile's group, its first row, and the end of the group. `plan[0]` counts the tiles."""
    entry = plan + 1 + 3 * slot
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


def most_row_tiles(rows: int, groups: int, height: int) -> int:
    """Whatever the routing: each group that has a row may end in a partial tile."""
    used = min(rows, groups)
    return used + (rows - used) // height


def row_plan(group_list: Tensor, counts: bool, height: int, out: Tensor) -> Tensor:
    """Lists the row tiles of `out` [planes, M, N], and zeroes the rows that no group covers."""
    planes, rows, columns = out.shape
    slots = most_row_tiles(rows, len(group_list), height)
    plan = torch.empty(1 + 3 * slots, dtype=torch.int64, device=out.device)
    zeroing = min(chip_of(out.device).processors, tiles.ceil_div(out.numel(), 16 * _ZERO_BLOCK))
    plan_rows[(max(tiles.ceil_div(slots, _CHUNK), zeroing),)](
        group_list, plan, out, group_list.stride(0), len(group_list), rows, columns, planes, height,
        counts, _CHUNK, _ZERO_BLOCK, num_warps=8,
    )  # fmt: skip
    return plan


def group_bounds(group_list: Tensor, counts: bool, rows: int) -> Tensor:
    """Zero, then the end of each group."""
    out = torch.empty(1 + len(group_list), dtype=torch.int64, device=group_list.device)
    find_ends[(1,)](group_list, out, group_list.stride(0), len(group_list), rows, counts, _CHUNK)
    return out
