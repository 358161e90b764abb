"""The nine slots that go to `save_for_backward`.

They are the group list, then row data, row scale, column data and column scale of the input and
then of the weight. A weight that is quantized again takes its first slot, and its seed, if any,
the second. Nothing else holds a tensor, so offloading and checkpointing can free them all.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowp_ops._formats import Format, qhifloat8
from lowp_ops._quantized.tensor import QuantizedTensor

Kept = QuantizedTensor | Tensor | None  # a plain tensor is a weight to be quantized again
_Slots = Sequence[Tensor | None]


class Description(NamedTuple):
    cls: type[QuantizedTensor]
    shape: torch.Size
    dtype: torch.dtype
    quantizer: Any
    qtype: Format


def _take_apart(
    kept: Kept, row: bool, seed: Tensor | None = None
) -> tuple[Description | None, _Slots]:
    if not isinstance(kept, QuantizedTensor):
        return None, (kept, None if kept is None else seed, None, None)
    description = Description(type(kept), kept.shape, kept.dtype, kept.quantizer, kept.qtype)
    # A format of the user's own may have only one form, for every use.
    if kept.col_data is None or (row and kept.row_data is not None):
        return description, (kept.row_data, kept.row_scale, None, None)
    return description, (None, None, kept.col_data, kept.col_scale)


def _rebuild(description: Description | None, slots: _Slots) -> Kept:
    if description is None:
        return slots[0]
    # A subclass's own __init__ may not take a qtype.
    named = {} if description.qtype is qhifloat8 else {"qtype": description.qtype}
    return description.cls(
        description.shape,
        description.dtype,
        quantizer=description.quantizer,
        row_data=slots[0],
        row_scale=slots[1],
        col_data=slots[2],
        col_scale=slots[3],
        **named,
    )


def save(
    ctx: Any,
    group_list: Tensor | None,
    x: QuantizedTensor | None,
    weight: Kept,
    weight_row: bool,
    seed: Tensor | None,
) -> None:
    """Keeps the input's column form, and the weight's row form if `weight_row`, else its other."""
    ctx.input_description, input_slots = _take_apart(x, False)
    ctx.weight_description, weight_slots = _take_apart(weight, weight_row, seed)
    ctx.save_for_backward(group_list, *input_slots, *weight_slots)


def restore(ctx: Any) -> tuple[Tensor | None, Kept, Kept, Tensor | None]:
    """The group list, the input, the weight and its seed."""
    slots = ctx.saved_tensors
    x = _rebuild(ctx.input_description, slots[1:5])
    seed = slots[6] if ctx.weight_description is None else None
    return slots[0], x, _rebuild(ctx.weight_description, slots[5:]), seed
