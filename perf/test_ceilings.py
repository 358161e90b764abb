"""The most that this machine can read, and multiply, in a second."""

import ctypes
import itertools
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import machine
from inputs import ROTATED_BYTES

PIECE_BYTES = 32 << 20


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    source, path = Path(__file__).with_name("ceilings.cpp"), tmp_path_factory.mktemp("c") / "c.so"
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
    subprocess.run([machine.COMPILER, *flags, source, "-o", path], check=True)
    library = ctypes.CDLL(path)
    library.read_all.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    library.multiply.argtypes = [ctypes.c_int64, ctypes.c_float, ctypes.c_void_p]
    library.read_all.restype = library.multiply.restype = ctypes.c_int64
    return library


@pytest.fixture
def on_each_thread(threads):
    with ThreadPoolExecutor(threads) as pool:  # ctypes releases the GIL
        yield lambda call: list(pool.map(call, range(threads)))


def test_read(race, record, loops, threads, on_each_thread):
    # Rounds are short, like a matmul's, so that the fastest is as likely to be undisturbed.
    pieces = torch.ones(2 * ROTATED_BYTES // PIECE_BYTES, threads, PIECE_BYTES, dtype=torch.uint8)
    turns = itertools.cycle(pieces)

    def read(streams):
        def run(turn):
            parts = next(turns)
            return on_each_thread(
                lambda i: loops.read_all(parts[i].data_ptr(), PIECE_BYTES, streams)
            )

        return run

    assert read(1)(0) == [0x0101010101010101] * threads
    times, _ = race({f"{each} streams": read(each) for each in (1, 2, 4, 8)}, rounds=200)
    rate = threads * PIECE_BYTES / min(times.values()) / 1e9
    record(table="ceilings", work="read memory", ours=rate, unit="GB/s")


def test_multiply(race, record, loops, on_each_thread):
    def multiply(turn):
        out = ctypes.create_string_buffer
        return sum(on_each_thread(lambda _: loops.multiply(5 * 10**5, 0.5, out(64))))

    times, _ = race({"multiply": multiply}, rounds=100)
    rate = multiply(0) / times["multiply"] / 1e9
    record(table="ceilings", work="multiply in registers", ours=rate, unit="GFLOP/s")
