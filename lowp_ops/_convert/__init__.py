"""Converting a model's layers to HiF8 in place, and back."""

import copy
import warnings
from collections.abc import Callable, Iterable

from torch import nn

from lowp_ops._convert.report import ConversionReport
from lowp_ops._convert.selection import Filter, converted_classes, select_layers
from lowp_ops._format import GRADIENT_FORMAT_MAX, INPUT_WEIGHT_FORMAT_MAX
from lowp_ops._ops.checks import Checks
from lowp_ops._quantizer import HiFloat8Quantizer
from lowp_ops._strategy import HiFloat8LinearStrategy, LinearStrategy, check_keep_weight

Recipe = Callable[[str, nn.Module], LinearStrategy]

_GRANULARITIES = {"tensorwise": "tensor", "rowwise": "row", "direct": "none"}
RECIPES = tuple(_GRANULARITIES)


def _named_recipe(recipe: str) -> Recipe:
    Checks("convert").choice("recipe", recipe, RECIPES)
    forward = HiFloat8Quantizer(INPUT_WEIGHT_FORMAT_MAX, _GRANULARITIES[recipe])
    gradient = HiFloat8Quantizer(GRADIENT_FORMAT_MAX, _GRANULARITIES[recipe])
    return lambda name, module: HiFloat8LinearStrategy(forward, forward, gradient)


def _strategy_for(
    recipe: Recipe, name: str, layer: nn.Module, keep_weight: bool | None
) -> LinearStrategy:
    strategy = recipe(name, layer)
    if not isinstance(strategy, LinearStrategy):
        raise TypeError(
            f"convert: recipe must return a LinearStrategy, got {strategy!r} for layer {name!r}"
        )
    if keep_weight is not None and keep_weight != strategy.keep_weight:
        strategy = copy.copy(strategy)  # the user may have other uses for theirs
        strategy.keep_weight = keep_weight
    return strategy


def _check_model(owner: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{owner}: model must be a torch.nn.Module, got {type(model).__name__}")


def convert(
    model: nn.Module,
    recipe: str | Recipe = "tensorwise",
    *,
    filter: Filter | None = None,
    include: Iterable[str] = (),
    keep_weight: bool | None = None,
) -> ConversionReport:
    """Makes the model's `nn.Linear` and transformers `Conv1D` layers compute in HiF8, in place.

    `recipe` is "tensorwise", "rowwise", "direct" or `recipe(name, module) -> strategy`. Output
    heads, routers and adapters are skipped unless a name pattern in `include` brings them back, and
    `filter(name, module) -> bool` narrows the choice. On an error the model is left as it was.
    """
    _check_model("convert", model)
    check_keep_weight("convert", keep_weight)
    if isinstance(recipe, str):
        recipe = _named_recipe(recipe)
    elif not callable(recipe):
        raise TypeError(
            f"convert: recipe must be a name or a function (name, module) -> strategy, "
            f"got {recipe!r}"
        )
    layers, skipped = select_layers(model, filter, include)
    strategies = [_strategy_for(recipe, name, layer, keep_weight) for name, layer in layers.items()]

    # Changing the class keeps the module itself, and so its parameters, hooks, ties and aliases.
    classes = converted_classes()
    for layer, strategy in zip(layers.values(), strategies, strict=True):
        layer.__class__ = classes.get(type(layer), type(layer))
        layer.strategy = strategy  # type: ignore[assignment]
    if not layers:
        warnings.warn("convert: no layer was converted; its report says why", stacklevel=2)
    return ConversionReport(list(layers), skipped)


def revert(model: nn.Module) -> None:
    """Makes the model's HiF8 layers plain again, in place."""
    _check_model("revert", model)
    plain_classes = {converted: plain for plain, converted in converted_classes().items()}
    layers = {}
    for name, module in model.named_modules():
        if type(module) in plain_classes and "forward" not in vars(module):
            layers[name] = module
        elif isinstance(module, tuple(plain_classes)):
            raise ValueError(
                f"revert: layer {name!r} ({type(module).__name__}) has been subclassed or had its "
                "forward replaced, so it would go on computing in HiF8; undo that first"
            )
    for layer in layers.values():
        layer.__class__ = plain_classes[type(layer)]
        del layer.strategy
