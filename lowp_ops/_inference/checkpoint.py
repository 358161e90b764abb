"""A frozen model as one safetensors file. docs/inference.md specifies the format."""

import json
import os
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowp_ops._inference import description, freezing
from lowp_ops._inference.description import Plan
from lowp_ops._inference.frozen_layer import (
    CHILD_PREFIX,
    FrozenLayer,
    all_floats_train,
    install,
    marker,
    thaw,
)
from lowp_ops._inference.frozen_weight import FrozenWeight, move_back
from lowp_ops._inference.writing import write
from lowp_ops._models.arguments import check_model, qualified, unwrapped_name
from lowp_ops._training.delayed import DelayedQuantizer


class _Slot(NamedTuple):
    """Where a parameter or buffer lives."""

    module: nn.Module
    name: str

    @property
    def tensor(self) -> Tensor:
        held: Any = self.module._buffers if self.name in self.module._buffers else None
        return (held or self.module._parameters)[self.name]  # type: ignore[return-value]

    @property
    def is_derived(self) -> bool:
        """Left out of `state_dict`, as the model computes it. One built on meta has not."""
        return self.name in self.module._non_persistent_buffers_set


def _slots(model: nn.Module, prefix: str = "") -> dict[str, _Slot]:
    return {
        unwrapped_name(qualified(path, name)): _Slot(module, name)
        for path, module in model.named_modules(prefix=prefix, remove_duplicate=False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None
    }


def _unwrapped(owner: str, model: nn.Module) -> nn.Module:
    check_model(owner, model)
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise ValueError(f"{owner}: the file cannot hold the extra state of module {name!r}")
    return model


def _is_storable(tensor: Tensor) -> bool:
    is_strided = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_strided and tensor.dtype not in (torch.complex32, torch.complex128)


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a frozen model to one safetensors file, for `load`.

    The file holds all parameters and buffers, and how each layer is frozen. docs/inference.md#files
    specifies it.

    Args:
        model: A model with at least one frozen layer.
        path: The file, in a folder that exists. An earlier file is replaced only once the new one
            is whole on disk.

    Raises:
        ValueError: If the model has no frozen layer, is sharded or on the meta device, or has what
            the file cannot hold: a module's extra state, or a persistent tensor that is sparse or
            complex128.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32))
        >>> report = lowp_ops.freeze(model)
        >>> lowp_ops.save(model, "model.safetensors")
    """
    model, target = _unwrapped("save", model), Path(path).resolve()
    if not (plan := description.plan_of(model)):
        raise ValueError("save: the model has no frozen layer; call lowp_ops.freeze first")
    if target.is_dir():
        raise IsADirectoryError(f"save: {path} is a folder; name a file, such as model.safetensors")
    if target.exists() and not target.is_file():
        raise ValueError(f"save: {path} is a pipe or a device, which a new file would replace")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"save: the folder of {path} does not exist")

    tensors, aliases, storages = {}, {}, set()
    moved: dict[FrozenWeight, str] = {}
    first_names: dict[Tensor, str] = {}
    for name, slot in _slots(model).items():
        tensor = slot.tensor
        if not _is_storable(tensor):
            if slot.is_derived:
                continue
            raise ValueError(
                f"save: safetensors cannot hold {name}, a {tensor.layout} {tensor.dtype} tensor"
            )
        if hasattr(tensor, "device_mesh"):
            raise ValueError(f"save: {name} is sharded; save the model before it is")
        if tensor.is_meta:
            raise ValueError(f"save: {name} is on the meta device, and has no values")
        if tensor in first_names:
            aliases[name] = first_names[tensor]
            continue
        first_names[tensor] = name
        if isinstance(slot.module, FrozenWeight) and slot.module.is_moved:
            moved.setdefault(slot.module, name.rpartition(".")[0])
        storage = tensor.device, tensor.untyped_storage().data_ptr()
        tensor = Tensor.detach(tensor).resolve_conj().resolve_neg().contiguous()
        tensors[name] = tensor.clone() if storage in storages else tensor  # views may not overlap
        storages.add(storage)
    for frozen, name in moved.items():
        codes, scale = move_back(frozen.codes, frozen.scale)
        tensors |= {f"{name}.codes": codes.cpu(), f"{name}.scale": scale}
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, FrozenLayer):
            for weight, frozen in layer._frozen_weights().items():
                tensors[unwrapped_name(qualified(name, weight))] = marker(frozen.qtype.tag)

    metadata = {
        "format": description.FORMAT,
        "version": str(description.version_of(plan)),
        "frozen": json.dumps(description.as_entries(plan)),
        "aliases": json.dumps(aliases),
        "derived": json.dumps([name for name, slot in _slots(model).items() if slot.is_derived]),
    }
    write(target, tensors, metadata)


class _Header(NamedTuple):
    plan: Plan
    sources: dict[str, str]  # each tensor's name -> the key that holds its values
    derived: set[str]


def _read_header(file: Any) -> _Header:
    metadata = file.metadata() or {}
    if metadata.get("format") != description.FORMAT:
        raise ValueError(
            "lowp_ops.save did not write it. Load a float checkpoint as usual and freeze the "
            "model, and what save_pretrained wrote with from_pretrained"
        )
    description.check_version(metadata.get("version"))
    sources = {key: key for key in file.keys()}  # noqa: SIM118 (it is no dict)
    try:
        entries, aliases, derived = (
            json.loads(metadata[k]) for k in ("frozen", "aliases", "derived")
        )
        sources |= {alias: sources[key] for alias, key in aliases.items()}
        sources = {unwrapped_name(name): key for name, key in sources.items()}
        derived = set(map(unwrapped_name, derived))
    except (KeyError, ValueError, AttributeError, TypeError, RecursionError) as error:
        raise ValueError(f"its metadata is damaged ({error!r})") from error
    return _Header(description.from_entries(entries), sources, derived)


def _slots_when_frozen(
    model: nn.Module, weights: Mapping[str, Mapping[str, FrozenWeight]]
) -> tuple[dict[str, _Slot], set[str]]:
    """The slots that the model will have, and the names that markers will take."""
    # The state of delayed scaling goes with its layer's strategy, or is made anew on first use.
    slots = {k: v for k, v in _slots(model).items() if not isinstance(v.module, DelayedQuantizer)}
    markers = set()
    by_layer = {model.get_submodule(name): entries for name, entries in weights.items()}
    for path, layer in model.named_modules(remove_duplicate=False):
        path = unwrapped_name(path)
        for name, frozen in by_layer.get(layer, {}).items():
            child = qualified(path, CHILD_PREFIX + name)
            for old in (qualified(path, name), f"{child}.input_scale", f"{child}.smoothing"):
                slots.pop(old, None)
            slots |= _slots(frozen, child)
            markers.add(qualified(path, name))
    return slots, markers


def _make_room_for_floats(
    model: nn.Module, frozen: Container[str], slots: dict[str, _Slot]
) -> dict[FrozenLayer, nn.Module]:
    """For each frozen layer that the file has in floats, a module to hold those until it thaws."""
    holders = {}
    for path, layer in model.named_modules():
        if isinstance(layer, FrozenLayer) and path not in frozen:
            holders[layer], path = nn.Module(), unwrapped_name(path)
            for name, weight in layer._frozen_weights().items():
                for key in _slots(weight, qualified(path, CHILD_PREFIX + name)):
                    del slots[key]
                empty = torch.empty(
                    getattr(layer, name).shape, dtype=weight.float_type, device="meta"
                )
                holders[layer].register_parameter(name, nn.Parameter(empty))
            slots |= _slots(holders[layer], path)
    return holders


def _some(names: set[str]) -> str:
    return f"{min(names)!r}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _read_tensors(
    file: Any, header: _Header, slots: Mapping[str, _Slot], markers: set[str]
) -> dict[str, Tensor]:
    """By key. Each fits the slots that it is for."""
    wanted = {name for name, slot in slots.items() if not slot.is_derived or slot.tensor.is_meta}
    if missing := wanted - header.sources.keys():
        raise ValueError(f"it does not match the model: it lacks {_some(missing)}")
    if extra := header.sources.keys() - slots.keys() - markers - header.derived:
        raise ValueError(f"it does not match the model, which has no {_some(extra)}")
    tensors: dict[str, Tensor] = {}
    keys: dict[Tensor, str] = {}
    for name in sorted(wanted):
        slot, key = slots[name], header.sources[name]
        if key not in tensors:
            tensors[key] = file.get_tensor(key).clone()  # or it would stay mapped to the file
        found, expected = tensors[key], slot.tensor
        castable = found.is_floating_point() and expected.is_floating_point()
        if isinstance(slot.module, FrozenWeight):
            castable = False
        if found.shape != expected.shape or not (castable or found.dtype == expected.dtype):
            raise ValueError(
                f"it does not match the model: {name!r} is {found.dtype} {list(found.shape)}, "
                f"where the model takes {expected.dtype} {list(expected.shape)}"
            )
        if keys.setdefault(expected, key) != key and not tensors[keys[expected]].equal(found):
            raise ValueError(
                f"it does not match the model, which ties {name!r} to {keys[expected]!r}: "
                "the file has different values for them"
            )
    return {name: tensors[header.sources[name]] for name in wanted}


@torch.inference_mode(False)  # adapters may yet be trained over these tensors
def load(
    model: nn.Module, path: str | os.PathLike[str], *, device: torch.device | str = "cpu"
) -> None:
    """Freezes a model as a file from `save` says, and gives it the file's values, in place.

    The model keeps its float types, its ties and its devices. Build it on the meta device, and its
    float weights never take any memory.

    Args:
        model: A model with the same architecture as the one that was saved, frozen or not.
        path: The file.
        device: Where to make the tensors that are on the meta device.

    Raises:
        ValueError: If the file is truncated, was not written by `save`, does not fit the model, or
            has a newer format. Nothing changes then.

    Example:
        >>> saved = torch.nn.Linear(64, 32)
        >>> report = lowp_ops.freeze(saved)
        >>> lowp_ops.save(saved, "model.safetensors")
        >>> loaded = torch.nn.Linear(64, 32, device="meta")
        >>> lowp_ops.load(loaded, "model.safetensors")
        >>> x = torch.randn(8, 64)
        >>> torch.equal(loaded(x), saved(x))
        True
    """
    from safetensors import SafetensorError, safe_open

    model = _unwrapped("load", model)
    if not Path(path).is_file():
        problem = IsADirectoryError if Path(path).is_dir() else FileNotFoundError
        raise problem(f"load: {path} is not a file")
    try:
        with safe_open(path, "pt") as file:
            header = _read_header(file)
            plan = freezing.fitted(model, header.plan)
            weights = freezing.empty_weights(model, plan)
            slots, markers = _slots_when_frozen(model, weights)
            thawed = _make_room_for_floats(model, weights.keys(), slots)
            values = _read_tensors(file, header, slots, markers)
    except SafetensorError as error:
        raise ValueError(
            f"load: cannot use {path}: it is truncated, or not a safetensors file ({error})"
        ) from error
    except ValueError as error:
        raise ValueError(f"load: cannot use {path}: {error}") from error

    homes: dict[nn.Module, torch.device] = {
        frozen: getattr(model.get_submodule(name), weight).device
        for name, entries in weights.items()
        for weight, frozen in entries.items()
    }
    for layer, holder in thawed.items():
        homes[holder] = getattr(layer, layer._weight_names[0]).device
    made: dict[object, Tensor] = {}  # one for each of the file's tensors keeps ties
    for name, value in values.items():
        slot, key = slots[name], header.sources[name]
        if slot.tensor.is_meta and slot.tensor not in made:
            home = homes.get(slot.module, slot.tensor.device)
            dtype = value.dtype if slot.is_derived else slot.tensor.dtype
            value = value.to(device if home.type == "meta" else home, dtype)
            if isinstance(slot.tensor, nn.Parameter):
                value = nn.Parameter(value, slot.tensor.requires_grad)
            made[slot.tensor] = made.setdefault((key, type(value), value.device, dtype), value)

    def commit() -> None:
        for name, value in values.items():
            slot = slots[name]
            if slot.tensor in made:
                setattr(slot.module, slot.name, made[slot.tensor])
            elif slot.tensor is not value:
                slot.tensor.detach().copy_(value)
        for layer, holder in thawed.items():
            if isinstance(layer, FrozenLayer):
                thaw(layer, all_floats_train(model), **dict(holder.named_parameters()))
        freezing.open_parents(model, plan)
        for name, entries in weights.items():
            install(model.get_submodule(name), entries)
        freezing.finish(model)

    try:
        commit()
    except KeyboardInterrupt:  # the old values are partly gone, so the only way is forward
        commit()
        raise
    finally:
        freezing.settle(model)
