"""Rehearses `make gpu`. Its steps run on a freshly built and installed package."""

import json
import sys

from probes import ROOT, run

SCRIPT = ROOT / "perf" / "gpu" / "run.py"


def test_every_step_passes_and_every_baseline_runs(tmp_path):
    output = tmp_path / "results.json"
    run(sys.executable, SCRIPT, "--output", output, "--seconds", 880)
    results = json.loads(output.read_text())
    assert results["device"] == "rehearsal, interpreted"
    statuses = {name: step["status"] for name, step in results["steps"].items()}
    assert statuses == dict.fromkeys(["build", "check", "tests", "benchmarks"], "passed")
    rows = results["benchmarks"]
    assert all(row["ratio"] > 0 for row in rows)
    baselines = {row["baseline"].split()[0] for row in rows}
    assert baselines == {"copy", "cuBLAS", "_scaled_mm", "_grouped_mm"}
    errors = [(row["ours_error"], row["baseline_error"]) for row in rows if "ours_error" in row]
    assert len(errors) == 2
    assert all(ours < 1e-6 and mapped < 1e-3 for ours, mapped in errors)


def test_running_out_of_time_fails_and_still_writes_the_file(tmp_path):
    output = tmp_path / "results.json"
    arguments = "--output", output, "--seconds", 0, "--no-build"
    assert run(sys.executable, SCRIPT, *arguments, check=False).returncode == 1
    steps = json.loads(output.read_text())["steps"].values()
    assert [step["status"] for step in steps] == ["out of time"] * 3


def test_without_a_gpu_it_says_so():
    hidden = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    assert "finds no GPU" in run(sys.executable, SCRIPT, check=False, **hidden).stderr
