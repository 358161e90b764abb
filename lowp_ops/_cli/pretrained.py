"""Loading a Hugging Face causal language model and its tokenizer, by name or from a folder."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from lowp_ops._cli.errors import CommandError

_CONFIG = "config.json"
TOKENIZER_FILES = ("tokenizer*.json", "vocab.json", "special_tokens_map.json", "added_tokens.json")
_MODEL_FILES = ("generation_config.json", "*.index.json", "model*.safetensors")
_NEEDED_KEY = {
    _CONFIG: "model_type",
    "tokenizer.json": "model",
    "model.safetensors.index.json": "weight_map",
}


def damaged_files(folder: Path, patterns: tuple[str, ...]) -> Iterator[str]:
    """What is wrong with each. transformers seldom says which file it stumbled on."""
    for file in (each for pattern in patterns for each in sorted(folder.glob(pattern))):
        try:
            with file.open(encoding="utf-8") as opened:
                if file.suffix == ".safetensors":
                    safe_open(file, "pt")
                elif not isinstance(contents := json.load(opened), dict):
                    yield f"its {file.name} holds no JSON object"
                elif (key := _NEEDED_KEY.get(file.name)) and not contents.get(key):
                    yield f"its {file.name} has no {key!r}"
        except OSError as error:
            yield f"its {file.name} cannot be read ({error.strerror})"
        except (ValueError, SafetensorError) as error:
            yield f"its {file.name} is truncated or damaged ({error})"


def refusal(part: str, error: Exception) -> str:
    return f"transformers cannot use its {part} ({type(error).__name__}: {error})"


def _load(auto_class: str, name: str, part: str, files: tuple[str, ...], **options: Any) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise CommandError(
            "loading a model needs transformers: install lowp-ops with its 'hf' extra"
        ) from error
    folder = Path(name)
    if folder.is_file():
        raise CommandError(f"cannot load {name!r}: it is a file; pass the model's folder")
    if folder.is_dir() and not (folder / _CONFIG).exists():
        raise CommandError(f"cannot load {name!r}: it has no {_CONFIG}")
    try:
        return getattr(transformers, auto_class).from_pretrained(name, **options)
    except Exception as error:  # a file of the wrong shape can raise any type
        cause = next(damaged_files(folder, (_CONFIG, *files)), refusal(part, error))
        if isinstance(error, OSError) and not folder.exists():
            cause = f"there is no such folder, and fetching it from the Hub failed. {error}"
        raise CommandError(f"cannot load {name!r}: {cause}") from error


def load_config(name: str) -> Any:
    config = _load("AutoConfig", name, _CONFIG, ())
    # transformers lets these two pass, and the commands read them.
    for key, is_right in {
        "dtype": isinstance(config.dtype, torch.dtype | None),
        "architectures": all(isinstance(each, str) for each in config.architectures or ()),
    }.items():
        if not is_right:
            value = getattr(config, key)
            raise CommandError(f"cannot load {name!r}: its {_CONFIG} has {value!r} as its {key}")
    return config


def load_tokenizer(name: str) -> Any:
    return _load("AutoTokenizer", name, "tokenizer files", TOKENIZER_FILES)


def load_model(name: str, dtype: torch.dtype | str) -> Any:
    """On the CPU, in eval mode. A `dtype` of "auto" keeps the checkpoint's."""
    part = f"{_CONFIG}, weights or index for a causal language model"
    options = {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, found = _load("AutoModelForCausalLM", name, part, _MODEL_FILES, **options)
    # transformers fills both kinds with random numbers.
    if missing := sorted(found["missing_keys"]):
        raise CommandError(f"{name!r} lacks {len(missing)} of its weights, such as {missing[0]}")
    if found["mismatched_keys"]:
        key, stored, wanted = min(found["mismatched_keys"])
        raise CommandError(
            f"cannot load {name!r}: its {key} is {list(stored)}, where its config asks for "
            f"{list(wanted)}"
        )
    return model


def context_of(config: Any, wanted: int) -> int:
    """As many of the wanted tokens as the model takes at once."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if limit == 1:
        raise CommandError(f"max_position_embeddings is 1 in {_CONFIG}, and a window needs 2")
    return min(wanted, limit) if limit > 0 else wanted  # -1 stands for no limit
