import copy
import itertools

import pytest
import torch
import transformers
from optimum import quanto
from torch import nn

import lowp_ops

from inputs import SIZE, normal

MODES = ["row", "tensor", "static", None]
LAYERS = 8  # taken in turns, so that no weight stays in the cache


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def float_layers():
    layer = nn.Linear(SIZE, SIZE, bias=False, device="meta")
    layer.weight = nn.Parameter(normal(SIZE, SIZE))
    return nn.Sequential(*(copy.deepcopy(layer) for _ in range(LAYERS)))


def in_turns(layers, x):
    layers = list(layers)
    return lambda turn: layers[turn % LAYERS](x)


@pytest.mark.parametrize("baseline", ["bf16 nn.Linear", "quanto int8"])
@pytest.mark.parametrize(("activations", "group_size"), list(itertools.product(MODES, [None, 128])))
def test_frozen_layer(compare, activations, group_size, baseline):
    x, ours, theirs = normal(1, SIZE), float_layers(), float_layers()
    if activations == "static":
        for layer in ours:
            lowp_ops.calibrate(layer, [x])
    lowp_ops.freeze(ours, activations=activations, group_size=group_size)
    if baseline == "quanto int8":
        quanto.quantize(theirs, weights=quanto.qint8)
        quanto.freeze(theirs)
    compare(
        in_turns(ours, x),
        in_turns(theirs, x),
        work=f"frozen layer, {activations}, groups of {group_size}",
        against=baseline,
        target=1.0 if baseline == "quanto int8" else 0.5,
        rounds=200,
    )


def llama_1b():
    """The shape of Llama 3.2 1B, whose tied head, a fifth of the weights, stays in bf16."""
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    values = 0.02 * normal(1 << 16)  # repeated, since drawing them all takes a minute
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.fill_(1)
        else:
            parameter.view(-1, len(values)).copy_(values)
    return model


def smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)


@pytest.mark.parametrize(("build", "speedup", "rounds"), [(llama_1b, 1.8, 4), (smollm2, 1.0, 12)])
@pytest.mark.parametrize("activations", ["row", None])
def test_generate(compare, build, speedup, rounds, activations):
    baseline = copy.deepcopy(build().eval())  # in memory, not mapped from a file
    ours, prompt = copy.deepcopy(baseline), torch.arange(100, 108)[None]
    lowp_ops.freeze(ours, activations=activations)
    options = {"min_new_tokens": 24, "max_new_tokens": 24, "do_sample": False}
    compare(
        lambda turn: ours.generate(prompt, **options),
        lambda turn: baseline.generate(prompt, **options),
        work=f"generate, {build.__name__}, {activations}",
        against="bf16",
        target=round(1 / speedup, 3),
        rounds=rounds,
    )
