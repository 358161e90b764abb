"""`diagnose`: what HiF8 does to each operand of each layer, on one batch."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from lowp_ops._compat import is_sharded, tree_leaves, tree_map_only
from lowp_ops._models import switching
from lowp_ops._models.arguments import arguments_of, check_model, check_whole_experts, qualified
from lowp_ops._models.diagnose.measure import Tally, Watched
from lowp_ops._models.diagnose.report import Diagnosis, row_of, worst_first
from lowp_ops._models.diagnose.sandbox import backward, in_sandbox, usable
from lowp_ops._models.registry import strategy_attribute, weights_of
from lowp_ops._models.report import ConversionReport
from lowp_ops._models.selection import select_layers
from lowp_ops._models.undo import Undo
from lowp_ops._training.linear import DEFAULT_STRATEGY

_STAND_IN_LOSS = (
    "The model returned no loss and there is no loss_fn, so the gradients are those of the "
    "output's mean square."
)


def _check(model: nn.Module, loss_fn: object) -> None:
    check_model("diagnose", model)
    check_whole_experts("diagnose", model)
    if loss_fn is not None and not callable(loss_fn):
        raise TypeError(f"diagnose: loss_fn must be a function of the output, got {loss_fn!r}")
    for module in model.modules():
        if is_sharded(module) or isinstance(module, nn.parallel.DistributedDataParallel):
            raise ValueError(
                "diagnose: FSDP and DDP would keep the gradients; pass the model before it is "
                "sharded, or DDP's module"
            )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("diagnose: the model has parameters on the meta device, with no values")


def _watch_strategies(model: nn.Module, notes: list[str], undo: Undo) -> dict[str, Watched]:
    """Wraps each strategy for the while, or gives one to each layer of a model that has none."""
    layers = {name: each for name, each in model.named_modules() if switching.is_converted(each)}
    if not layers:
        layers, skipped = select_layers(model, None, (), "convert")
        if layers:
            notes.append('The model is not converted; this is what "tensorwise" would do.')
        elif not any(map(switching.is_frozen, model.modules())):
            report = ConversionReport([], skipped)
            raise ValueError(f"diagnose: the model has no layer that can run in HiF8\n{report}")
    switching.borrow(model, layers.values(), undo)
    watched = {}
    for name, layer in layers.items():
        strategies, is_converted = {}, switching.is_converted(layer)
        for weight in weights_of(layer):
            own = getattr(layer, strategy_attribute(weight), None) if is_converted else None
            watched[_label(name, weight)] = strategies[weight] = Watched(own or DEFAULT_STRATEGY)
        switching.switch_on(layer, strategies)
    return watched


def _watch_frozen(model: nn.Module, notes: list[str], undo: Undo) -> dict[tuple[str, str], Tally]:
    def measuring(layer: Any, name: str) -> Callable[..., Any]:
        def project(
            weight: str, x: Tensor, bias: Any, sharing: Any = None, part: Any = None
        ) -> Any:
            tally = tallies.setdefault((_label(name, weight), "input"), Tally())
            rows, quantized = layer._rounded_input(weight, x.detach(), sharing)
            if quantized is not None:
                tally.add(rows, quantized)
            return type(layer)._project(layer, weight, x, bias, sharing, part)

        return project

    tallies: dict[tuple[str, str], Tally] = {}
    frozen = {name: each for name, each in model.named_modules() if switching.is_frozen(each)}
    for name, layer in frozen.items():
        undo.append(functools.partial(vars(layer).pop, "_project", None))
        vars(layer)["_project"] = measuring(layer, name)
    if frozen:
        notes.append("A frozen layer has no float weight to compare with, and rounds no gradient.")
    return tallies


def _label(layer: str, weight: str) -> str:
    return layer if weight == "weight" else qualified(layer, weight)


def _default_loss(output: Any, notes: list[str]) -> Any:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is not None:
        return loss
    leaves = tree_leaves(output)
    first = next((each for each in leaves if isinstance(each, Tensor) and each.requires_grad), None)
    if first is None or first.dim() == 0:
        return first
    warnings.warn(f"diagnose: {_STAND_IN_LOSS}", stacklevel=1)
    notes.append(_STAND_IN_LOSS)
    return first.float().square().mean()


def diagnose(
    model: nn.Module, batch: Any, loss_fn: Callable[[Any], Tensor] | None = None
) -> Diagnosis:
    """Measures what rounding does to each layer's input, weight and gradient, on one batch.

    It runs one forward and one backward pass, eagerly, in the model's present mode and under any
    autocast around it. No parameter, gradient, buffer, scaling state or torch generator changes.

    Args:
        model: A converted layer is measured with its own strategy, even if it does not require
            grad. Of a frozen layer, only the input is measured. A model with no converted layer is
            measured as `"tensorwise"` would convert it, and is left as it was.
        batch: A tensor, or a tuple or dict of the model's inputs.
        loss_fn: A function from the model's output to the loss. Under `GradScaler`, apply the loss
            scale in it. The default is the output's `loss`, or the output if it is a scalar.
            Failing both, the output's mean square stands in, with a warning.

    Returns:
        A `Diagnosis`.

    Raises:
        ValueError: If DDP wraps the model, or it is sharded or on the meta device.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32))
        >>> diagnosis = lowp_ops.diagnose(model, torch.randn(8, 64), torch.std)
        >>> sorted(row.tensor for row in diagnosis.rows)
        ['gradient', 'input', 'weight']
    """
    _check(model, loss_fn)
    inputs = arguments_of("diagnose", batch)
    return in_sandbox(model, lambda undo: _measure(model, inputs, loss_fn, undo))


def _measure(model: nn.Module, inputs: Any, loss_fn: Any, undo: Undo) -> Diagnosis:
    args, kwargs = tree_map_only(Tensor, usable, inputs)
    notes: list[str] = []
    watched = _watch_strategies(model, notes, undo)
    tallies = _watch_frozen(model, notes, undo)
    output = model(*args, **kwargs)
    if watched:
        loss = _default_loss(output, notes) if loss_fn is None else loss_fn(output)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            got = repr(loss) if not isinstance(loss, Tensor) or loss.numel() == 1 else loss.shape
            raise ValueError(
                "diagnose: the loss must be a one-element tensor that depends on the model's "
                f"parameters, got {got}; pass a loss_fn(output) that gives one"
            )
        backward(loss, undo)
    for name, strategy in watched.items():
        tallies |= {(name, tensor): tally for tensor, tally in strategy.tallies.items()}
    if not tallies:
        raise ValueError("diagnose: no HiF8 layer of the model ran on this batch")
    if idle := [name for name, each in watched.items() if "gradient" not in each.tallies]:
        notes.append(f"Did not run, or got no gradient: {', '.join(map(repr, idle))}.")
    return Diagnosis(worst_first([row_of(*key, tally) for key, tally in tallies.items()]), notes)
