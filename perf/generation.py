"""The models whose generation is timed, the ways to run them, and how a token is timed."""

import functools
import time
from typing import NamedTuple

import torch
import transformers

import lowp_ops

from inputs import normal

PROMPT_TOKENS, NEW_TOKENS, THREADS = 128, 16, 2
ROUNDS = {"Llama 1B": 3, "SmolLM2": 5}
FAST_ENVIRONMENT = {"TRANSFORMERS_SDPA_FORCE_GQA": "1"}
# Llama 3.2 1B and SmolLM2-135M. Both tie the head to the embedding.
SHAPES = {
    "Llama 1B": transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    ),
    "SmolLM2": transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    ),
}


class Seconds(NamedTuple):
    """For each token."""

    prompt: float
    decoding: float


def plain(name, dtype):
    """With random weights, which take the same time as trained ones."""
    config = transformers.LlamaConfig.from_dict(SHAPES[name].to_dict())
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    values = 0.02 * normal(3 << 12, dtype=dtype)  # repeated, since drawing all takes a minute
    for parameter in model.requires_grad_(False).parameters():
        for piece in parameter.view(-1).split(len(values)):
            piece.copy_(values[: len(piece)] if parameter.dim() > 1 else torch.ones(()))
    return model.eval()


def frozen(name, dtype):
    model = plain(name, dtype)
    lowp_ops.freeze(model, include=["lm_head"])
    return model


def fast(model):
    """The way of docs/generation.md, with FAST_ENVIRONMENT. Returns options for `generate`."""
    options = {
        "guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe,
        "size_asserts": False,
    }
    eager = model.forward
    compiled = torch.compile(eager, options=options, isolate_recompiles=True)

    @functools.wraps(eager)
    def forward(input_ids, **kwargs):
        return (compiled if input_ids.shape[1] == 1 else eager)(input_ids, **kwargs)

    model.forward = forward
    return {"cache_implementation": "static", "max_cache_len": PROMPT_TOKENS + 2 * NEW_TOKENS}


class _Clock(transformers.generation.BaseStreamer):
    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def seconds(model, new_tokens=NEW_TOKENS, **options):
    """One call of `generate`. The prompt's time runs from that call to the first new token."""
    prompt, clock = torch.arange(100, 100 + PROMPT_TOKENS)[None], _Clock()
    options |= {"eos_token_id": None, "max_new_tokens": 1 + new_tokens}
    start = time.perf_counter()
    model.generate(prompt, do_sample=False, streamer=clock, **options)
    _, first, *later = clock.times  # a streamer is given the prompt too
    assert len(later) == new_tokens
    return Seconds((first - start) / PROMPT_TOKENS, (later[-1] - first) / new_tokens)
