"""Finding static input scales on sample batches."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from lowp_ops._formats import QType, format_of, qhifloat8
from lowp_ops._inference.frozen_layer import CALIBRATION
from lowp_ops._inference.observers import METHODS, ONLY_READ, Absmax
from lowp_ops._inference.observers import Calibration as Calibration  # where old pickles have it
from lowp_ops._models import switching
from lowp_ops._models.arguments import arguments_of, check_batches, check_model
from lowp_ops._models.registry import weights_of
from lowp_ops._models.selection import select_layers
from lowp_ops._models.states import Part, Sharing, Switched, part_of
from lowp_ops._models.undo import Undo, with_undo
from lowp_ops._ops.checks import Checks
from lowp_ops._ops.row_groups import Groups


class _Watch(NamedTuple):
    name: str
    observers: Mapping[str, Absmax]
    uses: set[str]  # "read" and "called"


class _Observed(Switched):
    """Runs the forward that it will have when frozen, with an observer for each weight."""

    _watch: _Watch

    def __getattr__(self, name: str) -> Any:
        if name in self._weight_names:
            self._watch.uses.add("read")
        return super().__getattr__(name)

    def _project(
        self, name: str, x: Tensor, bias: Tensor | None, sharing: Sharing = None, part: Part = None
    ) -> Tensor:
        self._watch.uses.add("called")
        observer = self._watch.observers[name]
        valid_rows = sharing.total() if isinstance(sharing, Groups) else None
        amax = torch.ops.lowp.hifloat8_amax(x, valid_rows=valid_rows).item()
        if not math.isfinite(amax):
            raise ValueError(f"calibrate: the input of layer {self._watch.name!r} holds {amax}")
        if x.numel() if valid_rows is None else valid_rows > 0:
            observer.amax = max(amax, observer.amax or 0.0)
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        weight = self._kind.weights(self)[name].out_by_in(getattr(self, name))
        out = observer.project(rows, part_of(weight, part), bias, sharing)
        return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[1])


@torch.no_grad()
def _observe(
    model: nn.Module, watches: Mapping[nn.Module, _Watch], batches: Iterable[Any], undo: Undo
) -> None:
    switching.keep_modes(model.modules(), undo)
    model.eval()
    switching.borrow(model, watches, undo)
    for layer, watch in watches.items():
        switching.switch(layer, _Observed, {"_watch": watch})
    count = 0
    for batch in tqdm(batches, desc="Calibrating", unit="batch"):
        args, kwargs = arguments_of("calibrate", batch)
        model(*args, **kwargs)
        count += 1
    if count == 0:
        raise ValueError("calibrate: batches is empty")


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    method: str = "absmax",
    qtype: QType | str = qhifloat8,
) -> None:
    """Finds the fixed input scales that `freeze(activations="static")` needs.

    It runs the model in eval mode, and keeps the results in its layers. A new calibration replaces
    the last, unless it fails. See docs/inference.md#calibrate.

    Args:
        model: A model that is not frozen yet.
        batches: An iterable of sample inputs. Each is a tensor, or a tuple or dict of the model's
            inputs.
        method: `"absmax"` scales each layer's largest input to the target, and serves every format.
            `"mse"` searches for the scales that give each layer's output the least squared error,
            and is much slower.
        qtype: The format for which `"mse"` searches, as a `QType` or its name.

    Raises:
        ValueError: If there is no batch, or a layer's input holds NaN or Inf.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32))
        >>> lowp_ops.calibrate(model, [torch.randn(8, 64) for _ in range(4)])
        >>> lowp_ops.freeze(model, activations="static").converted
        ['0']
    """
    check_model("calibrate", model)
    Checks("calibrate").choice("method", method, tuple(METHODS))
    qtype = format_of("calibrate", qtype)
    check_batches("calibrate", batches)
    chosen, _ = select_layers(model, None, ["*"], "calibrate")
    if not chosen:
        raise ValueError("calibrate: the model has no layer that is left to freeze")
    # Heads and routers usually stay in floats. In case they do not, they get the cheap method.
    usual, _ = select_layers(model, None, (), "calibrate")
    shared: dict[Tensor, Absmax] = {}  # layers that share a weight will share its scales
    watches = {}
    for name, layer in chosen.items():
        make = METHODS[method if name in usual else "absmax"]
        observers = {
            key: shared.setdefault(getattr(layer, key), make(qtype)) for key in weights_of(layer)
        }
        watches[layer] = _Watch(name, observers, set())
    with_undo(lambda undo: _observe(model, watches, batches, undo))
    for layer, watch in watches.items():
        found = {
            key: each.result() for key, each in watch.observers.items() if each.amax is not None
        }
        vars(layer)[CALIBRATION] = ONLY_READ if watch.uses == {"read"} and not found else found
