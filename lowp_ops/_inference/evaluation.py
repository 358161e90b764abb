"""`evaluate`: how far a model's predictions are from those of a reference."""

import dataclasses
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from lowp_ops._inference.outputs import (
    IGNORED,
    Inputs,
    Logits,
    in_eval_mode,
    is_causal,
    logits_of,
    unpadded,
)
from lowp_ops._models import switching
from lowp_ops._models.arguments import check_batches, check_model
from lowp_ops._ops.checks import Checks

_STEP = 2**22  # the most logits that are compared at once, which takes several copies of them


@dataclasses.dataclass(frozen=True, repr=False)
class Evaluation:
    """What `evaluate` found. It prints as a table.

    Attributes:
        kl: The mean KL divergence of the model from the reference, in nats for each token.
        top1: The share of tokens for which both pick the same class.
        tokens: How many rows of logits were compared.
        perplexity: The model's, if it is a causal language model, and otherwise `None`.
        reference_perplexity: The same for the reference.

    Example:
        >>> model = torch.nn.Linear(64, 10)
        >>> result = lowp_ops.evaluate(model, model, [torch.randn(32, 64)])
        >>> result.kl, result.top1, result.tokens, result.perplexity
        (0.0, 1.0, 32, None)
    """

    kl: float
    top1: float
    tokens: int
    perplexity: float | None = None
    reference_perplexity: float | None = None

    def __repr__(self) -> str:
        rows = {"KL divergence (nats)": f"{self.kl:.4g}", "Top-1 agreement": f"{self.top1:.2%}"}
        if self.perplexity is not None:
            rows["Perplexity"] = f"{self.perplexity:.3f}"
            rows["Reference's perplexity"] = f"{self.reference_perplexity:.3f}"
        rows["Tokens"] = f"{self.tokens:,}"
        return "\n".join(f"{label:<24}{value:>12}" for label, value in rows.items())


class Expected(NamedTuple):
    """What the reference makes of one batch."""

    inputs: Inputs
    logits: Logits
    targets: Tensor  # one for each row of the logits


def expectations(reference: nn.Module, batches: Iterable[Any], causal: bool) -> Iterator[Expected]:
    for batch in batches:
        inputs = Inputs("evaluate", reference, batch, causal)
        logits = logits_of(reference, inputs)
        shape = logits.shape[:-1]
        if causal:
            targets = unpadded(inputs.next_tokens(shape)[..., None], inputs.counted(shape))[:, 0]
        else:
            targets = torch.full((len(logits.rows),), IGNORED, device=logits.rows.device)
        yield Expected(inputs, logits, targets)


def _sums(found: Tensor, wanted: Tensor, targets: Tensor) -> Tensor:
    """Of divergence, agreement and both losses."""
    found, targets = found.to(wanted.device), targets.to(wanted.device)
    agreement = (found.argmax(-1) == wanted.argmax(-1)).sum()
    log_q, log_p = (each.log_softmax(-1, dtype=torch.float32) for each in (found, wanted))
    losses = [nn.functional.nll_loss(each, targets, reduction="sum") for each in (log_q, log_p)]
    p = log_p.exp()
    divergence = log_p.sub_(log_q).masked_fill_(p == 0, 0).mul_(p).sum()  # logits may be -inf
    return torch.stack([divergence, agreement, *losses]).cpu().double()


def measure(model: nn.Module, expected: Iterable[Expected]) -> Evaluation:
    sums, tokens, predicted = torch.zeros(4, dtype=torch.float64, device="cpu"), 0, 0
    for inputs, wanted, targets in expected:
        found = logits_of(model, inputs)
        if found.shape != wanted.shape:
            raise ValueError(
                f"evaluate: the model's output has the shape {list(found.shape)}, and the "
                f"reference's {list(wanted.shape)}"
            )
        step, done = max(_STEP // wanted.shape[-1], 1), 0
        for ours, theirs in zip(found.pieces(), wanted.pieces(), strict=True):
            aligned = ours, theirs, targets[done : done + len(ours)]
            sums += sum(map(_sums, *(each.split(step) for each in aligned)))
            done += len(ours)
        tokens, predicted = tokens + done, predicted + int((targets != IGNORED).sum())
    if tokens == 0:
        raise ValueError("evaluate: batches is empty, or holds nothing but padding")
    kl, top1 = (sums[:2] / tokens).clamp(min=0).tolist()
    perplexities = (sums[2:] / predicted).exp().tolist() if predicted else []
    return Evaluation(kl, top1, tokens, *perplexities)


@torch.no_grad()
def evaluate(
    model: nn.Module, reference: nn.Module, batches: Iterable[Any], *, causal: bool | None = None
) -> Evaluation:
    """Measures how far a model's predictions are from those of a reference.

    It runs both in eval mode, without `torch.compile`. Each must return logits, as a tensor or as
    `.logits`, with the classes in the last dimension. See docs/evaluation.md.

    Args:
        model: The model to judge, such as a frozen one.
        reference: The model to compare it with. `freeze` works in place, so make this copy first.
        batches: An iterable, which is read once. Each batch is a tensor, or a tuple or dict of the
            model's inputs, on its device. Tokens that an `attention_mask` hides are left out.
        causal: Whether the model predicts each next token, and so has a perplexity. By default,
            transformers' causal language models are recognised.

    Returns:
        An `Evaluation`.

    Raises:
        ValueError: If there is no token to compare, or the two outputs differ in shape.

    Example:
        >>> import copy
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 10))
        >>> reference = copy.deepcopy(model)
        >>> report = lowp_ops.freeze(model)
        >>> lowp_ops.evaluate(model, reference, [torch.randn(32, 64)]).kl < 0.01
        True
    """
    check_model("evaluate", model)
    if not isinstance(reference, nn.Module):
        raise TypeError(
            f"evaluate: reference must be a torch.nn.Module, got {type(reference).__name__}"
        )
    check_batches("evaluate", batches)
    Checks("evaluate").choice("causal", causal, (None, True, False))
    if model is reference and any(map(switching.is_frozen, model.modules())):
        warnings.warn(
            "evaluate: the reference is the frozen model itself. freeze works in place, so take "
            "copy.deepcopy(model) before it",
            stacklevel=3,
        )
    shown = tqdm(batches, desc="Evaluating", unit="batch", leave=False, disable=None)
    expected = expectations(reference, shown, is_causal(reference) if causal is None else causal)
    return in_eval_mode((model, reference), lambda: measure(model, expected))
