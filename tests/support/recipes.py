"""The named recipes, spelled out again as strategies and as the oracle's arithmetic."""

import math

import torch

from lowp_ops import HiFloat8LinearStrategy, HiFloat8Quantizer, LinearStrategy, QuantizedTensor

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


class FourHooks(LinearStrategy):
    """Keeps the floats, and cannot serve a grouped layer."""

    def quantize_input(self, tensor, *, rowwise, colwise):
        return QuantizedTensor(tensor.shape, tensor.dtype, row_data=tensor.detach())

    quantize_weight = quantize_grad_output = quantize_input

    def matmul(self, left, right, *, layout, output_dtype):
        raise AssertionError("not a dense layer")


class FiveHooks(FourHooks):
    """Float32 grouped products, which leave padding unwritten."""

    def grouped_matmul(self, left, right, *, group_list, group_list_type, layout, output_dtype):
        a, b, ends = left.row_data, right.row_data, group_list.tolist()
        spans = list(map(slice, [0, *ends], ends))
        if layout == "TN":
            return torch.stack([a[rows].t() @ b[rows] for rows in spans])
        b = b.mT if layout == "NT" else b
        out = a.new_full((len(a), b.shape[2]), math.nan)
        for rows, matrix in zip(spans, b, strict=True):
            out[rows] = a[rows] @ matrix
        return out
