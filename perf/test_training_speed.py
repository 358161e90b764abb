"""Training with each recipe. SmolLM2 is downloaded from Hugging Face."""

import contextlib
import copy

import pytest
import torch
import transformers

import lowp_ops

import cases
from memory import SMOLLM2, language_model

RECIPES = ["tensorwise", "rowwise", "direct", "delayed"]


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


def converted(model, recipe):
    model = copy.deepcopy(model)
    lowp_ops.convert(model, recipe)
    return model


@pytest.mark.parametrize(
    ("dtype", "against", "recipes"),
    [(torch.bfloat16, "bf16", RECIPES), (torch.float32, "bf16 autocast", RECIPES[:1])],
    ids=["bf16", "autocast"],
)
def test_smollm2_step(compare, dtype, against, recipes):
    plain, loss_of = language_model(SMOLLM2, dtype, 4, 128)
    compare(
        {f"`{each}`": training_step(converted(plain, each), loss_of) for each in recipes},
        {against: training_step(plain, loss_of)},
        table="training",
        work="SmolLM2 step" + ", autocast" * (dtype == torch.float32),
        targets={against: 1.25},
        rounds=3 if dtype == torch.bfloat16 else 2,
    )


def test_smollm2_step_with_compression(compare):
    plain, loss_of = language_model(SMOLLM2, torch.bfloat16, 4, 128)
    compare(
        training_step(copy.deepcopy(plain), loss_of, lowp_ops.compress_saved_tensors),
        {"bf16": training_step(plain, loss_of)},
        table="training",
        work="SmolLM2 step, `compress_saved_tensors`",
        column="not converted",
        rounds=2,
    )


def test_linear(compare):
    training = cases.Training(512)
    compare(
        training.ours("rowwise"),  # the default recipe is beside its peers
        {"bf16": training.case()},
        expected=training.expected(),
        table="training",
        work="`linear`, 512 rows",
        column="`rowwise`",
        targets={"bf16": 1.05},
        is_main=True,
        rounds=8,
    )


def test_experts(compare):
    config = transformers.MixtralConfig(
        hidden_size=1024, intermediate_size=1024, experts_implementation="grouped_mm"
    )
    plain = transformers.models.mixtral.modeling_mixtral.MixtralExperts(config).bfloat16()
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    x, grad = torch.randn(2, 512, 1024).bfloat16()
    weights, ids = torch.rand(512, config.num_local_experts).topk(2)
    x.requires_grad_()

    def step(experts):
        inputs = [x, *experts.parameters()]
        return lambda turn: torch.autograd.grad(experts(x, ids, weights), inputs, grad)

    compare(
        {f"`{each}`": step(converted(plain, each)) for each in RECIPES[:2]},
        {"bf16": step(plain)},
        table="training",
        work="Mixtral experts",
        rounds=10,
    )
