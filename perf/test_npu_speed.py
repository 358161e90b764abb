"""The Ascend kernels beside torch_npu's own ops. Needs an Ascend 950."""

import pytest
import torch

import lowp_ops
from lowp_ops._check import vendor

from inputs import SIZE, normal

torch_npu = pytest.importorskip("torch_npu", reason="these benchmarks need an NPU")
CALLS = 10  # between waits, so that the wait is not what gets timed


@pytest.fixture
def against_vendor(compare):
    def repeated(call):
        def run(turn):
            for _ in range(CALLS):
                call()
            torch_npu.npu.synchronize()

        return run

    def run(pair, work, against):
        with lowp_ops.use_backend("ascend"):
            names = {"table": "npu", "work": f"{CALLS} x {work}", "device": "npu"}
            compare(repeated(pair.ours), {against: repeated(pair.theirs)}, rounds=100, **names)

    return run


@pytest.mark.parametrize("mode", vendor.BLOCKS)
def test_quantize(against_vendor, mode):
    x = normal(4 * SIZE, SIZE).to("npu")  # with its codes, more than L2 holds
    against_vendor(vendor.dynamic_quant(x, mode), f"quantize bf16 {mode}", "npu_dynamic_quant")


@pytest.mark.parametrize(
    ("layout", "m"), [("NT", 1), ("NT", 128), ("NT", SIZE), ("NN", SIZE), ("TN", SIZE)]
)
def test_matmul(against_vendor, layout, m):
    pair = vendor.quant_matmul(torch.device("npu"), layout, m, SIZE, SIZE)
    against_vendor(pair, f"{layout} {m} x {SIZE} x {SIZE}", "npu_quant_matmul")


@pytest.mark.parametrize("layout", ["NT", "NN", "TN"])
@pytest.mark.parametrize("rows", [8, 512])
def test_grouped_matmul(against_vendor, layout, rows):
    counts = [rows // 2, rows, 0, 5 * rows // 2] * 8
    pair = vendor.grouped_matmul(torch.device("npu"), layout, counts, SIZE // 2, SIZE)
    against_vendor(pair, f"grouped {layout}, 32 of about {rows} rows", "npu_grouped_matmul")
