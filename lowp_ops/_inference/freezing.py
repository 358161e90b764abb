"""Replacing a model's weights by their codes."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from lowp_ops._compat import is_sharded
from lowp_ops._formats import QType, qhifloat8
from lowp_ops._inference.description import Plan
from lowp_ops._inference.filling import fill
from lowp_ops._inference.frozen_layer import (
    CALIBRATION,
    CHILD_PREFIX,
    FrozenLayer,
    install,
)
from lowp_ops._inference.frozen_weight import FrozenWeight
from lowp_ops._inference.methods import METHODS, Method
from lowp_ops._inference.observers import ONLY_READ, Calibration
from lowp_ops._inference.settings import Settings, checked_settings
from lowp_ops._inference.state_dicts import before_loading
from lowp_ops._inference.survey import Survey, Weights
from lowp_ops._models import idle, switching
from lowp_ops._models.arguments import Filter, check_batches, check_model, unwrapped_name
from lowp_ops._models.registry import strategy_attribute, weights_of
from lowp_ops._models.report import ConversionReport
from lowp_ops._models.selection import select_layers, share_in_hif8
from lowp_ops._ops.checks import Checks
from lowp_ops._quantized.quantizer import HiFloat8Quantizer
from lowp_ops._training import autocast
from lowp_ops._training.delayed import DelayedStrategy
from lowp_ops._training.strategy import HiFloat8LinearStrategy

LISTENERS: list[Callable[[nn.Module], None]] = []  # each is given a model that has been frozen
_HAS_HOOK = "_hifloat8_has_loading_hook"


def matrices_of(layer: nn.Module) -> dict[str, Tensor]:
    """Its weights, as [..., out, in]."""
    return {key: how.out_by_in(getattr(layer, key)) for key, how in weights_of(layer).items()}


def _obstacle(model: nn.Module, name: str, layer: nn.Module) -> str | None:
    if is_sharded(layer):
        return "FSDP2 manages it; load its checkpoint into a plain model, and freeze that"
    parent = model.get_submodule(name.rpartition(".")[0])
    if getattr(parent, "merged_adapters", None):
        return "an adapter is merged into it and could not be unmerged; call merge_and_unload first"
    if hasattr(parent, "parameter_name"):
        return "an adapter takes the place of its parameters on each call"
    for weight in weights_of(layer):
        parameter = layer._parameters.get(weight)
        if parameter is None:
            return f"its {weight} is computed on each call, as by pruning or weight_norm"
        if type(parameter) is not nn.Parameter:
            return f"its {weight} is a {type(parameter).__name__}, not a plain parameter"
    return None


def _own_strategies(layer: nn.Module) -> set[str]:
    """The classes by which a user may have given the layer another format."""
    stock = HiFloat8LinearStrategy, HiFloat8Quantizer, DelayedStrategy
    names = weights_of(layer) if switching.is_converted(layer) else ()
    parts = [getattr(layer, strategy_attribute(name), None) for name in names]
    for each in [each for each in parts if type(each) is HiFloat8LinearStrategy]:
        parts += each.input_quantizer, each.weight_quantizer
    return {type(each).__name__ for each in parts if each is not None and type(each) not in stock}


def plan_freezing(
    owner: str, model: nn.Module, settings: Settings, filter: Filter | None, include: Iterable[str]
) -> tuple[Plan, ConversionReport]:
    chosen, skipped = select_layers(model, filter, include, owner)
    plan: Plan = {}
    notes = {}
    for name, layer in chosen.items():
        obstacle = _obstacle(model, name, layer)
        if settings.activations == "static" and vars(layer).get(CALIBRATION) == ONLY_READ:
            obstacle = obstacle or "in calibration, other code used its weight without calling it"
        if obstacle:
            skipped[name] = obstacle
            continue
        plan[name], fallbacks = {}, []
        for weight, matrices in matrices_of(layer).items():
            width = matrices.shape[-1]
            fits = settings.group_size is None or (width > 0 and width % settings.group_size == 0)
            plan[name][weight] = settings if fits else settings._replace(group_size=None)
            if not fits:
                fallbacks.append(f"the {width} inputs of {weight}")
        plain = "plain HiF8" if settings.qtype == qhifloat8.name else settings.qtype
        remarks = [f"{plain} in place of its {each}" for each in _own_strategies(layer)]
        if fallbacks:
            remarks.append(
                f"one scale for each channel, since {settings.group_size} does not divide "
                + " or ".join(fallbacks)
            )
        if remarks:
            notes[name] = ", and ".join(remarks)
    if not plan:
        warnings.warn(f"{owner}: no layer was frozen; its report says why", stacklevel=3)
    share = share_in_hif8(model, {chosen[name] for name in plan})
    formats = {settings.qtype}
    formats |= {each.qtype.name for each in model.modules() if isinstance(each, FrozenWeight)}
    held_in = "HiF8" if formats == {qhifloat8.name} else "8 bits"
    return plan, ConversionReport(list(plan), skipped, notes, share, held_in)


def _add_note(report: ConversionReport, name: str, note: str) -> None:
    if note not in (earlier := report.notes.get(name, "")):
        report.notes[name] = ", and ".join(filter(None, (earlier, note)))


def fitted(model: nn.Module, plan: Plan) -> Plan:
    """Checks a stored plan against the model, and puts each layer's weights in their order."""
    modules, ordered = {unwrapped_name(each[0]): each for each in model.named_modules()}, {}
    for name, entries in plan.items():
        name, layer = modules.get(unwrapped_name(name), (name, None))
        if layer is None or not (weights := weights_of(layer)):
            found = "nothing" if layer is None else f"a {type(layer).__name__}"
            raise ValueError(f"it has a frozen layer {name!r}, where the model has {found}")
        if entries.keys() != weights.keys():
            raise ValueError(f"its layer {name!r} has {list(entries)}, not {list(weights)}")
        if not isinstance(layer, FrozenLayer):
            reason = switching.obstacle(layer) or _obstacle(model, name, layer)
            if reason:
                raise ValueError(f"the model's layer {name!r} cannot be frozen: {reason}")
        for weight, (_, group_size, *_) in entries.items():
            width = matrices_of(layer)[weight].shape[-1]
            if width % (group_size or 1):
                raise ValueError(
                    f"its layer {name!r} has groups of {group_size}, which do not divide the "
                    f"model's {width} inputs"
                )
        ordered[name] = {weight: entries[weight] for weight in weights}
    return ordered


def empty_weights(model: nn.Module, plan: Plan) -> dict[str, dict[str, FrozenWeight]]:
    """The plan's weights, with no memory yet. Layers that share a parameter share one."""
    shared: dict[object, FrozenWeight] = {}
    weights: dict[str, dict[str, FrozenWeight]] = {}
    for name, entries in plan.items():
        layer, weights[name] = model.get_submodule(name), {}
        for weight_name, settings in entries.items():
            floats = matrices_of(layer)[weight_name]
            held = getattr(layer, CHILD_PREFIX * isinstance(layer, FrozenLayer) + weight_name)
            groups = weights_of(layer)[weight_name].groups
            weights[name][weight_name] = shared.setdefault(
                (id(held), floats.stride(), settings),
                FrozenWeight(floats.shape, floats.dtype, settings, groups),
            )
    return weights


def open_parents(model: nn.Module, plan: Plan) -> None:
    switching.open_parents(model, map(model.get_submodule, plan))


def finish(model: nn.Module) -> None:
    """Follows the `install` of the last layer."""
    if any(isinstance(each, FrozenLayer) for each in model.modules()):
        idle.watch(model)
        if _HAS_HOOK not in vars(model):
            model.register_load_state_dict_pre_hook(before_loading)
            vars(model)[_HAS_HOOK] = True
    for listener in LISTENERS:
        listener(model)


def settle(model: nn.Module) -> None:
    """Follows the loading of weights, which come as files hold them."""
    for module in model.modules():
        if isinstance(module, FrozenWeight):
            module.settle()


def _calibrations(
    model: nn.Module, weights: Weights, report: ConversionReport
) -> dict[FrozenWeight, Calibration]:
    """What `calibrate` found, as far as it serves. It never saw a smoothed input."""
    found = {}
    for name, own in weights.items():
        results = getattr(model.get_submodule(name), CALIBRATION, {})
        for key, frozen in own.items():
            each = results.get(key) if frozen.activations == "static" else None
            if each is None or frozen.smoothing is not None:
                continue
            if each.amax is not None or frozen.qtype is qhifloat8:
                found[frozen] = each
            if each.searched_for not in (None, frozen.qtype.name):
                note = f'the "absmax" input scale, since "mse" was for {each.searched_for}'
                _add_note(report, name, note)
    return found


def _check_static(weights: Weights, known: Container[FrozenWeight]) -> None:
    missing = [name for name, own in weights.items() if any(x not in known for x in own.values())]
    if missing:
        raise ValueError(
            f'freeze: activations="static" needs calibration, which {len(missing)} of '
            f"{len(weights)} layers lack, such as {missing[0]!r}. First call "
            "lowp_ops.calibrate(model, batches), or pass batches. Those must reach the layers; "
            "leave the others out with filter"
        )


def _note_unreached(weights: Weights, survey: Survey, report: ConversionReport) -> None:
    for name, own in weights.items():
        for frozen in own.values():
            each = survey.statistics[frozen]
            missed = sorted(set(range(each.parts)) - each.reached)
            if not each.reached:
                _add_note(report, name, "plain nearest rounding, since no batch reached it")
            elif missed and survey.needs_moments:
                parts = "experts" if frozen.codes.dim() == 3 else "projections"
                note = f"nearest rounding for the {parts} {missed}, which no token reached"
                _add_note(report, name, note)


def _freeze_each(
    model: nn.Module,
    weights: Weights,
    calibrations: Mapping[FrozenWeight, Calibration],
    survey: Survey | None,
    method: Method | None,
) -> None:
    """A layer frees its floats as soon as it has all its codes, before more are made."""
    owners: dict[FrozenWeight, dict[str, str]] = defaultdict(dict)  # its name in each layer
    for name, own in weights.items():
        for key, frozen in own.items():
            owners[frozen][name] = key

    def floats_of(frozen: FrozenWeight) -> Tensor:
        name, key = next(iter(owners[frozen].items()))
        return matrices_of(model.get_submodule(name))[key].detach()

    filled: set[FrozenWeight] = set()
    for family in ([each] for each in owners) if survey is None else survey.families():
        statistics = None if survey is None else survey.take(family)
        with autocast.disabled(floats_of(family[0])):
            fill({each: floats_of(each) for each in family}, calibrations, statistics, method)
        del statistics
        filled.update(family)
        for name in dict.fromkeys(name for each in family for name in owners[each]):
            if filled.issuperset(weights[name].values()):
                install(model.get_submodule(name), weights[name])


def freeze(
    model: nn.Module,
    *,
    activations: str | None = "row",
    group_size: int | None = None,
    filter: Filter | None = None,
    include: Iterable[str] = (),
    qtype: QType | str = qhifloat8,
    precision: str = "exact",
    method: str = "nearest",
    smooth: bool = False,
    batches: Iterable[Any] | None = None,
) -> ConversionReport:
    """Replaces a model's weights by 8-bit codes for inference, in place.

    It takes the layers that `convert` would take, converted or not, and each becomes a
    `FrozenLayer`. Each layer's floats are freed before the next is quantized. See
    docs/inference.md.

    Args:
        model: Any module. Layers that are frozen already stay as they are.
        activations: How each layer's input is quantized. `"row"` gives each token a scale, and
            `"tensor"` gives each call one. `"static"` uses a fixed scale, from `calibrate` or from
            `batches`. `None` leaves the input in floats.
        group_size: Gives a weight a scale for each run of this many inputs, in place of one for
            each output channel. For speed, use a multiple of 32. A weight whose width it does not
            divide keeps a scale for each channel, and the report's `notes` say so.
        filter: A function `filter(name, module)` that returns whether to take a layer.
        include: Patterns that name layers to take although they are skipped by default, such as
            `["lm_head"]`. See docs/layers.md.
        qtype: The format of both weights and inputs, as a `QType` or its name.
        precision: `"exact"`, or `"fp8"` to multiply HiF8's values on a GPU's FP8 tensor cores.
        method: `"nearest"` rounds each weight by itself. `"gptq"` chooses the codes that give each
            layer's output the least error on `batches`. See docs/methods.md.
        smooth: Whether to shrink large input channels, and enlarge their weights to match.
        batches: An iterable of sample inputs, which is read once. Each is a tensor, or a tuple or
            dict of the model's inputs.

    Returns:
        A `ConversionReport`. If no layer was frozen, there is also a warning.

    Raises:
        ValueError: If `"gptq"` or `smooth` has no batches, if `"static"` has no scale for a layer,
            or if `precision="fp8"` comes with `"static"` or with another format.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Linear(256, 10))
        >>> lowp_ops.freeze(model, activations=None, group_size=32).converted
        ['0', '1']
        >>> model(torch.randn(8, 64)).shape
        torch.Size([8, 10])
    """
    check_model("freeze", model)
    settings = checked_settings("freeze", activations, group_size, qtype, precision, smooth)
    Checks("freeze").choice("method", method, tuple(METHODS))
    needs_batches = smooth or METHODS[method] is not None
    if batches is not None:
        check_batches("freeze", batches)
    elif needs_batches:
        option = "smooth=True" if smooth else f"method={method!r}"
        raise ValueError(f"freeze: {option} needs batches, an iterable of the model's inputs")
    plan, report = plan_freezing("freeze", model, settings, filter, include)
    weights = empty_weights(model, plan)
    calibrations, survey = _calibrations(model, weights, report), None
    known = set(calibrations)
    lacks_scales = activations == "static" and not all(
        known.issuperset(own.values()) for own in weights.values()
    )
    if plan and batches is not None and (needs_batches or lacks_scales):
        survey = Survey(model, weights, needs_moments=METHODS[method] is not None)
        survey.run(batches)
        known |= {frozen for frozen, each in survey.statistics.items() if each.reached}
        if needs_batches:
            _note_unreached(weights, survey, report)
    if activations == "static":
        _check_static(weights, known)
    open_parents(model, plan)
    _freeze_each(model, weights, calibrations, survey, METHODS[method])
    finish(model)
    return report
