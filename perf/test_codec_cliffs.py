"""Each awkward case of the four codec ops against its nearest easy one."""

import functools
import itertools
import math

import pytest
import torch

from inputs import ROTATED_BYTES, SIZE, normal, short_name

ops = torch.ops.lowp
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SQUARE, ODD = (SIZE, SIZE), (SIZE + 3, SIZE - 3)
ELEMENTS = SIZE * SIZE
BLOCKS = {"tensor": None, "row": [1, -1], "column": [-1, 1], "128": [1, 128]}
OPS = ["quantize", "dequantize"]
STRIDES = {
    "transposed": lambda rows, columns: (1, rows),
    "padded rows": lambda rows, columns: (columns + 5, 1),
    "every other column": lambda rows, columns: (2 * columns, 2),
    "every third column": lambda rows, columns: (3 * columns, 3),
    "expanded rows": lambda rows, columns: (0, 1),
    "expanded columns": lambda rows, columns: (1, 0),
}
DATA = {
    "normal": lambda x: x,
    "zeros": torch.zeros_like,
    "subnormal": lambda x: x * 2.0**-130,
    "NaN and Inf": lambda x: x.where(x.abs() < 1, torch.where(x > 0, math.inf, math.nan)),
    "all binades": lambda x: x * torch.exp2(8 * x.flip(0)),
}
_turns = itertools.count()


@functools.lru_cache(maxsize=3)
def memory(dtype, data):
    """What all cases take their inputs from. It is several times the size of the cache."""
    values = DATA[data](normal(1 << 18, dtype=FP32))
    values = ops.hifloat8_encode(values) if dtype == torch.uint8 else values.to(dtype)
    return values.repeat(2 * ROTATED_BYTES // values.nbytes)


@pytest.fixture(scope="module", autouse=True)
def free_memory():
    yield
    memory.cache_clear()


def case(op, shape=SQUARE, block=None, dtype=BF16, layout=None, offset=0, data="normal", **options):
    """A call of `op`, each time on another stretch of memory."""
    source = memory(torch.uint8 if op == "dequantize" else dtype, data)
    strides = STRIDES[layout](*shape) if layout else torch.empty(shape, device="meta").stride()
    span = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
    step = (span + offset + 4095) // 4096 * 4096
    starts = range(offset, len(source) - span + 1, step)[:32]
    views = [source.as_strided(shape, strides, start) for start in starts]
    scale = ops.hifloat8_amax(torch.empty(shape, device="meta"), block)
    scale = torch.full(scale.shape, 2.0**-126 if data == "subnormal" else 0.3)
    call = {
        "amax": lambda x: ops.hifloat8_amax(x, block, **options),
        "quantize": lambda x: ops.hifloat8_quantize(x, 15.0, block, **options),
        "encode": lambda x: ops.hifloat8_encode(x, scale, **options),
        "dequantize": lambda x: ops.hifloat8_dequantize(x, scale, dtype),
    }[op]
    return lambda turn: call(views[next(_turns) % len(views)])


@pytest.fixture
def versus(cliff):
    """versus(op, name, changes, against, **shared): `shared` alone describes the neighbour."""

    def run(op, name, changes, against, *, heavier=1.0, **shared):
        ours = {**shared, **changes}
        elements = [math.prod(each.get("shape", SQUARE)) for each in (ours, shared)]
        cliff(
            case(op, **ours),
            case(op, **shared),
            work=f"{op} {short_name(ours.get('dtype', BF16))}, {name}",
            against=against,
            work_ratio=heavier * elements[0] / elements[1],
            rounds=8,
        )

    return run


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("per", ["tensor", "row", "column"])
def test_unaligned_sizes(versus, op, per):
    versus(op, f"{list(ODD)} per {per}", {"shape": ODD}, str(list(SQUARE)), block=BLOCKS[per])


@pytest.mark.parametrize("op", OPS)
def test_offset(versus, op):
    versus(op, "offset by one element", {"offset": 1}, "aligned")


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("layout", [each for each in STRIDES if each != "transposed"])
def test_strides(versus, op, layout):
    # The work is the bytes that move, and the cache lines of a strided row come with their gaps.
    step = max(1, STRIDES[layout](*SQUARE)[1])
    read, written = {"quantize": (4, 1), "dequantize": (1, 2)}[op]
    heavier = (read * step + written) / (read + written)
    versus(op, layout, {"layout": layout}, "contiguous, by bytes moved", heavier=heavier)


@pytest.mark.parametrize(
    ("op", "dtype", "per"),
    [
        *(("quantize", BF16, per) for per in BLOCKS),
        ("quantize", FP32, "tensor"),
        *((op, BF16, "tensor") for op in ("amax", "encode", "dequantize")),
    ],
    ids=str,
)
def test_transposed(versus, op, dtype, per):
    # A transposed row runs across all of memory, and needs two passes as a contiguous column does.
    like = "column" if per == "row" else per
    changes = {"layout": "transposed", "block": BLOCKS[per]}
    shared = {"dtype": dtype, "block": BLOCKS[like]}
    versus(op, f"transposed, per {per}", changes, f"contiguous, per {like}", **shared)


@pytest.mark.parametrize(
    ("shape", "aligned"),
    [(ODD, SQUARE), ((15, 1 << 19), (16, 1 << 19)), ((1 << 19, 15), (1 << 19, 16))],
    ids=str,
)
def test_transposed_and_unaligned(versus, shape, aligned):
    name, against = f"transposed {list(shape)}", f"transposed {list(aligned)}"
    versus("quantize", name, {"shape": shape}, against, shape=aligned, layout="transposed")


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("width", [3, 65, 257, 1 << 16, 1 << 20])
def test_short_and_long_columns(versus, op, width):
    shape = ELEMENTS // width, width
    versus(op, f"{list(shape)} per column", {"shape": shape}, str(list(SQUARE)), block=[-1, 1])


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("group", "aligned"),
    [(3, 4), (7, 8), (17, 16), (33, 32), (100, 128), (257, 256), (1025, 1024), (2**20 + 1, 2**20)],
)
def test_unaligned_groups_and_rows(versus, op, group, aligned):
    """In a contiguous tensor, rows with a scale each and groups within rows are the same work."""
    elements = ELEMENTS if group > 8 else ELEMENTS // 4
    changes = {"shape": (elements // group, group)}
    shared = {"shape": (elements // aligned, aligned), "block": [1, -1]}
    versus(op, f"groups of {group}", changes, f"groups of {aligned}", **shared)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    "block", [[1, -1], [-1, 1], [1, 128], [1, 32], [32, 1], [32, 32], [128, 128]], ids=str
)
def test_granularity(versus, op, block):
    versus(op, f"block {block}", {"block": block}, "per tensor")


@pytest.mark.parametrize("op", ["amax", *OPS])
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=short_name)
def test_types(versus, op, dtype):
    heavier = {"amax": 2, "quantize": 9 / 5, "dequantize": 5 / 3}[op] if dtype == FP32 else 1
    versus(op, "per tensor", {"dtype": dtype}, "bf16, by bytes moved", heavier=heavier)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=short_name)
@pytest.mark.parametrize("per", ["tensor", "128"])
def test_hybrid_rounding(versus, dtype, per):
    shared = {"dtype": dtype, "block": BLOCKS[per]}
    versus("quantize", f"hybrid, per {per}", {"rounding": "hybrid"}, "nearest", **shared)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("data", [each for each in DATA if each != "normal"])
def test_awkward_data(versus, op, data):
    versus(op, data, {"data": data}, "normal data")


@pytest.mark.parametrize("block", [[1, -1, -1], [1, 1, -1], [1, -1, 1]], ids=str)
def test_many_small_experts(versus, block):
    changes = {"shape": (256, 250, 262)}
    shared = {"shape": (8, 2048, 1024), "block": block}
    versus("quantize", f"256 experts, block {block}", changes, "8 experts", **shared)


@pytest.mark.parametrize("per", ["tensor", "row", "column"])
def test_mostly_padding(versus, per):
    changes = {"valid_rows": torch.tensor(SIZE // 16)}
    name = f"15/16 padding rows, per {per}"
    versus("quantize", name, changes, "no padding", block=BLOCKS[per])


AVX2_CASES = {
    "unaligned, per row": ({"shape": ODD, "block": [1, -1]}, "per tensor"),
    "per column": ({"block": [-1, 1]}, "per tensor"),
    "groups of 33": ({"shape": (ELEMENTS // 33, 33), "block": [1, -1]}, "per tensor"),
    "transposed": ({"layout": "transposed"}, "contiguous"),
    "NaN and Inf": ({"data": "NaN and Inf"}, "normal data"),
}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("name", AVX2_CASES)
def test_avx2(versus, tier, op, name):
    tier("avx2")
    versus(op, f"avx2, {name}", *AVX2_CASES[name])


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=short_name)
def test_avx2_hybrid_rounding(versus, tier, dtype):
    tier("avx2")
    versus("quantize", "avx2, hybrid", {"rounding": "hybrid"}, "nearest", dtype=dtype)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("unaligned", {"shape": ODD}),
        ("per column", {"block": [-1, 1]}),
        ("transposed", {"layout": "transposed"}),
    ],
)
def test_two_threads(versus, name, changes):
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        versus("quantize", f"two threads, {name}", changes, "aligned, per tensor")
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("per", ["tensor", "column", "128"])
@pytest.mark.parametrize("layout", [None, "transposed"])
def test_growth(growth, op, per, layout):
    small, large = (case(op, (rows, SIZE), BLOCKS[per], layout=layout) for rows in (1024, 10240))
    work = f"{op} bf16, {layout or 'contiguous'}, per {per}"
    growth(small, large, work=work, work_ratio=10, rounds=5)
