"""`QuantizedTensor`."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from lowp_ops._compat import register_pytree
from lowp_ops._formats import Format, format_of, qhifloat8
from lowp_ops._formats.hifloat8 import FLOAT_DTYPES
from lowp_ops._ops.checks import Checks

_BUFFERS = ("row_data", "row_scale", "col_data", "col_scale")
_Self = TypeVar("_Self", bound="QuantizedTensor")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """Holds the codes and scales of one tensor.

    It is an immutable container and a pytree, not a `torch.Tensor`. `torch.load` opens it with the
    default `weights_only=True`. You usually get one from `quantize_weight` or from a
    `HiFloat8Quantizer`.

    It has one or two forms, since a product is best served by scales that stay the same along its
    sum. The row form is for a product that sums along the last dimension, and the column form for
    one that sums along the dimension before it. Neither is transposed. The arguments are also
    attributes.

    Args:
        shape: The shape of the tensor that was quantized.
        dtype: The float type of that tensor.
        quantizer: The object that quantized it, if any.
        row_data: The codes of the row form, or `None` if that form is absent.
        row_scale: Their float32 scale. `None` means 1.
        col_data: The codes of the column form, or `None`. At least one form must be given.
        col_scale: Their scale.
        qtype: The format of the codes, as a `QType` or its name.

    Attributes:
        device: Where the codes are.
        ndim: The length of `shape`.

    Example:
        >>> quantized = lowp_ops.quantize_weight(torch.tensor([[15.0, 1.1]]))
        >>> quantized
        QuantizedTensor([1, 2], torch.float32, with row_data, row_scale)
        >>> quantized.to("cpu").dequantize(torch.bfloat16).tolist()
        [[15.0, 1.125]]
    """

    shape: torch.Size
    dtype: torch.dtype
    _: dataclasses.KW_ONLY
    quantizer: Any = None
    row_data: Tensor | None = None
    row_scale: Tensor | None = None
    col_data: Tensor | None = None
    col_scale: Tensor | None = None
    # Dynamo cannot read a default that is an object.
    qtype: Format = dataclasses.field(default_factory=lambda: qhifloat8)

    def __post_init__(self) -> None:
        if self.row_data is None and self.row_scale is not None:
            raise ValueError("QuantizedTensor: row_scale needs row_data, got None")
        if self.col_data is None and self.col_scale is not None:
            raise ValueError("QuantizedTensor: col_scale needs col_data, got None")
        if self.row_data is None and self.col_data is None:
            raise ValueError("QuantizedTensor: row_data or col_data must be given, got neither")
        if self.qtype is not qhifloat8:  # a subclass may hold any codes under the default
            object.__setattr__(self, "qtype", format_of("QuantizedTensor", self.qtype))
            for name, data in (("row_data", self.row_data), ("col_data", self.col_data)):
                if isinstance(data, Tensor):
                    Checks("QuantizedTensor").dtype(name, data.dtype, (self.qtype.dtype,))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _register_pytree(cls)

    def __repr__(self) -> str:
        forms = [name for name in _BUFFERS if getattr(self, name) is not None]
        types = str(self.dtype) + (f" as {self.qtype.name}" * (self.qtype is not qhifloat8))
        return f"{type(self).__name__}({list(self.shape)}, {types}, with {', '.join(forms)})"

    def __getstate__(self) -> dict[str, Any]:
        """Plain pickle writes float8 tensors that it cannot read."""
        return _viewed(vars(self), torch.int8)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_viewed(state, state.get("qtype", qhifloat8).dtype))

    @property
    def device(self) -> torch.device:
        return self._first_form()[0].device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _first_form(self) -> tuple[Tensor, Tensor | None]:
        if self.row_data is not None:
            return self.row_data, self.row_scale
        assert self.col_data is not None
        return self.col_data, self.col_scale

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Turns the row form, or else the column form, back into floats.

        Args:
            dtype: A float type. The default is that of the tensor that was quantized.

        Returns:
            A tensor of the original shape.
        """
        dtype = dtype or self.dtype
        Checks("QuantizedTensor.dequantize").dtype("dtype", dtype, FLOAT_DTYPES)
        return self.qtype.dequantize(*self._first_form(), dtype).reshape(self.shape)

    def to(self: _Self, device: torch.device | str | int) -> _Self:
        """Moves the codes and scales to a device.

        Args:
            device: A `torch.device`, or its name or index.

        Returns:
            A new `QuantizedTensor`. Forms that shared their buffers still do.
        """
        if not isinstance(device, torch.device | str | int):
            raise TypeError(
                f"QuantizedTensor.to: expected a device, got {device!r}; "
                "for another type, call dequantize(dtype)"
            )

        def move(buffer: Tensor | None) -> Tensor | None:
            return None if buffer is None else buffer.to(device)

        data, scale = move(self.row_data), move(self.row_scale)
        return dataclasses.replace(
            self,
            row_data=data,
            row_scale=scale,
            col_data=data if self.col_data is self.row_data else move(self.col_data),
            col_scale=scale if self.col_scale is self.row_scale else move(self.col_scale),
        )


def _viewed(state: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """With float8 codes as `dtype`. Forms that share them still do."""
    if not state.get("qtype", qhifloat8).dtype.is_floating_point:
        return state
    codes = {key: state[key] for key in ("row_data", "col_data") if state[key] is not None}
    views = {each: each.view(dtype) for each in codes.values()}
    return state | {key: views[each] for key, each in codes.items()}


def _register_pytree(cls: type[QuantizedTensor]) -> None:
    # Absent buffers are left out, so that every leaf is a tensor.
    def flatten(tensor: QuantizedTensor) -> tuple[list[Tensor], Any]:
        names = tuple(name for name in _BUFFERS if getattr(tensor, name) is not None)
        context = (tuple(tensor.shape), tensor.dtype, tensor.quantizer, tensor.qtype.name, names)
        return [getattr(tensor, name) for name in names], context

    def unflatten(buffers: Iterable[Tensor], context: Any) -> QuantizedTensor:
        shape, dtype, quantizer, qtype, names = context
        named: dict[str, Any] = dict(zip(names, buffers, strict=True))
        if qtype != qhifloat8.name:  # a subclass's own __init__ may not take it
            named["qtype"] = qtype
        return cls(torch.Size(shape), dtype, quantizer=quantizer, **named)

    register_pytree(cls, flatten, unflatten)


_register_pytree(QuantizedTensor)
setattr(QuantizedTensor, "qtype", qhifloat8)  # noqa: B010 (for earlier pickles and subclasses)
