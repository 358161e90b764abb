"""The kernels on emulated processors. Needs Debian's qemu-user and g++-aarch64-linux-gnu."""

import re
import tempfile
from pathlib import Path

import pytest

import instructions
from probes import ROOT, run

pytestmark = pytest.mark.slow


def build(options, targets):
    """Where setup.py would build. With its compiler flags too, ccache has the objects already."""
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as folder:
        run(
            "cmake",
            "-S",
            ROOT,
            "-B",
            folder,
            "-GNinja",
            *instructions.STAND_ALONE_OPTIONS,
            *options,
        )
        command = ["cmake", "--build", folder, "--parallel", 2, "--target", *targets]
        log = run(*command, CCACHE_BASEDIR=ROOT).stdout
        assert not re.search(r"(:\d+|cc1plus): warning:", log), log
        yield Path(folder)


@pytest.fixture(scope="module")
def x86():
    yield from build([], ["self_test"])


@pytest.fixture(scope="module")
def aarch64():
    yield from build(instructions.CROSS_OPTIONS, ["self_test", "instructions"])


def test_aarch64_gives_the_codes_of_x86(aarch64, x86):
    *_, digest = run(x86 / "self_test").stdout.split()
    # This processor has Armv8.0 and no extension that a kernel could use.
    shown = run("qemu-aarch64", "-cpu", "cortex-a53", aarch64 / "self_test").stdout
    assert shown.split() == ["portable", "neon", digest]


def test_neon_takes_half_of_portables_instructions_at_one_row(aarch64):
    program, case = aarch64 / "instructions", instructions.CASES["Matmul, 1 row"]
    portable, neon = (
        instructions.for_each_weight(program, tier, case) for tier in instructions.TIERS
    )
    assert 1 / 4 < neon <= portable / 2  # one instruction multiplies four weights


def test_older_x86_processors_meet_no_newer_instruction(x86):
    for processor, tiers in {"Nehalem": ["portable"], "Haswell": ["portable", "avx2"]}.items():
        shown = run("qemu-x86_64", "-cpu", processor, x86 / "self_test", "--brief").stdout
        assert shown.split()[:-1] == tiers
    # The linker could hand a weak symbol, built with wide instructions, to any other file.
    objects = list(x86.rglob("avx*.o"))
    assert len(objects) == 3
    assert " W " not in run("nm", "--defined-only", *objects).stdout
