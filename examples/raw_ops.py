"""The ops themselves: quantize two matrices, multiply the codes, and compare with float32."""

import torch

import lowp_ops  # noqa: F401 (registers torch.ops.lowp)

ops = torch.ops.lowp


def error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


torch.manual_seed(0)
x, weight = torch.randn(32, 256), torch.randn(512, 256)

# Codes are uint8. The block [1, -1] gives each row a scale, and no block gives one for all.
x_codes, x_scale = ops.hifloat8_quantize(x, block=[1, -1])
weight_codes, weight_scale = ops.hifloat8_quantize(weight)
print(f"weight: {weight.nbytes} bytes as float32, {weight_codes.nbytes} as codes")
print(f"round trip error: {error(ops.hifloat8_dequantize(x_codes, x_scale), x):.3f}")

y = ops.hifloat8_matmul(x_codes, weight_codes, x_scale, weight_scale, "NT")
print(f"matmul error: {error(y, x @ weight.t()):.3f}")

# The same weight as four experts, each with a scale, which get 20, 0, 8 and 4 of the rows.
experts, counts = weight.view(4, 128, 256), [20, 0, 8, 4]
codes, scale = ops.hifloat8_quantize(experts, block=[1, -1, -1])
y = ops.hifloat8_grouped_matmul(
    x_codes, codes, torch.tensor(counts), x_scale, scale, "NT", group_list_type=1
)
expected = torch.cat([rows @ each.t() for rows, each in zip(x.split(counts), experts, strict=True)])
print(f"grouped matmul error: {error(y, expected):.3f}")
