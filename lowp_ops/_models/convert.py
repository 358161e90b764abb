"""Converting a model's layers to HiF8 in place, and back."""

import copy
import warnings
from collections.abc import Iterable

from torch import nn

from lowp_ops._models import idle, switching
from lowp_ops._models.arguments import Filter, check_model
from lowp_ops._models.recipes import RECIPES, Recipe
from lowp_ops._models.report import ConversionReport
from lowp_ops._models.scaling import DelayedScaling
from lowp_ops._models.selection import (
    select_layers,
    share_in_hif8,
    skip_reason,
    unhandled,
)
from lowp_ops._models.states import Opened
from lowp_ops._ops.checks import Checks
from lowp_ops._quantized.moved import PRECISIONS
from lowp_ops._training.strategy import LinearStrategy, check_keep_weight, check_precision
from lowp_ops.nn._spread import spread_of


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
    kind = switching.kind_of_layer(layer)
    try:
        found = {
            key: _strategy_for(recipe, name, layer, keep_weight) for key in kind.weights(layer)
        }
    except Exception as error:
        return unhandled("recipe", layer, error)
    obstacles = [kind.strategy_obstacle(layer, strategy) for strategy in found.values()]
    if (spread := spread_of(layer)) is not None:
        obstacles += map(spread.obstacle, found.values())
    return next(filter(None, obstacles), None) or found


def _with_precision(strategy: LinearStrategy, precision: str) -> LinearStrategy:
    if precision in ("exact", strategy.precision):
        return strategy
    check_precision("convert", strategy, precision)
    strategy = copy.copy(strategy)
    strategy.precision = precision
    return strategy


def convert(
    model: nn.Module,
    recipe: str | Recipe = "tensorwise",
    *,
    filter: Filter | None = None,
    include: Iterable[str] = (),
    keep_weight: bool | None = None,
    precision: str = "exact",
) -> ConversionReport:
    """Makes a model's linear layers, attention projections and experts train in HiF8, in place.

    Each layer then quantizes its operands on every call. Modules, parameters, ties and hooks stay
    the same objects, and the `state_dict` is unchanged. It works on the meta device, and the result
    can be copied and pickled. After an error the model is as it was. See docs/training.md.

    Args:
        model: Any module. Layers that are converted already get the new recipe.
        recipe: How to scale: `"tensorwise"`, `"rowwise"`, `"direct"` or `"delayed"`, or for other
            formats `"float8"` or `"mxfp8"`. It may also be a function `recipe(name, module)` that
            returns a `LinearStrategy`. See docs/recipes.md.
        filter: A function `filter(name, module)` that returns whether to take a layer. It can only
            narrow the choice.
        include: Shell-style patterns, such as `["lm_head"]`, that name layers to take although they
            are skipped by default. Those are output heads, routers, adapters, convolutions and a
            few more, which docs/layers.md lists.
        keep_weight: `True` saves each weight's codes for backward. `False` saves memory, and
            quantizes the weight again there. `None` leaves it to the strategy, which by default
            keeps the codes, except under FSDP2.
        precision: `"exact"`, or `"fp8"` to multiply on a GPU's FP8 tensor cores.

    Returns:
        A `ConversionReport`. If no layer was converted, there is also a warning.

    Raises:
        ValueError: If a pattern matches no module, or if `precision="fp8"` comes with a named
            recipe other than `"tensorwise"` and `"rowwise"`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Linear(256, 10))
        >>> lowp_ops.convert(model, "rowwise", filter=lambda name, module: name != "1").converted
        ['0']
        >>> model(torch.randn(8, 64)).sum().backward()
    """
    check_model("convert", model)
    check_keep_weight("convert", keep_weight)
    Checks("convert").choice("precision", precision, PRECISIONS)
    held_in = "8 bits" if recipe in ("float8", "mxfp8") else "HiF8"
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
            plan[name] = {key: _with_precision(each, precision) for key, each in strategies.items()}

    taken = {chosen[name]: strategies for name, strategies in plan.items()}
    report = ConversionReport(list(plan), skipped, {}, share_in_hif8(model, taken), held_in)
    if not plan:
        warnings.warn("convert: no layer was converted; its report says why", stacklevel=2)
        return report
    switching.open_parents(model, taken)
    for layer, strategies in taken.items():
        switching.switch_on(layer, strategies)
    idle.watch(model)
    return report


def revert(model: nn.Module) -> None:
    """Undoes `convert`, in place.

    A `HiFloat8GroupedLinear` has no plain form, so it stays as it is, with a warning.

    Args:
        model: A module with converted layers.

    Raises:
        ValueError: If a layer is frozen, has its experts spread across ranks, or has been
            subclassed or given another `forward`. Nothing changes then. For frozen layers, use
            `unfreeze`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32))
        >>> report = lowp_ops.convert(model)
        >>> lowp_ops.revert(model)
        >>> type(model[0]) is torch.nn.Linear
        True
    """
    check_model("revert", model)
    found = {}
    for name, layer in model.named_modules():
        if switching.is_frozen(layer):
            raise ValueError(
                f"revert: layer {name!r} is frozen, and its float weights are gone; load the "
                "original checkpoint into a new model, or call lowp_ops.unfreeze for rounded ones"
            )
        if spread_of(layer) is not None:
            raise ValueError(
                f"revert: layer {name!r} has its experts spread across ranks; load its checkpoint "
                "into a plain model"
            )
        if switching.is_converted(layer) or isinstance(layer, Opened):
            found[name] = layer
        if switching.is_converted(layer) and switching.is_stuck(layer):
            raise ValueError(
                f"revert: layer {name!r} ({type(layer).__name__}) has been subclassed or had its "
                "forward replaced, so it would go on computing in HiF8; undo that first"
            )
    for module in model.modules():
        idle.unwatch(module)
    for layer in reversed(found.values()):  # a parent stays open while a child needs that
        if not switching.is_stuck(layer):
            switching.switch_off(layer)
    if left := [name for name, layer in found.items() if switching.is_converted(layer)]:
        warnings.warn(
            f"revert: {len(left)} grouped layers, such as {left[0]!r}, stay in HiF8, since they "
            "were built or loaded that way and have no plain form to go back to",
            stacklevel=2,
        )
