"""`export`: a frozen transformers model as a folder that a server reads without lowp_ops."""

import json
import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lowp_ops._inference import description
from lowp_ops._inference.frozen_layer import FrozenLayer
from lowp_ops._inference.frozen_weight import FrozenWeight
from lowp_ops._inference.writing import check_new_folder, write_folder
from lowp_ops._models.arguments import check_model, qualified, unwrapped_name
from lowp_ops._models.guesses import roles_in
from lowp_ops._models.switching import is_converted
from lowp_ops._ops.checks import Checks
from lowp_ops.integrations._export.compressed_tensors import CompressedTensors
from lowp_ops.integrations._export.layout import Weights, coded, float_state
from lowp_ops.integrations._export.shards import write_model
from lowp_ops.integrations._export.vllm_ascend import VllmAscend
from lowp_ops.integrations._transformers.guesses import is_pretrained_model

SERVED = {each.name: each for each in (CompressedTensors, VllmAscend)}


def frozen_weights(model: nn.Module) -> dict[str, FrozenWeight]:
    return {
        qualified(name, key): frozen
        for name, layer in model.named_modules()
        if isinstance(layer, FrozenLayer)
        for key, frozen in layer._frozen_weights().items()
    }


def _check_servable(model: nn.Module) -> None:
    if "adapter" in roles_in(model).values():
        raise ValueError(
            "the model has adapters. Call lowp_ops.unfreeze, merge them, and freeze it again"
        )
    if not is_pretrained_model(model):
        raise TypeError(
            f"export: servers read transformers models, got a {type(model).__name__}; "
            "lowp_ops.save stores any model"
        )
    first_names: dict[nn.Module, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if name != unwrapped_name(name):
            raise ValueError(f"{name!r} is in a wrapper, which hides its name; export it before")
        if is_converted(module):
            raise ValueError(f"layer {name!r} is converted but not frozen; freeze or revert it")
        if isinstance(module, FrozenLayer) and first_names.setdefault(module, name) != name:
            raise ValueError(f"the frozen layer {first_names[module]!r} is also {name!r}")
    for name, tensor in model.state_dict().items():
        if hasattr(tensor, "device_mesh") or tensor.is_meta:
            raise ValueError(f"{name} is sharded, offloaded or on the meta device; load it whole")


def _weights(model: Any, frozen: dict[str, FrozenWeight]) -> Weights:
    state: dict[str, Tensor] = {k: v for k, v in float_state(model).items() if k not in frozen}
    tied = {
        name
        for name, source in model.all_tied_weights_keys.items()
        if name in state and source in state and state[name].data_ptr() == state[source].data_ptr()
    }
    floats = {name: each.cpu() for name, each in state.items() if name not in tied}
    return {**floats, **{name: coded(each) for name, each in frozen.items()}}


def _export(model: Any, folder: Path, format: str) -> None:
    _check_servable(model)
    if not (plan := description.plan_of(model)):
        raise ValueError("the model has no frozen layer; call lowp_ops.freeze first")
    layout, frozen = SERVED[format](model, plan), frozen_weights(model)
    layout.prepare(frozen)
    config = json.loads(model.config.to_json_string()) | {
        "architectures": [type(model).__name__],
        "dtype": str(model.dtype).removeprefix("torch."),
    }

    def fill(partial: Path) -> None:
        write_model(partial, layout, config, [_weights(model, frozen)])
        if model.can_generate():
            model.generation_config.to_json_file(partial / "generation_config.json")

    write_folder(folder, fill)


def export(model: nn.Module, folder: str | os.PathLike[str], *, format: str) -> None:
    """Writes a frozen transformers model to a folder that a server reads without this package.

    Nothing is rounded a second time. The tokenizer is not written. See docs/serving.md.

    Args:
        model: A frozen transformers model with no adapters.
        folder: It must be empty or not exist. It appears whole or not at all.
        format: `"compressed-tensors"` for int8, e4m3 and MXFP8, or `"vllm-ascend"` for HiF8.

    Raises:
        ValueError: If the format cannot express a layer. The message names it, and says why.
        TypeError: If the model is not from transformers.

    Example:
        >>> import os, transformers
        >>> sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
        >>> config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
        >>> model = transformers.LlamaForCausalLM(config)
        >>> report = lowp_ops.freeze(model, qtype="int8")
        >>> lowp_ops.export(model, "served", format="compressed-tensors")
        >>> sorted(os.listdir("served"))
        ['config.json', 'generation_config.json', 'model.safetensors']
    """
    check_model("export", model)
    Checks("export").choice("format", format, tuple(SERVED))
    check_new_folder(Path(folder))
    try:
        _export(getattr(model, "_orig_mod", model), Path(folder), format)
    except ValueError as error:
        raise ValueError(f"export: {error}") from error
