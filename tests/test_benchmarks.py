"""The figures in the README and the docs are those of the committed benchmark run."""

import dataclasses
import shutil
from pathlib import Path

import pytest

import bench
import redraw
import rows
from rows import AVX512BW_RESULTS, RESULTS, ROOT


@pytest.fixture
def copy(tmp_path):
    for name in redraw.FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


def test_the_pages_match_the_results_file():
    for page, text in redraw.pages(ROOT).items():
        assert (ROOT / page).read_text(encoding="utf-8") == text, "run `make bench-docs`"


@pytest.mark.parametrize(
    ("work", "ratio", "shown"),
    [
        ("matmul, M = 1", 0.25, "NT | bf16 `mm` | 0.25 | 0.33 |"),
        ("matmul, M = 1", 0.332, "NT | bf16 `mm` | **0.332** | 0.33, **missed** |"),
        ("matmul, M = 2", 7.0, "NT | bf16 `mm` | **7.00** | 0.4, **missed** |"),
    ],
)
def test_misses_are_marked(copy, work, ratio, shown):
    setup, measured = rows.read(copy / RESULTS)
    changed = (
        dataclasses.replace(row, ours=ratio, baseline=1.0) if row.work == work else row
        for row in measured
    )
    rows.write(copy / RESULTS, setup, changed)
    assert f"| {work}, {shown}" in redraw.pages(copy)["docs/performance.md"]


def test_a_lost_marker_is_an_error(copy):
    (copy / "README.md").write_text("# A README with figures of its own\n")
    with pytest.raises(ValueError, match="must mark each"):
        redraw.pages(copy)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """`bench.main` on two stand-in parts. Returns its status, the parts run and those stored."""
    setup, started = {"versions": "first"}, []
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
        status, file = bench.main(list(arguments)), tmp_path / RESULTS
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
    assert not (tmp_path / AVX512BW_RESULTS).exists()
    monkeypatch.setattr(bench.machine, "best_tier", lambda: "avx512bw")
    assert run("--avx512bw") == (0, ["a", "b"], None)
    assert (tmp_path / AVX512BW_RESULTS).exists()


def test_resuming_never_mixes_builds(run):
    run(failing="a")
    assert run("--resume", versions="second") == (0, ["a", "b"], ["a", "b"])
