"""The usual CPU calls skip the Python backend, and give its results and errors."""

import runpy
import weakref

import pytest
import torch

import lowp_ops
from lowp_ops._backends import cpu

from oracle import normal_codes, random_scale

LOWP = torch.ops.lowp


def usual_calls():
    x, codes, scale = torch.randn(6, 4).t(), normal_codes(4, 6), random_scale(4, 2)
    return {
        "amax": (x, [1, 3]),
        "quantize": (x.bfloat16(), 224.0, [-1, 1]),
        "encode": (x.half(), scale),
        "dequantize": (codes, torch.tensor(0.25), torch.float16),
        "matmul": (codes, codes, torch.tensor([2.0]), scale, "NT", torch.bfloat16, torch.randn(4)),
    }


@pytest.mark.parametrize("name", usual_calls())
def test_without_the_python_backend(native, monkeypatch, name):
    op, args = getattr(LOWP, f"hifloat8_{name}"), usual_calls()[name]
    with lowp_ops.use_backend("reference"):
        expected = op(*args)
    monkeypatch.delattr(cpu, name)
    for _ in range(2):
        torch.testing.assert_close(op(*args), expected)


@pytest.mark.parametrize("name", usual_calls())
def test_a_good_call_excuses_no_bad_one(name):
    op, args = getattr(LOWP, f"hifloat8_{name}"), usual_calls()[name]

    def error(backend, *args):
        with lowp_ops.use_backend(backend), pytest.raises((TypeError, ValueError)) as caught:
            op(*args)
        return caught.type, str(caught.value)

    op(*args)
    for index, good in enumerate(args):
        if isinstance(good, torch.Tensor):
            shrunk = good.clone()
            shrunk.untyped_storage().resize_(good.nbytes - 1)
            wrong = [
                good.double(),
                good.to("meta"),
                good.to_sparse(),
                shrunk,
                good.new_ones(5, 7, 2),
            ]
            wrong = wrong[: 4 if index == 0 and name in ("amax", "quantize", "dequantize") else 5]
            wrong = [each for each in wrong if not (each.is_meta and name in ("amax", "quantize"))]
        else:
            wrong = {list: [[1, 5], [1]], float: [0.5], str: ["NX"], torch.dtype: [torch.uint8]}[
                type(good)
            ]
        for bad in wrong:
            changed = *args[:index], bad, *args[index + 1 :]
            assert error("cpu", *changed) == error("reference", *changed)


def test_the_native_plans_are_bounded():
    class Allocator:
        def __call__(self):
            return torch.empty(1)

    alive = []

    def plan(x):
        alive.append(weakref.ref(allocator := Allocator()))
        return (allocator,)

    amax = cpu.native_op("amax", plan, 8)
    for size in [*range(1, 20), 19]:
        assert amax(torch.full([size], -float(size))) == size
    assert len(alive) == 19
    assert 0 < sum(each() is not None for each in alive) <= 8


def test_a_stale_native_module_asks_to_be_rebuilt(monkeypatch):
    monkeypatch.delattr(cpu._cpu, "connect")
    with pytest.raises(RuntimeError, match=r"does not load .*connect.*Rebuild lowp-ops"):
        runpy.run_path(cpu.__file__)


def test_a_narrower_integer_does_not_pass_for_codes():
    codes = normal_codes(4, 6)
    LOWP.hifloat8_dequantize(codes)
    with pytest.raises(TypeError, match="uint4"):
        LOWP.hifloat8_dequantize(codes.view(torch.uint4))
