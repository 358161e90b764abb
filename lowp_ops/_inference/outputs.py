"""A model's logits for a batch, without its padding, and a few rows at a time."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from lowp_ops._compat import is_dynamo_loaded, tree_map_only
from lowp_ops._models import idle, switching
from lowp_ops._models.arguments import arguments_of
from lowp_ops._models.undo import Undo, with_undo

_Result = TypeVar("_Result")

IGNORED = -100  # the label of a token that no loss counts
PIECE = 2**25  # the most logits that a language model's head makes at once
_TEXT_INPUTS = {"input_ids", "attention_mask", "position_ids", "token_type_ids"}


def is_causal(model: Any) -> bool:
    """As far as transformers says so. PEFT's and torch.compile's wrappers pass these names on."""
    return hasattr(model, "can_generate") and model.can_generate() and not _has_decoder(model)


def _has_decoder(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def in_eval_mode(models: tuple[nn.Module, ...], work: Callable[[], _Result]) -> _Result:
    """Eagerly, since compiled code would miss our hooks, or keep them for good."""

    def run(undo: Undo) -> _Result:
        for model in models:
            switching.keep_modes(model.modules(), undo)
            idle.pause(model, undo)
        for model in models:
            model.eval()
        return work()

    return with_undo(torch.compiler.set_stance("force_eager")(run) if is_dynamo_loaded() else run)


class Inputs:
    """A batch, and what it says of the rows of the logits."""

    def __init__(self, owner: str, model: nn.Module, batch: object, causal: bool) -> None:
        self._owner, self._has_decoder = owner, _has_decoder(model)
        self._args, self._kwargs = arguments_of(owner, batch)
        names = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters
        self._named = dict(zip(names, self._args, strict=False)) | self._kwargs
        self.tokens: Any = self._named.get("input_ids", next(iter(self._named.values()), None))
        if is_causal(model):
            self._kwargs.pop("labels", None)  # its loss would need all the logits
            if all(self._named.get(name) is None for name in ("cache", "past_key_values")):
                self._kwargs.setdefault("use_cache", False)
        given = {key for key, each in self._kwargs.items() if isinstance(each, Tensor)}
        given |= set(list(names)[1 : len(self._args)])
        self.is_text = is_causal(model) and given <= _TEXT_INPUTS
        self._causal = causal

    def logits(self, model: nn.Module) -> Tensor:
        # Copies, since a model may write to its input, and autograd refuses inference tensors.
        args, kwargs = tree_map_only(
            Tensor, lambda each: each.detach().clone(), (self._args, self._kwargs)
        )
        output = model(*args, **kwargs)
        logits = output.get("logits") if isinstance(output, dict) else None
        logits = getattr(output, "logits", output) if logits is None else logits
        if not isinstance(logits, Tensor) or not logits.is_floating_point():
            got = logits.dtype if isinstance(logits, Tensor) else type(logits).__name__
            raise TypeError(
                f"{self._owner}: a model must return a float tensor, or an object with .logits, "
                f"got {got}"
            )
        if logits.dim() == 0 or logits.shape[-1] < 2:
            raise ValueError(
                f"{self._owner}: a model's output must hold the logits of two or more classes in "
                f"its last dimension, got the shape {list(logits.shape)}"
            )
        return logits

    def counted(self, shape: tuple[int, ...]) -> Tensor | None:
        """Which rows of logits [*shape, classes] are not padding. None if all count."""
        mask = self._named.get("decoder_attention_mask" if self._has_decoder else "attention_mask")
        if mask is None and self._has_decoder and self._named.get("labels") is not None:
            mask = self._named["labels"] != IGNORED
        if mask is None or len(shape) < 2:  # a classifier has one row for a whole sequence
            return None
        if mask.shape == shape:
            return mask != 0  # type: ignore[no-any-return]
        if self._causal:
            raise ValueError(
                f"{self._owner}: attention_mask must have one entry for each row of logits, "
                f"{list(shape)}, got {list(mask.shape)}"
            )
        return None

    def next_tokens(self, shape: tuple[int, ...]) -> Tensor:
        """What each row of a causal model's logits predicts, or IGNORED."""
        labels = self._named.get("labels")
        labels = self.tokens if labels is None else labels
        if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.shape != shape:
            raise ValueError(
                f"{self._owner}: perplexity needs input_ids or labels of the shape {list(shape)}; "
                "pass causal=False to do without it"
            )
        if (counted := self.counted(shape)) is not None:
            labels = labels.long().masked_fill(~counted, IGNORED)
        return nn.functional.pad(labels[..., 1:].long(), (0, 1), value=IGNORED)


def unpadded(tensor: Tensor, counted: Tensor | None) -> Tensor:
    """[..., n] as a matrix of the rows that count."""
    if counted is None:
        return tensor.reshape(-1, tensor.shape[-1])
    return tensor[counted.to(tensor.device)]


class Logits(NamedTuple):
    """Those of one batch. `finish` makes them from `rows`, which take far less memory."""

    shape: tuple[int, ...]  # as the model would return them
    rows: Tensor
    finish: Callable[[Tensor], Tensor] = lambda rows: rows

    def pieces(self) -> Iterator[Tensor]:
        step = max(PIECE // self.shape[-1], 1)
        return (self.finish(self.rows[at : at + step]) for at in range(0, len(self.rows), step))


def _with_hook(head: nn.Module, hook: Callable[..., Any], work: Callable[[], Tensor]) -> Tensor:
    with head.register_forward_pre_hook(hook, prepend=True):
        return work()


def _through_head(model: nn.Module, head: nn.Module, token: Tensor, hidden: Tensor) -> Tensor:
    """Runs the model on one token, and swaps the head's input. So whatever the model does after
    its head, such as Gemma's soft cap, is done."""
    run = functools.partial(Inputs("evaluate", model, {"input_ids": token}, True).logits, model)
    return _with_hook(head, lambda *_: (hidden[None],), run).squeeze(0)


def logits_of(model: Any, inputs: Inputs) -> Logits:
    """A language model stops short of its head. Any other makes the whole batch's logits."""
    head = model.get_output_embeddings() if inputs.is_text and is_causal(model) else None
    seen: list[Tensor] = []

    def keep_one_row(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        if len(args) != 1 or args[0].dim() != 3 or args[0].shape[:2] != inputs.tokens.shape:
            return None
        seen.append(args[0])
        return (args[0][:1, :1],)

    run = functools.partial(inputs.logits, model)
    logits = run() if head is None else _with_hook(head, keep_one_row, run)
    if head is not None and len(seen) == 1 and logits.shape[:-1] == (1, 1):
        finish = functools.partial(_through_head, model, head, inputs.tokens[:1, :1])
        shape = tuple(inputs.tokens.shape)
        return Logits((*shape, logits.shape[-1]), unpadded(seen[0], inputs.counted(shape)), finish)
    logits = run() if seen else logits  # it uses its head in a way of its own
    return Logits(tuple(logits.shape), unpadded(logits, inputs.counted(logits.shape[:-1])))
