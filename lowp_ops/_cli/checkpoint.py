"""The checkpoint that `quantize` reads. It needs transformers."""

import copy
import fnmatch
import json
import shutil
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from lowp_ops._cli.pretrained import refusal
from lowp_ops.integrations._transformers.source import Source, shard_names

_WEIGHTS = [
    f"*.{each}"
    for each in (
        "safetensors",
        "bin",
        "pt",
        "pth",
        "ckpt",
        "gguf",
        "h5",
        "msgpack",
        "onnx",
        "onnx_data",
        "ot",
        "tflite",
        "mlmodel",
    )
]
_TEMPLATES = "additional_chat_templates"


def _downloaded(name: str) -> Path:
    """Without weights in other formats, which many repositories also hold."""
    if Path(name).is_dir():
        return Path(name)
    download = huggingface_hub.snapshot_download
    folder = Path(download(name, ignore_patterns=[*_WEIGHTS, "*/*"]))
    wanted = [*shard_names(folder), f"{_TEMPLATES}/*"]
    return Path(download(name, revision=folder.name, allow_patterns=wanted))


def _take_fp8_block(config: Any) -> list[int] | None:
    """Removes the record of FP8 from the config, and returns the size of its blocks."""
    block = None
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if record := getattr(part, "__dict__", {}).pop("quantization_config", None):
            if (method := record.get("quant_method")) != "fp8":
                raise ValueError(f"it is quantized already, by {method}; pass the float model")
            block = record.get("weight_block_size")
    match block:
        case None | [int(), int()] if min(block or [1]) > 0:
            return block
    raise ValueError(f"its config.json has {block!r} as its weight_block_size, not two sizes")


def _empty_model(config: Any) -> Any:
    cls = getattr(transformers, (config.architectures or [""])[0], None)
    build: Any = cls or transformers.AutoModelForCausalLM.from_config
    try:
        with torch.device("meta"):
            model = build(config)
        return model.to(config.dtype or torch.float32)
    except Exception as error:  # a wrong value in the config can raise any type
        raise ValueError(refusal("config.json", error)) from error


class Checkpoint:
    """`model` has no values. `contents` is config.json as it was written, which older releases of
    transformers can read where they might misread it once rewritten."""

    def __init__(self, name: str, config: Any) -> None:
        try:
            block = _take_fp8_block(config)
            self.model = _empty_model(config)
            self.folder = _downloaded(name)
            self.source = Source(self.folder, self.model, block)
        except ValueError as error:
            raise ValueError(f"cannot use {name}: {error}") from error
        self.contents = json.loads((self.folder / "config.json").read_bytes())

    def load(self, dtype: torch.dtype) -> Any:
        """The whole model, on the CPU."""
        state = {
            name: each.to(dtype, copy=True) if self.source.is_fp8(unit) else each
            for unit in self.source.units
            for name, each in self.source.read(unit).items()
        }
        config = copy.deepcopy(self.model.config)
        return type(self.model).from_pretrained(None, config=config, state_dict=state, dtype=dtype)

    def copy_the_rest(self, folder: Path) -> None:
        """The tokenizer, the licence and the like."""
        left_out = [*_WEIGHTS, "*.index.json", "config.json", "hf_quant_config.json", ".*"]
        for path in (*self.folder.iterdir(), *self.folder.glob(f"{_TEMPLATES}/*")):
            if path.is_file() and not any(fnmatch.fnmatch(path.name, each) for each in left_out):
                target = folder / path.relative_to(self.folder)
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target)
