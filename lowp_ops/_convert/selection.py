"""Which layers `convert` takes, and why it leaves the others."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList

from lowp_ops._convert.bypass import is_bypassed
from lowp_ops._convert.layers import (
    is_experts,
    is_layer,
    obstacle,
    runs_in_hif8,
    strategy_attributes,
)
from lowp_ops._models import Filter, check_filter

# What a filter or recipe that was written for dense layers raises on experts.
DENSE_ONLY_ERRORS = (AttributeError, LookupError)


def is_pretrained_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def _output_heads(model: Any) -> Iterable[nn.Module]:
    if (embeddings := model.get_output_embeddings()) is not None:
        yield embeddings
    if isinstance(embeddings, nn.Embedding):  # some name the head's table, and not the head
        layers = (each for each in model.modules() if isinstance(each, nn.Linear))
        yield from (each for each in layers if each.weight.shape == embeddings.weight.shape)
    # Classifiers have no output embeddings. A head is what the model adds to its base, short of
    # another model or stack of layers.
    if model.base_model is not model:
        for child in model.children():
            parts = child.modules()
            if not any(is_pretrained_model(p) or isinstance(p, nn.ModuleList) for p in parts):
                yield child


def _routers(parent: nn.Module) -> Iterable[nn.Module]:
    children = dict(parent.named_children())
    beside_experts = any("experts" in name for name in children)
    for name, child in children.items():
        is_gate = beside_experts and (name.endswith("gate") or name == "gating")
        if is_gate or "router" in name or type(child).__name__.endswith("Router"):
            yield child


def _adapters(parent: nn.Module) -> Iterable[nn.Module]:
    names = getattr(type(parent), "adapter_layer_names", ())  # PEFT's layers list theirs
    for name, child in parent.named_children():
        if name in names or name.startswith("lora_") or name in ("adapter", "adapters"):
            yield child


def _roles(model: nn.Module) -> dict[nn.Module, str]:
    """The modules that are skipped by default, with what they are."""
    roles: dict[nn.Module, str] = {}
    for module in model.modules():
        heads = _output_heads(module) if is_pretrained_model(module) else ()
        found = {"output head": heads, "router": _routers(module), "adapter": _adapters(module)}
        for role, roots in found.items():
            roles.update({member: role for root in roots for member in root.modules()})
    return roles


def _obstacle(model: nn.Module, layer: nn.Module, names: list[str]) -> str | None:
    """Why the layer would not really run in HiF8."""
    weights = strategy_attributes(layer)
    for name in filter(None, names):
        parent_name, _, attribute = name.rpartition(".")
        parent = model.get_submodule(parent_name)
        if is_bypassed(parent, attribute, weights):
            return f"its parent, {type(parent).__name__}, can use the weight without calling it"
    return obstacle(layer)


def _unsupported(name: str, module: nn.Module, role: str | None) -> str | None:
    """Why a module that may multiply by weights of its own is left alone."""
    if isinstance(module, nn.MultiheadAttention):
        return "its input projections are not layers"
    matrices = [
        key
        for key, parameter in module.named_parameters(recurse=False)
        if is_lazy(parameter) or sum(size > 1 for size in parameter.shape) > 1
    ]
    if not matrices or isinstance(module, nn.Embedding | nn.EmbeddingBag | ParametrizationList):
        return None
    if role == "router":
        return "router, whose weight is a parameter and not a layer"
    if "expert" in f"{name} {type(module).__name__}".lower():
        return "its experts are parameters, and it does not use transformers' experts interface"
    return f"{type(module).__name__} is not a linear layer, and keeps {matrices[0]} to itself"


def _filtered(filter: Filter, name: str, layer: nn.Module) -> str | None:
    try:
        return None if filter(name, layer) else "left out by filter"
    except DENSE_ONLY_ERRORS as error:
        if not is_experts(layer):
            raise
        return f"filter does not handle experts: it raised {error!r}"


def skip_reason(layer: nn.Module, reason: str) -> str:
    return f"{reason}; it keeps its earlier HiF8 strategy" if runs_in_hif8(layer) else reason


def matches(pattern: str, names: Iterable[str]) -> bool:
    """A pattern matches a whole name, its last components, or those of a parent."""
    forms = (pattern, f"*.{pattern}", f"{pattern}.*", f"*.{pattern}.*")
    return any(fnmatchcase(name, form) for name in names for form in forms)


def select_layers(
    model: nn.Module, filter: Filter | None, include: Iterable[str], owner: str
) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """The layers to convert and the reasons for the rest. A shared layer goes by its first name."""
    check_filter(owner, filter)
    aliases: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        aliases[module].append(name)
    patterns = (
        list(include)
        if isinstance(include, Iterable) and not isinstance(include, str)
        else [include]
    )
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{owner}: include must hold name patterns, got {pattern!r}")
        if not any(matches(pattern, names) for names in aliases.values()):
            raise ValueError(f"{owner}: the include pattern {pattern!r} matches no module's name")

    roles, verb = _roles(model), "convert" if owner == "convert" else "freeze"
    layers, skipped = {}, {}
    for module, names in aliases.items():
        name = names[0]
        if not is_layer(module):
            if reason := _unsupported(name, module, roles.get(module)):
                skipped[name] = reason
            continue
        reason = _obstacle(model, module, names)
        if not reason and module in roles and not any(matches(p, names) for p in patterns):
            reason = f"{roles[module]} (name it in include to {verb} it)"
        if not reason and filter is not None:
            reason = _filtered(filter, name, module)
        if reason:
            skipped[name] = skip_reason(module, reason)
        else:
            layers[name] = module
    return layers, skipped
