"""Frozen layers: a subclass of the layer's own class, in which children hold the weights.

Each kind of layer writes its forward in terms of `_project`, which calibration replaces.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lowp_ops._groups import Groups
from lowp_ops._ops.checks import Checks
from lowp_ops.nn._frozen_weight import FrozenWeight
from lowp_ops.nn._grouped_linear import HiFloat8GroupedLinear
from lowp_ops.nn._read_only import ReadOnlyWeight, refuse_change

CHILD_PREFIX = "frozen_"
MARKER = b"HiF8"

_check_grouped = Checks("a frozen grouped layer")


def marker() -> Tensor:
    """Stands under a frozen weight's old key. A loader that expects floats there fails on its
    shape, where a missing key would leave it with random weights."""
    return torch.tensor(list(MARKER), dtype=torch.uint8, device="cpu")


def is_marker(value: object) -> bool:
    return isinstance(value, Tensor) and value.shape == (len(MARKER),)


class FrozenLayer(nn.Module):
    """Comes before the layer's own class, `_float_class`."""

    _float_class: type[nn.Module]
    _weight_names: tuple[str, ...]

    def _frozen_weights(self) -> dict[str, FrozenWeight]:
        return {name: getattr(self, CHILD_PREFIX + name) for name in self._weight_names}

    def _project(self, name: str, x: Tensor, bias: Tensor | None, groups: Groups | None) -> Tensor:
        children: Any = self._modules
        return children[CHILD_PREFIX + name](x, bias, groups)  # type: ignore[no-any-return]

    def _read(self, name: str) -> Tensor:
        frozen, turn = self._frozen_weights()[name], functools.partial(out_by_in, self)
        if torch.compiler.is_compiling():
            return turn(frozen.dequantize())
        like = turn(frozen.codes)
        return ReadOnlyWeight(lambda: turn(frozen.dequantize()), like, frozen.float_type)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._weight_names:
            super().__setattr__(name, value)
        elif not is_marker(value):  # transformers assigns all that a checkpoint holds
            refuse_change()

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        state.update({prefix + name: marker() for name in self._weight_names})
        super()._save_to_state_dict(state, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        errors = rest[-1]
        for key in (prefix + name for name in self._weight_names):
            if key in state and not is_marker(state.pop(key)):
                errors.append(f"{key} is frozen, and takes no floats; load them before freezing")
        super()._load_from_state_dict(state, prefix, *rest)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_frozen, (self._float_class, self._weight_names), self.__getstate__()

    def extra_repr(self) -> str:
        return ""

    __repr__ = nn.Module.__repr__


class _Dense(FrozenLayer):
    def forward(self, input: Tensor) -> Tensor:
        return self._project("weight", input, self.bias, None)  # type: ignore[arg-type]


class _Conv1D(_Dense):
    def forward(self, x: Tensor) -> Tensor:
        return _Dense.forward(self, x)


class _Grouped(FrozenLayer):
    def forward(self, x: Tensor, group_list: Tensor, group_list_type: int = 0) -> Tensor:
        _check_grouped.tensor("x", x, rank=2)
        _check_grouped.tensor("group_list", group_list, (torch.int64, torch.int32), rank=1)
        return self._project("weight", x, self.bias, Groups(group_list, group_list_type))  # type: ignore[arg-type]


class _Experts(FrozenLayer):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        from lowp_ops.nn._experts import route

        return route(self, hidden_states, top_k_index, top_k_weights, _project_experts)


def _project_experts(experts: Any, name: str, rows: Tensor, ends: Tensor) -> Tensor:
    bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    return experts._project(name, rows, bias, Groups(ends, 0))  # type: ignore[no-any-return]


def kind_of(cls: type[nn.Module], weight_names: tuple[str, ...]) -> type[FrozenLayer]:
    if weight_names != ("weight",):
        return _Experts
    if issubclass(cls, HiFloat8GroupedLinear):
        return _Grouped
    return _Dense if issubclass(cls, nn.Linear) else _Conv1D


def out_by_in(layer: nn.Module, weight: Tensor) -> Tensor:
    """Turns a weight that the layer keeps as [in, out] round, or back."""
    is_conv1d = weight.dim() == 2 and not isinstance(layer, nn.Linear)
    return weight.mT if is_conv1d or getattr(layer, "is_transposed", False) else weight


@functools.cache
def _frozen_class(cls: type, weight_names: tuple[str, ...]) -> type[FrozenLayer]:
    def reader(name: str) -> property:
        return property(lambda layer: layer._read(name))

    members: dict[str, Any] = {name: reader(name) for name in weight_names}
    members |= {"_float_class": cls, "_weight_names": weight_names, "__module__": __name__}
    return type(f"Frozen{cls.__name__}", (kind_of(cls, weight_names), cls), members)


def _new_frozen(cls: type, weight_names: tuple[str, ...]) -> FrozenLayer:
    """Pickles name this function."""
    return object.__new__(_frozen_class(cls, weight_names))


def install(layer: nn.Module, weights: Mapping[str, FrozenWeight]) -> None:
    """Puts the weights in the place of the layer's parameters, or of its earlier frozen ones."""
    for name, weight in weights.items():
        layer._parameters.pop(name, None)
        layer.add_module(CHILD_PREFIX + name, weight.train(layer.training))
    if not isinstance(layer, FrozenLayer):
        float_class: type = type(layer)
        layer.__class__ = _frozen_class(float_class, tuple(weights))
