"""Dense and grouped matmuls, one panel of the result at a time.

The cube cores write a panel's float32 sums to scratch memory, and the vector cores finish them.
Operands that the cube cannot multiply as they are, floats beside codes or codes with scales along
K, are first widened, a window at a time. No step reads the group list on the host.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from lowp_ops._backends.ascend_ops.codec import Codec
from lowp_ops._backends.ascend_ops.device import Device
from lowp_ops._backends.ascend_ops.operand import ABSENT, LARGEST_PITCH, Operand, Strided, strided
from lowp_ops._backends.groups import COUNTS, ENDS
from lowp_ops._backends.interface import Operands

# The sums and each widened window hold at most the square of this, which is 64 MiB of float32.
PANEL_SIDE = 4096
_ALL = slice(None)


def _pieces(size: int, piece: int) -> Iterator[slice]:
    return (slice(start, min(start + piece, size)) for start in range(0, size, piece))


def _length(piece: slice) -> int:
    return int(piece.stop - piece.start)


def _cube_type(a: Operand, b: Operand) -> torch.dtype:
    # Every code is exact in bfloat16. In float16 some are subnormal, which the cube may flush.
    if a.is_scaled_along_k or b.is_scaled_along_k or a.data.dtype == torch.float16:
        return torch.float32
    return a.data.dtype


def _window(vectors: Tensor | None, piece: slice) -> Strided:
    return strided(vectors if vectors is None or vectors.shape[1] == 1 else vectors[:, piece])


class _Product:
    """One call's operands. A dense product is one group of rows, with no list."""

    def __init__(
        self, device: Device, operands: Operands, group_list: Tensor | None, group_list_type: int
    ) -> None:
        self._device, self._codec = device, Codec(device)
        self._list = None if group_list is None else group_list.long().contiguous()
        self._has_counts = group_list_type == COUNTS
        self._group_count = 1 if group_list is None else len(group_list)
        self._splits_k = group_list is not None and operands.layout == "TN"

        a = Operand.of(operands.a, operands.a_scale, k_is_last=operands.layout[0] == "N")
        b = Operand.of(operands.b, operands.b_scale, k_is_last=operands.layout[1] == "T")
        _, self._rows, self._depth = a.data.shape
        self._dtype = _cube_type(a, b)
        self._row_scale = self._column_scale = None
        if self._dtype != torch.float32 and self._depth > 0 and self._group_count > 0:
            (a, self._row_scale), (b, self._column_scale) = a.without_scale(), b.without_scale()
        self._a, self._b = a, b
        self._in_place = a.is_read_in_place(self._dtype) and b.is_read_in_place(self._dtype)
        bias = operands.bias
        self._bias = None if bias is None else torch.atleast_2d(bias).float().contiguous()

    def write(self, out: Tensor) -> None:
        results = out if self._splits_k else out[None]
        count, m, n = results.shape
        width = min(n, self._side_beside(m))
        height = min(m, self._side_beside(width))
        stack = min(count, PANEL_SIDE**2 // (height * width))
        scratch = out.new_empty((stack, height, width), dtype=torch.float32)
        panels = itertools.product(_pieces(count, stack), _pieces(n, width), _pieces(m, height))
        for matrices, columns, rows in panels:
            groups = matrices if self._splits_k else slice(0, self._group_count)
            sums = strided(scratch) if self._depth > 0 else ABSENT
            self._multiply(groups, rows, columns, sums)
            self._device.launch(
                self._device.kernels.finish,
                self._device.types[out.dtype],
                _length(rows),
                _length(columns),
                self._groups(groups, rows, slice(0, self._depth)),
                sums,
                _window(self._row_scale, rows),
                _window(self._column_scale, columns),
                _window(self._bias, columns),
                strided(results[matrices, rows, columns]),
            )

    def _side_beside(self, other: int) -> int:
        """A narrow panel may be longer, unless its operands need room too."""
        return PANEL_SIDE * (max(1, PANEL_SIDE // other) if self._in_place else 1)

    def _groups(self, groups: slice, rows: slice, depth: slice) -> tuple[object, ...]:
        window = (self._depth, depth.start) if self._splits_k else (self._rows, rows.start)
        return self._list, self._has_counts, self._splits_k, groups.start, groups.stop, *window

    def _multiply(self, groups: slice, rows: slice, columns: slice, sums: Strided) -> None:
        for depth in _pieces(self._depth, LARGEST_PITCH if self._in_place else PANEL_SIDE):
            a, a_k_is_last = self._a.window(self._codec, self._dtype, _ALL, rows, depth)
            for some in self._batches(groups, _length(columns) * _length(depth)):
                weights = _ALL if self._splits_k else some
                b, b_k_is_last = self._b.window(self._codec, self._dtype, weights, columns, depth)
                self._device.launch(
                    self._device.kernels.multiply,
                    self._device.types[self._dtype],
                    _length(rows),
                    _length(columns),
                    _length(depth),
                    self._groups(some, rows, depth),
                    a,
                    not a_k_is_last,
                    b,
                    b_k_is_last,
                    depth.start > 0,
                    sums,
                )
                del b  # so that the next window can have its memory
            del a

    def _batches(self, groups: slice, weight_elements: int) -> Iterator[slice]:
        """The groups in as few launches as the room for their widened weights allows."""
        if self._splits_k:
            return iter([groups])
        fitting = groups.stop if self._in_place else PANEL_SIDE**2 // weight_elements
        return _pieces(groups.stop, max(1, fitting))


class Matmuls:
    def __init__(self, device: Device) -> None:
        self._device = device

    def matmul(self, operands: Operands, out: Tensor) -> None:
        self.grouped_matmul(operands, None, ENDS, out)

    def grouped_matmul(
        self, operands: Operands, group_list: Tensor | None, group_list_type: int, out: Tensor
    ) -> None:
        if out.numel() > 0:
            with self._device.holding(*operands[:-1], group_list):
                _Product(self._device, operands, group_list, group_list_type).write(out)
