"""Finds layers that their parent multiplies by itself, so that converting them would do nothing."""

import ast
import functools
import inspect
import textwrap
from collections import defaultdict

from torch import nn

# These call their layers on some paths and read the weights on others.
_KNOWN = {
    nn.MultiheadAttention: ("out_proj",),
    nn.TransformerEncoderLayer: ("linear1", "linear2"),
}
_DESCRIPTIVE = {"dtype", "device", "shape", "size", "ndim", "requires_grad"}


def _is_setup(method: ast.FunctionDef) -> bool:
    return any(word in method.name for word in ("init", "reset", "load", "tie", "repr"))


@functools.cache
def _attribute_paths(cls: type) -> dict[str, set[tuple[str, ...]]]:
    """For each `self.name` that the class computes with, the attribute chains that follow it."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    except (OSError, TypeError, SyntaxError):  # no source, as in an interactive interpreter
        return {}
    paths = defaultdict(set)
    for method in ast.walk(tree):
        if not isinstance(method, ast.FunctionDef) or _is_setup(method):
            continue
        attributes = [node for node in ast.walk(method) if isinstance(node, ast.Attribute)]
        inner = {node.value for node in attributes}
        for node in attributes:
            owner, name, *rest = ast.unparse(node).split(".")
            if owner == "self" and node not in inner:
                paths[name].add(tuple(rest))
    return paths


def is_bypassed(parent: nn.Module, name: str) -> bool:
    """Whether the parent is known to skip the layer, or reads its weight and never calls it."""
    if any(isinstance(parent, cls) and name in names for cls, names in _KNOWN.items()):
        return True
    classes: list[type] = [cls for cls in type(parent).__mro__ if cls not in nn.Module.__mro__]
    paths = {path for cls in classes for path in _attribute_paths(cls).get(name, ())}
    may_be_called = any(path in ((), ("forward",), ("__call__",)) for path in paths)
    weight_is_read = any(path[:1] == ("weight",) and not _DESCRIPTIVE & {*path} for path in paths)
    return weight_is_read and not may_be_called
