from collections.abc import Sequence

# The storage's address and bytes, then dtype, storage offset, sizes and strides.
_View = tuple[int, int, int, int, Sequence[int], Sequence[int]]

FLOAT32: int
BFLOAT16: int
FLOAT16: int
CODES: int

def supported_tiers() -> list[str]: ...
def current_tier() -> str: ...
def set_tier(name: str, /) -> None: ...
def set_thread_pool(parallel_for: int, get_num_threads: int, /) -> None: ...
def amax(x: _View, valid_rows: int | None, out: _View, /) -> None: ...
def quantize(
    x: _View, target: float, hybrid: bool, valid_rows: int | None, codes: _View, scale: _View, /
) -> None: ...
def encode(
    x: _View, scale: _View | None, hybrid: bool, saturate: bool, codes: _View, /
) -> None: ...
def dequantize(codes: _View, scale: _View | None, out: _View, /) -> None: ...
def matmul(
    a: _View,
    b: _View,
    a_scale: _View | None,
    b_scale: _View | None,
    bias: _View | None,
    layout: str,
    out: _View,
    group_ends: list[int] | None,
    /,
) -> None: ...
def linear(
    x: _View,
    activations: int,
    target: float,
    input_scale: _View | None,
    codes: _View,
    scale: _View,
    bias: _View | None,
    out: _View,
    /,
) -> None: ...
