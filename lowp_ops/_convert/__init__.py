"""Converting a model's layers to HiF8 in place, and back."""

import copy
import warnings
from collections.abc import Iterable

from torch import nn

from lowp_ops._convert import layers
from lowp_ops._convert.recipes import RECIPES, Recipe
from lowp_ops._convert.report import ConversionReport
from lowp_ops._convert.selection import DENSE_ONLY_ERRORS, select_layers, skip_reason
from lowp_ops._delayed import DelayedScaling
from lowp_ops._hooks import groups_obstacle
from lowp_ops._models import Filter, check_model
from lowp_ops._ops.checks import Checks
from lowp_ops._strategy import LinearStrategy, check_keep_weight
from lowp_ops.nn import HiFloat8GroupedLinear
from lowp_ops.nn._frozen import FrozenLayer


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


def _strategies_for(
    recipe: Recipe, name: str, layer: nn.Module, keep_weight: bool | None
) -> dict[str, LinearStrategy] | str:
    """A strategy for each of the layer's weights, or why the recipe cannot serve it."""
    attributes = layers.strategy_attributes(layer).values()
    try:
        strategies = {each: _strategy_for(recipe, name, layer, keep_weight) for each in attributes}
    except DENSE_ONLY_ERRORS as error:
        if not layers.is_experts(layer):
            raise
        return f"recipe does not handle experts: it raised {error!r}"
    obstacles = map(groups_obstacle, strategies.values()) if layers.is_grouped(layer) else ()
    return next(filter(None, obstacles), None) or strategies


def convert(
    model: nn.Module,
    recipe: str | Recipe = "tensorwise",
    *,
    filter: Filter | None = None,
    include: Iterable[str] = (),
    keep_weight: bool | None = None,
) -> ConversionReport:
    """Makes `nn.Linear`, and transformers' `Conv1D` and experts, compute in HiF8, in place.

    `recipe` is "tensorwise", "rowwise", "direct", "delayed" or `recipe(name, module) -> strategy`.
    Output heads, routers and adapters are skipped unless a name pattern in `include` brings them
    back, and `filter(name, module) -> bool` narrows the choice. The report gives the reason for
    each layer left out. On an error the model is left as it was.
    """
    check_model("convert", model)
    check_keep_weight("convert", keep_weight)
    if isinstance(recipe, str):
        Checks("convert").choice("recipe", recipe, RECIPES)
        recipe = RECIPES[recipe]
    elif not callable(recipe) or recipe is DelayedScaling:  # type: ignore[comparison-overlap]
        raise TypeError(
            f"convert: recipe must be a name or a function (name, module) -> strategy, "
            f"got {recipe!r}"
        )
    chosen, skipped = select_layers(model, filter, include, "convert")
    plan = {}
    for name, layer in chosen.items():
        strategies = _strategies_for(recipe, name, layer, keep_weight)
        if isinstance(strategies, str):
            skipped[name] = skip_reason(layer, strategies)
        else:
            plan[name] = strategies

    for name, strategies in plan.items():
        layers.switch_on(chosen[name], strategies)
    if not plan:
        warnings.warn("convert: no layer was converted; its report says why", stacklevel=2)
    return ConversionReport(list(plan), skipped)


def revert(model: nn.Module) -> None:
    """Makes the model's HiF8 layers plain again, in place, and warns of any with no plain form."""
    check_model("revert", model)
    for name, layer in model.named_modules():
        if isinstance(layer, FrozenLayer):
            raise ValueError(
                f"revert: layer {name!r} is frozen, and its float weights are gone; load the "
                "original checkpoint into a new model"
            )
    dense_classes = tuple(layers.converted_classes().values())
    found = {name: each for name, each in model.named_modules() if layers.runs_in_hif8(each)}
    for name, layer in found.items():
        is_changed = type(layer) not in dense_classes or "forward" in vars(layer)
        if isinstance(layer, dense_classes) and is_changed:
            raise ValueError(
                f"revert: layer {name!r} ({type(layer).__name__}) has been subclassed or had its "
                "forward replaced, so it would go on computing in HiF8; undo that first"
            )
    for layer in found.values():
        if not isinstance(layer, HiFloat8GroupedLinear):
            layers.switch_off(layer)
    if left := [name for name, layer in found.items() if layers.runs_in_hif8(layer)]:
        warnings.warn(
            f"revert: {len(left)} grouped layers, such as {left[0]!r}, stay in HiF8, since they "
            "were built or loaded that way and have no plain form to go back to",
            stacklevel=2,
        )
