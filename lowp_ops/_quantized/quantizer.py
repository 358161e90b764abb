"""`HiFloat8Quantizer`: how one kind of tensor is scaled and rounded."""

import dataclasses
import numbers

from torch import Tensor

from lowp_ops._backends.stochastic import draw_seed
from lowp_ops._formats.hifloat8 import INPUT_WEIGHT_FORMAT_MAX
from lowp_ops._ops.checks import Checks
from lowp_ops._quantized import widened
from lowp_ops._quantized.tensor import QuantizedTensor
from lowp_ops._quantized.widened import ABSENT

_check = Checks("HiFloat8Quantizer")


def matrix_block(x: Tensor, block: list[int]) -> list[int]:
    """The same block in each matrix of a stack."""
    return [1] * (x.dim() - 2) + block


@dataclasses.dataclass(frozen=True)
class HiFloat8Quantizer:
    """Says how one operand of a layer is scaled and rounded to HiF8.

    Give three of them to `HiFloat8LinearStrategy`. The arguments are also read-only attributes.

    Args:
        fp8_max: The target: the value that a largest magnitude has after scaling, from 1 to 32768.
            The usual ones are `INPUT_WEIGHT_FORMAT_MAX` and `GRADIENT_FORMAT_MAX`.
        granularity: `"tensor"` gives each matrix one scale. `"row"` scales the row form by rows,
            and the column form by columns. `"none"` casts with no scale and does not saturate, so
            that `GradScaler` sees an overflow as Inf.
        rounding: `"nearest"`, `"hybrid"` or `"stochastic"`. The last draws one seed from torch's
            generator on each call. See docs/format.md#rounding.

    Example:
        >>> quantizer = lowp_ops.HiFloat8Quantizer(granularity="row")
        >>> quantized = quantizer.quantize(torch.randn(8, 64), colwise=True)
        >>> quantized.row_scale.shape, quantized.col_scale.shape
        (torch.Size([8, 1]), torch.Size([1, 64]))
    """

    fp8_max: float = INPUT_WEIGHT_FORMAT_MAX
    granularity: str = "tensor"
    rounding: str = "nearest"

    def __post_init__(self) -> None:
        if not isinstance(self.fp8_max, numbers.Real):
            raise TypeError(f"HiFloat8Quantizer: fp8_max must be a number, got {self.fp8_max!r}")
        object.__setattr__(self, "fp8_max", float(self.fp8_max))
        _check.target("fp8_max", self.fp8_max)
        _check.choice("granularity", self.granularity, ("tensor", "row", "none"))
        _check.rounding(self.rounding)

    def quantize(
        self, x: Tensor, *, rowwise: bool = True, colwise: bool = False
    ) -> QuantizedTensor:
        """Quantizes a matrix, or each matrix of a stack.

        Args:
            x: A 2-D or 3-D float tensor.
            rowwise: Whether to make the row form.
            colwise: Whether to make the column form. At least one form must be asked for.

        Returns:
            A `QuantizedTensor`. With one scale for each matrix, both forms are the same buffers.
        """
        _check.tensor("x", x)
        if x.dim() not in (2, 3):
            raise ValueError(f"HiFloat8Quantizer: x must be 2-D or 3-D, got shape {list(x.shape)}")
        if not (rowwise or colwise):
            raise ValueError("HiFloat8Quantizer: rowwise or colwise must be True, got neither")
        return self._quantize_rows(x, rowwise, colwise, None)

    def _quantize_rows(
        self,
        x: Tensor,
        rowwise: bool,
        colwise: bool,
        valid_rows: Tensor | None,
        widen: widened.Forms = widened.NEITHER,
        seed: Tensor | None = None,
    ) -> QuantizedTensor:
        """Rows from `valid_rows` on enter no scale, and their codes are not to be read."""
        if seed is None and self.rounding == "stochastic":
            seed = draw_seed(x.device)
        if self.granularity == "row":
            row = self._buffers(x, [1, -1], valid_rows, widen.row, seed) if rowwise else ABSENT
            column = (
                self._buffers(x, [-1, 1], valid_rows, widen.column, seed) if colwise else ABSENT
            )
        else:
            shared = self._buffers(x, [-1, -1], valid_rows, any(widen), seed)
            row, column = shared if rowwise else ABSENT, shared if colwise else ABSENT
        return widened.assemble(x, self, row, column)

    def _buffers(
        self,
        x: Tensor,
        block: list[int],
        valid_rows: Tensor | None,
        widen: bool,
        seed: Tensor | None,
    ) -> widened.Buffers:
        if self.granularity == "none":
            return widened.encode(x, None, self.rounding, False, widen, seed)
        block = matrix_block(x, block)
        return widened.quantize(x, self.fp8_max, block, self.rounding, valid_rows, widen, seed)
