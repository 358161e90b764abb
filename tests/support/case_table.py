"""The backends that every test under tests/ops runs on. A new backend joins by adding a row."""

import contextlib
import os
import platform
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import lowp_ops


class Target(NamedTuple):
    backend: str
    device: str = "cpu"
    tier: str | None = None
    cores: int | None = None
    few_rows: int | None = None
    chip: str = "950"


def processor_tiers():
    """What the processor should run, found without asking the code under test."""
    if platform.machine() in ("aarch64", "arm64"):
        return ["portable", "neon"]
    if platform.machine() != "x86_64":
        return ["portable"]
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma", "f16c"}
    avx512bw = avx2 | {"avx512bw", "avx512dq", "avx512vl"}
    avx512 = avx512bw | {"avx512vbmi", "avx512_bf16"}
    needs = {"portable": set(), "avx2": avx2, "avx512bw": avx512bw, "avx512": avx512}
    return [tier for tier, needed in needs.items() if needed <= flags]


NATIVE = {f"cpu-{tier}": Target("cpu", tier=tier) for tier in processor_tiers()}
TARGETS = {
    "reference": Target("reference"),
    **NATIVE,
    "ascend-model-5": Target("ascend-model", cores=5),
    "ascend-model-910b-5": Target("ascend-model", cores=5, chip="910b"),
}
# These need hardware, time or a process of their own. LOWP_TEST_TARGETS=name,... runs them instead.
ON_REQUEST = {
    "triton-interpreted": Target("triton"),
    # Few of the cases have enough rows to reach that kernel by themselves.
    "triton-interpreted-gemm": Target("triton", few_rows=0),
    "triton-gpu": Target("triton", "cuda"),
    "ascend-model-1": Target("ascend-model", cores=1),
    "ascend-model-64": Target("ascend-model", cores=64),
    "ascend-model-910b-48": Target("ascend-model", cores=48, chip="910b"),
    "ascend-npu": Target("ascend", "npu"),
}
if requested := os.environ.get("LOWP_TEST_TARGETS"):
    TARGETS = {name: (TARGETS | ON_REQUEST)[name] for name in requested.split(",")}


def thresholds(**fields):
    """A context in which the Triton backend's new plans follow these."""
    from lowp_triton.thresholds import Thresholds

    return mock.patch("lowp_triton.thresholds.for_card", return_value=Thresholds(**fields))


@contextlib.contextmanager
def running_on(target):
    """Raises if the backend is missing: that is a failure, never a skip."""
    with lowp_ops.use_backend(target.backend), contextlib.ExitStack() as stack:
        if target.tier:
            from lowp_ops._backends import _cpu

            stack.callback(_cpu.set_tier, _cpu.current_tier())
            _cpu.set_tier(target.tier)
        if target.cores:
            from lowp_ops._backends.ascend_model import model

            stack.callback(model.choose, model.chip, model.vector_cores)
            model.choose(target.chip, target.cores)
        if target.backend == "triton" and target.device == "cpu":
            from watchdog import watching

            stack.enter_context(watching())
        if target.few_rows is not None:
            stack.enter_context(thresholds(few_rows=target.few_rows))
        yield
