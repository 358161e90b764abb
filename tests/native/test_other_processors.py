"""The kernels on emulated processors. Needs Debian's qemu-user and g++-aarch64-linux-gnu."""

import re
import tempfile
from pathlib import Path

import pytest

from probes import ROOT, run

pytestmark = pytest.mark.slow


@pytest.fixture
def folder():
    """Where setup.py would build. With its compiler flags too, ccache has the objects already."""
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as name:
        yield Path(name)


def build_self_test(folder, *options):
    static = "-DCMAKE_EXE_LINKER_FLAGS=-static"
    targets = ["-DLOWP_BUILD_PYTHON=OFF", "-DLOWP_BUILD_SELF_TEST=ON"]
    run("cmake", "-S", ROOT, "-B", folder, "-GNinja", static, *targets, *options)
    log = run("cmake", "--build", folder, "--parallel", 2, CCACHE_BASEDIR=ROOT).stdout
    assert not re.search(r"(:\d+|cc1plus): warning:", log), log
    return folder / "self_test"


def test_aarch64(folder):
    program = build_self_test(
        folder,
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    )
    assert run("qemu-aarch64", program).stdout.split() == ["portable"]


def test_older_x86_processors_meet_no_newer_instruction(folder):
    program = build_self_test(folder)
    for processor, tiers in {"Nehalem": ["portable"], "Haswell": ["portable", "avx2"]}.items():
        assert run("qemu-x86_64", "-cpu", processor, program).stdout.split() == tiers
    # The linker could hand a weak symbol, built with wide instructions, to any other file.
    objects = list(folder.rglob("avx*.o"))
    assert len(objects) == 3
    assert " W " not in run("nm", "--defined-only", *objects).stdout
