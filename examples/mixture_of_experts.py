"""A mixture of experts built from `HiFloat8GroupedLinear`, trained to fit a function.

A transformers model needs none of this: `lowp_ops.convert(model)` covers its experts.
"""

import torch
from torch import nn

from lowp_ops.nn import HiFloat8GroupedLinear


class Mixture(nn.Module):
    def __init__(self, width: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.router = nn.Linear(width, experts)  # in full precision, since it makes choices
        self.up = HiFloat8GroupedLinear(experts, width, 4 * width, bias=True)
        self.down = HiFloat8GroupedLinear(experts, 4 * width, width, bias=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores, ids = self.router(x).topk(self.top_k)
        ids, order = ids.flatten().sort()
        ends = torch.searchsorted(ids, torch.arange(self.up.num_groups).to(ids), right=True)
        rows = self.down(self.up(x[order // self.top_k], ends).relu(), ends)
        rows = rows[order.argsort()].unflatten(0, (-1, self.top_k))
        return (rows * scores.softmax(-1)[..., None]).sum(1)


torch.manual_seed(0)
model, mixing = Mixture(width=16, experts=4, top_k=2), torch.randn(16, 16) / 4
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(201):
    x = torch.randn(256, 16)
    loss = nn.functional.mse_loss(model(x), (x @ mixing).abs())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0:
        print(f"step {step} loss: {loss.item():.4f}")
