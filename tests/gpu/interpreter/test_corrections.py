"""lowp_triton.interpreter leans on Triton's private names, so each correction has a test."""

import sys

import pytest
import torch
import triton
import triton.language as tl

import lowp_triton  # noqa: F401 (applies the corrections)

from oracle import assert_same_bits, every_pattern
from probes import run, run_python


@triton.jit
def cast(x, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty))


def casted(x, dtype):
    out = torch.empty_like(x, dtype=dtype)
    cast[(1,)](x, out, x.numel())
    return out


def test_casts_to_bfloat16_round_to_nearest_even():
    high = every_pattern(torch.bfloat16).float().view(torch.int32)
    x = torch.cat([high + low for low in (1, 0x7FFF, 0x8000, 0x8001)]).view(torch.float32)
    assert_same_bits(casted(x, torch.bfloat16), x.bfloat16())
    halves = every_pattern(torch.float16)
    assert_same_bits(casted(halves, torch.bfloat16), halves.bfloat16())


def test_casts_from_bfloat16_keep_subnormals():
    x = every_pattern(torch.bfloat16)
    assert_same_bits(casted(x, torch.float32), x.float())


@triton.jit
def multiply(a, b, out, steps):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    sums = tl.zeros((16, 16), tl.float32)
    for step in range(steps):
        sums = tl.dot(tl.load(a + 256 * step + at), tl.load(b + 256 * step + at), sums)
    tl.store(out + at, sums)


def test_a_bfloat16_dot_in_a_loop_of_run_time_length():
    a, b = torch.randint(-100, 100, (2, 3, 16, 16)).bfloat16()
    out = torch.empty(16, 16)
    multiply[(1,)](a, b, out, 3)
    assert torch.equal(out, (a.float() @ b.float()).sum(0))


@triton.jit
def fma(operands, out):
    tl.store(out, tl.fma(tl.load(operands), tl.load(operands + 1), tl.load(operands + 2)))


@pytest.mark.parametrize(
    ("operands", "expected"),
    [
        ((1 + 2**-23, 1 - 2**-23, -1), -(2**-46)),
        # The product is a tie, and float64 would lose the term that breaks it.
        ((1 + 2**-12, 1 + 2**-12, 2**-80), 1 + 2**-11 + 2**-23),
        ((1 + 2**-12, 1 + 2**-12, -(2**-80)), 1 + 2**-11),
    ],
)
def test_fma_rounds_once(operands, expected):
    out = torch.empty(())
    fma[(1,)](torch.tensor(operands), out)
    assert out.item() == expected


def test_the_corrections_load_only_under_the_interpreter():
    code = "import sys, lowp_triton; print('lowp_triton.interpreter' in sys.modules)"
    assert run_python(code, TRITON_INTERPRET="0").stdout == "False\n"


def test_check_passes_without_a_warning():
    command = sys.executable, "-W", "error::RuntimeWarning", "-m", "lowp_ops", "check"
    shown = run(*command, LOWP_BACKEND="triton", TRITON_INTERPRET="1").stdout
    assert "Backend triton on cpu" in shown
    assert "large cases were left out" in shown
