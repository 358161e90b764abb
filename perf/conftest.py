"""Times each op in turns with its baseline, and ends the run with a table of ratios."""

import ctypes
import platform
import time
from pathlib import Path

import pytest
import torch

from lowp_ops import _backends

_rows = []


def pytest_addoption(parser):
    parser.addoption(
        "--allocator",
        choices=["reuse", "default"],
        default="reuse",
        help="reuse: glibc keeps freed memory; default: large outputs fault in fresh pages",
    )
    parser.addoption("--threads", type=int, default=1, help="torch.set_num_threads")


def pytest_configure(config):
    torch.set_num_threads(config.getoption("threads"))
    if config.getoption("allocator") == "reuse":
        if platform.libc_ver()[0] != "glibc":
            raise pytest.UsageError("--allocator=reuse needs glibc; pass --allocator=default")
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        assert libc.mallopt(trim_threshold, -1)
        assert libc.mallopt(mmap_max, 0)


@pytest.fixture
def compare(benchmark, request):
    """compare(ours, baseline, ...) takes two functions of the round's number."""

    def run(ours, baseline, *, work, against, target=None, rounds=100):
        warmup = 2
        baseline_times = []

        def time_baseline():
            turn = len(baseline_times)
            start = time.perf_counter()
            baseline(turn)
            baseline_times.append(time.perf_counter() - start)
            return (turn,), {}

        benchmark.pedantic(ours, setup=time_baseline, rounds=rounds, warmup_rounds=warmup)
        ours_time, baseline_time = benchmark.stats["min"], min(baseline_times[warmup:])
        benchmark.extra_info.update(baseline=against, baseline_min=baseline_time, target=target)
        _rows.append((work, against, ours_time, baseline_time, target))

    return run


def _processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if not _rows:
        return
    backend = _backends.name_for("cpu")
    threads, allocator = config.getoption("threads"), config.getoption("allocator")
    # The targets are set for one thread on AVX-512, with memory reused.
    description = _backends.load(backend).describe()
    judged = description.startswith("tier avx512") and threads == 1 and allocator == "reuse"
    write = terminalreporter.write_line
    terminalreporter.section("time over the baseline's (fastest rounds; lower is better)")
    write(f"{_processor()}, torch {torch.__version__}, backend {backend}: {description}")
    write(f"{threads} thread(s), allocator: {allocator}\n")
    write(f"{'work':<42}{'baseline':<22}{'ours ms':>9}{'base ms':>9}{'ratio':>7}  target")
    for work, against, ours, baseline, target in _rows:
        ratio = ours / baseline
        verdict = f"{target} {'met' if ratio <= target else 'MISSED'}" if target and judged else ""
        write(
            f"{work:<42}{against:<22}{ours * 1e3:9.3f}{baseline * 1e3:9.3f}{ratio:7.2f}  {verdict}"
        )
