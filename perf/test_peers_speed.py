"""Beside the other 8-bit libraries, on the layers of real models. Every result is checked."""

import functools
import itertools

import pytest
import torch

import lowp_ops

import cases
import measure
import peers
from inputs import (
    LAYERS,
    QWEN3_EXPERTS,
    QWEN3_ROUTES,
    linear_layer,
    normal,
    rotated,
    shape_name,
)
from machine import FLOAT

ops = torch.ops.lowp
CODEC = (
    lambda x: ops.hifloat8_quantize(x, 15.0, [1, -1]),
    lambda stored: ops.hifloat8_dequantize(*stored, torch.bfloat16),
)


@pytest.fixture(autouse=True)
def _compile_afresh():
    torch.compiler.reset()


def applied(function, inputs):
    return lambda turn: function(inputs(turn))


@pytest.mark.parametrize("name", LAYERS)
def test_quantize(compare, threads, name):
    x, quantizers = rotated(normal(*LAYERS[name])), {}
    for peer, (quantize, dequantize) in ({"": CODEC} | peers.CODECS).items():
        assert measure.relative_error(dequantize(quantize(x(0))), x(0)) < measure.TOLERANCE, peer
        quantizers[peer] = applied(quantize, x)
    work = f"quantize {shape_name(name, x(0).shape)}"
    compare(quantizers.pop(""), quantizers, table="codec peers", work=work)


@pytest.mark.parametrize("name", LAYERS)
def test_dequantize(compare, threads, name):
    x = normal(*LAYERS[name])
    dequantizers = {
        peer: applied(dequantize, rotated(quantize(x), x.numel()))
        for peer, (quantize, dequantize) in ({"": CODEC} | peers.CODECS).items()
    }
    work = f"dequantize {shape_name(name, x.shape)}"
    compare(dequantizers.pop(""), dequantizers, expected=x, table="codec peers", work=work)


@pytest.fixture(scope="module", params=LAYERS)
def layers(request):
    weight = normal(*LAYERS[request.param], dtype=FLOAT)
    lowp_ops.freeze(ours := linear_layer(weight))
    name = shape_name(request.param, weight.shape)
    return name, weight.float(), rotated(ours, weight.numel()), peers.Layers(weight)


@pytest.mark.parametrize("m", [1, 16, 512])
@torch.no_grad()
def test_frozen_layer(compare, layers, threads, m):
    name, weight, ours, theirs = layers
    x = normal(m, weight.shape[1], dtype=FLOAT, seed=1)
    compare(
        cases.forward(ours, x),
        theirs.on(x),
        expected=x.float() @ weight.t(),
        table="layer peers",
        work=f"{name}, M = {m}",
    )


@pytest.fixture(scope="module")
def experts():
    count, n, k = QWEN3_EXPERTS
    weight = normal(n, k) * torch.linspace(0.5, 2, count).bfloat16()[:, None, None]
    looped = {
        peer: [peers.LAYERS[peer](each) for each in weight] for peer in ("int8pack", "quanto qint8")
    }
    return functools.cache(weight.to), ops.hifloat8_quantize(weight, 15.0, [1, 1, -1]), looped


@pytest.mark.parametrize("tokens", [1, 64, 512])
@torch.no_grad()
def test_experts(compare, experts, threads, tokens):
    """Each round has other routes. The int8 peers have no grouped op, so they loop."""
    weight_in, (codes, scale), looped = experts
    weight = weight_in(torch.float32)
    x = normal(tokens * QWEN3_ROUTES, weight.shape[2], seed=1)
    draws = torch.rand(64, tokens, len(weight), generator=torch.Generator().manual_seed(0))
    routes = draws.topk(QWEN3_ROUTES).indices
    counts = [each.flatten().bincount(minlength=len(weight)) for each in routes]
    all_ends = [each.cumsum(0, dtype=torch.int32) for each in counts]

    def ends(turn):
        return all_ends[turn % len(all_ends)]

    def ours(turn):
        x_codes, x_scale = ops.hifloat8_quantize(x, 15.0, [1, -1])
        return ops.hifloat8_grouped_matmul(
            x_codes, codes, ends(turn), x_scale, scale, "NT", 0, x.dtype
        )

    def loop(layers):
        def run(turn):
            spans = zip(layers, itertools.pairwise([0, *ends(turn).tolist()]), strict=True)
            return torch.cat([layer(x[start:end]) for layer, (start, end) in spans if end > start])

        return run

    def floats(dtype):
        left, right = x.to(dtype), weight_in(dtype).mT
        return lambda turn: torch._grouped_mm(left, right, ends(turn))

    compare(
        ours,
        {"floats": cases.in_each_float(len(x) / len(weight), floats)}
        | {peer: loop(layers) for peer, layers in looped.items()},
        expected=loop([lambda x, w=w: x.float() @ w.t() for w in weight])(0),
        table="expert peers",
        work=f"{tokens} token{'s' * (tokens > 1)}",
    )


@pytest.mark.parametrize("name", LAYERS)
def test_training(compare, threads, name):
    training = cases.Training(512, *LAYERS[name])
    call_compiled = peers.compiled(lambda layer, x: layer(x))
    has_targets = name == "Llama-3-8B"
    compare(
        training.ours(),
        {
            "floats": {cases.FLOAT_NAME: training.case()},
            "floats, compiled": training.case(lambda model: None, call_compiled),
            "torchao": training.case(peers.torchao_convert),
            "torchao, compiled": training.case(peers.torchao_convert, call_compiled),
        },
        expected=training.expected(),
        table="training peers",
        work=f"`linear`, {shape_name(name, LAYERS[name])}",
        targets={"floats": 1.05, "torchao, compiled": 0.25} if has_targets else None,
        is_main=has_targets,
        rounds=3 if has_targets else 10,
    )
