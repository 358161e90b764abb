"""Device functions that both product kernels share."""

import triton
import triton.language as tl


@triton.jit
def _top_half(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _three_terms(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """bfloat16 terms that hold all 24 bits of a float32, smallest first."""
    high = _top_half(x)
    rest = tl.where(x == high, 0.0, x - high)  # not Inf - Inf
    middle = _top_half(rest)
    # A term of zero would turn an infinite weight into NaN. A trace of x, far below its last bit,
    # takes the place of a zero and is rounded away from anything else.
    low, middle = tl.fma(high, 2.0**-40, rest - middle), tl.fma(high, 2.0**-40, middle)
    return low.to(tl.bfloat16), middle.to(tl.bfloat16), high.to(tl.bfloat16)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """sums + left @ right with exact products: a float32 operand never drops to tf32."""
    if left.dtype == right.dtype:
        sums = tl.dot(left, right, sums, input_precision="ieee")
    elif left.dtype == tl.float32:
        low, middle, high = _three_terms(left)
        sums = tl.dot(high, right, tl.dot(middle, right, tl.dot(low, right, sums)))
    else:
        low, middle, high = _three_terms(right)
        sums = tl.dot(left, high, tl.dot(left, middle, tl.dot(left, low, sums)))
    return sums


@triton.jit
def step_scale(
    scale: tl.tensor, offsets: tl.tensor, k: tl.tensor, stride: tl.tensor, length: tl.constexpr
) -> tl.tensor:
    """An operand's scales at k, if they vary along K."""
    if length is None:
        factor = 1.0
    else:
        factor = tl.load(scale + offsets + tl.cast(k // length, tl.int64) * stride)
    return factor


@triton.jit
def final_scale(scale: tl.tensor, offsets: tl.tensor, length: tl.constexpr) -> tl.tensor:
    """An operand's scales, unless `step_scale` has dealt with them."""
    return 1.0 if scale is None or length is not None else tl.load(scale + offsets)
