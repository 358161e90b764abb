"""How time, error and scratch memory are measured."""

import ctypes
import gc
import math
import platform
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

# Takes the round's number, by which it picks one of several copies of its inputs.
Case = Callable[[int], object]

MIN_ROUNDS = 3
LAG, LAGGARD_SECONDS = 3, 0.25
TOLERANCE = 0.1  # float8 e5m2 gradients come to about 0.06, and a wrong result to 1 or more
HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_PR_SET_THP_DISABLE = 41


def keep_freed_memory() -> None:
    """From here on, glibc has one heap and never hands its pages back."""
    libc = ctypes.CDLL(None)
    for option, value in (_M_TRIM_THRESHOLD, -1), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1):
        if not libc.mallopt(option, value):
            raise OSError(f"mallopt refused option {option}")


class Turns:
    """Times cases one after another, so that all meet the same load.

    A case that has had its three rounds sits out once they add up to `patience` seconds. With
    `drops_laggards`, so does a slow one that is too far behind the fastest for noise to matter.
    """

    def __init__(
        self, cases: Sequence[Case], patience: float = math.inf, drops_laggards: bool = False
    ) -> None:
        self._cases, self._patience, self._drops_laggards = cases, patience, drops_laggards
        self._fastest, self._spent = [math.inf] * len(cases), [0.0] * len(cases)
        self.taken = 0

    def _sits_out(self, index: int) -> bool:
        spent, is_behind = self._spent[index], self._fastest[index] > LAG * min(self._fastest)
        if self._drops_laggards and is_behind and spent > LAGGARD_SECONDS:
            return True
        return self.taken > MIN_ROUNDS and spent >= self._patience

    def take(self) -> int:
        """Runs one more round, and returns its number."""
        self.taken += 1
        for index, case in enumerate(self._cases):
            if not self._sits_out(index):
                start = time.perf_counter()
                case(self.taken)
                seconds = time.perf_counter() - start
                self._fastest[index] = min(self._fastest[index], seconds)
                self._spent[index] += seconds
        return self.taken

    def fastest(self) -> list[float]:
        return list(self._fastest)


def fastest(cases: Sequence[Case], seconds: float, rounds: int | None = None) -> list[float]:
    """Each case's fastest round. They take turns, after one round to warm up.

    Without `rounds`, they go on for about `seconds`, and for three rounds at least.
    """
    for case in cases:
        case(0)
    turns, deadline = Turns(cases), time.perf_counter() + (0 if rounds else seconds)
    while turns.taken < (rounds or MIN_ROUNDS) or time.perf_counter() < deadline:
        turns.take()
    return turns.fastest()


def relative_error(result: object, expected: object) -> float:
    """The largest norm of a tensor's error over the norm of what was expected. NaN wins."""
    errors = []
    for got, wanted in zip(tree_leaves(result), tree_leaves(expected), strict=True):
        assert got.shape == wanted.shape
        errors.append((got.detach().float() - wanted).norm() / wanted.float().norm())
    return torch.stack(errors).max().item()


def _resident_bytes() -> int:
    text = Path("/proc/self/smaps_rollup").read_text()
    return int(re.findall(r"Anonymous: +(\d+) kB", text)[0]) << 10


def scratch_bytes(case: Case) -> int:
    """The most memory that a call touches, beyond its inputs and the tensors it returns.

    It needs `keep_freed_memory`: a page then stays resident once touched, so what is resident
    afterwards is the peak, whoever allocated it. A new thread has no thread_local buffers yet.
    """
    libc = ctypes.CDLL(None)

    def run() -> int:
        torch.get_num_threads()  # makes this thread follow set_num_threads
        libc.malloc_trim(0)
        before = _resident_bytes()
        result = case(0)
        touched = _resident_bytes() - before
        outputs = sum(each.nbytes for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        return max(0, touched - outputs)

    case(0)  # what is set up once for the process is not scratch
    gc.collect(1)
    libc.prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)  # or memory would count in steps of 2 MiB
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(run).result()
    finally:
        libc.prctl(_PR_SET_THP_DISABLE, 0, 0, 0, 0)
