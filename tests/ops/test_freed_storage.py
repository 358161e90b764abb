"""A tensor whose storage has gone is an error, and never read."""

import pytest
import torch

from lowp_ops._ops import plans

from op_calls import calls, tensor_names


def copy_in_own_storage(tensor, offset):
    memory = tensor.new_empty(offset + tensor.numel())
    return memory.as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor)


def test_the_table_has_every_op():
    names = {each for each in torch._C._dispatch_get_all_op_names() if each.startswith("lowp::")}
    assert names == {op.default.name() for op, _ in calls(in_place=True).values()}


@pytest.mark.parametrize("label", calls(in_place=True))
def test_each_argument(ops, label):
    op, arguments = calls(in_place=True)[label]
    arguments |= {name: arguments[name].to(ops._device) for name in tensor_names(arguments)}
    for name in set(tensor_names(arguments)) - {"after"}:
        for offset, bytes_left, is_planned in [(0, 0, True), (64, 0, True), (64, 16, False)]:
            changed = arguments | {name: copy_in_own_storage(arguments[name], offset)}
            op(**changed) if is_planned else plans.forget()
            changed[name].untyped_storage().resize_(bytes_left)
            message = (
                rf"{label.split()[0]}: {name} needs \d+ bytes of storage, but has {bytes_left}"
            )
            if label.startswith("_cpu_"):  # a layer then names the argument: test_native_layers.py
                message = "freed or shrunk"
            with pytest.raises(ValueError, match=message):
                op(**changed)
