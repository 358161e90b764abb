"""Trains a small language model under FSDP2, with its weights gathered as HiF8 codes.

    torchrun --standalone --nproc-per-node 2 examples/train_sharded.py --checkpoint run

It uses the GPUs or NPUs if there are any, and else the CPU. Run it again, on any number of ranks,
and it continues from the checkpoint.
"""

import argparse
import datetime
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import lowp_ops
import lowp_ops.distributed

VOCABULARY, WIDTH = 32, 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def build(device: torch.device) -> nn.Module:
    torch.manual_seed(0)  # every rank starts from the same weights
    blocks = [Block(), Block()]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))
    lowp_ops.convert(model, filter=lambda name, module: module is not model[-1])
    report = lowp_ops.distributed.enable_8bit_all_gather(model)
    if dist.get_rank() == 0:
        print(report)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def train(device: torch.device, steps: int, checkpoint: Path | None) -> None:
    model = build(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def state(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    start = 0
    if checkpoint and (checkpoint / ".metadata").exists():
        dcp.load(saved := state(0), checkpoint_id=checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        start = saved["step"]

    for step in range(start, start + steps):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        tokens = torch.randint(VOCABULARY, (64,)).to(device)
        loss = nn.functional.cross_entropy(model(tokens).float(), (5 * tokens + 1) % VOCABULARY)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step} loss: {loss.item():.4f}")
    if checkpoint:
        dcp.save(state(start + steps), checkpoint_id=checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and save to")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    backend = dist.get_default_backend_for_device(device)  # gloo, NCCL or HCCL
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=90))
    try:
        train(device, arguments.steps, arguments.checkpoint)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
