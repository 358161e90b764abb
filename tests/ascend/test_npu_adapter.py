"""The `ascend` backend's own Python, over a stand-in for torch_npu and the model's kernels."""

import contextlib
import sys
from types import SimpleNamespace

import pytest
import torch

import lowp_ops
from lowp_ops import _backends, _check, _cli
from lowp_ops._backends import _ascend_model
from lowp_ops._backends.interface import BackendUnavailableError

import oracle
from oracle import exact
from probes import run

HIFLOAT8 = 290


class TorchNpu:
    """What the adapter uses of torch_npu, and the three ops as the vendor documents them."""

    hifloat8 = HIFLOAT8

    def __init__(self):
        self.npu, self.chip, self.count, self.format, self.events = (
            self,
            "Ascend950PR_9589",
            1,
            2,
            [],
        )

    def is_available(self):
        return self.count > 0

    def get_device_name(self, index):
        return self.chip

    def get_npu_format(self, tensor):
        return self.format

    @contextlib.contextmanager
    def device(self, device):
        self.events.append("enter")
        yield
        self.events.append("leave")

    def current_stream(self):
        self.events.append("stream")
        _ascend_model.set_global_memory([(0, 2**62)])
        return SimpleNamespace(npu_stream=1234)

    def npu_dynamic_quant(self, x, *, dst_type, quant_mode, dst_type_max):
        dims = {"pertoken": 1, "pertensor": (0, 1), "perchannel": 0}[quant_mode]
        scale = x.float().abs().amax(dims, keepdim=True) * (1 / torch.tensor(dst_type_max))
        one_ulp_low = (x.float() / scale).nextafter(torch.zeros(()))
        return oracle.encode(one_ulp_low), scale.flatten()

    def npu_quant_matmul(self, a, b, scale, *, pertoken_scale, bias, output_dtype, **types):
        return (exact(a) @ exact(b) * scale * pertoken_scale[:, None] + bias).to(output_dtype)

    def npu_grouped_matmul(self, x, weight, *, scale, per_token_scale, group_list, **options):
        [x], [weight], [scale], [x_scale], counts = x, weight, scale, per_token_scale, group_list
        if options["group_type"] == 2:
            pairs = zip(x.split(counts.tolist(), 1), weight.split(counts.tolist()), strict=True)
            out = torch.stack([exact(a) @ exact(b) for a, b in pairs])
            out = out * scale[:, None] * x_scale[:, :, None]
        else:
            triples = zip(x.split(counts.tolist()), weight, scale, strict=True)
            out = torch.cat([exact(a) @ exact(b) * s for a, b, s in triples]) * x_scale[:, None]
        return [out.to(options["output_dtype"])]


@pytest.fixture
def torch_npu(monkeypatch):
    def forget():
        sys.modules.pop("lowp_ops._backends.ascend", None)
        _backends.load.cache_clear()
        _backends._default_name.cache_clear()

    monkeypatch.setitem(sys.modules, "torch_npu", TorchNpu())
    monkeypatch.setitem(sys.modules, "lowp_ops._backends._ascend", _ascend_model)
    monkeypatch.setitem(_backends._DEVICE_TYPES, "ascend", ("npu", "cpu"))
    forget()
    yield sys.modules["torch_npu"]
    forget()


def test_a_950_gets_the_kernels(torch_npu, monkeypatch, capsys):
    monkeypatch.setattr(
        torch.accelerator, "current_accelerator", lambda **_: SimpleNamespace(type="npu")
    )
    assert _cli.main(["info"]) == 0
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line == "NPU tensors run on ascend, Ascend C kernels on an Ascend950PR_9589."


def test_info_explains_a_forced_backend_that_takes_no_cpu_tensors(torch_npu, monkeypatch, capsys):
    monkeypatch.setitem(_backends._DEVICE_TYPES, "ascend", ("npu",))
    with lowp_ops.use_backend("ascend"):
        assert _cli.main(["info"]) == 0
    assert "CPU tensors cannot run: the forced backend 'ascend'" in capsys.readouterr().out


def test_on_a_910b_reference_serves_and_says_why(torch_npu):
    torch_npu.chip = "Ascend910B3"
    with pytest.warns(RuntimeWarning, match="the Ascend910B3 has no HiF8 instructions"):
        assert _backends.name_for("npu") == "reference"
    assert "ascend" not in lowp_ops.available_backends()


def test_each_missing_part_is_named(torch_npu, monkeypatch):
    monkeypatch.setitem(sys.modules, "lowp_ops._backends._ascend", None)
    with pytest.raises(BackendUnavailableError, match=r"no ASCEND_HOME_PATH\. Source CANN's"):
        _backends.load("ascend")
    torch_npu.count = 0
    with pytest.raises(BackendUnavailableError, match="finds no NPU"):
        _backends.load("ascend")
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(BackendUnavailableError, match="torch-npu is not installed"):
        _backends.load("ascend")


def test_each_launch_takes_the_stream_anew_on_its_tensors_device(torch_npu):
    codes = oracle.normal_codes(4, 4)
    with lowp_ops.use_backend("ascend"):
        out = torch.ops.lowp.hifloat8_matmul(codes, codes)
    oracle.assert_within_bound(out, exact(codes), exact(codes))
    assert torch_npu.events == ["enter", "stream", "stream", "leave"]


def test_a_tensor_in_a_private_format_is_refused(torch_npu):
    torch_npu.format = 29
    with lowp_ops.use_backend("ascend"), pytest.raises(ValueError, match=r"ND format, got .* 29"):
        torch.ops.lowp.hifloat8_encode(torch.ones(4))


def vendor_failures():
    subject = _check.Subject("ascend", torch.device("cpu"))
    cases = [case for case in _check.cases_for(subject) if "npu_" in case.name]
    assert len(cases) == 9
    return {case.op for case, _, failure in _check.run(subject, cases) if failure}


def test_check_agrees_with_the_vendors_ops_as_documented(torch_npu):
    assert vendor_failures() == set()


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("quantize", "npu_dynamic_quant"),
        ("matmul", "npu_quant_matmul"),
        ("grouped_matmul", "npu_grouped_matmul"),
    ],
)
def test_check_notices_one_element_that_differs_from_the_vendors(torch_npu, op, function):
    right = getattr(torch_npu, function)

    def wrong(*arguments, **options):
        out = right(*arguments, **options)
        (out if isinstance(out, torch.Tensor) else out[0]).view(-1)[-1] += 2
        return out

    setattr(torch_npu, function, wrong)
    assert vendor_failures() == {op}


def test_the_environment_sets_the_models_cores():
    info = [sys.executable, "-m", "lowp_ops", "info"]
    assert "model of 7 vector and 4 cube" in run(*info, LOWP_ASCEND_MODEL_CORES="7").stdout
    refused = run(*info, LOWP_ASCEND_MODEL_CORES="0").stdout
    assert "LOWP_ASCEND_MODEL_CORES must be a number from 1 to 1024, got '0'" in refused
