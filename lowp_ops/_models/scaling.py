"""The "delayed" recipe, and the state that it keeps in a model."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from lowp_ops._models.arguments import check_model, unwrapped_name
from lowp_ops._models.older_states import tolerated
from lowp_ops._models.registry import weights_of
from lowp_ops._quantized.pooling import max_over_ranks
from lowp_ops._training.delayed import DelayedQuantizer, DelayedStrategy
from lowp_ops._training.strategy import LinearStrategy

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_STATE = ("amax", "history", "scale")


@dataclasses.dataclass(frozen=True)
class DelayedScaling:
    """The `"delayed"` recipe with options: it takes its scales from earlier steps.

    Pass it to `convert`, and call `update_scales` after each optimizer step. The arguments are also
    read-only attributes. See docs/recipes.md#delayed-scaling.

    Args:
        warmup: For this many steps, scales come from the tensor at hand, as in `"tensorwise"`.
        interval: The scales are set after the warm-up, and then once in this many steps.
        history: A scale is set from the largest magnitude of this many latest steps.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32))
        >>> lowp_ops.convert(model, lowp_ops.DelayedScaling(warmup=2, interval=4)).converted
        ['0']
    """

    warmup: int = 5
    interval: int = 10
    history: int = 128

    def __post_init__(self) -> None:
        for name, least in (("warmup", 0), ("interval", 1), ("history", 1)):
            value = getattr(self, name)
            if not isinstance(value, int) or isinstance(value, bool):
                raise TypeError(f"DelayedScaling: {name} must be an integer, got {value!r}")
            if value < least:
                raise ValueError(f"DelayedScaling: {name} must be {least} or more, got {value}")

    def __call__(self, name: str, module: nn.Module) -> LinearStrategy:
        """A strategy with fresh state, for one weight of `module`."""
        matrices = [how.matrices(getattr(module, key)) for key, how in weights_of(module).items()]
        weight = max(matrices or module.parameters(), key=Tensor.dim)
        with torch.inference_mode(False):  # training updates this state in place
            return DelayedStrategy(self, weight.shape[:-2], weight.device).train(module.training)


def _quantizers(owner: str, model: nn.Module) -> dict[str, DelayedQuantizer]:
    check_model(owner, model)
    found = {
        unwrapped_name(name): module
        for name, module in model.named_modules()
        if isinstance(module, DelayedQuantizer)
    }
    for quantizer in found.values():
        quantizer.follow_buffers()
    return found


def check_group(owner: str, group: object) -> None:
    if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"{owner}: group must be a ProcessGroup or None, got {group!r}")


def update_scales(model: nn.Module, *, group: "ProcessGroup | None" = None) -> None:
    """Ends a step of delayed scaling. Call it after each optimizer step.

    It records the step's largest magnitudes, and sets new scales when they are due. Under any other
    recipe it does nothing.

    Args:
        model: A converted model.
        group: A process group, all of whose ranks make this call. They pool their magnitudes in one
            collective, and so keep the same scales. Without it, each process keeps its own.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32))
        >>> report = lowp_ops.convert(model, "delayed")
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> model(torch.randn(8, 64)).sum().backward()
        >>> optimizer.step()
        >>> lowp_ops.update_scales(model)
    """
    quantizers = _quantizers("update_scales", model).values()
    check_group("update_scales", group)
    if group is not None and quantizers:
        amaxes = [quantizer.amax for quantizer in quantizers]
        for amax, pooled in zip(amaxes, max_over_ranks(amaxes, group), strict=True):
            amax.copy_(pooled)
    for quantizer in quantizers:
        quantizer.update()


def scaling_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Copies the state of delayed scaling, which a model's `state_dict` leaves out.

    Args:
        model: A converted model.

    Returns:
        A dict of plain tensors, which safetensors and `torch.load(weights_only=True)` accept. Each
        operand of each layer has an `amax`, a `history`, a `scale` and a count of `steps`. Under
        any other recipe the dict is empty.

    Example:
        >>> layer = torch.nn.Linear(64, 32)
        >>> report = lowp_ops.convert(layer, "delayed")
        >>> lowp_ops.scaling_state_dict(layer)["strategy.input_quantizer.steps"]
        tensor(0)
    """
    state: dict[str, Tensor] = {}
    for name, quantizer in _quantizers("scaling_state_dict", model).items():
        state |= {f"{name}.{key}": getattr(quantizer, key).clone() for key in _STATE}
        state[f"{name}.scale"].clamp_min_(0)  # the format has 0 for no scale
        state[f"{name}.steps"] = torch.tensor(quantizer.steps, device="cpu")
    return state


def _check_state(state: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    owner = "load_scaling_state_dict"
    for keys, problem in (
        ([key for key in expected if key not in state], "state lacks {} of the model's entries"),
        ([key for key in state if key not in expected], "the model lacks {} of state's entries"),
    ):
        if keys:
            raise ValueError(
                f"{owner}: {problem.format(len(keys))}, such as {keys[0]!r}; convert the same "
                "layers with the delayed recipe first"
            )
    for key, value in state.items():
        dtype, shape = expected[key].dtype, expected[key].shape
        if not isinstance(value, Tensor) or value.dtype != dtype:
            got = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"{owner}: {key!r} must be a {dtype} tensor, got {got}")
        if value.shape != shape:
            raise ValueError(
                f"{owner}: {key!r} must have shape {list(shape)}, got {list(value.shape)}; the "
                "history's length or the number of experts differs"
            )
        if value.is_meta or not (value.isfinite() & (value >= 0)).all():
            raise ValueError(f"{owner}: {key!r} must hold finite values of 0 or more")


def _layer_of(key: object, depth: int) -> str:
    """A layer holds strategies, which hold quantizers, which hold the state."""
    return ".".join(str(key).split(".")[:-depth])


def load_scaling_state_dict(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Restores the state of delayed scaling, so that a run continues bit for bit.

    Args:
        model: A model whose layers have been converted as they were when the state was saved.
        state: What `scaling_state_dict` returned.

    Raises:
        ValueError: If an entry is missing, left over, misshapen, negative or not finite. Nothing
            changes then.

    Example:
        >>> layer = torch.nn.Linear(64, 32)
        >>> report = lowp_ops.convert(layer, "delayed")
        >>> torch.save(lowp_ops.scaling_state_dict(layer), "scales.pt")
        >>> lowp_ops.load_scaling_state_dict(layer, torch.load("scales.pt"))
    """
    owner = "load_scaling_state_dict"
    quantizers, expected = _quantizers(owner, model), scaling_state_dict(model)
    if not isinstance(state, Mapping):
        raise TypeError(f"{owner}: state must be a dict of tensors, got {type(state).__name__}")
    absent = {_layer_of(name, 2) for name in quantizers} - {_layer_of(key, 3) for key in state}
    fresh = absent if tolerated(model, absent, has_hif8=bool(state)) else set()
    _check_state(state, {k: v for k, v in expected.items() if _layer_of(k, 3) not in fresh})
    if fresh:
        warnings.warn(
            f"{owner}: the state has nothing for {len(fresh)} layers, such as {min(fresh)!r}, "
            "which were not converted when it was saved; their scaling starts anew",
            stacklevel=2,
        )
    for name, quantizer in quantizers.items():
        if _layer_of(name, 2) in fresh:
            quantizer.reset()
            continue
        if quantizer.scale.is_meta:
            quantizer.move_to(state[f"{name}.scale"].device)
        for key in _STATE:
            getattr(quantizer, key).copy_(state[f"{name}.{key}"].detach())
        quantizer.steps = int(state[f"{name}.steps"])
        quantizer.mark_unset()
