"""Which layers `convert` and `freeze` take, and why they leave the others."""

from collections import defaultdict
from collections.abc import Container, Iterable
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList

from lowp_ops._models import switching
from lowp_ops._models.arguments import Filter, check_filter
from lowp_ops._models.guesses import doubts_in, roles_in
from lowp_ops._models.registry import weights_of
from lowp_ops.nn._spread import spread_of


def _matrices(module: nn.Module) -> dict[str, Tensor]:
    """The parameters that a module which is not a layer may multiply by."""
    is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    if is_table or hasattr(module, "holds_codes_of_a_layer"):
        return {}
    return {
        key: parameter
        for key, parameter in module.named_parameters(recurse=False)
        if is_lazy(parameter) or sum(size > 1 for size in parameter.shape) > 1
    }


def _unsupported(module: nn.Module, role: str | None) -> str | None:
    if not (matrices := list(_matrices(module))) or isinstance(module, ParametrizationList):
        return None
    if role == "router":
        return "router, whose weight is a parameter and not a layer"
    return (
        f"{type(module).__name__} is no known kind of layer, and keeps {matrices[0]} to itself "
        "(see lowp_ops.register_layer)"
    )


def share_in_hif8(model: nn.Module, taken: Container[nn.Module]) -> float:
    """Of the weights that are multiplied by, once `taken` is switched. Roles are left aside."""
    roles, weights = roles_in(model), {}
    for module in model.modules():
        if module in roles:
            continue
        is_in_hif8 = (
            module in taken or switching.is_frozen(module) or switching.is_converted(module)
        )
        own = {key: getattr(module, key, None) for key in weights_of(module)}
        for key, weight in (own if is_in_hif8 else _matrices(module)).items():
            if weight is not None and not is_lazy(weight) and "embed" not in key:
                weights[id(weight)] = weight, is_in_hif8
    total = sum(weight.numel() for weight, _ in weights.values())
    return sum(weight.numel() for weight, counts in weights.values() if counts) / max(total, 1)


def unhandled(option: str, layer: nn.Module, error: Exception) -> str:
    """The reason for a layer that an option written for other kinds fails on."""
    kind = switching.kind_of_layer(layer)
    lacks_something = kind.noun is not None and isinstance(error, AttributeError | LookupError)
    if kind.is_in_version_1 and not lacks_something:
        raise error
    return f"{option} does not handle {kind.noun}: it raised {error!r}"


def _filtered(filter: Filter, name: str, layer: nn.Module) -> str | None:
    try:
        return None if filter(name, layer) else "left out by filter"
    except Exception as error:
        return unhandled("filter", layer, error)


def skip_reason(layer: nn.Module, reason: str) -> str:
    return reason + "; it keeps its earlier HiF8 strategy" * switching.is_converted(layer)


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

    verb = "convert" if owner == "convert" else "freeze"
    roles, doubts = roles_in(model), doubts_in(model, verb == "freeze")
    for parent in switching.parents_to_open(model, aliases):
        if reason := switching.class_obstacle(parent):
            doubt = f"its parent may use the weight without calling it, and {reason}"
            doubts |= dict.fromkeys(parent.children(), doubt)
    layers, skipped = {}, {}
    for module, names in aliases.items():
        name = names[0]
        if not weights_of(module):
            if reason := _unsupported(module, roles.get(module)):
                skipped[name] = reason
            continue
        reason = switching.obstacle(module)
        if verb == "freeze" and spread_of(module) is not None:
            reason = "its experts are spread across ranks; load its checkpoint into a plain model"
        if not reason and not any(matches(pattern, names) for pattern in patterns):
            guess = roles.get(module) or doubts.get(module)
            guess = guess or switching.kind_of_layer(module).doubt(module)
            reason = guess and f"{guess} (name it in include to {verb} it)"
        if not reason and filter is not None:
            reason = _filtered(filter, name, module)
        if reason:
            skipped[name] = skip_reason(module, reason)
        else:
            layers[name] = module
    return layers, skipped
