"""A frozen layer: its children hold the weights, which it shows as floats."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from lowp_ops._formats import BY_DTYPE, FORMATS, qhifloat8
from lowp_ops._inference import shortcut
from lowp_ops._inference.frozen_products import rounded_input
from lowp_ops._inference.frozen_weight import MOVED_TAG, FrozenWeight, move, move_back
from lowp_ops._inference.read_only import ReadOnlyWeight, refuse_change
from lowp_ops._models import switching
from lowp_ops._models.states import Opened, Part, Sharing, Switched, float_class, new_layer
from lowp_ops._ops.frozen_linear import as_rows
from lowp_ops._ops.row_groups import Groups
from lowp_ops._quantized.tensor import QuantizedTensor
from lowp_ops.nn._idle import IDLE

CHILD_PREFIX = "frozen_"
CALIBRATION = "_hifloat8_calibration"  # the attribute that holds a layer's, until it is frozen


def marker(tag: bytes = qhifloat8.tag) -> Tensor:
    """Stands under a frozen weight's old key, and names its format. A loader that expects floats
    there fails on its shape, where a missing key would leave it with random weights."""
    return torch.tensor(list(tag), dtype=torch.uint8, device="cpu")


def is_marker(value: object) -> bool:
    return isinstance(value, Tensor) and value.shape == (len(qhifloat8.tag),)


def _fit_state(frozen: FrozenWeight, tag: bytes, state: dict[str, Any], child: str) -> str | None:
    """HiF8 loads at either precision. Returns the format of other codes, and takes them out."""
    if tag == frozen.tag:
        return None
    keys = f"{child}.codes", f"{child}.scale"
    if {tag, frozen.tag} == {qhifloat8.tag, MOVED_TAG} and all(key in state for key in keys):
        convert = move if frozen.is_moved else move_back
        state[keys[0]], state[keys[1]] = convert(*(state[key] for key in keys))
        return None
    state.update({f"{child}.{key}": each for key, each in frozen.tensors().items()})
    names = {each.tag: name for name, each in FORMATS.items()} | {MOVED_TAG: qhifloat8.name}
    return names.get(tag, "unknown")


class FrozenLayer(Switched):
    """A layer after `freeze`.

    It is still an instance of its own class, and keeps its other attributes, such as `bias`,
    `in_features` and `out_features`. It passes the gradient `dy @ W` to its input, so adapters can
    train over it.

    Attributes:
        weight: The dequantized weight, which is made on each use. Writing to it raises, and
            `.clone()` gives a plain tensor.
        frozen_weight: A child module that holds the codes and scales. They keep their bits when the
            model is cast or moved. Layers that shared a weight share this child.

    Example:
        >>> layer = torch.nn.Linear(64, 32)
        >>> report = lowp_ops.freeze(layer)
        >>> isinstance(layer, torch.nn.Linear), layer.weight.dtype
        (True, torch.float32)
        >>> layer.state_dict()["frozen_weight.codes"].dtype
        torch.uint8
    """

    _prefix = "Frozen"

    @classmethod
    def _members(cls, weight_names: tuple[str, ...]) -> dict[str, object]:
        def reader(name: str) -> property:
            return property(lambda layer: layer._read(name))

        return {name: reader(name) for name in weight_names}

    def _frozen_weights(self) -> dict[str, FrozenWeight]:
        return {name: getattr(self, CHILD_PREFIX + name) for name in self._weight_names}

    def _project(
        self, name: str, x: Tensor, bias: Tensor | None, sharing: Sharing = None, part: Part = None
    ) -> Tensor:
        frozen: Any = self._modules[CHILD_PREFIX + name]
        if not is_compiling():  # a checkpointed region may have no side effects
            self.__dict__.pop(IDLE, None)
            is_dense = sharing is None and part is None
            if is_dense and (out := shortcut.multiply(frozen, x, bias)) is not None:
                return out
        return frozen(x, bias, sharing, part)  # type: ignore[no-any-return]

    def _rounded_input(
        self, name: str, x: Tensor, sharing: Sharing
    ) -> tuple[Tensor, QuantizedTensor | None]:
        """For `diagnose`: x as a matrix, and what `_project` makes of it unless it stays floats."""
        frozen = self._frozen_weights()[name]
        x = frozen.smoothed(x, sharing)
        rows = sharing.zero_padding(x) if isinstance(sharing, Groups) else as_rows(x, None)
        if frozen.activations is None:
            return rows, None
        codes, scale = rounded_input(
            frozen.qtype, rows, frozen.input_scale, frozen.activations, None
        )
        if scale is not None and frozen.precision == "fp8":
            codes, scale = move_back(*move(codes, scale))
        return rows, QuantizedTensor(
            rows.shape, rows.dtype, row_data=codes, row_scale=scale, qtype=BY_DTYPE[codes.dtype]
        )

    def _read(self, name: str) -> Tensor:
        frozen, turn = self._frozen_weights()[name], self._kind.weights(self)[name].as_stored
        if is_compiling():
            return turn(frozen.dequantize())
        like = turn(frozen.codes)
        return ReadOnlyWeight(lambda: turn(frozen.dequantize()), like, frozen.float_type)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._weight_names:
            super().__setattr__(name, value)
        elif not is_marker(value):  # transformers assigns all that a checkpoint holds
            refuse_change()

    def __delattr__(self, name: str) -> None:
        if name not in self._weight_names:
            return super().__delattr__(name)
        warnings.warn(
            f"lowp_ops: other code is replacing the {name} of a {type(self).__name__}, as PEFT "
            "does to attention, so that layer is back in floats; leave it out with filter",
            stacklevel=2,
        )
        for layer in [each for each in self.modules() if isinstance(each, FrozenLayer)]:
            thaw(layer)
        delattr(self, name)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        state.update({prefix + k: marker(each.tag) for k, each in self._frozen_weights().items()})
        super()._save_to_state_dict(state, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        errors = rest[-1]
        for name, frozen in self._frozen_weights().items():
            if (key := prefix + name) not in state:
                continue
            if not is_marker(given := state.pop(key)):
                errors.append(f"{key} is frozen, and takes no floats; load them before freezing")
                continue
            tag = frozen.tag if given.is_meta else bytes(given.byte().tolist())
            if other := _fit_state(frozen, tag, state, prefix + CHILD_PREFIX + name):
                errors.append(f"{key} is frozen in {frozen.qtype.name}, and takes no {other} codes")
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return ""

    __repr__ = nn.Module.__repr__


def new_version_1(cls: type[nn.Module], weight_names: tuple[str, ...]) -> Switched:
    """Pickles of that version name this function. They had no kinds, and one sort of experts."""
    kind = "" if weight_names == ("weight",) else "version_1_experts"
    return new_layer(FrozenLayer, float_class(cls), kind, weight_names)


def install(layer: nn.Module, weights: Mapping[str, FrozenWeight]) -> None:
    """Puts the weights in the place of the layer's parameters, or of its earlier frozen ones."""
    children = {CHILD_PREFIX + key: each.train(layer.training) for key, each in weights.items()}
    gone = dict.fromkeys((*weights, CALIBRATION))
    switching.switch(layer, FrozenLayer, {**gone, **children, IDLE: True})


def thaw(layer: FrozenLayer, requires_grad: bool = False, /, **given: Tensor) -> None:
    """Makes it a plain layer again, with the weights that are given or else its decoded ones."""
    changes: dict[str, object] = {}
    for name in layer._weight_names:
        floats = given[name] if given else getattr(layer, name).clone().contiguous()
        parameter = floats if isinstance(floats, nn.Parameter) else nn.Parameter(floats)
        changes |= {CHILD_PREFIX + name: None, name: parameter.requires_grad_(requires_grad)}
    if layer._kind.bypasses_children:
        switching.switch(layer, Opened, changes)
    else:
        switching.switch_off(layer, changes)


def all_floats_train(model: nn.Module) -> bool:
    return all(each.requires_grad for each in model.parameters() if each.is_floating_point())
