from collections.abc import Callable
from types import ModuleType
from typing import Any

from lowp_ops._backends.views import View

def supported_tiers() -> list[str]: ...
def current_tier() -> str: ...
def has_vnni() -> bool: ...
def set_tier(name: str, /) -> None: ...
def connect(torch: ModuleType, address_of: Callable[[str], int | None], /) -> None: ...
def native_op(name: str, plan: Callable[..., Any], most_plans: int, /) -> Callable[..., Any]: ...
def amax(x: View, valid_rows: int | None, out: View, /) -> None: ...
def quantize(
    x: View,
    target: float,
    hybrid: bool,
    valid_rows: int | None,
    codes: View,
    scale: View,
    seed: int | None,
    /,
) -> None: ...
def encode(
    x: View, scale: View | None, hybrid: bool, saturate: bool, codes: View, seed: int | None, /
) -> None: ...
def dequantize(codes: View, scale: View | None, out: View, /) -> None: ...
def adamw_step(
    param: View,
    grad: View,
    mean: View,
    mean_scale: View | None,
    rms: View,
    rms_scale: View | None,
    factors: View,
    seed: int,
    /,
) -> None: ...
def cast(
    x: View, rule: int, target: float, valid_rows: int | None, codes: View, scale: View, /
) -> None: ...
def matmul(
    a: View,
    b: View,
    a_scale: View | None,
    b_scale: View | None,
    bias: View | None,
    layout: str,
    out: View,
    group_ends: list[int] | None,
    /,
) -> None: ...
