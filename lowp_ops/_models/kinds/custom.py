"""`register_layer`: a kind of layer that a user describes."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from lowp_ops._models.registry import LayerKind, Weight, register
from lowp_ops._ops.checks import Checks
from lowp_ops._ops.row_groups import Groups

_Forward = TypeVar("_Forward", bound=Callable[..., Any])
_LAYOUTS = {"out_in": "NT", "in_out": "NN"}


class Custom(LayerKind):
    def __init__(self, weights: dict[str, Weight], function: Callable[..., Any]) -> None:
        def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
            def project(
                name: str,
                x: Tensor,
                bias: Tensor | None = None,
                group_list: Tensor | None = None,
                group_list_type: int = 0,
            ) -> Any:
                if name not in weights:
                    raise ValueError(f"project: name must be in {list(weights)}, got {name!r}")
                groups = None if group_list is None else Groups(group_list, group_list_type)
                return layer._project(name, x, bias, groups)

            return function(layer, project, *args, **kwargs)

        self._weights, self.forward = weights, forward

    def weights(self, layer: Any) -> dict[str, Weight]:
        return self._weights

    def obstacle(self, layer: Any) -> str | None:
        for name in self._weights:
            if not isinstance(weight := getattr(layer, name, None), Tensor):
                return f"it has no parameter {name}"
            if weight.dim() not in (2, 3):
                return f"its {name} is {weight.dim()}-D, not a matrix or a stack of them"
        if len({getattr(layer, name).shape[:-2] for name in self._weights}) > 1:
            return "its weights are neither all matrices nor stacks of one length"
        return None


def register_layer(
    cls: type[nn.Module], *, weights: Mapping[str, str]
) -> Callable[[_Forward], _Forward]:
    """Teaches the package a module class that multiplies by its own parameters.

    The class then works with `convert`, `freeze`, `calibrate`, `diagnose`, `save` and `load`.
    Register it before you load a file or a pickle that holds it.

    Args:
        cls: A subclass of `torch.nn.Module`.
        weights: Maps the name of each parameter that it multiplies by to `"out_in"` or `"in_out"`,
            the order of that parameter's last two sizes. Either all are matrices, or all are stacks
            with one matrix for each expert.

    Returns:
        A decorator for a function that does the work of `forward`. That function gets the layer,
        then `project`, and then the arguments of `forward`. For each product it calls
        `project(name, x, bias=None, group_list=None, group_list_type=0)`, which multiplies `x` by
        the named weight. A stack needs a group list, as in `grouped_linear`.

    Example:
        >>> class Projection(torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.matrix = torch.nn.Parameter(torch.randn(64, 16))
        ...
        ...     def forward(self, x):
        ...         return x @ self.matrix
        >>> @lowp_ops.register_layer(Projection, weights={"matrix": "in_out"})
        ... def projection(layer, project, x):
        ...     return project("matrix", x)
        >>> lowp_ops.convert(torch.nn.Sequential(Projection())).converted
        ['0']
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)) or cls is nn.Module:
        raise TypeError(f"register_layer: cls must be a subclass of torch.nn.Module, got {cls!r}")
    if not isinstance(weights, Mapping) or not all(isinstance(name, str) for name in weights):
        raise TypeError(f"register_layer: weights must map names to layouts, got {weights!r}")
    if not weights or not all(name.isidentifier() for name in weights):
        raise ValueError(
            f"register_layer: weights must name the layer's own parameters, got {list(weights)}"
        )
    for name, layout in weights.items():
        Checks("register_layer").choice(f"the layout of {name}", layout, tuple(_LAYOUTS))
    described = {name: Weight(_LAYOUTS[layout]) for name, layout in weights.items()}

    def decorate(function: _Forward) -> _Forward:
        register(Custom(described, function), cls)
        return function

    return decorate
