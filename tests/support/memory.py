"""Measuring what forward saves for backward. The benchmarks use this too."""

import contextlib

import torch
import transformers
from transformers.models.llama import modeling_llama

import lowp_ops
from lowp_ops._cli.text import builtin_text

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure(model, forward, compress=False):
    """Forward's result, and the bytes of the distinct storages that it saved, parameters apart."""
    storages = {}

    def record(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach() if tensor.requires_grad else tensor

    context = lowp_ops.compress_saved_tensors() if compress else contextlib.nullcontext()
    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor), context:
        result = forward()
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    total = sum(storage.nbytes() for storage in storages.values())
    storages.clear()
    return result, total


def gradient(model, loss):
    parameters = [each for each in model.parameters() if each.requires_grad]
    return torch.autograd.grad(loss, parameters)


def cosine(left, right):
    def dot(these, those):
        return sum((a.float() * b.float()).sum().item() for a, b in zip(these, those, strict=True))

    return dot(left, right) / (dot(left, left) * dot(right, right)) ** 0.5


def llama_block(batch=4, length=512):
    """A bf16 block of width 512, and a function that runs it."""
    config = transformers.LlamaConfig(
        hidden_size=512, intermediate_size=1376, num_attention_heads=8, attn_implementation="sdpa"
    )
    block = modeling_llama.LlamaDecoderLayer(config, 0).bfloat16()
    x = torch.randn(batch, length, 512).bfloat16().requires_grad_()
    rotation = modeling_llama.LlamaRotaryEmbedding(config)(x, torch.arange(length)[None])
    return block, lambda block: block(x, position_embeddings=rotation)


def language_model(name, dtype, batch, length, autocast=True):
    """A pretrained model, and a function for its loss on Python's help text.

    With `autocast`, a float32 model computes it in bf16.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(builtin_text()[:40000], verbose=False)
    tokens = torch.tensor(tokens["input_ids"][: batch * length]).view(batch, length)

    def loss(model):
        with torch.autocast(
            "cpu", dtype=torch.bfloat16, enabled=autocast and dtype == torch.float32
        ):
            return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    return model, loss
