"""Threads, floating-point modes and scratch memory of the native kernels."""

import concurrent.futures

import pytest
import torch

import oracle
from oracle import assert_same_bits
from probes import run_python, threads


def work(ops, x, w):
    a, b = ops.quantize(x), ops.quantize(w, 15.0, [-1, 1])
    ends = torch.tensor([3, 150])
    return [
        *a,
        *b,
        ops.matmul(a[0], b[0], a[1], b[1]),
        ops.matmul(x[:2], b[0], None, b[1]),
        ops.matmul(x[:30], b[0], None, b[1]),
        ops.matmul(a[0][:64], a[0], a[1], a[1], "NT"),
        ops.matmul(x[:3], a[0], None, a[1], "NT"),
        ops.matmul(a[0][:83], a[0], a[1], a[1], "NT"),
        ops.matmul(a[0], a[0][:5], a[1], a[1], "NT"),
        ops.grouped_matmul(a[0], a[0], ends, a[1], a[1], "TN"),
    ]


def test_results_do_not_depend_on_threads(native):
    x, w = torch.randn(200, 700), torch.randn(700, 600)
    with threads(1):
        expected = work(native, x, w)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda _: work(native, x, w), range(3)))
    for count in (2, 5):
        with threads(count):
            runs.append(work(native, x, w))
    for results in runs:
        for actual, wanted in zip(results, expected, strict=True):
            assert_same_bits(actual, wanted)


def test_flushing_denormals_changes_no_code(native):
    x = torch.randn(300, 300) * 1e-39
    expected_codes, expected_scale = oracle.quantize(x)
    expected_values = oracle.dequantize(expected_codes, expected_scale)
    assert torch.set_flush_denormal(True)
    try:
        codes, scale = native.quantize(x)
        values = native.dequantize(codes, scale)
        assert x[0, 0] * 2 == 0  # the caller's mode is still in force
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(codes, expected_codes)
    assert_same_bits(values, expected_values)


@pytest.mark.parametrize("count", [1, 3])
def test_work_runs_on_torchs_threads_and_no_others(count):
    code = f"""
import glob, time, torch, lowp_ops
def ticks():
    stats = {{path: open(path).read() for path in glob.glob("/proc/self/task/*/stat")}}
    return {{id: int(text.rpartition(")")[2].split()[11]) for id, text in stats.items()}}
torch.set_num_threads({count})
codes = torch.ones(2048, 2048, dtype=torch.uint8)
torch.ops.lowp.hifloat8_matmul(codes[:1, :1], codes[:1, :1])
time.sleep(1)  # new threads spin for a moment
before = ticks()
for _ in range(3):
    torch.ops.lowp.hifloat8_matmul(codes, codes)
after = ticks()
busy = [after[id] - before[id] for id in before]
print(len(after) - len(before), sum(each > 0.1 * sum(busy) for each in busy))
"""
    variables = {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1", "LOWP_CPU_ISA": "avx2"}
    assert run_python(code, **variables).stdout.split() == ["0", str(count)]


def test_a_weight_is_never_decoded_whole():
    code = """
import re, torch, lowp_ops
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
torch.set_num_threads(2)
weight, scale = torch.ones(8192, 8192, dtype=torch.uint8), torch.ones(8192, 1)
torch.ops.lowp.hifloat8_matmul(weight[:1, :1], weight[:1, :1])
before = peak()
for rows in (1, 20, 100):
    for layout in ("NN", "NT"):
        torch.ops.lowp.hifloat8_matmul(weight[:rows], weight, None, scale, layout)
print(peak() - before)
"""
    assert int(run_python(code).stdout) < 16 << 10  # KiB; the weight in bf16 would be 128 MiB
