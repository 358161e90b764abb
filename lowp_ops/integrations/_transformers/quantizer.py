"""The "lowp_hifloat8" quantization method of transformers. Importing this registers it."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from lowp_ops._formats import QType, qhifloat8
from lowp_ops._inference import description, freezing
from lowp_ops._inference.description import Plan
from lowp_ops._inference.frozen_layer import CHILD_PREFIX, FrozenLayer, install
from lowp_ops._inference.settings import checked_settings
from lowp_ops._models.arguments import qualified
from lowp_ops._models.registry import weights_of
from lowp_ops._models.selection import matches
from lowp_ops.integrations._transformers.stored import freeze_as_stored
from lowp_ops.integrations._transformers.unfrozen import dequantize


def _patterns(name: str, patterns: Iterable[str]) -> list[str]:
    found = [patterns] if isinstance(patterns, str) else list(patterns)
    if not all(isinstance(pattern, str) for pattern in found):
        raise TypeError(f"HiFloat8Config: {name} must hold name patterns, got {found!r}")
    return found


@register_quantization_config(description.FORMAT)
class HiFloat8Config(QuantizationConfigMixin):
    """Has `from_pretrained` freeze each weight as it is read, as `freeze` would.

    Pass it as `quantization_config`. The arguments are also attributes. See
    docs/transformers.md#frozen-models.

    Args:
        activations: `"row"` gives each token of a layer's input a scale, `"tensor"` gives each call
            one, and `None` leaves the input in floats.
        group_size: Gives a weight a scale for each run of this many inputs, in place of one for
            each output channel.
        include: Patterns that name layers to freeze although they are skipped by default.
        exclude: Patterns that name layers to leave in floats.
        qtype: The format of both weights and inputs, as a `QType` or its name.
        precision: `"exact"`, or `"fp8"` to multiply HiF8's values on a GPU's FP8 tensor cores.

    Attributes:
        quant_method: `"lowp_hifloat8"`, by which transformers knows such a checkpoint.
        version: The version of the file format that the checkpoint needs.
        frozen: A record of which weights are frozen and how, or `None` before any are.

    Raises:
        ValueError: For `activations="static"`, which needs calibration. Load the float model, and
            call `freeze` instead.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> from lowp_ops.integrations.transformers import HiFloat8Config
        >>> sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
        >>> LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained("float")
        >>> config = HiFloat8Config(exclude=["down_proj"])
        >>> model = LlamaForCausalLM.from_pretrained("float", quantization_config=config)
        >>> mlp = model.model.layers[0].mlp
        >>> hasattr(mlp.up_proj, "frozen_weight"), hasattr(mlp.down_proj, "frozen_weight")
        (True, False)
    """

    # An instance holds only other values, so that older releases can read a plain config.
    qtype = qhifloat8.name
    precision = "exact"

    def __init__(
        self,
        activations: str | None = "row",
        group_size: int | None = None,
        *,
        include: Iterable[str] = (),
        exclude: Iterable[str] = (),
        qtype: QType | str = qhifloat8,
        precision: str = "exact",
    ) -> None:
        settings = checked_settings("HiFloat8Config", activations, group_size, qtype, precision)
        if activations == "static":
            raise ValueError(
                'HiFloat8Config: activations="static" needs calibration. Load the float model, '
                "then call lowp_ops.calibrate and lowp_ops.freeze; save_pretrained works after that"
            )
        self.quant_method: Any = description.FORMAT
        self.version = description.version_for([settings])
        if not settings.is_in_version_1:
            self.qtype, self.precision = settings.qtype, settings.precision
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
        config.version = max(config.version, int(config_dict.get("version", 1)))
        return (config, unused) if return_unused_kwargs else config


class _Freeze(ConversionOps):
    """Freezes a layer when its weight arrives, so one that the checkpoint lacks stays in floats."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        model, out = kwargs["model"], {}
        for name, value in input_dict.items():
            floats = value[0] if isinstance(value, list) else value
            path, _, weight = name.rpartition(".")
            layer = model.get_submodule(path)
            if weight in self.plan.get(path, ()) and floats.shape != getattr(layer, weight).shape:
                del self.plan[path]  # transformers now reports the mismatch
            if weight not in self.plan.get(path, ()):
                out[name] = floats
                continue
            if not isinstance(layer, FrozenLayer):
                install(layer, freezing.empty_weights(model, {path: self.plan[path]})[path])
            frozen, child = layer._frozen_weights()[weight], qualified(path, CHILD_PREFIX + weight)
            frozen.float_type = floats.dtype  # some layers are kept in float32
            matrices = weights_of(layer)[weight].out_by_in(floats)
            out[f"{child}.codes"], out[f"{child}.scale"] = frozen.quantize(matrices)
            kwargs["missing_keys"].discard(name)
        return out


def _new_plan(model: Any, config: HiFloat8Config) -> Plan:
    for pattern in config.exclude:
        if not matches(pattern, (name for name, _ in model.named_modules())):
            raise ValueError(f"HiFloat8Config: the exclude pattern {pattern!r} matches no module")

    def is_wanted(name: str, layer: nn.Module) -> bool:
        return not any(matches(pattern, [name]) for pattern in config.exclude)

    settings = checked_settings(
        "HiFloat8Config", config.activations, config.group_size, config.qtype, config.precision
    )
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

    _plan: Plan
    _unfilled: tuple[nn.Module, list[str] | None] | None = None

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        device_map = kwargs.get("device_map")
        if (
            not self.pre_quantized
            and isinstance(device_map, dict)
            and "disk" in device_map.values()
        ):
            raise ValueError(
                "HiFloat8Config: weights cannot be frozen on their way to the disk. Load with a "
                "device_map that has no 'disk'; what save_pretrained then writes can be offloaded"
            )

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if not self.pre_quantized:
            self._plan = _new_plan(model, self.quantization_config)
            return model
        self._unfilled = model, kwargs["checkpoint_files"]
        return model

    def update_weight_conversions(self, weight_conversions: Any, *args: Any, **kwargs: Any) -> Any:
        """The first call to know how keys are renamed. Devices are chosen after it."""
        if self._unfilled is None:
            return weight_conversions
        (model, files), self._unfilled = self._unfilled, None
        try:
            entries = self.quantization_config.frozen
            conversions = freeze_as_stored(model, entries, files, weight_conversions)
        except ValueError as error:
            raise ValueError(f"HiFloat8Config: cannot use this checkpoint: {error}") from error
        self._plan = description.plan_of(model)
        return conversions

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        frozen = description.plan_of(model)
        if not self.pre_quantized and (left := [name for name in self._plan if name not in frozen]):
            warnings.warn(
                f"HiFloat8Config: {len(left)} layers, such as {left[0]!r}, stay in floats, since "
                "the checkpoint has no weights for them",
                stacklevel=2,
            )
        freezing.open_parents(model, frozen)
        freezing.settle(model)
        freezing.finish(model)
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        return dequantize(model, dtype)

    @property
    def quantized_element_size(self) -> float:
        return 1

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        path, _, weight = param_name.rpartition(".")
        return weight in self._plan.get(path, ())

    def get_quantize_ops(self) -> ConversionOps:
        return _Freeze(self._plan)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
