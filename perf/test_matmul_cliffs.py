"""Each awkward product against its nearest plain one, for each unit of work."""

import functools
from dataclasses import dataclass, replace

import pytest
import torch

import lowp_ops  # noqa: F401  registers the ops

import machine
from inputs import ROTATED_BYTES, normal

ops = torch.ops.lowp
LAYOUTS = ("NT", "NN", "TN", "TT")
ALL = -1  # a block that covers its whole dimension
# About how many multiply-adds a core does while memory delivers one byte.
MULTIPLY_ADDS_A_BYTE = 6 if machine.HAS_BF16 else 3


@functools.cache
def pool(dtype):
    """Numbers for every operand, more of them than the cache holds."""
    piece = normal(1 << 20, dtype=torch.float32)
    piece = ops.hifloat8_encode(piece) if dtype == torch.uint8 else piece.to(dtype)
    return piece.repeat(2 * ROTATED_BYTES // piece.nbytes)


def views(dtype, *shape, step=1, offset=0):
    """A function from a round's number to one of many tensors in the pool."""
    numbers, size = pool(dtype)[offset:], torch.Size(shape).numel() * step
    pitch = -(-size // 4096) * 4096
    starts = range(0, len(numbers) - size + 1, pitch)[:256]
    made = [numbers[start : start + size : step].view(shape) for start in starts]
    return lambda turn: made[turn % len(made)]


@dataclass(frozen=True)
class Product:
    layout: str = "NT"
    m: int = 1
    n: int = 4096
    k: int = 4096
    a: torch.dtype = torch.uint8
    out: torch.dtype = torch.bfloat16
    a_block: tuple[int, int] = (ALL, ALL)  # (rows, K) that share a scale
    b_block: tuple[int, int] = (ALL, ALL)  # (columns, K)
    a_step: int = 1
    b_step: int = 1
    offset: int = 0

    def _blocks(self, rows, block):
        sizes = (rows, self.k)
        return [1 if each == ALL else size // each for size, each in zip(sizes, block, strict=True)]

    @property
    def work(self):
        """Multiply-adds, or the bytes that must move where those take longer."""
        scales = (self._blocks(self.m, self.a_block), self._blocks(self.n, self.b_block))
        moved = self.k * (self.m * self.a.itemsize * self.a_step + self.n * self.b_step)
        moved += self.m * self.n * self.out.itemsize + sum(4 * rows * k for rows, k in scales)
        return max(self.m * self.n * self.k, moved * MULTIPLY_ADDS_A_BYTE)

    def case(self, first_turn=0):
        def operand(dtype, rows, block, k_is_last, step):
            order = slice(None, None, 1 if k_is_last else -1)
            data = views(dtype, *(rows, self.k)[order], step=step, offset=self.offset)
            if dtype != torch.uint8:
                return data, lambda turn: None
            return data, views(torch.float32, *self._blocks(rows, block)[order])

        a, a_scale = operand(self.a, self.m, self.a_block, self.layout[0] == "N", self.a_step)
        b, b_scale = operand(torch.uint8, self.n, self.b_block, self.layout[1] == "T", self.b_step)

        def run(turn):
            turn += first_turn
            scales = a_scale(turn), b_scale(turn)
            return ops.hifloat8_matmul(a(turn), b(turn), *scales, self.layout, self.out)

        return run

    def __str__(self):
        def scales(operand, block):
            sizes = ("all" if each == ALL else each for each in block)
            return "{} in blocks of [{}, {}]".format(operand, *sizes)

        details = {
            "n": f"N = {self.n}",
            "k": f"K = {self.k}",
            "a": f"{self.a} `a`".removeprefix("torch."),
            "out": f"{self.out} result".removeprefix("torch."),
            "a_block": scales("`a`", self.a_block),
            "b_block": scales("`b`", self.b_block),
            "a_step": "every other column of `a`",
            "b_step": "every other column of `b`",
            "offset": "unaligned start",
        }
        changed = [
            text for name, text in details.items() if getattr(self, name) != getattr(Product, name)
        ]
        return ", ".join([self.layout, f"M = {self.m}", *changed])


def sized(layout, m, **changes):
    """With many rows, a narrower product takes the same time for each unit, and ends sooner."""
    return Product(layout, m, **{"n": 4096 if m <= 64 else 768, **changes})


def pairs():
    def vary(plain, **changes):
        return replace(plain, **changes), plain

    for layout in ("NT", "NN"):
        for m, aligned in (2, 1), (5, 4), (7, 8), (9, 8), (13, 16), (17, 16), (33, 32), (129, 128):
            yield sized(layout, m), sized(layout, aligned)
        yield vary(sized(layout, 4096), m=4095)
    for m in (1, 8, 16, 64, 512):
        for layout in LAYOUTS[1:]:
            yield vary(sized("NT", m), layout=layout)
    for n in (1, 8, 16, 33):
        yield Product("NT", 4096, n), Product("NT", n, 4096)
    yield Product("NN", 4096, 8), Product("NT", 8, 4096)
    yield Product("TN", 4096, 8), Product("NN", 8, 4096)

    for layout in ("NT", "NN"):
        for m in (1, 4, 16, 512):
            plain = sized(layout, m)
            yield vary(plain, n=plain.n - 1, k=4097)
            yield vary(plain, n=plain.n // 8, k=32768)
            yield vary(plain, offset=1)
            yield vary(plain, a_step=2)
            yield vary(plain, b_step=2)
            yield vary(plain, out=torch.float32)
            for dtype in (torch.bfloat16, torch.float16, torch.float32):
                yield vary(plain, a=dtype)
            yield vary(plain, a_block=(1, ALL), b_block=(1, ALL))
            yield vary(plain, a_block=(1, 128), b_block=(128, 128))
            yield vary(plain, b_block=(ALL, 1))
            for group in (128, 32, 16, 1):
                yield vary(plain, b_block=(1, group))
            for group in (48, 33):
                yield vary(replace(plain, k=4224), b_block=(1, group))
            yield vary(replace(plain, k=128), k=100)


@pytest.mark.parametrize(("awkward", "plain"), list(pairs()), ids=str)
def test_dense(cliff, awkward, plain):
    cliff(
        awkward.case(),
        plain.case(first_turn=7),  # not the buffers that the other has just cached
        work=f"matmul {awkward}",
        against=str(plain),
        work_ratio=awkward.work / plain.work,
    )


@pytest.mark.parametrize("layout", ["NT", "NN"])
@pytest.mark.parametrize("m", [1, 4, 16, 512])
@pytest.mark.parametrize("group", [ALL, 128])
def test_avx2(cliff, tier, layout, m, group):
    product = sized(layout, m, b_block=(1, group))
    a, b = normal(m, product.k, dtype=torch.float32), views(torch.float32, product.n, product.k)
    orient = torch.t if layout == "NT" else lambda each: each.view(product.k, product.n)
    tier("avx2")
    cliff(
        product.case(),
        lambda turn: torch.mm(a, orient(b(turn))),
        work=f"matmul on avx2, {product}",
        against="float32 torch.mm",
    )


@pytest.mark.parametrize(
    "small",
    [
        Product("NT", 1, 1024, 3200),
        Product("NN", 4, 1024, 3200, b_block=(1, 128)),
        Product("NT", 16, 1024, 3200, b_step=2),
        Product("NT", 400, 384, 3200, a=torch.bfloat16, b_block=(1, 32)),
        Product("TN", 400, 384, 3200),
    ],
    ids=str,
)
@pytest.mark.parametrize("size", ["m", "n", "k"])
def test_growth(growth, small, size):
    large = replace(small, **{size: 10 * getattr(small, size)})
    growth(
        small.case(),
        large.case(first_turn=3),
        work=f"matmul {small}, ten times {size.upper()}",
        work_ratio=large.work / small.work,
    )


def grouped(layout, counts, n=768, k=512):
    counts, rows = torch.tensor(counts), sum(counts)
    a = views(torch.uint8, rows, k)
    b_shapes = {"NT": (len(counts), n, k), "NN": (len(counts), k, n), "TN": (rows, n)}
    b = views(torch.uint8, *b_shapes[layout])
    return lambda turn: ops.hifloat8_grouped_matmul(
        a(turn), b(turn), counts, None, None, layout, 1, torch.bfloat16
    )


@pytest.mark.parametrize("layout", ["NT", "NN"])
@pytest.mark.parametrize("rows", [1, 16, 128])
def test_mostly_empty_experts(cliff, layout, rows):
    counts = [rows, *[0] * 31] * 8
    cliff(
        grouped(layout, counts, n=512, k=1024),
        grouped(layout, [rows] * 8, n=512, k=1024),
        work=f"grouped {layout}, 8 of 256 experts with {rows} rows",
        against="8 experts",
    )


def test_weight_gradients_of_mostly_empty_experts(cliff):
    out = torch.empty(256, 512, 256, dtype=torch.bfloat16)
    cliff(
        grouped("TN", [16, *[0] * 31] * 8, n=256),
        lambda turn: out.fill_(1),
        work="grouped TN, 8 of 256 experts with 16 rows",
        against="filling the result",
        rounds=40,  # the heap can take a while to stop growing by a result in each
    )


@pytest.mark.parametrize("layout", ["NT", "NN", "TN"])
def test_ragged_groups(cliff, layout):
    cliff(
        grouped(layout, [1, 45, 3, 15] * 16),
        grouped(layout, [16] * 64),
        work=f"grouped {layout}, 64 experts with 1 to 45 rows",
        against="16 rows each",
        rounds=6,
    )


@pytest.mark.parametrize("layout", ["NT", "NN", "TN"])
def test_growth_of_experts(growth, layout):
    growth(
        grouped(layout, [5, 0, 40, 0] * 6),
        grouped(layout, [5, 0, 40, 0] * 60),
        work=f"grouped {layout}, ten times the experts",
        work_ratio=10,
        rounds=4,
    )
