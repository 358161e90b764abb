"""What only a GPU can show."""

import pytest
import torch

import lowp_ops

from case_table import ON_REQUEST, running_on
from probes import run_python

LOWP = torch.ops.lowp


@pytest.fixture(autouse=True)
def _on_triton():
    with running_on(ON_REQUEST["triton-gpu"]):
        yield


def every_op(x, weights, ends):
    codes, scale = LOWP.hifloat8_quantize(x, valid_rows=ends[-1:])
    w_codes, w_scale = LOWP.hifloat8_quantize(weights, 15.0, [1, 1, -1])
    return (
        LOWP.hifloat8_amax(x, [-1, 1]),
        LOWP.hifloat8_dequantize(LOWP.hifloat8_encode(x, scale), scale),
        LOWP.hifloat8_matmul(codes, w_codes[0], scale, w_scale[0], "NT"),
        LOWP.hifloat8_grouped_matmul(codes, w_codes, ends, scale, w_scale, "NT"),
        LOWP.hifloat8_grouped_matmul(codes, codes, ends, scale, scale, "TN"),
    )


def inputs(rows, device="cuda"):
    ends = torch.randint(rows + 1, (4,)).sort().values
    tensors = torch.randn(rows, 2048).bfloat16(), torch.randn(4, 256, 2048), ends
    return [each.to(device) for each in tensors]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("rows", [8, 2000])
def test_no_op_waits_for_the_device(rows):
    tensors = inputs(rows)
    expected = every_op(*tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = every_op(*tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(actual, expected)


@pytest.mark.parametrize("rows", [8, 2000])
def test_a_graph_replays_with_another_routing(rows):
    static = inputs(rows)
    every_op(*static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = every_op(*static)
    for old, new in zip(static, inputs(rows), strict=True):
        old.copy_(new)
    graph.replay()
    assert_same(captured, every_op(*static))


def test_capturing_the_first_op_says_what_to_do():
    code = """import torch, lowp_ops
x = torch.ones(4, device="cuda")
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    torch.ops.lowp.hifloat8_encode(x)
"""
    assert "Run the code once before capturing" in run_python(code, check=False).stderr


def test_compiled_graphs_may_make_the_first_call():
    code = """import torch, lowp_ops
encode = torch.compile(lambda x: torch.ops.lowp.hifloat8_encode(x + 1), mode="reduce-overhead")
print([encode(torch.zeros(1, device="cuda")).item() for _ in range(3)])
"""
    assert run_python(code).stdout == "[8, 8, 8]\n"


def test_work_goes_to_the_current_stream():
    tensors = inputs(2000)
    expected, late = every_op(*tensors), torch.zeros_like(tensors[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        actual = every_op(late.copy_(tensors[0]), *tensors[1:])
    torch.cuda.synchronize()
    assert_same(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_work_goes_to_the_tensors_device():
    tensors = inputs(2000, "cuda:0")
    assert_same(every_op(*(each.cuda(1) for each in tensors)), every_op(*tensors))


def test_more_than_2_to_the_31_elements():
    x = torch.ones(2**19 + 1, 4096, dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = 15
    for block in (None, [1, -1]):
        codes, scale = LOWP.hifloat8_quantize(x, 15.0, block)
        assert torch.equal(LOWP.hifloat8_dequantize(codes, scale, torch.bfloat16), x)
    sums = LOWP.hifloat8_matmul(codes, codes[-1:], layout="NT")
    assert sums[[0, -1], 0].tolist() == [15 * (4095 + 15), 4095 + 15 * 15]


def test_linear_trains_as_on_the_reference_backend():
    def gradients(device):
        torch.manual_seed(0)
        x, w = (torch.randn(size, 320).to(device).requires_grad_() for size in (500, 384))
        lowp_ops.linear(x, w).backward(torch.randn(500, 384).to(device))
        return x.grad.cpu(), w.grad.cpu()

    with lowp_ops.use_backend("reference"):
        expected = gradients("cpu")
    torch.testing.assert_close(gradients("cuda"), expected, rtol=1e-4, atol=1e-3)
