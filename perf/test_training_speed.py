"""Training with each recipe. SmolLM2 is downloaded from Hugging Face."""

import contextlib
import copy

import pytest
import torch
import transformers

import lowp_ops

import cases
import machine
from machine import FLOAT
from memory import SMOLLM2, language_model

RECIPES = {f"`{name}`": name for name in ("tensorwise", "rowwise", "direct")}
# By default it would still be warming up in the timed rounds, and so be scaling as "tensorwise".
RECIPES["`delayed`"] = lowp_ops.DelayedScaling(warmup=1)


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


def test_smollm2_step(compare, set_threads):
    if not machine.HAS_BF16:  # one thread would take minutes
        set_threads(machine.ALL_THREADS)
    plain, loss_of = language_model(SMOLLM2, FLOAT, 4, 128, autocast=False)
    ours = {name: training_step(converted(plain, each), loss_of) for name, each in RECIPES.items()}
    ours["`compress_saved_tensors` alone"] = training_step(
        copy.deepcopy(plain), loss_of, lowp_ops.compress_saved_tensors
    )
    compare(
        ours,
        {"floats": {cases.FLOAT_NAME: training_step(plain, loss_of)}},
        table="training",
        work="SmolLM2 step",
        targets={"floats": 1.25},
        rounds=3 if machine.HAS_BF16 else 2,
    )


@pytest.mark.skipif(not machine.HAS_BF16, reason="autocast only slows this processor down")
def test_smollm2_step_under_autocast(compare):
    plain, loss_of = language_model(SMOLLM2, torch.float32, 4, 128)
    compare(
        {"`tensorwise`": training_step(converted(plain, "tensorwise"), loss_of)},
        {"bf16 autocast": training_step(plain, loss_of)},
        table="training",
        work="SmolLM2 step, autocast",
        targets={"bf16 autocast": 1.25},
        rounds=2,
    )


def test_linear(compare):
    training = cases.Training(512)
    compare(
        training.ours("rowwise"),  # the default recipe is beside its peers
        {"floats": {cases.FLOAT_NAME: training.case()}},
        expected=training.expected(),
        table="training",
        work="`linear`, 512 rows",
        column="`rowwise`",
        targets={"floats": 1.05},
        is_main=True,
        rounds=4,
    )


def test_experts(compare):
    config = transformers.MixtralConfig(
        hidden_size=1024, intermediate_size=1024, experts_implementation="grouped_mm"
    )
    plain = transformers.models.mixtral.modeling_mixtral.MixtralExperts(config).to(FLOAT)
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    x, grad = torch.randn(2, 512, 1024).to(FLOAT)
    weights, ids = torch.rand(512, config.num_local_experts).topk(2)
    x.requires_grad_()

    def step(experts):
        inputs = [x, *experts.parameters()]
        return lambda turn: torch.autograd.grad(experts(x, ids, weights), inputs, grad)

    compare(
        {f"`{each}`": step(converted(plain, each)) for each in ("tensorwise", "rowwise")},
        {"floats": {cases.FLOAT_NAME: step(plain)}},
        table="training",
        work="Mixtral experts",
        rounds=5,
    )
