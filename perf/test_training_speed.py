"""Whole training steps of transformers models. SmolLM2 is downloaded from Hugging Face."""

import contextlib
import copy

import pytest
import torch
import transformers

import lowp_ops

from memory import SMOLLM2, language_model


def training_step(model, loss_of, context=contextlib.nullcontext):
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)

    def step(turn):
        with context():
            loss = loss_of(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        lowp_ops.update_scales(model)

    return step


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "direct", "delayed"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "autocast"])
def test_smollm2_step(compare, recipe, dtype):
    plain, loss_of = language_model(SMOLLM2, dtype, 4, 128)
    converted = copy.deepcopy(plain)
    lowp_ops.convert(converted, recipe)
    compare(
        training_step(converted, loss_of),
        training_step(plain, loss_of),
        work=f"SmolLM2-135M step, {recipe}",
        against="bf16 parameters" if dtype == torch.bfloat16 else "bf16 autocast",
        target=1.25,
        rounds=5,
    )


@pytest.mark.parametrize("convert", [False, True])
def test_smollm2_step_with_compression(compare, convert):
    plain, loss_of = language_model(SMOLLM2, torch.bfloat16, 4, 128)
    ours = copy.deepcopy(plain)
    if convert:
        lowp_ops.convert(ours, keep_weight=False)
    compare(
        training_step(ours, loss_of, lowp_ops.compress_saved_tensors),
        training_step(plain, loss_of),
        work=f"SmolLM2-135M step, compressed{', converted' if convert else ''}",
        against="bf16 parameters",
        rounds=5,
    )


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_experts_forward_and_backward(compare, recipe):
    config = transformers.MixtralConfig(
        hidden_size=1024, intermediate_size=1024, experts_implementation="grouped_mm"
    )
    plain = transformers.models.mixtral.modeling_mixtral.MixtralExperts(config).bfloat16()
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    converted = copy.deepcopy(plain)
    lowp_ops.convert(converted, recipe)
    x, grad = torch.randn(2, 512, 1024).bfloat16()
    weights, ids = torch.rand(512, config.num_local_experts).topk(2)
    x.requires_grad_()

    def step(experts):
        inputs = [x, *experts.parameters()]
        return lambda turn: torch.autograd.grad(experts(x, ids, weights), inputs, grad)

    compare(
        step(converted),
        step(plain),
        work=f"Mixtral experts fwd + bwd, {recipe}",
        against="bf16 grouped_mm",
        rounds=10,
    )
