"""A call that looks like an earlier one skips its checks and planning, and nothing else."""

import weakref

import pytest
import torch

import lowp_ops
from lowp_ops._backends import reference
from lowp_ops._ops import plans

import oracle

LOWP = torch.ops.lowp


def test_a_plan_serves_other_values_offsets_and_strides(ops):
    memory = torch.randn(200)
    for start in (0, 4, 1, 0):
        for x in (memory[start : start + 64].view(8, 8), memory[start : start + 64].view(8, 8).t()):
            codes, scale = ops.quantize(x, 15.0, [1, -1])
            with lowp_ops.use_backend("reference"):
                expected = LOWP.hifloat8_quantize(x.clone(), 15.0, [1, -1])
            torch.testing.assert_close((codes, scale), expected, rtol=0, atol=0)


def test_one_tensor_twice_and_then_two_tensors(ops):
    a, b = oracle.normal_codes(4, 1), oracle.normal_codes(4, 1)
    for other in (a, b):
        expected = LOWP.hifloat8_dequantize(a) * LOWP.hifloat8_dequantize(other).t()
        assert torch.equal(ops.matmul(a, other, layout="NT"), expected)


def test_a_group_list_is_checked_on_every_call():
    a, b = oracle.normal_codes(4, 8), oracle.normal_codes(2, 8, 8)
    LOWP.hifloat8_grouped_matmul(a, b, torch.tensor([1, 4]))
    with pytest.raises(ValueError, match="group_list"):
        LOWP.hifloat8_grouped_matmul(a, b, torch.tensor([1, 5]))


def test_forcing_a_backend_overrides_an_earlier_plan(monkeypatch):
    x = torch.ones(3)
    with lowp_ops.use_backend("cpu"):
        LOWP.hifloat8_amax(x)
    monkeypatch.setattr(reference, "amax", lambda x, valid_rows, out: out.fill_(7))
    with lowp_ops.use_backend("reference"):
        assert LOWP.hifloat8_amax(x).item() == 7


def test_a_backend_that_is_forced_during_a_call_gets_no_plan_of_another(monkeypatch):
    def outputs(x):
        monkeypatch.setattr(lowp_ops._backends, "forced", "reference")
        return x

    served = []
    with lowp_ops.use_backend("cpu"):
        plans.planned(outputs, lambda backend, *_: served.append(backend))(torch.ones(1))
        monkeypatch.undo()
    assert served == [lowp_ops._backends.load("cpu")]


def test_plans_are_bounded():
    for size in range(plans.MOST_PLANS + 9):
        LOWP.hifloat8_encode(torch.empty(size), saturate=False)
    assert plans._slot.cache_info().currsize == plans.MOST_PLANS


def test_a_plan_keeps_no_tensor(native):
    x = torch.ones(3)
    alive = [weakref.ref(each) for each in (x, *LOWP.hifloat8_quantize(x))]
    del x
    assert [each() for each in alive] == [None] * 3
