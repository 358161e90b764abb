"""The kinds of layer that can run in HiF8, and how each is switched.

A layer is changed in place, never replaced, which keeps its parameters, hooks, ties and aliases.
"""

import sys
from collections.abc import Mapping

from torch import nn

from lowp_ops._format import FLOAT_DTYPES
from lowp_ops._strategy import LinearStrategy
from lowp_ops.nn import HiFloat8GroupedLinear, HiFloat8Linear
from lowp_ops.nn._frozen import FrozenLayer


def converted_classes() -> dict[type[nn.Module], type[nn.Module]]:
    """Each plain dense layer class, and the class that it becomes."""
    classes: dict[type[nn.Module], type[nn.Module]] = {nn.Linear: HiFloat8Linear}
    if "transformers.pytorch_utils" in sys.modules:  # otherwise no model holds a Conv1D
        from transformers.pytorch_utils import Conv1D

        from lowp_ops.nn._conv1d import HiFloat8Conv1D

        classes[Conv1D] = HiFloat8Conv1D
    return classes


def is_experts(module: nn.Module) -> bool:
    """Whether these are transformers' experts, of the sort whose implementation can be chosen."""
    if "transformers.integrations.moe" not in sys.modules:
        return False
    from lowp_ops.nn import _experts

    return _experts.is_switchable(module)


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, (HiFloat8GroupedLinear, *converted_classes())) or is_experts(module)


def is_grouped(layer: nn.Module) -> bool:
    return isinstance(layer, HiFloat8GroupedLinear) or is_experts(layer)


def runs_in_hif8(module: nn.Module) -> bool:
    """Whether it trains in HiF8, through strategies."""
    if isinstance(module, FrozenLayer):
        return False
    if is_experts(module):
        from lowp_ops.nn import _experts

        return _experts.is_switched_on(module)
    return isinstance(module, (HiFloat8GroupedLinear, *converted_classes().values()))


def obstacle(layer: nn.Module) -> str | None:
    """Why the layer cannot be switched."""
    if isinstance(layer, FrozenLayer):
        return "it is frozen"
    classes = converted_classes()
    known = (HiFloat8GroupedLinear, *classes, *classes.values())
    if type(layer) not in known and not is_experts(layer):
        return f"{type(layer).__name__} is an unknown subclass, whose behaviour would be lost"
    if "forward" in vars(layer):
        return "its forward has been replaced, as by accelerate's hooks"
    for name in strategy_attributes(layer):
        if (dtype := getattr(layer, name).dtype) not in FLOAT_DTYPES:
            return f"its {name} is {dtype}, not float32, bfloat16 or float16"
    return None


def strategy_attributes(layer: nn.Module) -> dict[str, str]:
    """The name of each of the layer's weights, and of the attribute that holds its strategy."""
    if not is_experts(layer):
        return {"weight": "strategy"}
    from lowp_ops.nn import _experts

    return {name: f"{name}_strategy" for name in _experts.projections(layer)}


def _set_strategy(layer: nn.Module, attribute: str, strategy: LinearStrategy | None) -> None:
    """None removes it. torch would not let a plain object replace a strategy that is a module."""
    if hasattr(layer, attribute):
        delattr(layer, attribute)
    if strategy is not None:
        setattr(layer, attribute, strategy)


def switch_on(layer: nn.Module, strategies: Mapping[str, LinearStrategy]) -> None:
    for attribute, strategy in strategies.items():
        _set_strategy(layer, attribute, strategy)
    if is_experts(layer):
        from lowp_ops.nn import _experts

        _experts.switch_on(layer)
    else:
        layer.__class__ = converted_classes().get(type(layer), type(layer))


def drop_strategies(layer: nn.Module) -> None:
    for attribute in strategy_attributes(layer).values():
        _set_strategy(layer, attribute, None)
    if is_experts(layer):
        from lowp_ops.nn import _experts

        _experts.switch_off(layer)


def switch_off(layer: nn.Module) -> None:
    drop_strategies(layer)
    if not is_experts(layer):
        plain_classes = {converted: plain for plain, converted in converted_classes().items()}
        layer.__class__ = plain_classes[type(layer)]
