"""The "hifloat8" implementation of transformers' experts. Importing this registers it."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from lowp_ops._functional import DEFAULT_STRATEGY, apply_grouped_linear
from lowp_ops._models import is_sharded

IMPLEMENTATION = "hifloat8"


@dataclasses.dataclass(frozen=True)
class _Switch:
    """Marks converted experts. Unpickling one imports this module, which they need."""

    shared_config: Any


def is_switchable(module: nn.Module) -> bool:
    """Whether the module's forward looks its implementation up where ours is registered."""
    if "is_transposed" not in vars(module):  # which use_experts_implementation sets
        return False
    cls: Any = getattr(module, "_float_class", type(module))  # frozen experts have their own
    cells = getattr(cls.forward, "__closure__", None) or ()
    return any(cell.cell_contents is ALL_EXPERTS_FUNCTIONS for cell in cells)


def is_switched_on(experts: Any) -> bool:
    return bool(experts.config._experts_implementation == IMPLEMENTATION)


def switch_on(experts: Any) -> None:
    """The choice lives in a config that layers, and even models, share. So this layer gets a copy.

    That also keeps `set_experts_implementation` from bypassing a converted layer.
    """
    if not hasattr(experts, "_hifloat8"):
        experts._hifloat8 = _Switch(experts.config)
        experts.config = copy.copy(experts.config)
        # The public setter would also change the sub-configs, which are still shared.
        experts.config._experts_implementation_internal = IMPLEMENTATION


def switch_off(experts: Any) -> None:
    if hasattr(experts, "_hifloat8"):
        experts.config = experts._hifloat8.shared_config
        del experts._hifloat8


def projections(experts: nn.Module) -> tuple[str, str]:
    """The names of the two weights. Each has its strategy in `<name>_strategy`."""
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def _project(experts: Any, name: str, rows: Tensor, ends: Tensor) -> Tensor:
    # Weights are read on each call, since PEFT puts its own in their place for the while.
    return apply_grouped_linear(
        rows,
        getattr(experts, name),
        ends,
        getattr(experts, f"{name}_bias") if experts.has_bias else None,
        getattr(experts, f"{name}_strategy", DEFAULT_STRATEGY),
        layout="NN" if experts.is_transposed else "NT",
        sharded=is_sharded(experts),
    )


def route(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    project: Callable[[Any, str, Tensor, Tensor], Tensor] = _project,
) -> Tensor:
    """Routes with an id outside [0, num_experts) add nothing. They sort last, into the padding."""
    count, (tokens, top_k) = experts.num_experts, top_k_index.shape
    is_routed = (top_k_index >= 0) & (top_k_index < count)
    ids, order = torch.where(is_routed, top_k_index, count).flatten().sort(stable=True)
    ends = torch.searchsorted(ids, torch.arange(count, device=ids.device), right=True)

    # Repeating, then permuting, sums a token's gradients in float32 and in a fixed order.
    rows = hidden_states.repeat_interleave(top_k, 0).index_select(0, order)
    up, down = projections(experts)
    rows = project(experts, up, rows, ends)
    rows = experts._apply_gate(rows) if up == "gate_up_proj" else experts.act_fn(rows)
    rows = project(experts, down, rows, ends)
    if getattr(experts, "has_post_expert_norm", False):
        if hasattr(experts, "_apply_post_expert_norm"):
            rows = experts._apply_post_expert_norm(rows, ids.clamp(max=count - 1))
        else:  # as in transformers 5.20
            rows = experts.post_expert_norm(rows)

    rows = rows.index_select(0, order.argsort()).view(tokens, top_k, rows.shape[1])
    weights = torch.where(is_routed, top_k_weights, 0)
    out: Tensor = (rows * weights[..., None]).sum(1).to(hidden_states.dtype)
    return out


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, route)
