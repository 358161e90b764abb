"""Delayed scaling under transformers' `Trainer`."""

import base64
import warnings
from typing import TYPE_CHECKING, Any

import safetensors.torch
from torch import distributed, nn
from transformers.trainer_callback import (
    ExportableState,
    TrainerCallback,
    TrainerControl,
    TrainerState,
)
from transformers.training_args import TrainingArguments

from lowp_ops._models.scaling import (
    check_group,
    load_scaling_state_dict,
    scaling_state_dict,
    update_scales,
)

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_FORMAT_VERSION = 1


class DelayedScalingCallback(TrainerCallback, ExportableState):
    """Has transformers' `Trainer` look after delayed scaling.

    It calls `update_scales` after each optimizer step, and saves and restores the scaling state
    with each checkpoint. See docs/transformers.md#trainer.

    Args:
        group: The process group whose ranks pool their largest magnitudes, and so keep the same
            scales. The default is all of `Trainer`'s ranks, since only rank 0's state is saved.

    Example:
        >>> import transformers
        >>> from lowp_ops.integrations.transformers import DelayedScalingCallback
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32))
        >>> report = lowp_ops.convert(model, "delayed")
        >>> arguments = transformers.TrainingArguments("output", use_cpu=True)
        >>> trainer = transformers.Trainer(model, arguments, callbacks=[DelayedScalingCallback()])
    """

    _model: nn.Module | None = None
    _group: "ProcessGroup | None" = None
    _needs_group = False  # Trainer sets this on a callback that it rebuilds from a checkpoint

    def __init__(self, *, group: "ProcessGroup | None" = None) -> None:
        check_group("DelayedScalingCallback", group)
        self._group = group

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._needs_group:
            raise ValueError(
                "DelayedScalingCallback: restore_callback_states_from_checkpoint rebuilt the "
                "callback without its group; turn that off, since scales resume without it"
            )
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
        group = self._group
        if group is None and distributed.is_available() and distributed.is_initialized():
            group = distributed.group.WORLD if args.world_size > 1 else None
        update_scales(kwargs["model"], group=group)

    def state(self) -> dict[str, Any]:
        # This goes into trainer_state.json, the one part of a checkpoint that a callback is handed
        # on resuming, wherever the folder has moved to.
        attributes = {} if self._group is None else {"_needs_group": True}
        stored: dict[str, Any] = {"args": {}, "attributes": attributes}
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
