"""`QType`, which describes a format to users, and `Format`, which says how to compute in it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

SMALLEST_SCALE = 2.0**-126

_BY_NAME: dict[str, "Format"] = {}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QType:
    """Describes an 8-bit format.

    Pass one of the five values `qhifloat8`, `qint8`, `qfloat8_e4m3fn`, `qfloat8_e5m2` and `qmxfp8`,
    or its name, as `qtype=`. An instance that you construct is not accepted there. The arguments
    are read-only attributes. See docs/other-formats.md.

    Args:
        name: What the format is called in `qtype=`, in files and on the command line.
        dtype: The type of the tensor that holds its codes.
        bits: The size of one code.
        largest: Its largest finite value.
        target: The value that a block's largest magnitude has after scaling, by default.

    Example:
        >>> isinstance(lowp_ops.qint8, lowp_ops.QType)
        True
        >>> lowp_ops.qint8.name, lowp_ops.qint8.dtype, lowp_ops.qint8.target
        ('int8', torch.int8, 127.0)
    """

    name: str
    dtype: torch.dtype
    bits: int
    largest: float
    target: float

    def __repr__(self) -> str:
        return f"lowp_ops.q{self.name}"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Format(QType):
    """Callers check the arguments. Results are contiguous, and never require grad."""

    tag: bytes  # four bytes, which name it in a state_dict
    block_size: ClassVar[int | None] = None  # if the format itself says what shares a scale

    def __post_init__(self) -> None:
        _BY_NAME[self.name] = self

    def __reduce__(self) -> Any:
        return by_name, (self.name,)

    def quantize(
        self,
        x: Tensor,
        block: Sequence[int] | None = None,
        target: float | None = None,
        valid_rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Codes and scales, with the arguments of `hifloat8_quantize`."""
        raise NotImplementedError

    def encode(self, x: Tensor, scale: Tensor | None) -> Tensor:
        """Saturates. Where x may not be finite, use `quantize_under`."""
        raise NotImplementedError

    def dequantize(self, codes: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def quantize_under(self, x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """`encode`, and the scale with NaN for each block that the codes cannot hold."""
        return self.encode(x, scale), scale

    def product_scale(self, scale: Tensor, shape: Sequence[int]) -> Tensor:
        """The scale of codes with this shape as the matmuls take it: for blocks of equal length."""
        return scale

    def codes_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """That of the tensor which holds so many codes. Narrow ones share the last dimension."""
        return (*shape[:-1], -(-shape[-1] * self.bits // 8))


def by_name(name: str) -> Format:
    """Pickles name this function."""
    if name not in _BY_NAME:
        raise ValueError(f"this lowp-ops has no format {name!r}; upgrade it")
    return _BY_NAME[name]
