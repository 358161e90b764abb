"""`enable_expert_parallel`: which layers have experts, and giving each rank its share."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from lowp_ops._compat import forward_pre_hooks_of, is_sharded
from lowp_ops._models.arguments import check_model, qualified
from lowp_ops._models.registry import strategy_attribute, weights_of
from lowp_ops._models.report import ConversionReport
from lowp_ops._models.switching import is_converted, is_frozen
from lowp_ops._training.linear import DEFAULT_STRATEGY
from lowp_ops.distributed._compat import hide_from_ddp, sharded_parameters
from lowp_ops.distributed._enable import users_of_parameters
from lowp_ops.distributed._pooled import pooling_obstacle
from lowp_ops.distributed._shard import is_marked
from lowp_ops.distributed._spread import Spread
from lowp_ops.nn._spread import SPREAD, spread_of

_OWNER = "enable_expert_parallel"


def enable_expert_parallel(model: nn.Module, mesh: DeviceMesh) -> ConversionReport:
    """Leaves each rank with an equal share of the experts of every converted layer.

    Tokens and their gradients then travel to their experts as codes. The experts' parameters become
    DTensors, whose gradients are those of the mean of the ranks' losses. Call it on all ranks,
    after `convert` and before `fully_shard` and the optimizer. See
    docs/distributed.md#expert-parallelism.

    Args:
        model: A converted model, with the same weights on every rank or on the meta device.
        mesh: A 1-D `DeviceMesh`, whose size divides the number of experts.

    Returns:
        A `ConversionReport`. The experts that it skipped stay whole on every rank.

    Raises:
        ValueError: If the model has no converted experts, or some cannot be spread. Nothing changes
            then.

    Example:
        >>> import torch.distributed as dist
        >>> # One rank, so that this runs without torchrun.
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        >>> model = torch.nn.ModuleDict({"experts": lowp_ops.nn.HiFloat8GroupedLinear(4, 64, 32)})
        >>> lowp_ops.distributed.enable_expert_parallel(model, mesh).converted
        ['experts']
        >>> dist.destroy_process_group()
    """
    check_model(_OWNER, model)
    _check_mesh(mesh)
    report, layers = ConversionReport([], {}), {}
    for name, layer in model.named_modules():
        if not _expert_count(layer):
            continue
        if is_converted(layer):
            report.converted.append(name)
            layers[name] = layer
        else:
            report.skipped[name] = "it is frozen" if is_frozen(layer) else "it is not converted"
    if not layers:
        cause = "call lowp_ops.convert first" if report.skipped else "it has no experts at all"
        raise ValueError(f"{_OWNER}: the model has no converted experts; {cause}")

    stacks = {
        qualified(name, key): (layer, key)
        for name, layer in layers.items()
        for key in _stack_names(layer)
    }
    users = users_of_parameters(model)
    for name, layer in layers.items():
        parent = model.get_submodule(name.rpartition(".")[0])
        if reason := _obstacle(layer, parent, mesh.size()) or _tie(layer, users, set(stacks)):
            raise ValueError(f"{_OWNER}: cannot spread layer {name!r}: {reason}")

    shares = {old: _share(old, mesh) for old in {getattr(*stack) for stack in stacks.values()}}
    if mesh.size() == dist.get_world_size():  # otherwise experts have replicas, which need FSDP2
        hide_from_ddp(model, list(stacks))
    for layer, key in stacks.values():
        layer.register_parameter(key, shares[getattr(layer, key)])
    for layer in layers.values():
        setattr(layer, SPREAD, Spread(mesh))
    model.register_forward_pre_hook(warn_of_unaveraged_parameters)
    return report


def _check_mesh(mesh: DeviceMesh) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"{_OWNER}: mesh must be a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(
            f"{_OWNER}: mesh must be 1-D, got shape {list(mesh.shape)}; pass one of its axes, as "
            'in mesh["ep"]'
        )
    if mesh.get_coordinate() is None:
        raise ValueError(f"{_OWNER}: rank {dist.get_rank()} is not in the mesh")
    if (ranks := mesh.mesh.tolist()) != sorted(ranks):  # its process group would sort them
        raise ValueError(f"{_OWNER}: the mesh's ranks must be in rising order, got {ranks}")


def _expert_count(layer: nn.Module) -> int:
    """0 for any other module."""
    for key, how in weights_of(layer).items():
        shape = how.matrix_shape or getattr(getattr(layer, key, None), "shape", ())
        if len(shape) == 3:
            return shape[0]
    return 0


def _stack_names(layer: nn.Module) -> list[str]:
    """The weights, and the biases that have a row for each expert."""
    weights = list(weights_of(layer))
    biases = {"bias" if key == "weight" else f"{key}_bias" for key in weights}
    return weights + [
        key
        for key, bias in layer.named_parameters(recurse=False)
        if key in biases and bias.shape[:-1] == (_expert_count(layer),)
    ]


def _obstacle(layer: nn.Module, parent: nn.Module, ranks: int) -> str | None:
    if spread_of(layer) is not None:
        return "it is spread already"
    if is_sharded(layer):
        return "it is sharded already; call this before fully_shard"
    if hasattr(parent, "parameter_name"):  # PEFT's target_parameters
        return "an adapter adds to its whole weights on each call"
    if (count := _expert_count(layer)) % ranks:
        return f"its {count} experts cannot be shared evenly by {ranks} ranks"
    for key in weights_of(layer):
        weight = layer._parameters.get(key)
        if weight is None:
            return f"its {key} is computed, and not a parameter"
        if isinstance(weight, DTensor):
            return f"its {key} is a DTensor already"
        if is_marked(weight):
            return "call this before enable_8bit_all_gather"
        if reason := pooling_obstacle(getattr(layer, strategy_attribute(key), DEFAULT_STRATEGY)):
            return reason
    return None


def _tie(
    layer: nn.Module, users: dict[Tensor, list[tuple[nn.Module, str]]], stacks: set[str]
) -> str | None:
    for key in _stack_names(layer):
        for _, name in users[getattr(layer, key)]:
            if name not in stacks:
                return f"its {key} is tied to {name}, which stays whole"
    return None


@torch.inference_mode(False)
def _share(whole: nn.Parameter, mesh: DeviceMesh) -> nn.Parameter:
    """A copy, so that the other experts' memory is freed."""
    part = whole.detach().chunk(mesh.size())[mesh.get_local_rank()]
    local = part.clone(memory_format=torch.contiguous_format)
    share = nn.Parameter(DTensor.from_local(local, mesh, [Shard(0)]), whole.requires_grad)
    vars(share).update(vars(whole))  # libraries' own tags
    return share


@torch.compiler.disable  # type: ignore[untyped-decorator]
def warn_of_unaveraged_parameters(model: nn.Module, _: Any) -> None:
    """Pickles name this hook, which runs once.

    Sharding a whole model over the other axis, as beside tensor parallelism, raises no error.
    """
    hooks = forward_pre_hooks_of(model)
    for key in [key for key, hook in hooks.items() if hook is warn_of_unaveraged_parameters]:
        del hooks[key]
    spreads = filter(None, map(spread_of, model.modules()))
    peers = {rank for spread in spreads for rank in spread.mesh.mesh.tolist()}
    for name, module in model.named_modules():
        for each in sharded_parameters(module) if isinstance(module, FSDPModule) else ():
            if each.requires_grad and not peers.issubset(each.device_mesh.mesh.flatten().tolist()):
                warnings.warn(
                    f"{_OWNER}: fully_shard averages some gradients of {name or 'the model'} over "
                    "a mesh that leaves out the experts' axis, so ranks with different batches "
                    "will drift apart; give all but the experts' own weights a mesh of all ranks",
                    stacklevel=1,
                )
                return
