"""Benchmark inputs, rotated so that no round finds its data in the cache."""

import io

import torch

import machine

SIZE = 4096
ROTATED_BYTES = 128 << 20
# [out, in] of SmolLM2-135M's up projection, and of Llama's query projection.
LAYERS = {"SmolLM2": (1536, 576), "Llama-3-8B": (SIZE, SIZE)}
# Qwen3-30B-A3B's down projections, [experts, out, in], and the experts that a token goes to.
QWEN3_EXPERTS, QWEN3_ROUTES = (128, 2048, 768), 8


def rotated(value, nbytes=None):
    """A function from a round's number to one of several copies of a tensor.

    Given its `nbytes`, `value` may be anything, such as a layer.
    """
    count = max(2, ROTATED_BYTES // (nbytes or value.nbytes))
    if nbytes:
        torch.save(value, file := io.BytesIO())  # quanto's tensors refuse deepcopy
        stored = file.getvalue()
        copies = [torch.load(io.BytesIO(stored), weights_only=False) for _ in range(count)]
    else:
        copies = [value.clone() for _ in range(count)]
    return lambda turn: copies[turn % count]


def normal(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def float_types(rows):
    """Those in which torch may be fastest. With few rows, memory counts more than instructions."""
    return (torch.float32, torch.bfloat16, torch.float16) if rows <= 8 else (machine.FLOAT,)


def linear_layer(weight):
    layer = torch.nn.Linear(*reversed(weight.shape), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight.clone())
    return layer


def short_name(dtype):
    return {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "float32"}[dtype]


def shape_name(name, shape):
    return f"{name} [{', '.join(map(str, shape))}]"
