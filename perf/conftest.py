"""Times each op in turns with its baseline, and ends the run with a table of ratios."""

import contextlib
import platform
import time
from pathlib import Path

import pytest
import torch

from lowp_ops import _backends

import measure

_rows = []
CLIFF_SECONDS = 0.2
SCRATCH_FLOOR = 256 << 10  # less than this is lost among Python's own allocations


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
        if not measure.HAS_GLIBC:
            raise pytest.UsageError("--allocator=reuse needs glibc; pass --allocator=default")
        measure.keep_freed_memory()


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


@pytest.fixture
def cliff():
    """Records a case's time for each unit of work, over its neighbour's."""

    def run(case, neighbour, *, work, against, work_ratio=1.0, limit=1.5, rounds=None):
        ours, theirs = measure.fastest([case, neighbour], CLIFF_SECONDS, rounds)
        _rows.append((work, against, ours / work_ratio, theirs, limit))

    return run


@pytest.fixture
def growth(cliff):
    """Records how time and scratch memory grow for each unit of work. Both cases return outputs."""

    def run(small, large, *, work, work_ratio, limit=1.5, rounds=None):
        options = {"work_ratio": work_ratio, "limit": limit, "rounds": rounds}
        cliff(large, small, work=work, against="the small size", **options)
        less, more = (max(measure.scratch_bytes(each), SCRATCH_FLOOR) for each in (small, large))
        _rows.append((work, "scratch, MB", more / work_ratio / 1e9, less / 1e9, limit))

    return run


@pytest.fixture
def tier():
    """`tier("avx2")` switches our kernels until the test ends, or until a `with` on it does."""
    from lowp_ops._backends import _cpu

    first = _cpu.current_tier()

    def switch(name):
        if name not in _cpu.supported_tiers():
            pytest.skip(f"this processor cannot run the tier {name}")
        restore = contextlib.ExitStack()
        restore.callback(_cpu.set_tier, _cpu.current_tier())
        _cpu.set_tier(name)
        return restore

    yield switch
    _cpu.set_tier(first)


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
    write(f"{'work':<60}{'baseline':<22}{'ours ms':>9}{'base ms':>9}{'ratio':>7}  target")
    for work, against, ours, baseline, target in _rows:
        ratio = ours / baseline
        verdict = f"{target} {'met' if ratio <= target else 'MISSED'}" if target and judged else ""
        write(
            f"{work:<60}{against:<22}{ours * 1e3:9.3f}{baseline * 1e3:9.3f}{ratio:7.2f}  {verdict}"
        )
