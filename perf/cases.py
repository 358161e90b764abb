"""Work that several benchmarks time. A pair is our case, and then its baseline."""

import torch

import lowp_ops

from inputs import SIZE, linear_layer, normal, rotated

ops = torch.ops.lowp


def copy(x):
    source, target = rotated(x), rotated(x)
    return lambda turn: target(turn).copy_(source(turn))


def quantize(dtype, block=None, rounding="nearest"):
    x = rotated(normal(SIZE, SIZE, dtype=dtype))
    return lambda turn: ops.hifloat8_quantize(x(turn), 15.0, block, rounding=rounding), copy(x(0))


def _oriented(matrix, letter):
    return matrix.t() if letter == "T" else matrix


def matmul(layout, m, n=SIZE, k=SIZE, dtype=torch.bfloat16):
    a = _oriented(normal(m, k, dtype=dtype, seed=1), layout[0]).contiguous()
    b = _oriented(normal(k, n, dtype=dtype), layout[1]).contiguous()
    (a_codes, a_scale), (b_codes, b_scale) = ops.hifloat8_quantize(a), ops.hifloat8_quantize(b)
    b, b_codes = rotated(b), rotated(b_codes)
    return (
        lambda turn: ops.hifloat8_matmul(a_codes, b_codes(turn), a_scale, b_scale, layout, dtype),
        lambda turn: torch.mm(_oriented(a, layout[0]), _oriented(b(turn), layout[1])),
    )


def grouped_matmul(groups, n, k, rows):
    a, b = normal(groups * rows, k, seed=1), normal(n, k).expand(groups, n, k).contiguous()
    ends = torch.arange(1, groups + 1, dtype=torch.int32) * rows
    a_codes, a_scale = ops.hifloat8_quantize(a)
    b_codes, b_scale = ops.hifloat8_quantize(b, 15.0, [1, -1, -1])
    b, b_codes = rotated(b), rotated(b_codes)
    return (
        lambda turn: ops.hifloat8_grouped_matmul(
            a_codes, b_codes(turn), ends, a_scale, b_scale, "NT", 0, a.dtype
        ),
        lambda turn: torch._grouped_mm(a, b(turn).mT, ends),
    )


def forward(layers, x):
    return lambda turn: layers(turn)(x)


class Training:
    """Forward and backward of a bf16 layer [n, k] on m rows."""

    def __init__(self, m, n=SIZE, k=SIZE):
        self._x, self._grad = normal(m, k, seed=1).requires_grad_(), normal(m, n, seed=2)
        self._weight = normal(n, k)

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
