"""`HiFloat8AdamW`."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from lowp_ops._compat import foreach_add_, hidden_from_dynamo
from lowp_ops._formats.hifloat8 import FLOAT_DTYPES
from lowp_ops._ops.checks import Checks
from lowp_ops.optim import _state
from lowp_ops.optim._shards import local, local_like

Group = dict[str, Any]

_check = Checks("HiFloat8AdamW")
_step = torch.ops.lowp._adamw_step.default


def _check_settings(group: Group) -> None:
    betas = group["betas"]
    _check.that(len(betas) == 2, lambda: f"betas must be two numbers, got {betas}")
    limits = {name: (group[name], math.inf) for name in ("lr", "eps", "weight_decay")}
    for name, (value, limit) in (limits | {f"betas[{i}]": (betas[i], 1) for i in (0, 1)}).items():
        if (isinstance(value, Tensor) and value.numel() != 1) or not 0 <= value < limit:
            raise ValueError(
                f"HiFloat8AdamW: {name} must be one number in [0, {limit}), got {value}"
            )
    _check.that(
        not group["amsgrad"],
        lambda: "amsgrad must be False, since its running maximum would collect the rounding noise",
    )
    _check.that(
        not group["differentiable"],
        lambda: "differentiable must be False, since codes have no gradient",
    )
    _check.that(
        group.get("decoupled_weight_decay", True) or not group["weight_decay"],
        lambda: "decoupled_weight_decay must be True. This is Adam's weight decay, not AdamW's",
    )


def _factors(group: Group, steps: Tensor) -> Tensor:
    """A row for each step count, as the op takes it. Nothing here waits for the device."""

    def on_device(value: float | Tensor) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(steps.device, torch.float32).reshape(()).expand_as(steps)
        return torch.full_like(steps, value)

    def correction(beta: float | Tensor) -> Tensor:
        """1 - beta^step, which written so would lose half of float32's bits at first."""
        log = beta.log().reshape(()) if isinstance(beta, Tensor) else math.log(beta or 1e-300)
        return -torch.expm1(steps * log)

    lr, (beta1, beta2) = group["lr"], group["betas"]
    root = correction(beta2).sqrt()
    take_mean = beta1 - 1 if group["maximize"] else 1 - beta1
    fixed = beta1, take_mean, beta2**0.5, 1 - beta2, 1 - lr * group["weight_decay"]
    step_size = on_device(lr) * root / correction(beta1)
    return torch.stack([*map(on_device, fixed), step_size, root * group["eps"], steps], 1)


class HiFloat8AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` with both moments in HiF8, in about 2 bytes a parameter instead of 8.

    Moments and bfloat16 parameters are rounded stochastically, so small updates are not lost.
    Parameters of fewer than 4,096 elements keep float32 moments. See docs/optimizer.md.

    Args:
        params: Float parameters with dense gradients, or dicts that define groups of them.
        lr: The learning rate, as a number or a one-element tensor.
        betas: How much of the gradient's running mean, and of its square's, each step keeps.
        eps: What is added to the denominator.
        weight_decay: The decoupled weight decay.
        amsgrad: It must be `False`, since a running maximum would collect the rounding noise.
        maximize: Whether to raise the objective, instead of lowering it.
        foreach: It changes nothing. The step is always one pass over each parameter.
        capturable: It changes nothing. The step never waits for the device.
        differentiable: It must be `False`, since codes have no gradient.
        fused: It changes nothing.

    Attributes:
        param_groups: The groups and their settings, as in any torch optimizer.
        defaults: The settings that a new group starts from.
        state: Each parameter's moments, their scales, and its count of steps.

    Example:
        >>> model = torch.nn.Linear(256, 64)
        >>> optimizer = lowp_ops.optim.HiFloat8AdamW([model.weight], lr=1e-4)
        >>> optimizer.add_param_group({"params": [model.bias], "weight_decay": 0.0})
        >>> model(torch.randn(8, 256)).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.state[model.weight]["exp_avg"].dtype
        torch.uint8
        >>> optimizer.load_state_dict(optimizer.state_dict())
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": True,
        }
        _check_settings(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters with settings of their own.

        Args:
            param_group: A dict with `"params"`, and any settings that differ from the defaults.
        """
        if isinstance(param_group, dict):
            _check_settings(self.defaults | param_group)
        super().add_param_group(param_group)

    def _places(self) -> Iterator[tuple[int, Group, Tensor]]:
        params = ((group, param) for group in self.param_groups for param in group["params"])
        return ((place, group, param) for place, (group, param) in enumerate(params))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient.

        Args:
            closure: A function that computes the loss and its gradients, which is called first.

        Returns:
            What `closure` returned, or `None`.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    @hidden_from_dynamo
    def _update(self) -> None:
        """The compiler has nothing to add, and would start again at each new learning rate."""
        batches = defaultdict(list)
        for place, group, param in self._places():
            if (grad := param.grad) is None:
                continue
            if param.dtype not in FLOAT_DTYPES or grad.layout != torch.strided:
                _check.tensor(f"parameter {place}", param)
                _check.tensor(f"the gradient of parameter {place}", grad)
            batches[id(group), param.device].append((place, group, param, grad))
        with torch.no_grad():
            for batch in batches.values():
                self._update_batch(batch)

    def _update_batch(self, batch: list[tuple[int, Group, Tensor, Tensor]]) -> None:
        places, groups, params, grads = zip(*batch, strict=True)
        states = [self.state[param] for param in params]
        for place, param, state in zip(places, params, states, strict=True):
            if not state:
                state |= _state.new_state(param, place)
        steps = [state["step"] for state in states]
        factors = _factors(groups[0], torch.stack(steps) + 1).unbind()
        for param, grad, state, own in zip(params, grads, states, factors, strict=True):
            if type(param) is not Parameter:
                param, grad = local(param), local_like(grad, param)
            mean = state["exp_avg"], state.get("exp_avg_scale")
            rms = state["rms"], state.get("rms_scale")
            _step(param, grad, *mean, *rms, own, state["seed"])
        for counters in (steps, [state["seed"] for state in states]):
            # A number is wrapped for each of them. Without `alpha`, torch reads the 1 to the host.
            foreach_add_(counters, counters[0].new_ones(()), alpha=1)
        torch.autograd.graph.increment_version(params)

    def state_dict(self) -> dict[str, Any]:
        """Returns the state and the settings, from which a run resumes bit for bit."""
        own = self.state
        saved = {param: _state.saved(param, state) for param, state in own.items() if state}
        self.state = defaultdict(dict, saved)
        try:
            return super().state_dict()
        finally:
            self.state = own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the state and the settings.

        Args:
            state_dict: That of this optimizer, or of a `torch.optim.AdamW`, whose moments are then
                rounded to nearest.

        Raises:
            ValueError: If it does not fit the parameters. Nothing changes then.
        """
        states: dict[Tensor, _state.State] = {}

        # torch would cast every tensor to its parameter's type, so it gets the groups alone.
        def take_out(_: Any, given: dict[str, Any]) -> dict[str, Any]:
            groups = [self.defaults | group for group in given["param_groups"]]
            sizes = [[len(each["params"]) for each in side] for side in (self.param_groups, groups)]
            _check.that(
                sizes[0] == sizes[1],
                lambda: f"the state must have groups of {sizes[0]} parameters, got {sizes[1]}",
            )
            for group in groups:
                _check_settings(group)
            keys = [key for group in groups for key in group["params"]]
            for (place, _, param), key in zip(self._places(), keys, strict=True):
                if own := given["state"].get(key):
                    states[param] = _state.loaded(param, own, place, f"parameter {key!r}")
            return {"state": {}, "param_groups": groups}

        with (
            torch.no_grad(),
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), True),
        ):
            super().load_state_dict(state_dict)
