"""The work of `quantize`. It needs transformers.

The folder is always written from the checkpoint, a piece at a time. Options that need data also
load the whole model first, and the weights that they freeze are then taken from it.
"""

import argparse
import functools
import warnings
from pathlib import Path
from typing import Any

import torch

from lowp_ops._cli import pretrained, windows
from lowp_ops._cli.checkpoint import Checkpoint
from lowp_ops._inference import description
from lowp_ops._inference.description import Plan
from lowp_ops._inference.freezing import freeze, plan_freezing
from lowp_ops._inference.frozen_weight import FrozenWeight
from lowp_ops._inference.methods import METHODS
from lowp_ops._inference.sensitivity import sensitivity
from lowp_ops._inference.settings import Settings
from lowp_ops._inference.writing import write_folder
from lowp_ops._models.selection import matches
from lowp_ops.integrations._export import SERVED, folding, frozen_weights
from lowp_ops.integrations._export.layout import fused_with
from lowp_ops.integrations._export.own import Own
from lowp_ops.integrations._export.shards import LARGEST_SHARD, write_model
from lowp_ops.integrations._export.streaming import Stream


def _first_plan(
    options: argparse.Namespace, model: Any, settings: Settings, notes: list[str]
) -> Plan:
    excluded = options.exclude or []
    for pattern in excluded:
        if not matches(pattern, (name for name, _ in model.named_modules())):
            raise ValueError(f"--exclude {pattern!r} matches no module's name")

    def is_wanted(name: str, layer: object) -> bool:
        return not any(matches(pattern, [name]) for pattern in excluded)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no layer was frozen")
        plan, report = plan_freezing("quantize", model, settings, is_wanted, options.include or ())
    if not plan:
        raise ValueError(f"{options.model} has no layer left to freeze\n{report}")
    if (options.keep or 0) >= len(plan):
        raise ValueError(f"--keep {options.keep} would leave all {len(plan)} layers in floats")
    notes += _by_reason("left in floats:", report.skipped) + _by_reason("frozen with", report.notes)
    return _without_unfoldable(options, model, plan)


def _by_reason(heading: str, reasons: dict[str, str]) -> list[str]:
    names: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names.setdefault(reason, []).append(name)
    return [
        f"{each[0]}{f' and {len(each) - 1} more' * (len(each) > 1)}: {heading} {reason}"
        for reason, each in names.items()
    ]


def _without_unfoldable(options: argparse.Namespace, model: Any, plan: Plan) -> Plan:
    """For a server, only those layers are smoothed whose factors have somewhere to go."""
    if options.format not in SERVED or not options.smooth:
        return plan
    able = folding.foldable(model, plan, plan.keys()) or plan.keys()  # if none, the layout says why
    return {
        name: {key: each._replace(smoothed=name in able) for key, each in own.items()}
        for name, own in plan.items()
    }


def _check_runs_on_text(options: argparse.Namespace, model: Any) -> None:
    name = type(model).__name__
    if model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        raise ValueError(
            f"these options run the model on text, and a {name} needs other inputs. Call "
            "lowp_ops.freeze with batches of your own, and then save_pretrained"
        )
    if options.keep and model.base_model is model:
        raise ValueError(f"--keep ranks layers by the model's logits, and a {name} gives none")


def _batches(options: argparse.Namespace, config: Any, text: str) -> list[windows.Window]:
    tokenizer, tokens = pretrained.load_tokenizer(options.model), options.calibration_tokens
    context = pretrained.context_of(config, options.context)
    name = str(options.text or "Python's help text")
    return windows.spread(windows.cut(tokenizer, name, text, context, tokens), tokens)


def _calibrated(
    options: argparse.Namespace,
    settings: Settings,
    model: Any,
    batches: list[Any],
    plan: Plan,
    notes: list[str],
) -> tuple[Plan, dict[str, FrozenWeight]]:
    """The plan without the layers to keep, and the weights that needed data."""
    shared: dict[str, Any] = settings._asdict() | {"include": options.include or ()}
    del shared["smoothed"]
    if options.keep:
        chosen = plan.keys()
        ranked = sensitivity(
            model, batches, filter=lambda name, _: name in chosen, smooth=options.smooth, **shared
        )
        kept = set(ranked.worst(options.keep))
        if options.format in SERVED:
            kept = {each for name in kept for each in fused_with(name) if each in plan}
        notes.append(
            f"Kept in floats, as most sensitive: {', '.join(x for x in plan if x in kept)}"
        )
        plan = _without_unfoldable(options, model, {k: v for k, v in plan.items() if k not in kept})
        if not plan:
            raise ValueError(f"--keep {options.keep} would leave all layers in floats")
    if not (METHODS[options.method] or options.smooth or settings.activations == "static"):
        return plan, {}
    for smooth in (True, False):
        names = {k for k, own in plan.items() if any(x.smoothed == smooth for x in own.values())}
        if not names:
            continue
        is_wanted = functools.partial(lambda own, name, _: name in own, names)
        report = freeze(
            model, filter=is_wanted, method=options.method, smooth=smooth, batches=batches, **shared
        )
        notes += [each for each in _by_reason("frozen with", report.notes) if each not in notes]
        if options.smooth and not smooth:
            notes += _by_reason(
                "not smoothed, as",
                dict.fromkeys(report.converted, "nothing before it can take the factors"),
            )
    return description.plan_of(model), frozen_weights(model)


def quantize(
    options: argparse.Namespace,
    settings: Settings,
    config: Any,
    text: str | None,
    device: torch.device,
) -> tuple[list[str], str]:
    """Returns notes for the user, and a summary."""
    checkpoint, layout_for = Checkpoint(options.model, config), SERVED.get(options.format, Own)
    empty, source = checkpoint.model, checkpoint.source
    notes = _by_reason(
        "left out, as", dict.fromkeys(source.unused, "the model has no place for it")
    )
    damaged = pretrained.damaged_files(checkpoint.folder, pretrained.TOKENIZER_FILES)
    notes += [f"Copied from {options.model}, although {each}" for each in damaged]
    plan = _first_plan(options, empty, settings, notes)
    layout = layout_for(empty, plan)  # a refusal comes before the work
    ready: dict[str, FrozenWeight] = {}
    if text is not None:
        _check_runs_on_text(options, empty)
        chosen = _batches(options, config, text)
        default = torch.float32 if device.type == "cpu" else empty.dtype
        model = checkpoint.load(getattr(torch, options.dtype or "", default)).to(device)
        batches = windows.as_batches(chosen, model)
        plan, ready = _calibrated(options, settings, model, batches, plan, notes)
        del model
        layout = layout_for(empty, plan)
        layout.prepare(ready)

    def fill(folder: Path) -> None:
        limit = (
            LARGEST_SHARD if len(source.sizes) == 1 else min(max(source.sizes) // 2, LARGEST_SHARD)
        )
        checkpoint.copy_the_rest(folder)
        write_model(folder, layout, checkpoint.contents, Stream(source, empty, plan, ready), limit)

    write_folder(options.out, fill)
    if options.format not in SERVED:
        notes.append("To load it, import lowp_ops.integrations.transformers before from_pretrained")
    size = sum(each.stat().st_size for each in options.out.glob("*.safetensors"))
    return notes, (
        f"Wrote {options.out}: {len(plan)} layers in {settings.qtype}, {size / 1e6:,.1f} MB of "
        f"weights from {sum(source.sizes) / 1e6:,.1f} MB"
    )
