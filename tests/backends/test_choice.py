import sys
import threading

import pytest
import torch

import lowp_ops
from lowp_ops import _backends

from case_table import processor_tiers
from probes import run, run_python

QUANTIZE = "import torch, lowp_ops; torch.ops.lowp.hifloat8_quantize(torch.ones(2))"


def test_the_native_backend_is_present_and_serves_the_cpu():
    on_any_machine = [
        name for name in lowp_ops.available_backends() if name not in ("triton", "ascend")
    ]
    assert on_any_machine == ["reference", "cpu", "ascend-model"]
    assert _backends.name_for("cpu") == "cpu"


def test_use_backend_nests_reaches_other_threads_and_restores():
    seen = []
    with lowp_ops.use_backend("reference"):
        thread = threading.Thread(target=lambda: seen.append(_backends.name_for("cpu")))
        thread.start()
        thread.join()
        with pytest.raises(KeyError), lowp_ops.use_backend("cpu"):
            raise KeyError(seen.append(_backends.name_for("cpu")))
        seen.append(_backends.name_for("cpu"))
    assert [*seen, _backends.name_for("cpu")] == ["reference", "cpu", "reference", "cpu"]


def test_blocks_may_end_out_of_order():
    first, second = lowp_ops.use_backend("reference"), lowp_ops.use_backend("reference")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert _backends.name_for("cpu") == "reference"
    second.__exit__(None, None, None)
    assert _backends.name_for("cpu") == "cpu"


def test_an_unknown_backend():
    with pytest.raises(ValueError, match=r"cpu, .*, got 'gpu'"), lowp_ops.use_backend("gpu"):
        pass
    assert "LOWP_BACKEND" in run_python(QUANTIZE, check=False, LOWP_BACKEND="gpu").stderr


def test_a_forced_backend_refuses_other_devices():
    with (
        lowp_ops.use_backend("cpu"),
        pytest.raises(ValueError, match="takes cpu tensors, got cuda"),
    ):
        _backends.name_for("cuda")


def test_a_device_without_a_tuned_backend_warns_once(recwarn):
    assert [_backends.name_for("xla") for _ in range(3)] == ["reference"] * 3
    assert ["no tuned backend for xla" in str(each.message) for each in recwarn] == [True]


def test_the_environment_forces_a_backend_and_caps_the_tier():
    variables = {"LOWP_BACKEND": "reference", "LOWP_CPU_ISA": "avx2"}
    shown = run(sys.executable, "-m", "lowp_ops", "info", **variables).stdout
    assert "CPU tensors run on reference" in shown
    tiers = processor_tiers()
    assert f"available: tier {tiers[:2][-1]} (this processor runs {', '.join(tiers)})" in shown


@pytest.mark.parametrize(
    ("cap", "on_zen_4", "on_skylake", "on_haswell", "on_arm"),
    [
        ("", "avx512", "avx512bw", "avx2", "neon"),
        ("avx512", "avx512", "avx512bw", "avx2", "neon"),
        ("avx512bw", "avx512bw", "avx512bw", "avx2", "neon"),
        ("avx2", "avx2", "avx2", "avx2", "neon"),
        ("neon", "avx512", "avx512bw", "avx2", "neon"),
        ("portable", "portable", "portable", "portable", "portable"),
    ],
)
def test_every_cap_works_on_every_processor(
    cap, on_zen_4, on_skylake, on_haswell, on_arm, monkeypatch
):
    from lowp_ops._backends import cpu

    x86, chosen = ["portable", "avx2", "avx512bw", "avx512"], []
    monkeypatch.setenv("LOWP_CPU_ISA", cap)
    monkeypatch.setattr(cpu._cpu, "set_tier", chosen.append)
    for supported in (x86, x86[:3], x86[:2], ["portable", "neon"], ["portable"]):
        monkeypatch.setattr(cpu._cpu, "supported_tiers", supported.copy)
        cpu._choose_tier()
    assert chosen == [on_zen_4, on_skylake, on_haswell, on_arm, "portable"]


def test_an_unknown_tier_is_an_error_and_no_fallback():
    result = run_python(QUANTIZE, check=False, LOWP_CPU_ISA="sse")
    assert (
        "ValueError: LOWP_CPU_ISA must be one of portable, neon, avx2, avx512bw, avx512, got 'sse'"
        in result.stderr
    )


def test_importing_brings_in_no_optional_package():
    code = f"""{QUANTIZE}
import sys
lowp_ops.convert(torch.nn.Linear(2, 2))
print(list(sys.modules.keys() & ["triton", "torch_npu", "transformers", "matplotlib"]))
"""
    assert run_python(code).stdout.strip() == "[]"


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
def test_reference_tables_made_in_an_odd_mode_serve_later_calls(mode):
    from lowp_ops._backends import reference

    reference._tables.cache_clear()
    x = torch.tensor([1.0, -2.0])
    with lowp_ops.use_backend("reference"):
        with mode():
            torch.ops.lowp.hifloat8_encode(x)
        assert torch.ops.lowp.hifloat8_encode(x).tolist() == [0x08, 0x90]
