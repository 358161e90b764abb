"""The named recipes, spelled out again as strategies and as the oracle's arithmetic."""

import torch

from lowp_ops import HiFloat8LinearStrategy, HiFloat8Quantizer

from oracle import fake_quantize

GRANULARITIES = {"tensorwise": "tensor", "rowwise": "row", "direct": "none"}


def strategy_of(recipe, **options):
    quantizers = (HiFloat8Quantizer(target, GRANULARITIES[recipe]) for target in (15, 15, 224))
    return HiFloat8LinearStrategy(*quantizers, **options)


def factors(recipe, a, b, a_target=15.0, b_target=15.0):
    """a [M, K] and b [K, N] in float64, as the recipe quantizes them for a @ b."""
    if recipe == "direct":
        return fake_quantize(a, None), fake_quantize(b, None)
    a_block, b_block = ([1, -1], [-1, 1]) if recipe == "rowwise" else (None, None)
    return fake_quantize(a, a_target, a_block), fake_quantize(b, b_target, b_block)


def leaves(m=7, k=15, n=33, dtype=torch.float32):
    """An input, a weight and a bias that require grad."""
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in ((m, k), (n, k), (n,))]
