"""Times the Triton backend beside torch's own kernels, and prints one JSON row for each pair.

Times come from CUDA graphs unless a row says otherwise, on inputs rotated past the L2 cache. Under
the interpreter the same code runs at tiny sizes, and its times mean nothing.
"""

import contextlib
import itertools
import json
import math
import sys
import time
from unittest import mock

import torch
import triton

import lowp_ops
from lowp_triton import gemm, tiles
from lowp_triton.operands import Operand, Product

REHEARSAL = triton.knobs.runtime.interpret
DEVICE = "cpu" if REHEARSAL else "cuda"
LOWP, BF16, E4M3 = torch.ops.lowp, torch.bfloat16, torch.float8_e4m3fn
ROTATED_BYTES = 0 if REHEARSAL else 256 << 20


def size(full):
    return min(full, max(16, full // 128)) if REHEARSAL else full


def normal(*shape, dtype=BF16):
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def rotated(tensor):
    """A function that returns the next of several copies."""
    copies = [tensor.clone() for _ in range(1 + min(31, ROTATED_BYTES // tensor.nbytes))]
    return itertools.cycle(copies).__next__


def microseconds(function, graph):
    start = time.perf_counter()
    function()
    if REHEARSAL:
        return 1e6 * (time.perf_counter() - start)
    bench = triton.testing.do_bench_cudagraph if graph else triton.testing.do_bench
    return 1e3 * bench(function, rep=20, return_mode="median")


def compare(work, ours, baselines, target=None, graph=True, **facts):
    """A baseline that this chip lacks is recorded as missing. `target` bounds the first ratio."""
    ours_time = microseconds(ours, graph)
    for name, baseline in baselines.items():
        row = {"work": work, "baseline": name, "ours_us": ours_time, "target": target, **facts}
        try:
            row["baseline_us"] = microseconds(baseline, graph)
            row["ratio"] = ours_time / row["baseline_us"]
        except (RuntimeError, NotImplementedError, ValueError) as error:
            row["baseline_missing"] = str(error).splitlines()[0]
        print(json.dumps(row), flush=True)
        target = None


def codec(dtype, side=8192):
    side, width = size(side), dtype.itemsize
    x, spare = rotated(normal(side, side, dtype=dtype)), rotated(normal(side, side, dtype=dtype))
    codes, scale = LOWP.hifloat8_quantize(x())
    codes = rotated(codes)
    # Each with the bytes that it has to move for an element.
    works = {
        "quantize per tensor": (lambda: LOWP.hifloat8_quantize(x()), 2 * width + 1),
        "quantize per row": (lambda: LOWP.hifloat8_quantize(x(), 15.0, [1, -1]), width + 1),
        "quantize per column": (lambda: LOWP.hifloat8_quantize(x(), 15.0, [-1, 1]), 2 * width + 1),
        "quantize, hybrid": (lambda: LOWP.hifloat8_quantize(x(), rounding="hybrid"), 2 * width + 1),
        "encode": (lambda: LOWP.hifloat8_encode(x(), scale), width + 1),
        "dequantize": (lambda: LOWP.hifloat8_dequantize(codes(), scale, dtype), width + 1),
    }
    for name, (ours, moved) in works.items():
        at_85_percent = round(moved / (2 * width) / 0.85, 2)
        compare(
            f"{name}, {dtype}, {side} x {side}",
            ours,
            {"copy": lambda: spare().copy_(x())},
            at_85_percent,
        )


def stored(matrix, letter):
    return matrix.t().contiguous() if letter == "T" else matrix


def seen(matrix, letter):
    return matrix.t() if letter == "T" else matrix


def gemm_alone(layout):
    """The many-row kernel on operands that are already decoded."""
    m, side = size(4096), size(8192)
    a = seen(stored(normal(m, side), layout[0]), layout[0])
    b = seen(stored(normal(side, side), layout[1]), layout[1])
    product = Product(Operand(a[None], None), Operand(b.t()[None], None), None, normal(m, side))
    compare(
        f"16-bit GEMM alone, {layout} {m} x {side} x {side}",
        lambda: gemm.multiply(product, (layout[0] == "N", layout[1] == "T")),
        {"cuBLAS bf16": lambda: a @ b},
    )


def dense(m, side, layout="NT", target=None, path=None):
    m, side = size(m), size(side)
    a, b = stored(normal(m, side), layout[0]), stored(normal(side, side), layout[1])
    (a_codes, a_scale), (b_codes, b_scale) = LOWP.hifloat8_quantize(a), LOWP.hifloat8_quantize(b)
    a8, b8 = normal(max(m, 16), side).to(E4M3), rotated(b.to(E4M3))
    b, b_codes, one = rotated(b), rotated(b_codes), torch.ones((), device=DEVICE)
    baselines = {"cuBLAS bf16": lambda: seen(a, layout[0]) @ seen(b(), layout[1])}
    if layout == "NT" and path is None:
        baselines["_scaled_mm e4m3"] = lambda: torch._scaled_mm(
            a8, b8().t(), one, one, out_dtype=BF16
        )
    few_rows = {None: tiles.FEW_ROWS, "in the loop": math.inf, "first": 0}[path]
    with mock.patch.object(tiles, "FEW_ROWS", few_rows):
        compare(
            f"matmul {layout} {m} x {side} x {side}" + (f", decoding {path}" if path else ""),
            lambda: LOWP.hifloat8_matmul(a_codes, b_codes(), a_scale, b_scale, layout, BF16),
            baselines,
            target,
        )


def weight_only(m, group, graph=True):
    side = size(8192)
    x, weight = normal(size(m), side), normal(side, side)
    codes, scale = LOWP.hifloat8_quantize(weight, 15.0, [1, min(group or side, side)])
    weight, codes = rotated(weight), rotated(codes)
    compare(
        f"bf16 a, {len(x)} x {side} x {side}, groups of {group or side}" + ", eager" * (not graph),
        lambda: LOWP.hifloat8_matmul(x, codes(), None, scale, "NT"),
        {"cuBLAS bf16": lambda: x @ weight().t()},
        graph=graph,
    )


def linear(m, side, target=None):
    m, side = size(m), size(side)
    x, weight, dy = (
        normal(m, side).requires_grad_(),
        normal(side, side).requires_grad_(),
        normal(m, side),
    )

    def step(function):
        return lambda: torch.autograd.grad(function(x, weight), (x, weight), dy)

    baselines = {"cuBLAS bf16": step(torch.nn.functional.linear)}
    work = f"linear forward + backward {m} x {side} x {side}, eager"
    compare(work, step(lowp_ops.linear), baselines, target, graph=False)


def grouped(experts, rows_each, side, layout, routing="even"):
    experts, rows_each, side = (2, 16, 32) if REHEARSAL else (experts, rows_each, side)
    ranks = torch.arange(1, experts + 1, device=DEVICE)
    shares = {"even": ranks**0, "skewed": 1 / ranks, "sparse": ranks % 16 == 1}[routing].double()
    ends = (shares.cumsum(0) / shares.sum() * experts * rows_each).round().int()
    a = normal(experts * rows_each, side)
    b = normal(len(a), side) if layout == "TN" else normal(experts, side, side)
    (a_codes, a_scale), (b_codes, b_scale) = LOWP.hifloat8_quantize(a), LOWP.hifloat8_quantize(b)
    left, right = seen(a, layout[0]), b.mT if layout[1] == "T" else b
    compare(
        f"grouped {layout}, {experts} x {rows_each} rows, {routing}, {side} x {side}",
        lambda: LOWP.hifloat8_grouped_matmul(
            a_codes, b_codes, ends, a_scale, b_scale, layout, 0, BF16
        ),
        {"_grouped_mm bf16": lambda: torch._grouped_mm(left, right, ends)},
    )


def on_fp8_cores(fast_accumulation):
    """What mapping the codes on to e4m3 would gain and lose. No op of ours does that."""
    m, side = size(4096), size(8192)
    a, b = (LOWP.hifloat8_quantize(normal(rows, side))[0] for rows in (m, side))
    values = [LOWP.hifloat8_dequantize(codes) for codes in (a, b)]
    exact = values[0].double() @ values[1].double().t()
    (a8, b8), undo = ((16 * each).to(E4M3) for each in values), torch.tensor(1 / 16, device=DEVICE)

    def ours():
        return LOWP.hifloat8_matmul(a, b, layout="NT")

    def mapped():
        options = {"out_dtype": torch.float32, "use_fast_accum": fast_accumulation}
        return torch._scaled_mm(a8, b8.t(), undo, undo, **options)

    errors = {"ours_error": float((ours() - exact).norm() / exact.norm())}
    with contextlib.suppress(RuntimeError, ValueError):  # `compare` records why
        errors["baseline_error"] = float((mapped() - exact).norm() / exact.norm())
    name = f"_scaled_mm e4m3, {'without' if fast_accumulation else 'with'} promotion"
    compare(f"exact product, float32 result, {m} x {side} x {side}", ours, {name: mapped}, **errors)


# The most telling come first, in case time runs out.
BENCHMARKS = [
    (codec, BF16),
    *((dense, m, 8192, "NT", 0.8) for m in (1, 16)),
    *((dense, m, 8192, layout, 1.25) for m in (4096, 16384) for layout in ("NT", "NN", "TN")),
    (linear, 4096, 8192, 1.3),
    (linear, 16384, 8192, 1.3),
    *((gemm_alone, layout) for layout in ("NT", "NN", "TN")),
    *(
        (dense, m, 8192, "NT", None, path)
        for m in (64, 128, 256, 512, 1024)
        for path in ("in the loop", "first")
    ),
    *((grouped, 8, 4096, 4096, layout) for layout in ("NT", "NN", "TN")),
    *((grouped, 128, rows, 2048, "NT") for rows in (4, 64, 256, 512)),
    (grouped, 128, 64, 2048, "NT", "skewed"),
    (grouped, 128, 1, 2048, "NT", "sparse"),
    (codec, BF16, 5120),
    *((dense, m, 4096) for m in (1, 4096)),
    *((weight_only, m, group) for m in (1, 4096) for group in (None, 128)),
    (weight_only, 1, None, False),
    (codec, torch.float32),
    *((on_fp8_cores, fast) for fast in (False, True)),
]


def main():
    failed = False
    with lowp_ops.use_backend("triton"):
        for benchmark, *arguments in BENCHMARKS:
            try:
                benchmark(*arguments)
            except Exception as error:  # the rest are still worth having
                failed = True
                work = f"{benchmark.__name__}{tuple(arguments)}"
                print(json.dumps({"work": work, "error": repr(error)}), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
