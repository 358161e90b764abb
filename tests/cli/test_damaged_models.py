"""Each command that loads a model names the file at fault, and writes nothing."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from lowp_ops._cli import main

from models import causal_lm, tokenizer, words

COMMANDS = {
    "compare": "compare {} --text text --formats int8 --methods nearest --json out",
    "quantize": "quantize {} out --text text --smooth",
    "demo": "demo --model {} --text text --steps 1",
}
INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00002.safetensors"

each_command = pytest.mark.parametrize("command", COMMANDS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    causal_lm("Llama").save_pretrained(folder, max_shard_size=40_000)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved, "model")
    Path("text").write_text(words(300))


def refusal(capsys, command, model="model"):
    assert main(COMMANDS[command].format(model).split()) == 1
    assert sorted(os.listdir()) == ["model", "text"]
    return capsys.readouterr().err.partition(f"{command}: error: ")[2]


def configure(**changes):
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


@each_command
@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "tokenizer_config.json", INDEX, SHARD]
)
def test_a_file_that_is_cut_off_or_of_the_wrong_shape(capsys, command, name):
    file = Path("model", name)
    whole = file.read_bytes()
    for contents in (whole[: len(whole) // 2], b"", b'{"caf\xe9": 1}', b"null", b"[1]"):
        file.write_bytes(contents)
        assert f"its {name} " in refusal(capsys, command), contents


@each_command
@pytest.mark.parametrize(
    ("name", "key"),
    [("config.json", "model_type"), ("tokenizer.json", "model"), (INDEX, "weight_map")],
)
def test_a_file_that_lacks_its_main_entry(capsys, command, name, key):
    Path("model", name).write_text("{}")
    shown = refusal(capsys, command)
    assert f"its {name} " in shown
    assert repr(key) in shown


@each_command
@pytest.mark.parametrize("name", ["config.json", SHARD])
def test_a_file_that_is_missing_or_cannot_be_read(capsys, command, name):
    Path("model", name).unlink()
    assert name in refusal(capsys, command)
    Path("model", name).mkdir()
    assert name in refusal(capsys, command)


@each_command
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": "32"}, "hidden_size"),
        ({"hidden_size": -2}, "negative dimension"),
        ({"hidden_act": "sliu"}, "sliu"),
        ({"model_type": "lama"}, "lama"),
        ({"dtype": "bf16"}, "bf16"),
        ({"dtype": 16}, "16 as its dtype"),
        # transformers 5.8 refuses this one itself.
        ({"architectures": [3]}, r"\[3\] as its architectures|'architectures'.*\[3\]"),
        ({"max_position_embeddings": 1}, "a window needs 2"),
    ],
)
def test_a_wrong_value_in_the_config(capsys, command, changes, cause):
    configure(**changes)
    shown = refusal(capsys, command)
    assert "config.json" in shown
    assert re.search(cause, shown)


@each_command
def test_files_of_different_models(capsys, command):
    tokenizer(99).save_pretrained("model")
    Path("text").write_text("w98 " * 300)
    assert "it gives token 98, and the model has 64" in refusal(capsys, command)
    configure(vocab_size=99)
    assert "is [64, 32], where its config asks for [99, 32]" in refusal(capsys, command)


@each_command
def test_a_path_that_is_no_folder(capsys, command):
    assert "it is a file; pass the model's folder" in refusal(capsys, command, "model/config.json")
    assert "there is no such folder" in refusal(capsys, command, "./no/model")


@each_command
def test_a_model_that_quantize_wrote(capsys, command):
    assert main(["quantize", "model", "model/frozen"]) == 0
    assert "is quantized already" in refusal(capsys, command, "model/frozen")


def test_blocks_of_fp8_that_are_not_two_sizes(capsys):
    for block in ([128], [0, 128], "128"):
        configure(quantization_config={"quant_method": "fp8", "weight_block_size": block})
        assert f"{block!r} as its weight_block_size" in refusal(capsys, "quantize")


def test_a_model_with_no_limit_on_its_context(capsys):
    configure(max_position_embeddings=-1)
    assert main([*COMMANDS["compare"].format("model").split(), "--context", "40"]) == 0
    assert json.loads(Path("out").read_text())["context"] == 40


def test_quantize_tells_of_a_damaged_tokenizer_that_it_only_copies(capsys):
    Path("model/tokenizer.json").write_text("{")
    assert main(["quantize", "model", "out"]) == 0
    assert "although its tokenizer.json is truncated" in capsys.readouterr().err
