import dataclasses
import re
import sys
import time

import pytest
import torch

from lowp_ops import convert, scaling_state_dict, use_backend
from lowp_ops._cli import demo, main, tasks, training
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


@pytest.mark.parametrize(
    ("features", "arguments", "shown", "dtype"),
    [
        ({"avx2": True, "avx512_bf16": False}, [], "float32", torch.float32),
        ({"avx512_bf16": True}, [], "bf16", torch.bfloat16),
        ({"neon": True, "bf16": True}, [], "bf16", torch.bfloat16),
        ({"avx2": True}, ["--baseline", "bf16"], "bf16", torch.bfloat16),
        ({"amx_bf16": True}, ["--baseline", "float32"], "float32", torch.float32),
    ],
)
def test_the_baseline_is_the_faster_float_type(
    capsys, monkeypatch, features, arguments, shown, dtype
):
    seen = set()

    def tiny(text, full=tasks.small_transformer):
        model = tasks._ByteTransformer(context=8, width=32, heads=2, depth=1)
        model.blocks[0].up.register_forward_hook(lambda _, __, out: seen.add(out.dtype))
        return dataclasses.replace(full(text), model=model, batch_size=2, context=8)

    monkeypatch.setattr(tasks, "small_transformer", tiny)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert main(["demo", "--device", "cpu", "--steps", "1", *arguments]) == 0
    assert re.search(rf"^ +{shown} +HiF8 +ratio$", capsys.readouterr().out, re.MULTILINE)
    assert seen == {dtype}


def test_the_delayed_recipe_gets_its_updates(monkeypatch):
    models = []
    monkeypatch.setattr(demo, "convert", lambda *args: models.append(args[0]) or convert(*args))
    assert main(["demo", "--steps", "2", "--recipe", "delayed"]) == 0
    assert scaling_state_dict(models[0])["blocks.0.up.strategy.input_quantizer.steps"] == 2


def test_it_stops_at_its_time_limit_and_says_so(capsys, monkeypatch):
    monkeypatch.setattr(demo, "_SECONDS", 0)
    assert main(["demo"]) == 0
    assert "Stopped after 1 of 300 steps" in capsys.readouterr().out


def test_the_accelerator_is_the_default_unless_the_backend_rules_it_out(capsys, monkeypatch):
    absent = torch.device("xpu")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: absent)
    monkeypatch.setattr(demo, "train", lambda *_: sys.exit())
    with use_backend("reference"):
        assert main(["demo"]) == 1
        assert "the device 'xpu' is not usable here" in capsys.readouterr().err
        with pytest.raises(SystemExit):
            main(["demo", "--device", "cpu"])
    with use_backend("cpu"), pytest.raises(SystemExit):
        main(["demo"])
    assert capsys.readouterr().out.count("tokens a step, on cpu") == 2


def trained(models, steps):
    task = tasks.Task("", None, lambda model, x: model(x), torch.arange(99) % 8, 2, 4, steps, 0.1)
    return training.train(task, models, training.draw_batches(task, steps, "cpu"), 60)


def test_a_step_is_timed_until_the_device_hands_over_its_loss(monkeypatch):
    item = torch.Tensor.item
    monkeypatch.setattr(torch.Tensor, "item", lambda self: time.sleep(0.1) or item(self))
    assert min(trained({"": torch.nn.Embedding(8, 8)}, 2)[""].step_seconds) >= 0.1


def test_both_models_get_the_same_dropout_and_each_step_its_own():
    masks = {"first": [], "second": []}
    models = {}
    for name, seen in masks.items():
        models[name] = torch.nn.Sequential(torch.nn.Embedding(8, 8), torch.nn.Dropout())
        models[name].register_forward_hook(
            lambda model, _, out, seen=seen: seen.append(out == 0) if model.training else None
        )
    trained(models, 2)
    first, second = (torch.stack(seen[-2:]) for seen in masks.values())
    assert torch.equal(first, second)
    assert not torch.equal(*first)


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
        (b" \r\n\t", "is empty"),
        (
            "café au lait".encode("latin-1"),
            "0xe9 in position 3: invalid continuation byte. Save it",
        ),
        (b"\xff\xfea\x00b", "truncated data. Save it as UTF-8"),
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
        (["--model", "."], "cannot load '.': it has no config.json"),
        (["--device", "gpu"], "the device 'gpu' is not usable here: Expected one of cpu, cuda"),
        (["--device", "cuda:99"], "the device 'cuda:99' is not usable here"),
        (["--device", "meta"], "the device 'meta' is not usable here"),
        (["--device", ""], "the device '' is not usable here"),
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
