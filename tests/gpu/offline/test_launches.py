"""What the launchers do, seen on meta tensors. They hold no values for the host to wait for."""

import runpy
import weakref
from types import SimpleNamespace
from unittest import mock

import catalogue
import pytest
import torch
from catalogue import call
from torch.utils._python_dispatch import TorchDispatchMode

from lowp_ops import _ops
from lowp_ops._check import Subject, cases
from lowp_triton import tiles

import offline

TOKEN_COUNTS = sorted(
    {*range(1, 20), *(int(1.21**power) for power in range(16, 56)), 64, 256, 4096}
)


def variants(calls):
    return {each.variant for one in calls for each in offline.launches(one)}


@pytest.mark.parametrize("columns", [4096, 1001])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("granularity", ["tensor", "row", "column"])
def test_the_codec_compiles_once_for_all_token_counts(granularity, padded, columns):
    def calls(tokens):
        scale = {"tensor": (1, 1), "row": (tokens, 1), "column": (1, columns)}[granularity]
        yield call(catalogue.quantize, (tokens, columns), scale, padded=padded)
        yield call(catalogue.dequantize, (tokens, columns), scale)

    # With a single token, the granularities are each other's special cases.
    every = (each for tokens in TOKEN_COUNTS[1:] for each in calls(tokens))
    assert variants(every) == variants(calls(2))


@pytest.mark.parametrize(
    ("product", "most"),
    [
        (lambda tokens: call(catalogue.matmul, tokens, 4096, 4096), 6),
        (lambda tokens: call(catalogue.matmul, tokens, 4096, 4096, "NN", a=torch.float32), 4),
        (lambda tokens: call(catalogue.matmul, 4096, 4096, tokens, "TN"), 1),
        (lambda tokens: call(catalogue.grouped, tokens, 4096, 4096, 8), 6),
        (lambda tokens: call(catalogue.grouped, tokens, 4096, 4096, 8, "TN"), 1),
    ],
    ids=["forward", "float32 input gradient", "weight gradient", "experts", "experts' gradient"],
)
def test_a_product_compiles_once_a_tile(product, most):
    """Twice for a tile of few rows, whose result is float32 if K is split."""
    launched = [each for tokens in TOKEN_COUNTS[1:] for each in offline.launches(product(tokens))]
    products = [each for each in launched if each.name in ("gemm", "thin")]
    kinds = {(each.name, each.tile, each.arguments["out"].dtype) for each in products}
    assert len({each.variant for each in products}) == len(kinds)
    assert len({each.tile for each in products}) <= most
    assert len({each.variant for each in launched}) <= len(kinds) + 4


@pytest.mark.parametrize("layout", ["NN", "NT", "TN"])
@pytest.mark.parametrize("rows_each", [2, 1000])
def test_launches_do_not_depend_on_the_groups(layout, rows_each):
    def names(groups):
        product = call(catalogue.grouped, rows_each * groups, 1 << 15, 1024, groups, layout)
        return [each.name for each in offline.launches(product)]

    assert names(2) == names(64) == names(1000)
    assert len(names(2)) <= 4


def test_a_sequence_length_is_no_constant():
    def calls(length):
        for op in (catalogue.quantize, catalogue.dequantize):
            yield call(op, (4, length, 1024), (4, 1, 1024))

    assert variants(each for n in TOKEN_COUNTS[1:] for each in calls(n)) == variants(calls(2))


def test_check_reaches_every_kernel_and_every_main_tile(monkeypatch):
    launched = []

    def record(subject, op, arguments, *_):
        given = {
            name: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta")
            for name, each in arguments.items()
            if torch.is_tensor(each)
        }
        module = getattr(_ops, op)
        with mock.patch.object(module, "backend_for", return_value=SimpleNamespace(**adapter)):
            launched.extend(offline.launches(lambda: module._kernel(**arguments | given)))

    for name in ("same_bits", "same_values", "within_bound"):
        monkeypatch.setattr(cases, name, record)
    with monkeypatch.context() as pretend:
        pretend.setattr(torch.cuda, "is_available", lambda: True)
        pretend.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
        adapter = runpy.run_module("lowp_ops._backends.triton")
    torch.use_deterministic_algorithms(False)  # or it would fill the 2 GiB of one case
    for case in cases.conformance_cases(Subject("triton", torch.device("cuda"))):
        case.verify(None)

    assert {each.name for each in launched} == catalogue.kernels()
    chip = offline.CHIPS["sm_90"].chip
    main = {("thin", tiles.thin_tile(chip, m, 1, None, True)[:3]) for m in range(1, 257)}
    main |= {(name, tile[:3]) for name, tile in catalogue.product_tiles(chip) if name == "gemm"}
    assert main <= {(each.name, each.tile) for each in launched}


def test_a_narrow_weight_gradient_splits_k():
    launched = offline.launches(call(catalogue.matmul, 512, 512, 65536, "TN"))
    assert [each.grid for each in launched if each.name == "gemm"] == [(128,)]


def test_few_rows_split_k_until_the_chip_is_busy():
    def grid(n):
        launched = offline.launches(call(catalogue.matmul, 1, n, 8192))
        return next(each.grid for each in launched if each.name == "thin")

    assert grid(4096) == (64, 8)
    assert grid(1 << 16) == (1024, 1)


class Scratch(TorchDispatchMode):
    """The most bytes that are live at once, of those allocated after the op's own tensors."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0

    def _free(self, size):
        self.live -= size

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if op is torch.ops.aten.new_empty.default:
            self.live += out.nbytes
            self.peak = max(self.peak, self.live)
            weakref.finalize(out.untyped_storage(), self._free, out.nbytes)
        return out


def scratch_of(product):
    with Scratch() as scratch:
        offline.launches(product, keep=False)
    return scratch.peak


def test_scratch_memory_is_as_documented():
    k, mib = 4096, 1 << 20
    assert scratch_of(call(catalogue.matmul, 1000, 3000, k)) == 2 * (1000 + 3000) * k
    assert scratch_of(call(catalogue.matmul, 1 << 17, 1 << 17, k)) == 2 * 2 * tiles.PANEL * k
    in_place = call(catalogue.matmul, 1000, 3000, k, a=torch.bfloat16)
    assert scratch_of(in_place) == 2 * 3000 * k
    three_terms = call(catalogue.matmul, 1000, 3000, k, a=torch.float32)
    assert scratch_of(three_terms) == (6 * 1000 + 2 * 3000) * k
    assert scratch_of(call(catalogue.grouped, 9000, 512, k, 8)) == 2 * (9000 + 8 * 512) * k
    for m in (1, 64, 128, 256):
        for n in (64, 1024, 8192, 1 << 17):
            assert scratch_of(call(catalogue.matmul, m, n, 1 << 16)) <= 2 * m * 2**16 + 17 * mib
            assert scratch_of(call(catalogue.grouped, m, n, k, 256)) <= 2 * m * k + 17 * mib
