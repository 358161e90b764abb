"""`unfreeze`: from codes back to float parameters."""

import warnings
from collections.abc import Callable

import torch
from torch import nn

from lowp_ops._compat import is_sharded
from lowp_ops._inference.frozen_layer import FrozenLayer, all_floats_train, thaw
from lowp_ops._models import idle, switching
from lowp_ops._models.arguments import check_model
from lowp_ops._models.states import Opened

LISTENERS: list[Callable[[nn.Module], None]] = []  # each is given a model that has been unfrozen


def _obstacle(layer: FrozenLayer) -> str | None:
    if is_sharded(layer):
        return "FSDP2 manages it; load its checkpoint into a plain model, and unfreeze that"
    if any(each.codes.is_meta for each in layer._frozen_weights().values()):
        return "its codes are offloaded, or on the meta device; load it into memory whole"
    if switching.is_stuck(layer):
        return "it has been subclassed or had its forward replaced, as by accelerate's hooks"
    return None


def _close_parents(model: nn.Module) -> None:
    """Those that were opened for frozen children, and have no converted one."""
    for module in reversed(list(model.modules())):
        is_needed = any(map(switching.is_converted, module.modules()))
        if isinstance(module, Opened) and not is_needed and not switching.is_stuck(module):
            switching.switch_off(module)


@torch.inference_mode(False)  # the parameters may yet be trained
def unfreeze(model: nn.Module) -> None:
    """Makes frozen layers plain again, in place, with the dequantized weights as parameters.

    Inputs are no longer rounded, but what rounding took from the weights does not come back. The
    new parameters require grad if all the model's other float parameters do, so under an adapter
    they stay fixed. Layers that shared a weight share it again, but a head that was frozen stays
    untied from the embedding.

    Args:
        model: A module with frozen layers. If it has none, there is a warning.

    Raises:
        ValueError: If a layer is sharded, offloaded or hooked by accelerate. Nothing changes then.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32))
        >>> report = lowp_ops.freeze(model)
        >>> lowp_ops.unfreeze(model)
        >>> type(model[0]) is torch.nn.Linear
        True
    """
    check_model("unfreeze", model)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, FrozenLayer)}
    for name, layer in layers.items():
        if reason := _obstacle(layer):
            raise ValueError(f"unfreeze: layer {name!r} cannot be unfrozen: {reason}")
    if not layers:
        warnings.warn("unfreeze: the model has no frozen layer", stacklevel=3)
    requires_grad, shared = all_floats_train(model), dict[object, nn.Parameter]()
    for layer in layers.values():  # one at a time, so that each frees its codes
        parameters = {}
        for key, frozen in layer._frozen_weights().items():
            weight = getattr(layer, key)
            if (held := (id(frozen), weight.shape, weight.stride())) not in shared:
                floats = weight.clone(memory_format=torch.contiguous_format)
                shared[held] = nn.Parameter(floats)
            parameters[key] = shared[held]
        thaw(layer, requires_grad, **parameters)
    _close_parents(model)
    if not any(map(switching.is_converted, model.modules())):
        for module in model.modules():
            idle.unwatch(module)
    for listener in LISTENERS:
        listener(model)
