"""Cutting text into windows of tokens, to calibrate on and to test on."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from lowp_ops._cli.errors import CommandError

Window = list[int]

PASSAGE = 32  # windows that share this many tokens in a row count as overlapping
_SHORTEST = 16  # tokens in a window, unless fewer are asked for
_CHARACTERS = 2**20  # of a longer text, only so many are used, or 16 for each token that is wanted


def tokenize(tokenizer: Any, name: str, text: str) -> list[int]:
    tokens: list[int] = tokenizer(text, verbose=False)["input_ids"]
    if not tokens:
        raise CommandError(f"the model's tokenizer finds no token in {name}; are its files there?")
    return tokens


def check_vocabulary(windows: Sequence[Window], model: Any) -> None:
    size = model.config.get_text_config().vocab_size
    if (largest := max(map(max, windows))) >= size:
        raise CommandError(
            f"the tokenizer is not this model's: it gives token {largest}, and the model has {size}"
        )


def cut(
    tokenizer: Any, name: str, text: str, length: int, wanted: int, parts: int = 1
) -> list[Window]:
    """Windows in order, which are shorter if the text would not fill `parts` of them.

    Each starts as the tokenizer starts a text, such as with BOS.
    """
    tokens = tokenize(tokenizer, name, text[: max(_CHARACTERS, 16 * wanted)])
    start = [each for each in tokens[:1] if each == tokenizer.bos_token_id]
    tokens, step = tokens[len(start) :], length - len(start)
    if len(tokens) < (least := parts * min(step, _SHORTEST)):
        raise CommandError(f"{name} is too short: {len(tokens)} tokens, and it needs {least}")
    step = min(step, len(tokens) // parts)
    return [start + tokens[at : at + step] for at in range(0, len(tokens) - step + 1, step)]


def spread(windows: Sequence[Window], tokens: int) -> list[Window]:
    """As many as hold so many tokens, or all there are, at even distances."""
    count = min(math.ceil(tokens / len(windows[0])), len(windows))
    return [windows[index * len(windows) // count] for index in range(count)]


def _passages(window: Window) -> Iterable[tuple[int, ...]]:
    length = min(PASSAGE, len(window))
    return (tuple(window[at : at + length]) for at in range(len(window) - length + 1))


def unseen(windows: Sequence[Window], calibration: Sequence[Window]) -> list[Window]:
    """Those that repeat no passage of the calibration's. Real text has many copies of itself."""
    seen = {passage for window in calibration for passage in _passages(window)}
    return [window for window in windows if seen.isdisjoint(_passages(window))]


def as_batches(windows: Sequence[Window], model: Any) -> list[dict[str, Any]]:
    check_vocabulary(windows, model)
    return [{"input_ids": torch.tensor([window], device=model.device)} for window in windows]
