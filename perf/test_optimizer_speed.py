"""One optimizer step over the parameters of a Llama, beside torch's and torchao's."""

import functools

import pytest
import torch
import transformers
from torchao.optim import AdamW8bit

from lowp_ops.optim import HiFloat8AdamW

import machine

LLAMAS = {
    "width 256": (256, 688, 4, 4, 4, 512),
    "SmolLM2-135M": (576, 1536, 30, 9, 3, 49152),
}


def shapes_of(name):
    keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    sizes = dict(zip([*keys.split(), "vocab_size"], LLAMAS[name], strict=True))
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=name != "width 256")
    with torch.device("meta"):
        return [param.shape for param in transformers.LlamaForCausalLM(config).parameters()]


def stepper(make, grads):
    params = [torch.zeros_like(grad, requires_grad=True) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    optimizer = make(params)
    return lambda turn: optimizer.step()


@pytest.mark.parametrize("name", LLAMAS)
def test_step(compare, threads, name):
    wide = [torch.randn(shape) for shape in shapes_of(name)]
    narrow = [each.bfloat16() for each in wide]
    rivals = {
        "fused float32 AdamW": stepper(functools.partial(torch.optim.AdamW, fused=True), wide)
    }
    if name == "width 256" and threads == 1:  # it compiles for each shape, and then takes seconds
        make = functools.partial(AdamW8bit, bf16_stochastic_round=True)
        rivals["`AdamW8bit`"] = stepper(make, narrow)
    compare(
        {"bf16": stepper(HiFloat8AdamW, narrow), "float32": stepper(HiFloat8AdamW, wide)},
        rivals,
        targets=dict.fromkeys(rivals, 1.0),
        table="optimizer",
        work=f"AdamW step, {name}",
        tier=machine.best_tier(),
        rounds=30 if name == "width 256" else 5,
    )
