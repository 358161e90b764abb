"""Delayed scaling under transformers' `Trainer`."""

import base64
import warnings
from typing import Any

import safetensors.torch
from torch import nn
from transformers.trainer_callback import (
    ExportableState,
    TrainerCallback,
    TrainerControl,
    TrainerState,
)
from transformers.training_args import TrainingArguments

from lowp_ops._delayed import load_scaling_state_dict, scaling_state_dict, update_scales

_FORMAT_VERSION = 1


class DelayedScalingCallback(TrainerCallback, ExportableState):
    """Has `Trainer` update delayed scales after each optimizer step, and save and resume them.

    The state goes into `trainer_state.json`, the one part of a checkpoint that a callback is handed
    on resuming, wherever the folder has moved to.
    """

    _model: nn.Module | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._model = model = kwargs["model"]
        callbacks: Any = state.stateful_callbacks
        # Trainer cannot save unless this entry exists, and an older checkpoint may not have it.
        stored = callbacks.setdefault(type(self).__name__, {})
        if state.global_step == 0:
            return
        if "scaling_state" in stored:
            load_scaling_state_dict(model, _decode(stored))
        elif scaling_state_dict(model):
            warnings.warn(
                "DelayedScalingCallback: the checkpoint has no scaling state, so delayed scaling "
                "does not resume from it",
                stacklevel=2,
            )

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        update_scales(kwargs["model"])

    def state(self) -> dict[str, Any]:
        stored: dict[str, Any] = {"args": {}, "attributes": {}}
        if self._model is not None and (tensors := scaling_state_dict(self._model)):
            encoded = base64.b64encode(safetensors.torch.save(tensors)).decode("ascii")
            stored |= {"version": _FORMAT_VERSION, "scaling_state": encoded}
        return stored


def _decode(stored: dict[str, Any]) -> dict[str, Any]:
    if stored.get("version") != _FORMAT_VERSION:
        raise ValueError(
            f"DelayedScalingCallback: the checkpoint's scaling state has version "
            f"{stored.get('version')!r}, and this lowp-ops reads {_FORMAT_VERSION}; upgrade it"
        )
    try:
        return safetensors.torch.load(base64.b64decode(stored["scaling_state"], validate=True))
    except (ValueError, TypeError, safetensors.SafetensorError) as error:
        raise ValueError(
            f"DelayedScalingCallback: the scaling state in trainer_state.json is damaged: {error}"
        ) from error
