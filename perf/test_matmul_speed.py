import pytest
import torch

import lowp_ops

from inputs import SIZE, normal, rotated

ops = torch.ops.lowp
NT_TARGETS = {1: 0.4, 2: 0.4, 3: 0.4, 4: 0.4, 8: None, 16: 0.75, 64: 0.9}
DENSE = [
    *(("NT", m, target) for m, target in NT_TARGETS.items()),
    *(("NN", m, None) for m in (1, 16)),
    *((layout, m, 1.1) for m in (512, 2048) for layout in ("NN", "NT", "TN", "TT")),
]


def oriented(matrix, letter):
    return matrix.t() if letter == "T" else matrix


@pytest.mark.parametrize(("layout", "m", "target"), DENSE)
def test_matmul(compare, layout, m, target):
    a, b = oriented(normal(m, SIZE), layout[0]).contiguous(), normal(SIZE, SIZE)
    (a_codes, a_scale), (b_codes, b_scale) = ops.hifloat8_quantize(a), ops.hifloat8_quantize(b)
    b, b_codes = rotated(b), rotated(b_codes)
    compare(
        lambda turn: ops.hifloat8_matmul(a_codes, b_codes(turn), a_scale, b_scale, layout, a.dtype),
        lambda turn: torch.mm(oriented(a, layout[0]), oriented(b(turn), layout[1])),
        work=f"matmul {layout}, M = {m}",
        against="bf16 torch.mm",
        target=target,
        rounds=300 if m <= 64 else 24 if m <= 512 else 8,
    )


@pytest.mark.parametrize("m", [1, 512])
def test_weight_only_matmul(compare, m):
    a, b = normal(m, SIZE), normal(SIZE, SIZE)
    b_codes, b_scale = ops.hifloat8_quantize(b, 15.0, [1, 128])
    b, b_codes = rotated(b), rotated(b_codes)
    compare(
        lambda turn: ops.hifloat8_matmul(a, b_codes(turn), None, b_scale, "NT"),
        lambda turn: torch.mm(a, b(turn).t()),
        work=f"matmul NT, bf16 a, groups of 128, M = {m}",
        against="bf16 torch.mm",
        rounds=300 if m == 1 else 24,
    )


@pytest.mark.parametrize(("rows", "target"), [(4, 0.4), (16, 0.7), (64, 1.0)])
@pytest.mark.parametrize(("groups", "n", "k"), [(8, SIZE, SIZE), (32, 1024, 2048)])
def test_grouped_matmul(compare, groups, n, k, rows, target):
    a, b = normal(groups * rows, k), normal(groups, n, k)
    ends = torch.arange(1, groups + 1, dtype=torch.int32) * rows
    a_codes, a_scale = ops.hifloat8_quantize(a)
    b_codes, b_scale = ops.hifloat8_quantize(b, 15.0, [1, -1, -1])
    b, b_codes = rotated(b), rotated(b_codes)
    compare(
        lambda turn: ops.hifloat8_grouped_matmul(
            a_codes, b_codes(turn), ends, a_scale, b_scale, "NT", 0, a.dtype
        ),
        lambda turn: torch._grouped_mm(a, b(turn).mT, ends),
        work=f"grouped NT, {groups} x [{n}, {k}], {rows} rows",
        against="bf16 _grouped_mm",
        target=target,
        rounds=24,
    )


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_linear_forward_and_backward(compare, recipe):
    x, grad = normal(512, SIZE).requires_grad_(), normal(512, SIZE)
    plain, converted = (torch.nn.Linear(SIZE, SIZE, dtype=x.dtype) for _ in range(2))
    lowp_ops.convert(converted, recipe)

    def step(layer):
        return lambda turn: torch.autograd.grad(layer(x), [x, *layer.parameters()], grad)

    compare(
        step(converted),
        step(plain),
        work=f"linear fwd + bwd, {recipe}, M = 512",
        against="bf16 nn.Linear",
        target=1.2,
        rounds=10,
    )
