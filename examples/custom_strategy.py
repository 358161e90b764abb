"""A recipe of your own, with power-of-two scales, and `diagnose` to compare it with a stock one."""

import torch
from torch import nn

import lowp_ops


def quantize(tensor: torch.Tensor, target: float) -> lowp_ops.QuantizedTensor:
    """One scale for each matrix, rounded up to a power of two. It serves both forms."""
    amax = torch.ops.lowp.hifloat8_amax(tensor, [1] * (tensor.dim() - 2) + [-1, -1])
    scale = (amax / target).log2().ceil().clamp(-126, 127).exp2()
    codes = torch.ops.lowp.hifloat8_encode(tensor, scale)
    return lowp_ops.QuantizedTensor(
        tensor.shape, tensor.dtype, row_data=codes, row_scale=scale, col_data=codes, col_scale=scale
    )


class PowerOfTwo(lowp_ops.HiFloat8LinearStrategy):
    """The codes are still HiF8, so the stock matmuls serve, dense and grouped."""

    def quantize_input(self, tensor, *, rowwise, colwise):
        return quantize(tensor, 16.0)

    def quantize_weight(self, tensor, *, rowwise, colwise):
        return quantize(tensor, 16.0)

    def quantize_grad_output(self, tensor, *, rowwise, colwise):
        return quantize(tensor, 16.0)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))
x, labels = torch.randn(128, 64), torch.randint(10, (128,))
for title, recipe in (("stock", "tensorwise"), ("custom", lambda name, module: PowerOfTwo())):
    lowp_ops.convert(model, recipe)
    diagnosis = lowp_ops.diagnose(model, x, lambda y: nn.functional.cross_entropy(y, labels))
    print(f"{diagnosis}\nworst SNR, {title}: {diagnosis.rows[0].snr_db:.1f}\n")
