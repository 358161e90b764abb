"""`group` and `ungroup`: a view of which elements share a scale."""

import math
from collections.abc import Sequence

from torch import Tensor

from lowp_ops._ops.checks import Checks


def check_group_size(owner: str, group_size: object) -> None:
    if group_size is not None and type(group_size) is not int:
        raise TypeError(f"{owner}: group_size must be an integer or None, got {group_size!r}")
    if isinstance(group_size, int) and group_size < 1:
        raise ValueError(f"{owner}: group_size must be 1 or more, got {group_size}")


def count_groups(owner: str, name: str, shape: Sequence[int], axis: int, group_size: int) -> int:
    """Those of each index of the axis."""
    others = math.prod(shape[1:] if axis == 0 else shape[:-1])
    Checks(owner).that(
        group_size > 0 and others % group_size == 0,
        lambda: (
            f"group_size must divide the {others} elements at each index of axis {axis} "
            f"of {name} {list(shape)}, got {group_size}"
        ),
    )
    return others // group_size


def _check(owner: str, name: str, tensor: object, axis: int, shape: Sequence[int] | None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{owner}: {name} must be a tensor, got {type(tensor).__name__}")
    Checks(owner).choice("axis", axis, (0, -1))
    if len(tensor.shape if shape is None else shape) == 0:
        raise ValueError(f"{owner}: 0-D data has no axis {axis}")


def group(t: Tensor, axis: int, group_size: int) -> Tensor:
    """Reshapes a tensor so that each group of `quantize_weight` is one row or one column.

    Args:
        t: A tensor with at least one dimension.
        axis: 0 or -1, as given to `quantize_weight`.
        group_size: The length of a group. It must divide the elements at each index of the axis.

    Returns:
        A matrix [groups, group_size] for axis 0, or [group_size, groups] for axis -1. The groups of
        one index lie side by side.

    Example:
        >>> lowp_ops.group(torch.arange(8).reshape(2, 4), 0, 2).tolist()
        [[0, 1], [2, 3], [4, 5], [6, 7]]
    """
    _check("group", "t", t, axis, None)
    if group_size is None:
        raise TypeError("group: group_size must be an integer, got None")
    check_group_size("group", group_size)
    count = count_groups("group", "t", t.shape, axis, group_size)
    if axis == 0:
        return t.reshape(t.shape[0] * count, group_size)
    return t.reshape(count, group_size, t.shape[-1]).movedim(0, -1).flatten(1)


def ungroup(grouped: Tensor, axis: int, orig_shape: Sequence[int]) -> Tensor:
    """Undoes `group`.

    Args:
        grouped: A matrix as `group` returns it.
        axis: The axis that `group` was given.
        orig_shape: The shape of the tensor that `group` was given.

    Returns:
        A tensor of that shape, with its elements in their first order.

    Example:
        >>> t = torch.randn(4, 6)
        >>> torch.equal(lowp_ops.ungroup(lowp_ops.group(t, -1, 2), -1, t.shape), t)
        True
    """
    _check("ungroup", "grouped", grouped, axis, orig_shape)
    Checks("ungroup").that(
        grouped.dim() == 2 and grouped.numel() == math.prod(orig_shape),
        lambda: (
            f"grouped must be a matrix with as many elements as orig_shape {list(orig_shape)}, "
            f"got shape {list(grouped.shape)}"
        ),
    )
    group_size = grouped.shape[1 if axis == 0 else 0]
    count = count_groups("ungroup", "orig_shape", orig_shape, axis, group_size)
    if axis == -1:
        grouped = grouped.unflatten(1, (orig_shape[-1], count)).movedim(-1, 0)
    return grouped.reshape(orig_shape)
