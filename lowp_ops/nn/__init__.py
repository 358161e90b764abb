"""Modules that compute in HiF8."""

from lowp_ops.nn._grouped_linear import HiFloat8GroupedLinear
from lowp_ops.nn._linear import HiFloat8Linear

__all__ = ["HiFloat8GroupedLinear", "HiFloat8Linear"]
