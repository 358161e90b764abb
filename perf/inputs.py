"""Benchmark inputs, rotated so that no round finds its data in the cache."""

import torch

SIZE = 4096
ROTATED_BYTES = 128 << 20


def rotated(tensor):
    """A function from a round's number to one of several copies of `tensor`."""
    copies = [tensor.clone() for _ in range(max(2, ROTATED_BYTES // tensor.nbytes))]
    return lambda turn: copies[turn % len(copies)]


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def short_name(dtype):
    return {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "float32"}[dtype]
