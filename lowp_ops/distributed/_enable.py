"""`enable_8bit_all_gather`: which weights can travel as codes, and marking them."""

import warnings
from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from lowp_ops._compat import is_sharded
from lowp_ops._models.arguments import Filter, check_filter, check_model
from lowp_ops._models.registry import strategy_attribute, weights_of
from lowp_ops._models.report import ConversionReport
from lowp_ops._models.switching import is_converted
from lowp_ops._quantized.quantizer import HiFloat8Quantizer
from lowp_ops._training.linear import DEFAULT_STRATEGY
from lowp_ops._training.strategy import HiFloat8LinearStrategy
from lowp_ops.distributed._compat import PARAMETER_TAG
from lowp_ops.distributed._scales import GatherScales, Weight
from lowp_ops.distributed._shard import is_marked, marked, travels_as_codes, unmarked

_OWNER = "enable_8bit_all_gather"


def enable_8bit_all_gather(model: nn.Module, *, filter: Filter | None = None) -> ConversionReport:
    """Has FSDP2 gather weights as HiF8 codes, with the same results from fewer bytes.

    Call it after `convert`, and before `fully_shard` and the optimizer, since it replaces the
    chosen parameters. Calling it again replaces the choice. After an error the model is as it was.
    See docs/distributed.md.

    Args:
        model: A converted model. Only weights that are scaled as in `"tensorwise"` are taken.
        filter: A function `filter(name, module)` that returns whether to take a layer.

    Returns:
        A `ConversionReport`. The layers that it skipped are gathered as floats.

    Raises:
        ValueError: If a layer is sharded already.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32))
        >>> report = lowp_ops.convert(model)
        >>> lowp_ops.distributed.enable_8bit_all_gather(model).converted  # then call fully_shard
        ['0']
    """
    _check_arguments(model, filter)
    users = users_of_parameters(model)
    found = {name: each for name, each in model.named_modules() if weights_of(each)}
    quantizers: dict[Weight, HiFloat8Quantizer] = {}
    report = ConversionReport([], {})
    for name, layer in found.items():
        plan = _plan(layer, users)
        if not isinstance(plan, str) and filter is not None and not filter(name, layer):
            plan = "left out by filter"
        if isinstance(plan, str):
            report.skipped[name] = plan
        else:
            report.converted.append(name)
            quantizers |= plan

    for layer in found.values():
        _switch_off(layer)
    if quantizers:
        scales = GatherScales(model, quantizers)
        for layer, key in quantizers:
            _switch_on(layer, key, scales)
    else:
        warnings.warn(f"{_OWNER}: no layer can use it; the report says why", stacklevel=2)
    return report


def _check_arguments(model: nn.Module, filter: Filter | None) -> None:
    check_model(_OWNER, model)
    check_filter(_OWNER, filter)
    for name, module in model.named_modules():
        if is_sharded(module) and weights_of(module):
            raise ValueError(
                f"{_OWNER}: layer {name!r} is sharded already; call this before fully_shard"
            )


def users_of_parameters(model: nn.Module) -> dict[Tensor, list[tuple[nn.Module, str]]]:
    """The modules that hold each parameter, with its full name in each."""
    users = defaultdict(list)
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            users[parameter].append((module, name))
    return users


def _plan(
    layer: nn.Module, users: dict[Tensor, list[tuple[nn.Module, str]]]
) -> dict[Weight, HiFloat8Quantizer] | str:
    """The quantizer of each of the layer's weights, or why they must travel as floats."""
    if not is_converted(layer):
        return "it is not converted to HiF8"
    plan = {}
    for key, how in weights_of(layer).items():
        if how.is_split or how.matrix_shape is not None:
            return f"its {key} is split or reshaped before it is quantized"
        weight = layer._parameters.get(key)
        if weight is None:
            return f"its {key} is computed, and not a parameter"
        if ties := [name for module, name in users[weight] if module is not layer]:
            return f"its {key} is tied to {ties[0]}"
        strategy: Any = getattr(layer, strategy_attribute(key), DEFAULT_STRATEGY)
        hook = getattr(strategy.quantize_weight, "__func__", None)
        if hook is not HiFloat8LinearStrategy.quantize_weight:
            return "its strategy has a quantize_weight of its own"
        quantizer = strategy.weight_quantizer
        if type(quantizer) is not HiFloat8Quantizer or quantizer.granularity != "tensor":
            return f'its {key} is not scaled as in the "tensorwise" recipe'
        plan[layer, key] = quantizer
    return plan


def _replace(layer: nn.Module, key: str, data: Tensor) -> None:
    old = getattr(layer, key)
    new = nn.Parameter(data, old.requires_grad)
    for attribute in vars(old).keys() - {"floats", "key", PARAMETER_TAG}:  # libraries' own tags
        vars(new).setdefault(attribute, vars(old)[attribute])
    layer.register_parameter(key, new)


def _switch_on(layer: Any, key: str, scales: GatherScales) -> None:
    if not hasattr(layer, "_gather_scales"):
        layer.register_state_dict_post_hook(_store_plain_tensors)
        layer.register_load_state_dict_pre_hook(_mark_assigned_tensors)
    layer._gather_scales = scales
    _replace(layer, key, marked(getattr(layer, key), key))


def _switch_off(layer: Any) -> None:
    for key, weight in list(layer.named_parameters(recurse=False)):
        if is_marked(weight):
            layer._gather_scales.quantizers.pop((layer, key), None)
            _replace(layer, key, unmarked(weight))


def _store_plain_tensors(layer: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key, weight in layer.named_parameters(recurse=False):
        if is_marked(weight) and state[prefix + key] is not weight:  # keep_vars wants the parameter
            state[prefix + key] = unmarked(state[prefix + key])


def _mark_assigned_tensors(
    layer: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """With `assign=True`, the loaded tensors become the parameters."""
    if metadata.get("assign_to_params_buffers"):
        # FSDP2's hook, which puts the shards back in place of gathered weights, runs after this.
        for key, weight in layer.named_parameters(recurse=False):
            if travels_as_codes(weight) and isinstance(state.get(prefix + key), Tensor):
                state[prefix + key] = marked(state[prefix + key], key)
