"""Finds layers that their parent multiplies by itself, so that converting them would do nothing."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Container, Iterable, Iterator

from torch import nn

# These hand their layers' weights to fused kernels, in ways that their source does not show.
_KNOWN = {
    nn.MultiheadAttention: ("out_proj",),
    nn.TransformerEncoderLayer: ("linear1", "linear2"),
}
_SETUP_WORDS = {"init", "reset", "load", "tie", "repr"}
_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "einsum"}
_DESCRIPTIVE = {"dtype", "device", "shape", "size", "ndim", "requires_grad"}

_Path = tuple[str, ...]


def _own_paths(nodes: Iterable[ast.AST]) -> set[_Path]:
    """The longest chains `self.a.b` under the nodes, without their `self`."""
    attributes = [n for node in nodes for n in ast.walk(node) if isinstance(n, ast.Attribute)]
    inner = {node.value for node in attributes}
    chains = (ast.unparse(node).split(".") for node in attributes if node not in inner)
    return {tuple(rest) for owner, *rest in chains if owner == "self"}


def _operands(method: ast.AST) -> Iterator[ast.AST]:
    """What the method multiplies as a matrix, or gives to one of Mamba's fused kernels."""
    for node in ast.walk(method):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            yield node
        elif isinstance(node, ast.Call):
            function = ast.unparse(node.func).rpartition(".")[2]
            if function in _PRODUCTS or function.startswith("mamba_"):
                yield from (*node.args, *node.keywords)


@functools.cache
def _uses(cls: type) -> tuple[set[_Path], set[_Path]]:
    """All the attribute chains that the class computes with, and those that it multiplies."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    except (OSError, TypeError, SyntaxError):  # no source, as in an interactive interpreter
        return set(), set()
    methods = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and _SETUP_WORDS.isdisjoint(node.name.split("_"))
    ]
    return _own_paths(methods), _own_paths(node for each in methods for node in _operands(each))


def is_bypassed(parent: nn.Module, name: str, weights: Container[str]) -> bool:
    """Whether the parent multiplies by the layer's weight, or reads it and never calls it."""
    if any(isinstance(parent, cls) and name in names for cls, names in _KNOWN.items()):
        return True
    if getattr(parent, "slow_but_exact", None) is False:  # Bloom's bypass, switched off
        return False

    def reads_weight(paths: set[_Path]) -> bool:
        return any(
            path[0] == name and path[1] in weights and _DESCRIPTIVE.isdisjoint(path[2:])
            for path in paths
            if len(path) > 1
        )

    classes: list[type] = [cls for cls in type(parent).__mro__ if cls not in nn.Module.__mro__]
    used = {path for cls in classes for path in _uses(cls)[0]}
    multiplied = {path for cls in classes for path in _uses(cls)[1]}
    may_be_called = bool(used & {(name,), (name, "forward"), (name, "__call__")})
    return reads_weight(multiplied) or (reads_weight(used) and not may_be_called)
