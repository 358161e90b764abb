"""How time and scratch memory are measured."""

import ctypes
import gc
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

HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_PR_SET_THP_DISABLE = 41


def keep_freed_memory() -> None:
    """From here on, glibc has one heap and never hands its pages back."""
    libc = ctypes.CDLL(None)
    for option, value in (_M_TRIM_THRESHOLD, -1), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1):
        if not libc.mallopt(option, value):
            raise OSError(f"mallopt refused option {option}")


def fastest(cases: Sequence[Case], seconds: float, rounds: int | None = None) -> list[float]:
    """Each case's fastest round. They take turns, after one round to warm up.

    Without `rounds`, they go on for about `seconds`, and for three rounds at least.
    """
    for case in cases:
        case(0)
    times: list[list[float]] = [[] for _ in cases]
    deadline, turn = time.perf_counter() + seconds, 0
    while turn < (rounds or 3) or (rounds is None and time.perf_counter() < deadline):
        turn += 1
        for case, taken in zip(cases, times, strict=True):
            start = time.perf_counter()
            case(turn)
            taken.append(time.perf_counter() - start)
    return [min(taken) for taken in times]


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
