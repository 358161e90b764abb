"""The "lowp_hifloat8" quantization method of transformers. Importing this registers it."""

import warnings
from collections.abc import Iterable
from typing import Any

from safetensors import safe_open
from torch import nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from lowp_ops._convert.selection import matches
from lowp_ops._inference import description, freezing
from lowp_ops._inference.description import Plan, qualified
from lowp_ops.nn._frozen import CHILD_PREFIX, FrozenLayer, out_by_in
from lowp_ops.nn._frozen_weight import Settings


def _patterns(name: str, patterns: Iterable[str]) -> list[str]:
    found = [patterns] if isinstance(patterns, str) else list(patterns)
    if not all(isinstance(pattern, str) for pattern in found):
        raise TypeError(f"HiFloat8Config: {name} must hold name patterns, got {found!r}")
    return found


@register_quantization_config(description.FORMAT)
class HiFloat8Config(QuantizationConfigMixin):
    """Has `from_pretrained` freeze each weight as it is read, as `lowp_ops.freeze` would.

    `include` and `exclude` take name patterns, of layers to freeze after all and to leave alone.
    """

    def __init__(
        self,
        activations: str | None = "row",
        group_size: int | None = None,
        *,
        include: Iterable[str] = (),
        exclude: Iterable[str] = (),
    ) -> None:
        freezing.checked_settings("HiFloat8Config", activations, group_size)
        if activations == "static":
            raise ValueError(
                'HiFloat8Config: activations="static" needs calibration. Load the float model, '
                "then call lowp_ops.calibrate and lowp_ops.freeze; save_pretrained works after that"
            )
        self.quant_method: Any = description.FORMAT
        self.version = description.VERSION
        self.activations, self.group_size = activations, group_size
        self.include, self.exclude = _patterns("include", include), _patterns("exclude", exclude)
        self.frozen: list[dict[str, Any]] | None = None  # what was done, once it has been

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        try:
            description.check_version(config_dict.get("version", description.VERSION))
        except ValueError as error:
            raise ValueError(f"HiFloat8Config: cannot use this checkpoint: {error}") from error
        stored = ("quant_method", "version", "frozen")
        options = {key: value for key, value in config_dict.items() if key not in stored}
        config, unused = super().from_dict(options, True, **kwargs)
        config.frozen = config_dict.get("frozen")
        return (config, unused) if return_unused_kwargs else config


def _frozen_at(model: nn.Module, name: str) -> tuple[FrozenLayer, str] | None:
    path, _, weight = name.rpartition(".")
    layer = model.get_submodule(path)
    return (
        (layer, weight) if isinstance(layer, FrozenLayer) and weight in layer.weight_names else None
    )


class _Freeze(ConversionOps):
    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        out = {}
        for name, value in input_dict.items():
            floats = value[0] if isinstance(value, list) else value
            if (found := _frozen_at(kwargs["model"], name)) is None:
                out[name] = floats  # split from one tensor along with a frozen weight
                continue
            layer, weight = found
            frozen, child = layer.frozen_weights()[weight], name.removesuffix(weight) + CHILD_PREFIX
            codes, scale = frozen.quantize(out_by_in(layer, floats))
            out |= {f"{child}{weight}.codes": codes, f"{child}{weight}.scale": scale}
            kwargs["missing_keys"].discard(name)
        return out


def _check_complete(plan: Plan, files: Iterable[str]) -> None:
    """transformers would only warn of a missing buffer, and fill it with whatever memory held."""
    keys = set()
    for path in files:
        with safe_open(path, "pt") as file:
            keys.update(file.keys())
    for layer, weights in plan.items():
        for weight, settings in weights.items():
            buffers = ["codes", "scale", *["input_scale"] * (settings.activations == "static")]
            for key in (qualified(layer, CHILD_PREFIX + weight, each) for each in buffers):
                if key not in keys:
                    raise ValueError(f"it has nothing for {key!r}")


def _stored_plan(model: Any, config: HiFloat8Config, files: Iterable[str] | None) -> Plan:
    """A checkpoint may load into its base model alone, or under another head."""
    prefix, modules = model.base_model_prefix, dict(model.named_modules())
    stored, plan = description.from_entries(config.frozen), {}
    if files:
        _check_complete(stored, files)
    for name, weights in stored.items():
        forms = (name, name.removeprefix(f"{prefix}."), qualified(prefix, name))
        if found := next((form for form in forms if form in modules), None):
            plan[found] = weights
    return freezing.fitted(model, plan)


def _new_plan(model: Any, config: HiFloat8Config) -> Plan:
    for pattern in config.exclude:
        if not matches(pattern, (name for name, _ in model.named_modules())):
            raise ValueError(f"HiFloat8Config: the exclude pattern {pattern!r} matches no module")

    def is_wanted(name: str, layer: nn.Module) -> bool:
        return not any(matches(pattern, [name]) for pattern in config.exclude)

    settings = Settings(config.activations, config.group_size)
    plan, report = freezing.plan_freezing(
        "HiFloat8Config", model, settings, is_wanted, config.include
    )
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    for name, weights in plan.items():
        if tied & {qualified(name, weight) for weight in weights}:
            raise ValueError(
                f"HiFloat8Config: layer {name!r} has a tied weight, which cannot be frozen while "
                "loading. Exclude it, or load the float model and call lowp_ops.freeze"
            )
    if report.notes:
        name, note = next(iter(report.notes.items()))
        count = len(report.notes)
        warnings.warn(f"HiFloat8Config: {count} layers have {note}, such as {name!r}", stacklevel=2)
    return plan


@register_quantizer(description.FORMAT)
class _Quantizer(HfQuantizer):
    quantization_config: HiFloat8Config

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self.pre_quantized:
            try:
                plan = _stored_plan(model, self.quantization_config, kwargs["checkpoint_files"])
            except ValueError as error:
                raise ValueError(f"HiFloat8Config: cannot use this checkpoint: {error}") from error
        else:
            plan = _new_plan(model, self.quantization_config)
        for name, weights in freezing.empty_weights(model, plan).items():
            freezing.install(model.get_submodule(name), weights)
            for weight in weights:  # a frozen head has codes of its own
                model.all_tied_weights_keys.pop(qualified(name, weight), None)
        return model

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        freezing.record_in_config(model)
        return model

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return _frozen_at(model, param_name) is not None

    def get_quantize_ops(self) -> ConversionOps:
        return _Freeze()

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
