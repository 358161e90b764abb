import re
import sys

import pytest

from lowp_ops import convert, scaling_state_dict
from lowp_ops._cli import demo, main
from lowp_ops._cli.text import read_text

from probes import OpCalls

TEXT = "Über die Brücke,\nund zurück: 你好.\n" * 20


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def row(shown, label):
    cells = re.search(rf"^{re.escape(label)} +(\S+) +(\S+)", shown, re.MULTILINE).groups()
    return [float(cell.replace(",", "")) for cell in cells]


def test_it_trains_both_models_and_reports(capsys, tmp_path):
    with OpCalls() as calls:
        assert main(["demo", "--steps", "12"]) == 0
    shown, progress = capsys.readouterr()
    assert calls.count["hifloat8_matmul"] >= 12 * 8 * 3
    assert "on backend cpu, tier" in shown
    assert "12/12" in progress
    before, after = row(shown, "held-out loss before"), row(shown, "held-out loss after")
    assert after[0] < before[0] - 1
    assert after[1] == pytest.approx(after[0], rel=0.02)
    assert after[1] != after[0]
    assert min(row(shown, "median step time (ms)")) > 0
    plain_bytes, hif8_bytes = row(shown, "saved for backward (bytes)")
    assert 0 < hif8_bytes < plain_bytes
    assert (tmp_path / "lowp_demo.png").read_bytes().startswith(b"\x89PNG")


def test_the_delayed_recipe_gets_its_updates(monkeypatch):
    models = []
    monkeypatch.setattr(demo, "convert", lambda *args: models.append(args[0]) or convert(*args))
    assert main(["demo", "--steps", "2", "--recipe", "delayed"]) == 0
    assert scaling_state_dict(models[0])["blocks.0.up.strategy.input_quantizer.steps"] == 2


def test_it_stops_at_its_time_limit_and_says_so(capsys, monkeypatch):
    monkeypatch.setattr(demo, "_SECONDS", 0)
    assert main(["demo"]) == 0
    assert "Stopped after 1 of 300 steps" in capsys.readouterr().out


def test_a_file_name_stays_text_in_the_plot(tmp_path):
    name = r"$\bad{ <b>&$.txt"
    (tmp_path / name).write_text(TEXT, encoding="utf-8")
    assert main(["demo", "--steps", "1", "--text", name, "--plot", "out.svg"]) == 0
    assert r"$\bad{ &lt;b&gt;&amp;$.txt" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [("utf-8", ""), *((f"utf-{form}", "\ufeff") for form in ("8", "16le", "16be", "32le", "32be"))],
)
def test_line_ends_and_byte_order_marks(tmp_path, encoding, mark, line_end):
    path = tmp_path / "text"
    path.write_bytes((mark + TEXT.replace("\n", line_end)).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b" \r\n\t", "is empty, but for white space"),
        ("café au lait".encode("latin-1"), "not UTF-8 text: invalid continuation byte at byte 3"),
        (b"\xff\xfea\x00b", "not UTF-16 text: truncated"),
        ("plain".encode("utf-16le"), "NUL bytes"),
        (b"a few words", "too short: 11 tokens"),
        (None, "cannot read text: No such file"),
    ],
)
def test_a_bad_text_gets_its_cause(tmp_path, capsys, content, words):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert main(["demo", "--text", "text"]) == 1
    assert words in capsys.readouterr().err
    assert not (tmp_path / "lowp_demo.png").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--text", "."], "Is a directory"),
        (["--plot", "missing/out.png"], "there is no folder missing"),
        (["--plot", "out.txt"], "must end in .png"),
        (["--model", "."], "cannot load '.' as a causal language model"),
    ],
)
def test_bad_arguments(capsys, arguments, words):
    assert main(["demo", *arguments]) == 1
    assert words in capsys.readouterr().err


def test_missing_extras_are_named(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["demo", "--model", "any"]) == 1
    assert "'hf' extra" in capsys.readouterr().err
    assert main(["demo", "--plot", "out.png"]) == 1
    assert "'plot' extra" in capsys.readouterr().err
    assert main(["demo", "--steps", "1"]) == 0
    assert "No plot written" in capsys.readouterr().out
