"""`sensitivity`: what freezing each layer would cost, from one backward pass for each batch.

A small change d in a token's logits adds d'Fd / 2 to the KL divergence, where F is the softmax's
Fisher matrix. For random v with covariance F, that is the mean of (v'd)^2 / 2. Sending v backward
gives v'd for every layer at once, as the gradient at its output times its error there. Each row of
a layer's output is squared apart, which drops the terms between tokens, and most of the noise.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from lowp_ops._compat import is_sharded
from lowp_ops._inference.costs import Cost, Sensitivity
from lowp_ops._inference.freezing import freeze
from lowp_ops._inference.outputs import Inputs, in_eval_mode, is_causal, unpadded
from lowp_ops._inference.twins import twin_of
from lowp_ops._models import switching
from lowp_ops._models.arguments import check_batches, check_filter, check_model, check_whole_experts
from lowp_ops._models.states import Part, Sharing, Switched, float_product, part_of


class _Probed(Switched):
    """Computes in floats, and adds zero times its frozen twin's error to each row of the result.
    The gradient of that zero is the number that we want."""

    _frozen_project: Callable[..., Tensor]
    _record: Callable[[Tensor], None]

    def _project(
        self, name: str, x: Tensor, bias: Tensor | None, sharing: Sharing = None, part: Part = None
    ) -> Tensor:
        weight = self._kind.weights(self)[name].out_by_in(getattr(self, name))
        out = float_product(x, part_of(weight, part), bias, sharing)
        with torch.no_grad():
            error = self._frozen_project(name, x, bias, sharing, part) - out
        zeros = out.new_zeros((*out.shape[:-1], 1), dtype=torch.float32, requires_grad=True)
        zeros.register_hook(self._record)
        return out + (zeros * error).to(out.dtype)


def _frozen_layers(
    model: nn.Module, batches: list[Any], options: dict[str, Any]
) -> dict[str, nn.Module]:
    twin = twin_of(model)
    check_filter("sensitivity", chosen := options.get("filter"))
    if chosen is not None:  # it may know the layers by identity
        options["filter"] = lambda name, _: chosen(name, model.get_submodule(name))
    report = freeze(twin, batches=batches, **options)
    if not report.converted:
        raise ValueError(f"sensitivity: freeze would take no layer of the model\n{report}")
    return {name: twin.get_submodule(name) for name in report.converted}


@torch.no_grad()
def _noise(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Each row has the covariance diag(p) - pp'. Signs scatter less than a sampled label does."""
    p = logits.softmax(-1, dtype=torch.float32)
    noise = torch.empty_like(p).bernoulli_(generator=generator).mul_(2).sub_(1).mul_(p.sqrt())
    return noise.addcmul_(p, noise.sum(-1, keepdim=True), value=-1).to(logits.dtype)


def _send_backward(model: nn.Module, batch: object, seed: int) -> int:
    """Returns the number of tokens."""
    inputs = Inputs("sensitivity", model, batch, is_causal(model))
    logits = inputs.logits(model)
    logits = unpadded(logits, inputs.counted(logits.shape[:-1]))
    if not logits.requires_grad:
        raise ValueError(
            "sensitivity: no gradient leads from the model's output to a layer that freeze would "
            "take; its forward must not use no_grad or detach"
        )
    noise = _noise(logits, torch.Generator(logits.device).manual_seed(seed))
    with torch.autocast(logits.device.type, enabled=False):
        logits.backward(noise)
    return len(logits)


@torch.inference_mode(False)
@torch.enable_grad()
def _costs(model: nn.Module, frozen: dict[str, Any], batches: list[Any]) -> dict[str, float]:
    """Of the layers that a gradient reached."""
    squares: dict[str, Any] = defaultdict(float)

    def recorder(name: str) -> Callable[[Tensor], None]:
        def record(gradient: Tensor) -> None:
            squares[name] += gradient.square().sum()

        return record

    twin = twin_of(model)
    layers = {name: twin.get_submodule(name) for name in frozen}
    switching.open_parents(twin, layers.values())
    for name, layer in layers.items():
        probes = {"_frozen_project": frozen[name]._project, "_record": recorder(name)}
        switching.switch(layer, _Probed, probes)
    shown = tqdm(batches, desc="Ranking layers", unit="batch", leave=False, disable=None)
    tokens = in_eval_mode(
        (twin,), lambda: sum(_send_backward(twin, batch, seed) for seed, batch in enumerate(shown))
    )
    if tokens == 0:
        raise ValueError("sensitivity: batches holds nothing but padding")
    return {name: float(total) / (2 * tokens) for name, total in squares.items()}


def sensitivity(model: nn.Module, batches: Iterable[Any], **freeze_options: Any) -> Sensitivity:
    """Estimates, for each layer, the KL divergence that freezing it alone would add.

    It takes one forward and one backward pass for each batch, and the model does not change. See
    docs/evaluation.md#sensitivity.

    Args:
        model: A float model that returns logits, as for `evaluate`.
        batches: An iterable of batches, as for `evaluate`.
        **freeze_options: Any keywords of `freeze`. Those that need sample inputs use `batches`.

    Returns:
        A `Sensitivity`.

    Raises:
        ValueError: If the model is sharded or on the meta device, if `freeze` would take no layer,
            or if no gradient leads from the output to those layers.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Linear(256, 10))
        >>> kept = lowp_ops.sensitivity(model, [torch.randn(32, 64)]).worst(1)
        >>> len(lowp_ops.freeze(model, filter=lambda name, layer: name not in kept).converted)
        1
    """
    check_model("sensitivity", model)
    check_whole_experts("sensitivity", model)
    check_batches("sensitivity", batches)
    if any(is_sharded(each) for each in model.modules()):
        raise ValueError("sensitivity: FSDP2 manages the model; pass it before it is sharded")
    if any(each.is_meta for each in model.parameters()):
        raise ValueError("sensitivity: the model has parameters on the meta device, with no values")
    if not (batches := list(batches)):
        raise ValueError("sensitivity: batches is empty")
    frozen = _frozen_layers(model, batches, freeze_options)
    costs = _costs(model, frozen, batches)
    if broken := [name for name, cost in costs.items() if not math.isfinite(cost)]:
        raise ValueError(
            f"sensitivity: the output or gradient of layer {broken[0]!r} holds NaN or Inf; check "
            "the batches, or run a float16 model in bfloat16 or float32"
        )
    rows = [Cost(name, costs.get(name, 0.0), position) for position, name in enumerate(frozen)]
    missed = ", ".join(repr(name) for name in frozen if name not in costs)
    notes = [f"Did not run, or got no gradient: {missed}."] if missed else []
    return Sensitivity(sorted(rows, key=lambda row: -row.cost), notes)
