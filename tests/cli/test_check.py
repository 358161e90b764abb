import pytest
import torch

from lowp_ops import _backends
from lowp_ops._backends import reference
from lowp_ops._cli import conformance, main
from lowp_ops._cli.conformance.compare import REFERENCE
from lowp_ops._ops import plans


@pytest.fixture
def small_cases(monkeypatch):
    cases_for = conformance.cases_for
    monkeypatch.setattr(
        conformance, "cases_for", lambda subject: [c for c in cases_for(subject) if not c.large]
    )


@pytest.mark.slow
def test_the_cpu_backend_passes_every_case(capsys):
    assert main(["check", "--device", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    passed = [line for line in lines if line.endswith("  ok")]
    assert lines[-1] == f"{len(passed)} of {len(passed)} cases passed."
    ops = {"amax", "quantize", "encode", "dequantize", "matmul", "grouped_matmul", "AdamW"}
    assert {line.split()[0] for line in passed} == ops


@pytest.fixture
def through_python(monkeypatch):
    """So that every call reaches the functions that a test replaces."""
    monkeypatch.setattr(plans, "_native", lambda *_: None)


def spoil(monkeypatch, op, change, place=-1):
    backend = _backends.load("cpu")
    kernel = getattr(backend, op)

    def spoiled(*arguments):
        kernel(*arguments)
        change(arguments[place])

    monkeypatch.setattr(backend, op, spoiled)


@pytest.mark.usefixtures("through_python")
def test_each_wrong_op_fails_with_its_first_element(small_cases, monkeypatch, capsys):
    spoil(monkeypatch, "encode", lambda codes: codes.view(-1)[5:7].bitwise_xor_(1), -2)
    spoil(monkeypatch, "adamw_step", lambda param: param.neg_(), 0)
    for op in ("amax", "quantize", "dequantize", "matmul", "grouped_matmul"):
        spoil(monkeypatch, op, lambda out: out.view(-1)[-1:].fill_(-1234), -1 - (op == "quantize"))
    assert main(["check", "--backend", "cpu"]) == 1
    shown, errors = capsys.readouterr()
    assert "2 of 65536 codes differ; the first, at [5], is 0x01 instead of 0x00" in shown
    assert "the first, at [269, 143], is -1232.0 instead of" in shown
    assert "\n0 of " in shown
    assert "cases failed on the 'cpu' backend" in errors


@pytest.mark.usefixtures("through_python")
def test_multiplying_by_a_reciprocal_fails_each_division_case(monkeypatch, capsys):
    def encode(x, scale, rounding, saturate, codes, seed=None):
        # In float64 the reciprocal neither overflows nor flushes, so only its 24 bits are at fault.
        significand, exponent = scale.frexp()
        reciprocal = torch.ldexp(significand.reciprocal().double(), -exponent.double())
        reference.encode((x * reciprocal).float(), None, rounding, saturate, codes)

    def quantize(x, target, rounding, valid_rows, codes, scale, seed):
        reference.quantize(x, target, rounding, valid_rows, codes, scale)
        encode(x, scale, rounding, True, codes)

    divisions = [case for case in conformance.cases_for(REFERENCE) if "quotients" in case.name]
    monkeypatch.setattr(conformance, "cases_for", lambda subject: divisions)
    assert main(["check", "--backend", "cpu"]) == 0
    monkeypatch.setattr(_backends.load("cpu"), "encode", encode)
    monkeypatch.setattr(_backends.load("cpu"), "quantize", quantize)
    assert main(["check", "--backend", "cpu"]) == 1
    assert capsys.readouterr().out.count("codes differ") == len(divisions) == 4


@pytest.mark.usefixtures("through_python")
def test_unwritten_output_and_exceptions_fail(small_cases, monkeypatch, capsys):
    monkeypatch.setattr(_backends.load("cpu"), "amax", lambda *_: None)
    spoil(monkeypatch, "matmul", lambda out: 1 / 0)
    assert main(["check", "--backend", "cpu"]) == 1
    shown = capsys.readouterr().out
    assert "is nan instead of" in shown
    assert "ZeroDivisionError: division by zero" in shown
    later = shown.count("grouped_matmul") + shown.count("AdamW step")
    assert later == shown.partition("grouped_matmul")[2].count("  ok") > 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--device", "gpu"], "the device 'gpu' is not usable here"),
        (["--device", "meta"], "the device 'meta' is not usable here"),
        (["--device", "cuda:99"], "the device 'cuda:99' is not usable here"),
        (["--device", "cpu", "--backend", "triton"], "'triton'"),
    ],
)
def test_what_cannot_be_checked_is_an_error(arguments, words, capsys):
    assert main(["check", *arguments]) == 1
    shown, errors = capsys.readouterr()
    assert not shown
    assert words in errors


def test_a_missing_backend_does_not_pass_on_its_stand_in(monkeypatch, capsys):
    monkeypatch.setitem(_backends._TUNED, "cpu", "triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(_backends, "_default_name", _backends._default_name.__wrapped__)
    assert main(["check", "--device", "cpu"]) == 1
    assert "torch finds no CUDA or ROCm device" in capsys.readouterr().err
