import copy
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import lowp_ops
from lowp_ops._cli import main, windows
from lowp_ops._cli.text import read_text

from models import causal_lm, tokenizer, words

QUICK = ["--formats", "int8", "--methods", "nearest", "--context", "40", "--tokens", "80"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    torch.manual_seed(0)
    settings = {"initializer_range": 0.2, "tie_word_embeddings": True, "num_hidden_layers": 1}
    causal_lm("Llama", **settings).bfloat16().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved, "model")
    Path("text").write_text(words(400))


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


def compared(capsys, *arguments):
    assert main(["compare", "model", "--text", "text", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_every_row_is_what_freeze_and_evaluate_give(capsys, no_plot):
    found = compared(capsys, "--context", "101", "--group-size", "8")
    model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    tokens = torch.tensor([int(each[1:]) for each in words(400).split()]).view(4, 1, 100)
    calibration, test = (
        list(each) for each in torch.nn.functional.pad(tokens, (1, 0), value=1).split(2)
    )
    assert len({(row["format"], row["method"]) for row in found["rows"]}) == 5 * 4
    for row in found["rows"]:
        frozen = copy.deepcopy(model)
        lowp_ops.freeze(
            frozen,
            qtype=row["format"],
            group_size=None if row["format"] == "mxfp8" else 8,
            method="gptq" if "gptq" in row["method"] else "nearest",
            smooth="smooth" in row["method"],
            batches=calibration,
        )
        wanted = lowp_ops.evaluate(frozen, model, test)
        figures = row["kl"], row["perplexity"], row["top1"]
        assert figures == (wanted.kl, wanted.perplexity, wanted.top1), row
    assert found["texts"] == [
        {"name": "text", "tokens": 202, "perplexity": wanted.reference_perplexity}
    ]


def test_the_table_the_plot_and_the_file_agree(capsys):
    other = os.fsdecode(b"$\\other$\xff")
    Path(other).write_text(words(50, seed=1))
    arguments = ["--other-text", other, "--activations", "none", "static", "--json", "out.json"]
    assert main(["compare", "model", "--text", "text", *QUICK, *arguments]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    found = json.loads(Path("out.json").read_text())
    floats, codes, channels = 64 * 32 + 3 * 32, 4 * 32 * 32 + 3 * 32 * 24, 5 * 32 + 2 * 24
    assert found["bytes"] == 2 * (floats + codes)
    sizes = {"none": 2 * floats + codes + 4 * channels}
    sizes["static"] = sizes["none"] + 4 * 7
    assert [(each["name"], each["tokens"]) for each in found["texts"]] == [
        ("text", 80),
        (other, 40),
    ]
    assert len(found["rows"]) == 4
    for row in found["rows"]:
        size = sizes[row["activations"]]
        figures = f"{row['kl']:#.3g} {row['perplexity']:.3f} {row['top1']:.1%} {size:,}"
        assert f"int8 nearest {row['activations']} {figures}".split() in [
            each[:7] for each in lines
        ]
    plain = f"bfloat16 0 {found['texts'][0]['perplexity']:.3f} 100.0% {found['bytes']:,} 1.000"
    assert plain.split() in lines
    assert Path("lowp_compare.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("size", "ungrouped"), [(8, 0), (16, 1), (7, 7)])
def test_it_counts_the_layers_that_the_group_size_does_not_fit(capsys, no_plot, size, ungrouped):
    arguments = ["--text", "text", *QUICK, "--group-size", str(size), "--json", "out.json"]
    assert main(["compare", "model", *arguments]) == 0
    assert json.loads(Path("out.json").read_text())["layers_without_groups"] == ungrouped
    assert (f"except in {ungrouped} layer" in capsys.readouterr().out) == bool(ungrouped)


def test_no_passage_of_the_calibration_is_tested_on(capsys, monkeypatch, no_plot):
    given = []
    monkeypatch.setattr(
        windows,
        "as_batches",
        lambda each, model, real=windows.as_batches: given.append(each) or real(each, model),
    )
    first, fresh = words(78), words(39, seed=1)
    repeated = " ".join(["w5"] * 3 + first.split()[:36])
    Path("text").write_text(f"{first} {repeated} {fresh}")
    assert compared(capsys, *QUICK)["texts"][0]["tokens"] == 40
    assert given[1] == [tokenizer()(fresh)["input_ids"]]
    Path("text").write_text(f"{first} {first}")
    assert main(["compare", "model", "--text", "text", *QUICK]) == 0
    assert "text repeats passages of the calibration text" in capsys.readouterr().err


def test_a_short_text_gets_shorter_windows(capsys, no_plot):
    Path("text").write_text(words(41))
    found = compared(capsys, *QUICK)
    assert (found["context"], found["calibration_tokens"], found["texts"][0]["tokens"]) == (21,) * 3


def test_a_file_as_windows_saves_it_gives_the_same(capsys, no_plot):
    wanted = compared(capsys, *QUICK)
    Path("text").write_text(words(400).replace(" w7 ", "\r\nw7 "), encoding="utf-16")
    assert compared(capsys, *QUICK) == wanted


def test_differences_that_an_editor_hides_do_not_reach_the_tokenizer():
    Path("text").write_text("cafe\u0301\u00a0noir \t\n  \n  indented\n\n\n", encoding="utf-8")
    assert read_text(Path("text")) == "caf\u00e9 noir\n\n  indented\n"


def change_weights(change):
    state = safetensors.torch.load_file("model/model.safetensors")
    change(state)
    safetensors.torch.save_file(state, "model/changed", {"format": "pt"})
    Path("model/changed").replace("model/model.safetensors")


def with_nan():
    change_weights(lambda state: state["model.embed_tokens.weight"].fill_(torch.nan))


def test_figures_that_are_not_finite_are_null(capsys):
    with_nan()
    [row] = compared(capsys, *QUICK)["rows"]
    assert (row["kl"], row["perplexity"]) == (None, None)


def quantized():
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    lowp_ops.freeze(model)
    model.config.save_pretrained("model")


@pytest.mark.parametrize(
    ("spoil", "arguments", "message"),
    [
        (lambda: Path("text").write_text("w2 w3"), [], "text is too short: 2 tokens"),
        (lambda: Path("text").write_bytes(b"caf\xe9 noir"), [], "Save it as UTF-8"),
        (None, ["--other-text", "missing"], "cannot read missing"),
        (None, ["--json", "missing/out.json"], "there is no folder missing"),
        (None, ["--json", "./text"], "would overwrite the text"),
        (None, ["--plot", "out.txt"], "must end in .png"),
        (None, ["--device", "cuda:99"], "not usable here"),
        (lambda: change_weights(lambda each: each.pop("model.norm.weight")), [], "lacks 1 of"),
        (quantized, [], "quantized already"),
        (
            lambda: transformers.BertConfig(architectures=["BertForMaskedLM"]).save_pretrained(
                "model"
            ),
            [],
            "is a masked language model",
        ),
        (
            lambda: transformers.BartConfig().save_pretrained("model"),
            [],
            "is an encoder and decoder",
        ),
        (with_nan, ["--methods", "gptq"], "holds nan"),
    ],
)
def test_bad_input_gets_its_cause(spoil, arguments, message, capsys):
    if spoil:
        spoil()
    assert main(["compare", "model", "--text", "text", *QUICK, *arguments]) == 1
    shown = capsys.readouterr()
    assert message in shown.err
    assert not shown.out
    assert sorted(os.listdir()) == ["model", "text"]
