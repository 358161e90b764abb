"""What the demo trains: a small transformer from scratch, or a pretrained Hugging Face model."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from lowp_ops._cli.errors import CommandError
from lowp_ops._cli.pretrained import context_of, load_config, load_model, load_tokenizer
from lowp_ops._cli.windows import check_vocabulary, tokenize
from lowp_ops._inference.description import FORMAT


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    model: nn.Module
    logits: Callable[[nn.Module, Tensor], Tensor]
    tokens: Tensor
    batch_size: int
    context: int
    steps: int
    learning_rate: float
    in_bfloat16: bool = True  # under autocast


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.attention_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        out: Tensor = x + self.down(functional.gelu(self.up(self.mlp_norm(x))))
        return out


class _ByteTransformer(nn.Module):
    def __init__(self, context: int, width: int = 256, heads: int = 4, depth: int = 2) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.05 * torch.randn(256, width))
        self.position = nn.Parameter(0.05 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(_Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(functional.embedding(tokens, self.embedding) + self.position)
        return functional.linear(self.norm(x), self.embedding)


def small_transformer(text: str) -> Task:
    context = 64
    return Task(
        "a byte-level transformer",
        _ByteTransformer(context),
        lambda model, tokens: model(tokens),
        torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8),
        batch_size=16,
        context=context,
        steps=300,
        learning_rate=2e-3,
    )


def pretrained(name: str, text: str) -> Task:
    config = load_config(name)
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") == FORMAT:
        raise CommandError(f"{name} is quantized already; pass the float model")
    context = context_of(config, 128)
    tokens = tokenize(load_tokenizer(name), "the text", text)
    model = load_model(name, torch.float32)
    check_vocabulary([tokens], model)
    return Task(
        name,
        model,
        lambda model, tokens: model(input_ids=tokens, use_cache=False).logits,
        torch.tensor(tokens),
        batch_size=4,
        context=context,
        steps=20,
        learning_rate=5e-5,
    )
