"""Frozen layers in each mode, and generation. SmolLM2 is downloaded from Hugging Face."""

import copy

import pytest
import torch
import transformers

import lowp_ops

import cases
import peers
from inputs import SIZE, linear_layer, normal, rotated
from memory import SMOLLM2

MODES = {'`"row"`': "row", '`"tensor"`': "tensor", '`"static"`': "static", "`None`": None}
LAYER_TARGETS = {"bf16": 0.5, "quanto qint8": 1.0}
NEW_TOKENS = 16


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def weight():
    return normal(SIZE, SIZE)


@pytest.fixture(scope="module")
def baselines(weight):
    return {peer: rotated(peers.LAYERS[peer](weight), weight.numel()) for peer in LAYER_TARGETS}


@pytest.mark.parametrize("mode", MODES, ids=map(str, MODES.values()))
@pytest.mark.parametrize("group_size", [None, 128])
def test_frozen_layer(compare, weight, baselines, group_size, mode):
    """One mode at a time: a second would find the first one's code in the cache."""
    x, layer = normal(1, SIZE, seed=1), linear_layer(weight)
    if MODES[mode] == "static":
        lowp_ops.calibrate(layer, [x])
    lowp_ops.freeze(layer, activations=MODES[mode], group_size=group_size)
    compare(
        cases.forward(rotated(layer, weight.numel()), x),
        {peer: cases.forward(layers, x) for peer, layers in baselines.items()},
        expected=x.float() @ weight.float().t(),
        table="frozen modes",
        work=f"frozen layer, groups of {group_size}" if group_size else "frozen layer",
        column=mode,
        targets=LAYER_TARGETS,
        rounds=100,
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
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "build", "speedup", "rounds"),
    [("Llama 1B", llama_1b, 1.8, 2), ("SmolLM2", smollm2, 1.0, 4)],
    ids=["llama_1b", "smollm2"],
)
def test_generate(compare, quick, name, build, speedup, rounds):
    plain, prompt = copy.deepcopy(build().eval()), torch.arange(100, 108)[None]  # not a mapped file

    def case(change=None, **options):
        model = plain
        if change:
            change(model := copy.deepcopy(plain), **options)

        def generate(turn):
            tokens = 2 if quick or turn == 0 else NEW_TOKENS  # round 0 only warms up
            length = {"min_new_tokens": tokens, "max_new_tokens": tokens}
            ids = model.generate(prompt, do_sample=False, **length)
            assert ids.numel() == prompt.numel() + tokens

        return generate

    compare(
        {mode: case(lowp_ops.freeze, activations=MODES[mode]) for mode in ('`"row"`', "`None`")},
        {"bf16": case(), "quanto qint8": case(peers.quanto_freeze)},
        table="generation",
        work=f"generate, {name}",
        targets={"bf16": round(1 / speedup, 3)},
        rounds=rounds,
    )
