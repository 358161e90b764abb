"""Times each op in turns with its baselines, and ends the run with a table of ratios."""

import contextlib
import itertools
import math
import time
from pathlib import Path

import pytest
import torch

from lowp_ops import _backends

import machine
import measure
import rows

_rows = []
CLIFF_SECONDS = 0.1
RACE_SECONDS, MOST_ROUNDS = 0.2, 200
TIME_GROWTH_LIMIT = 1.1  # no faster than the work, to within the noise
SCRATCH_FLOOR = 256 << 10  # less than this is lost among Python's own allocations


def pytest_addoption(parser):
    parser.addoption(
        "--allocator",
        choices=["reuse", "default"],
        default="reuse",
        help="reuse: glibc keeps freed memory; default: large outputs fault in fresh pages",
    )
    parser.addoption("--threads", type=int, default=1, help="where a benchmark does not set them")
    parser.addoption("--quick", action="store_true", help="one round, to see that everything runs")
    parser.addoption("--rows", type=Path, metavar="FILE", help="also write the rows as JSON")


def pytest_configure(config):
    torch.set_num_threads(config.getoption("threads"))
    if config.getoption("allocator") == "reuse":
        if not measure.HAS_GLIBC:
            raise pytest.UsageError("--allocator=reuse needs glibc; pass --allocator=default")
        measure.keep_freed_memory()


@pytest.fixture
def quick(pytestconfig):
    return pytestconfig.getoption("quick")


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, until the test ends."""
    first = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(first)


@pytest.fixture(params=sorted({1, machine.ALL_THREADS}), ids="{}_threads".format)
def threads(request, set_threads):
    """Runs a benchmark on one thread, and again on all."""
    set_threads(request.param)
    return request.param


@pytest.fixture
def record(pytestconfig):
    """Adds a `rows.Row`, with the conditions that hold just now."""

    def add(*, device="cpu", **fields):
        name = _backends.name_for(device)
        conditions = {
            "backend": f"{name}, {_backends.load(name).describe().partition(' (')[0]}",
            "threads": torch.get_num_threads(),
            "allocator": pytestconfig.getoption("allocator"),
        }
        _rows.append(rows.Row(**conditions | fields))

    return add


@pytest.fixture
def race(benchmark, quick):
    """Returns each named case's fastest round, and its error if a result is `expected`.

    Without `rounds`, the first case sets their number. Cases that are far behind get fewer.
    """

    def run(cases, *, rounds=None, expected=None):
        errors = dict.fromkeys(cases)
        for name, case in cases.items():
            result = case(0)  # which also warms it up
            if expected is not None:
                errors[name] = measure.relative_error(result, expected)
                assert errors[name] < measure.TOLERANCE, f"{name} gives a wrong result"
        first, *others = cases.values()
        turns = measure.Turns(others, math.inf if rounds else 3 * RACE_SECONDS, drops_laggards=True)
        if not rounds:
            start = time.perf_counter()
            first(0)
            rounds = int(RACE_SECONDS / (time.perf_counter() - start))
            rounds = min(max(rounds, measure.MIN_ROUNDS), MOST_ROUNDS)
        benchmark.pedantic(
            first, setup=lambda: ((turns.take(),), {}), rounds=1 if quick else rounds
        )
        times = dict(zip(cases, [benchmark.stats["min"], *turns.fastest()], strict=True))
        benchmark.extra_info.update({str(name): each for name, each in times.items()})
        return times, errors

    return run


@pytest.fixture
def compare(race, record, pytestconfig):
    """Records a row for each of our cases against each baseline. Cases are `measure.Case`s.

    `ours` is one case, or maps columns to cases. `baselines` maps names to cases, and `targets`
    maps the same names to ratios. Targets are set for one thread on `tier`, with memory reused.
    A baseline may also map the names of its variants to cases, and then the fastest counts.
    """

    def run(ours, baselines, *, targets=None, tier="avx512", rounds=None, expected=None, **fields):
        if callable(ours):
            ours = {fields.pop("column", ""): ours}
        variants = {
            name: {"": each} if callable(each) else each for name, each in baselines.items()
        }
        theirs = {(name, key): case for name in variants for key, case in variants[name].items()}
        times, errors = race(ours | theirs, rounds=rounds, expected=expected)
        backend = _backends.load(_backends.name_for(fields.get("device", "cpu")))
        is_judged = (
            backend.describe().split()[:2] == ["tier", tier]
            and torch.get_num_threads() == 1
            and pytestconfig.getoption("allocator") == "reuse"
        )
        for column, against in itertools.product(ours, baselines):
            best = min(((against, key) for key in variants[against]), key=times.get)
            record(
                column=column,
                ours=times[column],
                error=errors[column],
                against=against,
                baseline=times[best],
                variant=best[1],
                baseline_error=errors[best],
                target=(targets or {}).get(against) if is_judged else None,
                **fields,
            )

    return run


@pytest.fixture
def cliff(record, quick):
    """Records a case's time for each unit of work, over its neighbour's."""

    def run(
        case, neighbour, *, work, against, work_ratio=1.0, limit=1.5, rounds=None, table="cliffs"
    ):
        ours, theirs = measure.fastest([case, neighbour], CLIFF_SECONDS, 1 if quick else rounds)
        figures = {"ours": ours / work_ratio, "baseline": theirs, "target": limit}
        record(table=table, work=work, against=against, **figures)

    return run


@pytest.fixture
def growth(cliff, record):
    """Records how time and scratch memory grow for each unit of work. Both cases return outputs."""

    def run(small, large, *, work, work_ratio, rounds=None):
        names = {"work": work, "against": "the small size"}
        options = {"work_ratio": work_ratio, "limit": TIME_GROWTH_LIMIT, "rounds": rounds}
        cliff(large, small, table="time growth", **names, **options)
        less, more = (max(measure.scratch_bytes(each), SCRATCH_FLOOR) for each in (small, large))
        figures = {"ours": more / work_ratio, "baseline": less, "target": 1.0}
        record(table="scratch growth", unit="B", **names, **figures)

    return run


@pytest.fixture
def tier():
    """`tier("avx2")` switches our kernels until the test ends, or until a `with` on it does."""
    from lowp_ops._backends import _cpu

    _backends.load("cpu")  # loading it sets the tier, which would undo a switch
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


def pytest_sessionfinish(session):
    if path := session.config.getoption("rows"):
        rows.write(path, {}, _rows)


def _line(row):
    factor, unit = {"s": (1e3, "ms"), "B": (1e-6, "MB")}.get(row.unit, (1, row.unit))
    line = f"{row.label:<60} {row.baseline_name:<28}{row.threads:>3}{row.ours * factor:10.3f}"
    if row.baseline is None:
        return f"{line}{'':10} {unit}"
    verdict = f"{row.target:.3g} {'MISSED' if row.is_missed else 'met'}" if row.target else ""
    return f"{line}{row.baseline * factor:10.3f} {unit:<5}{row.ratio:6.3f}  {verdict}"


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if not _rows:
        return
    write = terminalreporter.write_line
    terminalreporter.section("ours over the baseline (fastest rounds; lower is better)")
    allocator = config.getoption("allocator")
    write(f"host {machine.processor()}, torch {torch.__version__}, allocator: {allocator}")
    for backend in dict.fromkeys(row.backend for row in _rows):
        write(f"\nbackend {backend}")
        write(f"{'work':<61}{'baseline':<24}threads{'ours':>10}{'theirs':>10}{'ratio':>12}  target")
        for row in rows.select(_rows, backend=backend):
            write(_line(row))
