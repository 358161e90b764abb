"""Work that several benchmarks time. A pair is our case, and then its baseline."""

import torch

import lowp_ops

from inputs import SIZE, float_types, linear_layer, normal, rotated, short_name
from machine import FLOAT

ops = torch.ops.lowp
FLOAT_NAME = short_name(FLOAT)


def copy(x):
    source, target = rotated(x), rotated(x)
    return lambda turn: target(turn).copy_(source(turn))


def quantize(dtype, block=None, rounding="nearest"):
    x = rotated(normal(SIZE, SIZE, dtype=dtype))
    return lambda turn: ops.hifloat8_quantize(x(turn), 15.0, block, rounding=rounding), copy(x(0))


def _oriented(matrix, letter):
    return matrix.t() if letter == "T" else matrix


def in_each_float(rows, build):
    """A baseline with a variant for each float type that may win. `build` takes the type."""
    return {short_name(dtype): build(dtype) for dtype in float_types(rows)}


def _operands(layout, m, n, k, dtype):
    a, b = normal(m, k, dtype=dtype, seed=1), normal(k, n, dtype=dtype)
    return _oriented(a, layout[0]).contiguous(), _oriented(b, layout[1]).contiguous()


def _our_mm(layout, a, b):
    (a_codes, a_scale), (b_codes, b_scale) = ops.hifloat8_quantize(a), ops.hifloat8_quantize(b)
    b_codes, dtype = rotated(b_codes), a.dtype
    return lambda turn: ops.hifloat8_matmul(a_codes, b_codes(turn), a_scale, b_scale, layout, dtype)


def _float_mm(layout, a, b):
    b = rotated(b)
    return lambda turn: torch.mm(_oriented(a, layout[0]), _oriented(b(turn), layout[1]))


def matmul(layout, m, n=SIZE, k=SIZE, dtype=FLOAT):
    a, b = _operands(layout, m, n, k, dtype)
    return _our_mm(layout, a, b), _float_mm(layout, a, b)


def matmul_and_floats(layout, m, n=SIZE, k=SIZE):
    a, b = _operands(layout, m, n, k, FLOAT)
    floats = in_each_float(m, lambda dtype: _float_mm(layout, a.to(dtype), b.to(dtype)))
    return _our_mm(layout, a, b), floats


def grouped_matmul_and_floats(groups, n, k, rows):
    a, b = normal(groups * rows, k, dtype=FLOAT, seed=1), normal(n, k).expand(groups, n, k)
    ends = torch.arange(1, groups + 1, dtype=torch.int32) * rows
    a_codes, a_scale = ops.hifloat8_quantize(a)
    b_codes, b_scale = ops.hifloat8_quantize(b, 15.0, [1, -1, -1])
    b_codes = rotated(b_codes)

    def ours(turn):
        return ops.hifloat8_grouped_matmul(
            a_codes, b_codes(turn), ends, a_scale, b_scale, "NT", 0, a.dtype
        )

    def floats(dtype):
        left, right = a.to(dtype), rotated(b.to(dtype).contiguous())
        return lambda turn: torch._grouped_mm(left, right(turn).mT, ends)

    return ours, in_each_float(rows, floats)


def forward(layers, x):
    return lambda turn: layers(turn)(x)


class Training:
    """Forward and backward of a layer [n, k] on m rows."""

    def __init__(self, m, n=SIZE, k=SIZE):
        self._x = normal(m, k, dtype=FLOAT, seed=1).requires_grad_()
        self._grad, self._weight = normal(m, n, dtype=FLOAT, seed=2), normal(n, k, dtype=FLOAT)

    def expected(self):
        x, grad, weight = (each.detach().float() for each in (self._x, self._grad, self._weight))
        return x @ weight.t(), grad @ weight, grad.t() @ x

    def case(self, change=lambda model: None, call=lambda layer, x: layer(x)):
        """`change` converts a model in place."""
        model = torch.nn.Sequential(linear_layer(self._weight))
        change(model)
        layers = rotated(model[0], self._weight.nbytes)

        def step(turn):
            y = call(layers(turn), self._x)
            return y, *torch.autograd.grad(y, [self._x, layers(turn).weight], self._grad)

        return step

    def ours(self, recipe="tensorwise"):
        return self.case(lambda model: lowp_ops.convert(model, recipe))
