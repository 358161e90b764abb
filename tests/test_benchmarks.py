"""The figures in the README and the docs are those of the committed benchmark run."""

import dataclasses
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import gguf
import pytest
import transformers

import bench
import llamacpp
import measure
import redraw
import rows
from rows import RESULTS, ROOT, Row

PERFORMANCE = "docs/performance.md"


@pytest.fixture
def copy(tmp_path):
    redraw.copy_inputs(tmp_path)
    return tmp_path


def add_run(root, processor, added):
    """A run like the latest, but later, on another processor, and with further rows."""
    setup, measured = rows.runs(root)[0]
    hardware = setup["hardware"] | {"processor": processor}
    setup = setup | {"hardware": hardware, "date": "9999", "commit": "abc1234"}
    kept = [row for row in measured if row.table not in {each.table for each in added}]
    rows.write(root / rows.file_for(processor), setup, [*kept, *added])


def test_the_pages_match_the_results_file():
    for page, text in redraw.pages(ROOT).items():
        assert (ROOT / page).read_text(encoding="utf-8") == text, "run `make bench-docs`"


def test_the_pages_describe_the_latest_run_and_date_the_others(copy):
    before = rows.runs(copy)[0].setup
    add_run(copy, "Other(R) CPU", [])
    page = redraw.pages(copy)[PERFORMANCE]
    assert "`make bench` at commit abc1234, " in page
    assert " cores of an Other CPU," in page
    assert f"(../{RESULTS}/other-cpu.json)" in page
    assert f"`{before['hardware']['tier']}`, at commit {before['commit']} |" in page


@pytest.mark.parametrize(
    ("ratio", "shown"), [(0.25, None), (0.332, "**0.332** | 0.33 |"), (7.0, "**7.00** | 0.33 |")]
)
def test_misses_are_listed(copy, ratio, shown):
    add_run(copy, "Other", [Row("new", "some work", ratio, "a rival", 1.0, target=0.33)])
    lines = [x for x in redraw.pages(copy)[PERFORMANCE].splitlines() if "some work" in x]
    assert lines == ([f"| some work | a rival | {shown}"] if shown else [])


def test_a_rival_that_generates_faster_is_marked(copy):
    race = Row("tokens", "Tiny, decoding", 0.1, column="fast")
    added = [
        dataclasses.replace(race, ours=ours, column=way, against=rival, baseline=theirs)
        for way, ours in {"fast": 0.1, "plain": 0.2}.items()
        for rival, theirs in {"ahead": 0.05, "between": 0.125}.items()
    ]
    add_run(copy, "Other", added)
    expected = "| 10.0 |\n| HiF8, plain `generate` | 5.0 |\n| ahead | **20.0** |\n| between | 8.0 |"
    assert expected in redraw.pages(copy)[PERFORMANCE]


def test_a_lost_marker_is_an_error(copy):
    (copy / "README.md").write_text("# A README with figures of its own\n")
    with pytest.raises(ValueError, match="must mark each"):
        redraw.pages(copy)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """`bench.main` on two stand-in parts. Returns its status, the parts run and those stored."""
    setup, started = {"versions": "first", "hardware": {"processor": "Chip"}}, []
    monkeypatch.setattr(bench, "ROOT", tmp_path)
    monkeypatch.setattr(bench, "_parts", lambda _: {name: bench.Part([name]) for name in "ab"})
    monkeypatch.setattr(bench.machine, "describe", lambda: setup)
    monkeypatch.setattr(bench.redraw, "redraw", lambda root: None)

    def main(*arguments, failing="", **changes):
        def pytest_(part, *options):
            started.append(name := part.arguments[0])
            for option in options:
                if option.startswith("--rows="):
                    rows.write(Path(option.partition("=")[2]), {}, [rows.Row("table", name, 1.0)])
            return name != failing

        setup.update(changes)
        started.clear()
        monkeypatch.setattr(bench, "_pytest", pytest_)
        status, file = bench.main(list(arguments)), tmp_path / RESULTS / "chip.json"
        return status, started, [row.work for row in rows.read(file)[1]] if file.exists() else None

    return main


def test_only_a_whole_run_that_passes_writes_results(run):
    assert run("-k", "matmul") == (0, ["perf"], None)
    assert run("--only", "b") == (0, ["b"], None)
    assert run(failing="a") == (1, ["a", "b"], None)
    assert run("--resume") == (0, ["a"], ["a", "b"])


def test_the_avx512bw_table_has_its_own_file_and_needs_its_tier(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(bench.machine, "best_tier", lambda: "avx512")
    with pytest.raises(SystemExit):
        run("--avx512bw")
    assert "but this picks avx512" in capsys.readouterr().err
    assert not (tmp_path / RESULTS).exists()
    monkeypatch.setattr(bench.machine, "best_tier", lambda: "avx512bw")
    assert run("--avx512bw") == (0, ["a", "b"], None)
    assert (tmp_path / RESULTS / "chip-avx512bw.json").exists()


def test_resuming_never_mixes_builds(run):
    run(failing="a")
    assert run("--resume", versions="second") == (0, ["a", "b"], ["a", "b"])


def test_resuming_outlasts_a_commit(run, tmp_path, monkeypatch):
    run(failing="a")
    monkeypatch.setattr(bench.machine, "commit", lambda: "later")
    assert run("--resume") == (0, ["a"], ["a", "b"])
    assert rows.runs(tmp_path)[0].setup["commit"] == "later"


def test_a_run_leaves_other_processors_alone(run, tmp_path):
    run()
    first = (tmp_path / RESULTS / "chip.json").read_bytes()
    run(hardware={"processor": "Another chip"})
    assert (tmp_path / RESULTS / "chip.json").read_bytes() == first
    assert (tmp_path / RESULTS / "another-chip.json").exists()


def test_a_missing_llama_bench_stops_the_run_at_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(llamacpp, "ROOT", tmp_path)
    with pytest.raises(SystemExit):
        bench.main([])
    assert "micromamba create" in capsys.readouterr().err


def test_each_build_of_llama_bench_is_found_and_named(tmp_path, monkeypatch):
    conda, native = tmp_path / "env/bin/llama-bench", tmp_path / "build/llama.cpp-x/bin/llama-bench"
    for program in conda, native:
        program.parent.mkdir(parents=True)
        program.touch(0o755)
    (tmp_path / "env/conda-meta").mkdir()
    monkeypatch.setenv("PATH", str(conda.parent))
    monkeypatch.setattr(llamacpp, "ROOT", tmp_path)
    assert llamacpp.programs() == {llamacpp.CONDA_FORGE: conda, llamacpp.FROM_SOURCE: native}


def test_llama_cpp_gets_as_many_weights_as_we_do(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True)
    llamacpp.write_model(config, tmp_path / "tiny.gguf")
    tensors = gguf.GGUFReader(tmp_path / "tiny.gguf").tensors
    ours = transformers.LlamaForCausalLM(config).parameters()
    assert sorted(x.shape.tolist()[::-1] for x in tensors) == sorted(list(x.shape) for x in ours)
    assert {x.tensor_type for x in tensors if len(x.shape) == 2} == {llamacpp.Q8_0}


@pytest.mark.parametrize(("drops_laggards", "rounds"), [(True, [5, 5, 1]), (False, [5, 5, 5])])
def test_only_a_case_that_is_far_behind_loses_rounds(monkeypatch, drops_laggards, rounds):
    spent = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(spent))
    cases = [lambda turn, seconds=seconds: spent.append(seconds) for seconds in (1, 2, 50)]
    turns = measure.Turns(cases, math.inf, drops_laggards)
    for _ in range(5):
        turns.take()
    assert [spent.count(seconds) for seconds in (1, 2, 50)] == rounds
    assert turns.fastest() == [1, 2, 50]


@pytest.mark.slow
def test_the_documented_benchmark_of_ones_own_shape_runs(tmp_path):
    code = (ROOT / "perf/my_shape.py").read_text().partition("\n\n")[2]
    assert code in (ROOT / PERFORMANCE).read_text(encoding="utf-8")
    command = [sys.executable, "-m", "pytest", "perf/my_shape.py", "--quick"]
    alone = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    subprocess.run([*command, f"--rows={tmp_path}/rows"], cwd=ROOT, env=alone, check=True)
    one, many = rows.read(tmp_path / "rows").rows
    assert (one.work, many.work) == ("M = 1", "M = 32")
    assert one.variant in ("float32", "bf16", "fp16")
    assert one.baseline_error < 0.01 < one.error < 0.05
