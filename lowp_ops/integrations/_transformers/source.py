"""Reading a checkpoint a piece at a time, under the names and in the shapes that its model has."""

import copy
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from lowp_ops.integrations._export.shards import INDEX, SINGLE

_SCALE = "_scale_inv"  # follows the name of an FP8 weight, which it multiplies
_FLOATS = ("F64", "F32", "F16", "BF16")
_SLAB = 1 << 19  # elements


class _Entry(NamedTuple):
    file: Path
    shape: list[int]
    type: str


class Unit(NamedTuple):
    """The stored tensors that make one of the model's, or several if its converter splits them."""

    name: str
    keys: dict[str, list[str]]  # by the converter's patterns
    converter: Any


def shard_names(folder: Path) -> list[str]:
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    try:
        names = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
        if strange := [each for each in names if Path(each).name != each]:
            raise ValueError(f"{strange[0]} lies in another folder")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"its {INDEX} is damaged ({type(error).__name__}: {error})") from error
    return names


def _entries_of(file: Path) -> dict[str, _Entry]:
    if not file.is_file():
        hint = ". Load it with transformers, and call save_pretrained" * (file.name == SINGLE)
        raise ValueError(f"it has no {file.name}{hint}")
    try:
        # safetensors reports a file that it may not read as missing, and `open` gives the cause.
        with file.open("rb"), safe_open(file, "pt") as opened:
            slices = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
            return {
                k: _Entry(file, each.get_shape(), each.get_dtype()) for k, each in slices.items()
            }
    except SafetensorError as error:
        raise ValueError(f"its {file.name} is truncated or damaged ({error})") from error


class Source:
    """Checks, without reading any values, that the files hold all that the model needs.

    `block` is the [rows, columns] that share a scale in an FP8 checkpoint.
    """

    def __init__(self, folder: Path, model: Any, block: list[int] | None) -> None:
        self._model, self._block, self._state = model, block, model.state_dict()
        files = [folder / name for name in shard_names(folder)]
        self._entries = {key: each for file in files for key, each in _entries_of(file).items()}
        self.sizes = [file.stat().st_size for file in files]
        self.unused: list[str] = []
        self.units = self._find_units()
        self.names = {unit.name: self._check(unit) for unit in self.units}  # of what each makes
        found = {name for names in self.names.values() for name in names}
        ties = model.all_tied_weights_keys.items()
        self.ties = {
            a: b for pair in ties for a, b in (pair, pair[::-1]) if a not in found and b in found
        }
        if missing := sorted(self._state.keys() - found - self.ties.keys()):
            raise ValueError(f"it lacks {len(missing)} of its weights, such as {missing[0]}")

    def _find_units(self) -> list[Unit]:
        rules, prefix = get_model_conversion_mapping(self._model), self._model.base_model_prefix
        renamings = [each for each in rules if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in rules if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        units: dict[str, Unit] = {}
        for key in sorted(self._entries, key=loading.dot_natural_key):
            if key.endswith(_SCALE) and key.removesuffix(_SCALE) in self._entries:
                continue
            name, pattern = loading.rename_source_key(
                key, renamings, converters, prefix, self._state
            )
            if name not in self._state and key in self._state:
                name, pattern = key, None
            if name not in self._state:
                self.unused.append(key)
                continue
            new = Unit(name, defaultdict(list), by_pattern.get(pattern or ""))
            units.setdefault(name, new).keys[pattern or ""].append(key)
        return list(units.values())

    def _blocks_of(self, key: str) -> list[int]:
        """The rows and columns that share each of an FP8 weight's scales."""
        shape, scale = self._entries[key].shape, self._entries.get(key + _SCALE)
        if scale is None or len(shape) < 2:
            raise ValueError(f"its {key} is in FP8, and has no {key}{_SCALE}")
        if math.prod(scale.shape) == math.prod(shape[:-2]):
            return shape[-2:]
        block = self._block or shape[-2:]
        counts = [math.ceil(size / each) for size, each in zip(shape[-2:], block, strict=True)]
        if scale.shape != [*shape[:-2], *counts]:
            raise ValueError(f"its {key} {shape} has scales {scale.shape}, for blocks of {block}")
        return block

    def _check(self, unit: Unit) -> list[str]:
        def stand_in(key: str) -> Tensor:
            _, shape, stored = self._entries[key]
            if stored.startswith("F8_"):
                self._blocks_of(key)
            elif stored not in _FLOATS and self._state[unit.name].is_floating_point():
                raise ValueError(f"its {key} holds {stored}, where the model takes floats")
            return torch.empty(shape, device="meta")

        try:
            made = self._assemble(unit, stand_in)
        except RuntimeError as error:
            raise ValueError(f"the parts of its {unit.name} do not fit together") from error
        for name, tensor in made.items():
            if name in self._state and tensor.shape != self._state[name].shape:
                raise ValueError(
                    f"its {name} is {list(tensor.shape)}, where its config asks for "
                    f"{list(self._state[name].shape)}"
                )
        return [name for name in made if name in self._state]

    def _mapped(self, key: str) -> Tensor:
        """The pages that are read stay in memory as long as their mapping, so each has its own."""
        with safe_open(self._entries[key].file, "pt") as opened:
            return opened.get_tensor(key)  # type: ignore[no-any-return]

    def _values(self, key: str, part: slice | None = None) -> Tensor:
        stored = self._mapped(key)
        if not self._entries[key].type.startswith("F8_"):
            return stored if part is None else stored[part]
        (height, width), (rows, columns) = stored.shape[-2:], self._blocks_of(key)
        scale = self._mapped(key + _SCALE).float()
        scale = scale.view(*stored.shape[:-2], math.ceil(height / rows), -1)
        part = part or slice(None)
        by_row = scale.repeat_interleave(rows, -2)[..., :height, :][part]
        return stored[part].float().mul_(by_row.repeat_interleave(columns, -1)[..., :width])

    def _assemble(self, unit: Unit, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if unit.converter is None:
            return {unit.name: read(unit.keys[""][0])}
        converter = copy.deepcopy(unit.converter)
        for pattern, keys in unit.keys.items():
            for key in keys:
                converter.add_tensor(unit.name, key, pattern, read(key))
        made = converter.convert(unit.name, model=self._model, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    def like(self, name: str) -> Tensor:
        return self._state[name]  # type: ignore[no-any-return]

    def is_fp8(self, unit: Unit) -> bool:
        keys = (key for own in unit.keys.values() for key in own)
        return any(self._entries[key].type.startswith("F8_") for key in keys)

    def read(self, unit: Unit) -> dict[str, Tensor]:
        """In the stored type, or in float32 from FP8. It may be a view of the file."""
        made = self._assemble(unit, self._values)
        return {name: made[name] for name in self.names[unit.name]}

    def has_slabs(self, unit: Unit) -> bool:
        """Whether it is one stored tensor, or a stack whose experts are stored by rows."""
        shape = self._state[unit.name].shape
        if unit.converter is None:
            return len(shape) > 1 and shape.numel() > 0
        steps = [(type(each), getattr(each, "dim", None)) for each in unit.converter.operations]
        stacking = [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]
        return len(shape) == 3 and steps in (stacking, stacking[:1])

    def _slabs_of(self, key: str, offset: int) -> Iterator[tuple[slice, Tensor]]:
        rows, *rest = self._entries[key].shape
        step = max(1, _SLAB // math.prod(rest))
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            yield slice(offset + start, offset + stop), self._values(key, slice(start, stop))

    def slabs(self, unit: Unit) -> Iterator[tuple[Any, Tensor]]:
        """Small parts of what `read` gives, each with its index in that."""
        if unit.converter is None:
            yield from self._slabs_of(unit.keys[""][0], 0)
            return
        offset = 0
        for keys in filter(None, map(unit.keys.get, unit.converter.source_patterns)):
            for expert, key in enumerate(keys):
                yield from (((expert, rows), each) for rows, each in self._slabs_of(key, offset))
            offset += self._entries[keys[0]].shape[0]
