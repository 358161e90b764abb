import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lowp_ops
import lowp_ops.integrations.transformers
from lowp_ops._cli import main, quantizing
from lowp_ops.integrations._transformers import source

from models import causal_lm, tokenizer, words

CALIBRATE = ["--text", "text", "--context", "41", "--calibration-tokens", "82"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(source, "_SLAB", 700)  # so that tiny weights come in pieces too
    Path("text").write_text(words(80))


def saved(family="Llama", dtype=torch.float32, **settings):
    causal_lm(family, initializer_range=0.2, **settings).to(dtype).save_pretrained(
        "model", max_shard_size=20_000
    )
    tokenizer().save_pretrained("model")
    return transformers.AutoModelForCausalLM.from_pretrained("model")


def batches():
    tokens = torch.tensor([int(each[1:]) for each in words(80).split()]).view(2, 1, 40)
    return list(torch.nn.functional.pad(tokens, (1, 0), value=1))


def tensors_in(folder):
    return {k: v for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()}


def record_in(folder):
    return json.loads(Path(folder, "config.json").read_text()).get("quantization_config")


def assert_same_folders(actual, expected):
    found, wanted = tensors_in(actual), tensors_in(expected)
    assert found.keys() == wanted.keys()
    for key, each in found.items():
        assert each.dtype == wanted[key].dtype, key
        assert torch.equal(each.double(), wanted[key].double()), key
    assert record_in(actual) == record_in(expected)


def quantize(*options):
    assert main(["quantize", "model", "out", *options]) == 0


def refused(capsys, *options, out="out"):
    before = set(os.listdir())
    assert main(["quantize", "model", out, *options]) == 1
    assert set(os.listdir()) == before
    return capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*gains nothing")
@pytest.mark.parametrize(
    ("family", "options", "keywords"),
    [
        ("Llama", "", {}),
        ("Llama", "--precision fp8 --activations none", {"precision": "fp8", "activations": None}),
        ("Llama", "--include lm_head --group-size 16", {"include": ["lm_head"], "group_size": 16}),
        ("Llama", "--exclude mlp", {"filter": lambda name, _: "mlp" not in name}),
        ("GPT2", "--qtype int8", {"qtype": "int8"}),
        ("Mixtral", "--qtype mxfp8", {"qtype": "mxfp8"}),
        ("Qwen3Moe", "--qtype float8_e5m2", {"qtype": "float8_e5m2"}),
        ("GptOss", "", {}),
    ],
)
def test_streaming_writes_what_freeze_and_save_pretrained_do(family, options, keywords):
    model = saved(family, torch.bfloat16, tie_word_embeddings=True)
    lowp_ops.freeze(model, **keywords)
    model.save_pretrained("expected")
    quantize(*options.split())
    assert_same_folders("out", "expected")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert torch.equal(loaded(batches()[0]).logits, model(batches()[0]).logits)


@pytest.mark.parametrize(
    ("family", "options", "keywords"),
    [
        ("Llama", "--method gptq --smooth", {"method": "gptq", "smooth": True}),
        (
            "Mixtral",
            "--activations static --qtype int8",
            {"activations": "static", "qtype": "int8"},
        ),
    ],
)
def test_options_that_need_data(family, options, keywords):
    model = saved(family, torch.bfloat16).float()
    lowp_ops.freeze(model, batches=batches(), **keywords)
    model.bfloat16().save_pretrained("expected")
    quantize(*options.split(), *CALIBRATE)
    assert_same_folders("out", "expected")


def test_keeping_the_most_sensitive_layers(capsys):
    model = saved()
    worst = lowp_ops.sensitivity(model, batches()).worst(3)
    lowp_ops.freeze(model, filter=lambda name, _: name not in worst)
    model.save_pretrained("expected")
    quantize("--keep", "3", *CALIBRATE)
    assert_same_folders("out", "expected")
    shown = capsys.readouterr()
    assert all(name in shown.err for name in worst)
    assert "import lowp_ops.integrations.transformers before" in shown.err
    assert shown.out.startswith("Wrote out: 11 layers in hifloat8")


@pytest.mark.parametrize(
    ("family", "format", "keywords"),
    [
        ("Mixtral", "compressed-tensors", {"qtype": "float8_e4m3fn"}),
        ("Llama", "vllm-ascend", {"qtype": "hifloat8", "activations": "tensor"}),
    ],
)
def test_streaming_writes_what_export_does(family, format, keywords):
    model = saved(family, tie_word_embeddings=True)
    lowp_ops.freeze(model, **keywords)
    lowp_ops.export(model, "expected", format=format)
    quantize("--format", format, "--qtype", keywords["qtype"])
    assert_same_folders("out", "expected")
    assert set(os.listdir("expected")) - set(os.listdir("out")) == {"model.safetensors"}


def test_for_a_server_it_smooths_and_keeps_only_as_that_allows(capsys):
    model = saved(num_key_value_heads=1)
    options = {"qtype": "int8", "batches": batches()}
    lowp_ops.freeze(model, smooth=True, filter=lambda name, _: "o_proj" not in name, **options)
    lowp_ops.freeze(model, **options)
    lowp_ops.export(model, "expected", format="compressed-tensors")
    quantize("--format", "compressed-tensors", "--qtype", "int8", "--smooth", *CALIBRATE)
    assert_same_folders("out", "expected")
    assert "o_proj and 1 more: not smoothed, as nothing before it" in capsys.readouterr().err
    shutil.rmtree("out")
    quantize("--format", "vllm-ascend", "--keep", "5", *CALIBRATE)  # which refuses unlike siblings
    assert 0 < sum(each.dtype == torch.uint8 for each in tensors_in("out").values()) <= 14 - 5


def rewrite(change):
    """As one file, with the tensors and the config that `change` leaves."""
    tensors, config = tensors_in("model"), json.loads(Path("model/config.json").read_text())
    tensors = {key: each.clone() for key, each in tensors.items()}
    change(tensors, config)
    for file in Path("model").glob("model*"):
        file.unlink()
    save_file(tensors, "model/model.safetensors", {"format": "pt"})
    Path("model/config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("options", [[], ["--method", "gptq", *CALIBRATE]])
@pytest.mark.parametrize("block", [[16, 12], None])
def test_from_fp8_with_ragged_blocks(capsys, block, options):
    saved("Qwen3Moe")
    fp8 = {}

    def round_to_fp8(tensors, config):
        for key in [each for each in tensors if each.endswith("_proj.weight")]:
            (rows, columns), (height, width) = tensors[key].shape, block or (99, 99)
            scale = (1 + torch.rand(-(-rows // height), -(-columns // width))) / 500
            spread = scale[torch.arange(rows) // height][:, torch.arange(columns) // width]
            fp8[key] = (tensors[key] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            fp8[f"{key}_scale_inv"] = scale if block else scale.reshape(())
            tensors[key] = fp8[key].float() * spread

    def store_fp8(tensors, config):
        tensors |= fp8 | {"model.layers.2.eh_proj.weight": torch.ones(2, 2)}  # as DeepSeek has
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": block}

    rewrite(round_to_fp8)
    assert main(["quantize", "model", "expected", "--exclude", "1.mlp", *options]) == 0
    rewrite(store_fp8)
    quantize("--exclude", "1.mlp", *options)
    assert_same_folders("out", "expected")
    assert "model.layers.2.eh_proj.weight: left out, as the model" in capsys.readouterr().err


def test_the_other_files_come_along():
    saved()
    Path("model/additional_chat_templates").mkdir()
    for name in "LICENSE", "additional_chat_templates/tools.jinja", "pytorch_model.bin", ".lock":
        Path("model", name).write_text(name)
    quantize()
    assert transformers.AutoTokenizer.from_pretrained("out")("w7")["input_ids"] == [1, 7]
    assert Path("out/additional_chat_templates/tools.jinja").is_file()
    assert {each for each in os.listdir("model") if not each.startswith("model-")} - set(
        os.listdir("out")
    ) == {"pytorch_model.bin", ".lock"}


UP = "model.layers.1.block_sparse_moe.experts.3.w3.weight"
QUERY = "model.layers.0.self_attn.q_proj.weight"
DAMAGE = {
    f"it lacks 1 of its weights, such as {QUERY}": lambda tensors, _: tensors.pop(QUERY),
    "experts.gate_up_proj do not fit together": lambda tensors, _: tensors.pop(UP),
    "where its config asks for [65, 32]": lambda _, config: config.update(vocab_size=65),
    "holds I8, where": lambda tensors, _: tensors.update({UP: tensors[UP].to(torch.int8)}),
    "is in FP8, and has no": lambda x, _: x.update({UP: x[UP].to(torch.float8_e4m3fn)}),
    "quantized already, by awq": lambda _, x: x.update(quantization_config={"quant_method": "awq"}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_checkpoint_that_does_not_fit(capsys, cause):
    saved("Mixtral")
    rewrite(DAMAGE[cause])
    assert cause in refused(capsys)


def test_damaged_files(capsys):
    saved()
    shard = sorted(Path("model").glob("model-*"))[-1]
    shard.write_bytes(shard.read_bytes()[:-5])
    assert f"its {shard.name} is truncated" in refused(capsys)
    shard.unlink()
    assert f"it has no {shard.name}" in refused(capsys)
    Path("model/model.safetensors.index.json").write_text("{")
    assert "index.json is damaged" in refused(capsys)
    Path("model/model.safetensors.index.json").unlink()
    assert "it has no model.safetensors. Load it with transformers" in refused(capsys)


def test_options_that_do_not_fit(capsys):
    saved()
    for options, cause in {
        "--text text": "--text serves only",
        "--keep 14": "would leave all 14 layers in floats",
        "--exclude mpl": "'mpl' matches no module",
        "--exclude layers": "no layer left to freeze",
        "--qtype int8 --precision fp8": "needs qtype 'hifloat8'",
        "--format compressed-tensors --method gptq": "it is in hifloat8",
    }.items():
        assert cause in refused(capsys, *options.split())


def test_it_never_overwrites_or_half_writes(capsys, monkeypatch):
    saved()
    for taken in "model", "text":
        assert f"{taken}: it exists, and is never overwritten" in refused(capsys, out=taken)
    write = quantizing.write_model

    def fill_the_disk(folder, *rest):
        write(folder, *rest)
        raise OSError(28, "No space left on device", "out")

    def lose_a_race(*arguments):
        write(*arguments)
        Path("out/theirs").touch()

    monkeypatch.setattr(quantizing, "write_model", fill_the_disk)
    assert "out: No space left on device" in refused(capsys)
    Path("out").mkdir()
    monkeypatch.setattr(quantizing, "write_model", lose_a_race)
    assert "out: Directory not empty" in refused(capsys)
    assert os.listdir("out") == ["theirs"]


def test_a_model_that_text_cannot_run_or_rank_is_refused(capsys):
    saved().model.save_pretrained("model")
    assert "a LlamaModel gives none" in refused(capsys, "--keep", "1", *CALIBRATE)
    config = transformers.T5Config(vocab_size=64, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    transformers.T5ForConditionalGeneration(config).save_pretrained("model")
    assert "needs other inputs" in refused(capsys, "--smooth", *CALIBRATE)
