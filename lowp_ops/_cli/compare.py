"""Freeze a language model in each format and by each method, and measure what that costs."""

import argparse
import functools
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lowp_ops._cli import devices, pretrained, results, windows
from lowp_ops._cli.comparison import Comparison, Row
from lowp_ops._cli.errors import CommandError
from lowp_ops._cli.options import add_model_options, integer
from lowp_ops._cli.text import builtin_text, read_text
from lowp_ops._formats import FORMATS
from lowp_ops._inference.evaluation import Expected, expectations, measure
from lowp_ops._inference.freezing import plan_freezing
from lowp_ops._inference.frozen_weight import FrozenWeight
from lowp_ops._inference.methods import METHODS
from lowp_ops._inference.settings import ACTIVATIONS, Settings
from lowp_ops._inference.variants import Variants

_DEFAULT_PLOT = Path("lowp_compare.png")
_STANDARD_OUTPUT = Path("-")
_MODES = {each or "none": each for each in ACTIVATIONS}
_METHODS = {  # each as `freeze`'s method and smooth
    (f"smooth+{name}".removesuffix("+nearest") if smooth else name): (name, smooth)
    for name in METHODS
    for smooth in (False, True)
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, integer(1, 10**7)
    add("model", metavar="MODEL", help="a Hugging Face causal language model, by name or folder")
    add(
        "--text",
        metavar="FILE",
        type=Path,
        help="calibrate on its first half and test on its second; default: Python's help text",
    )
    add(
        "--other-text",
        metavar="FILE",
        type=Path,
        action="append",
        help="also test on this file; may be repeated",
    )
    add("--formats", nargs="+", choices=FORMATS, help="default: all")
    add("--methods", nargs="+", choices=_METHODS, help="default: all")
    add("--activations", nargs="+", choices=_MODES, default=["row"], help="default: row")
    add("--group-size", metavar="N", type=count, help="a weight scale for each N inputs")
    add("--tokens", metavar="N", type=count, default=2048, help="to test on; default: %(default)s")
    add_model_options(parser)
    add("--plot", metavar="FILE", type=Path, help=f".png, .svg or .pdf; default: {_DEFAULT_PLOT}")
    add(
        "--json",
        metavar="FILE",
        type=Path,
        nargs="?",
        const=_STANDARD_OUTPUT,
        help="write the results there, or with no FILE print them in place of the table",
    )


def _note(text: str) -> None:
    print(results.printable(text), file=sys.stderr, flush=True)


def _read_texts(options: argparse.Namespace) -> dict[str, str]:
    """By name. The first is the one to calibrate on."""
    first = {"Python's help text": builtin_text()} if options.text is None else {}
    paths = filter(None, [options.text, *(options.other_text or [])])
    return first | {str(path): read_text(path) for path in dict.fromkeys(paths)}


def _check_json_path(options: argparse.Namespace) -> None:
    if options.json in (None, _STANDARD_OUTPUT):
        return
    results.check_path(options.json)
    texts = filter(None, [options.text, *(options.other_text or [])])
    if options.json.exists() and any(map(options.json.samefile, texts)):
        raise CommandError(f"--json would overwrite the text in {options.json}")


def _split(
    options: argparse.Namespace, texts: dict[str, str], config: Any
) -> tuple[list[windows.Window], dict[str, list[windows.Window]]]:
    """The windows to calibrate on, and those of each text to test on."""
    tokenizer = pretrained.load_tokenizer(options.model)
    context = pretrained.context_of(config, options.context)
    wanted = 2 * max(options.tokens, options.calibration_tokens)
    calibration: list[windows.Window] = []
    tests = {}
    for name, text in texts.items():
        own = windows.cut(tokenizer, name, text, context, wanted, parts=1 if calibration else 2)
        if not calibration:
            calibration = windows.spread(own[: len(own) // 2], options.calibration_tokens)
            own = own[len(own) // 2 :]
        if not (unseen := windows.unseen(own, calibration)):
            _note(f"Warning: {name} repeats passages of the calibration text, which flatters GPTQ.")
        tests[name] = windows.spread(unseen or own, options.tokens)
    return calibration, tests


def _bytes(model: nn.Module, float_type: torch.dtype) -> int:
    """With the remaining floats as the checkpoint has them, whatever type they are run in."""
    frozen = [each for each in model.modules() if isinstance(each, FrozenWeight)]
    held = {tensor for each in frozen for tensor in each.tensors().values()}
    floats = sum(each.numel() for each in model.parameters() if each not in held)
    return sum(each.nbytes for each in held) + floats * float_type.itemsize


def _without_groups(model: nn.Module, group_size: int | None) -> int:
    plan, _ = plan_freezing("compare", model, Settings(None, group_size), None, ())
    return sum(any(each.group_size != group_size for each in own.values()) for own in plan.values())


def _rows(
    options: argparse.Namespace,
    variants: Variants,
    expected: dict[str, list[Expected]],
    stored_type: torch.dtype,
) -> Iterator[Row]:
    modes = [_MODES[each] for each in options.activations]
    formats, methods = (
        dict.fromkeys(chosen or everything)
        for chosen, everything in ((options.formats, FORMATS), (options.methods, _METHODS))
    )
    for qtype, label in itertools.product(formats, methods):
        method, smooth = _METHODS[label]
        group_size = None if FORMATS[qtype].block_size else options.group_size
        settings = {"qtype": qtype, "group_size": group_size, "method": method, "smooth": smooth}
        for mode, model in variants.in_modes(modes, **settings):
            found = {name: measure(model, each) for name, each in expected.items()}
            yield Row(qtype, label, mode or "none", _bytes(model, stored_type), found)


@torch.no_grad()
def _compare(options: argparse.Namespace, texts: dict[str, str]) -> Comparison:
    device, config = devices.choose(options.device), pretrained.load_config(options.model)
    if getattr(config, "quantization_config", None):
        raise CommandError(f"{options.model} is quantized already; pass the float model")
    # transformers would load these as causal models, which see the token to predict, or no input.
    is_masked = any(
        each.endswith(("MaskedLM", "PreTraining")) for each in config.architectures or ()
    )
    if is_masked or config.is_encoder_decoder:
        kind = "a masked language model" if is_masked else "an encoder and decoder"
        raise CommandError(
            f"{options.model} is {kind}, and compare needs a causal language model; "
            "lowp_ops.evaluate measures any model"
        )
    calibration, tests = _split(options, texts, config)
    stored_type = config.dtype or torch.float32
    dtype = options.dtype or ("float32" if device.type == "cpu" else stored_type)
    model = pretrained.load_model(options.model, dtype).to(device)
    batches_of = functools.partial(windows.as_batches, model=model)
    methods = [_METHODS[each][0] for each in options.methods or _METHODS]
    variants = Variants(model, batches_of(calibration), methods)
    if not variants.report.converted:
        raise CommandError(f"{options.model} has no layer that can be frozen\n{variants.report}")
    expected = {
        name: list(expectations(model, batches_of(each), True)) for name, each in tests.items()
    }
    rows, total = [], _bytes(model, stored_type)
    try:
        for row in _rows(options, variants, expected, stored_type):
            rows.append(row)
            figures = ", ".join(f"{each.kl:.4g}" for each in row.results.values())
            _note(f"{row.format}, {row.method}, activations {row.activations}: KL {figures}")
    except ValueError as error:  # such as an activation that overflows float16
        raise CommandError(str(error)) from error
    return Comparison(
        model=options.model,
        device=str(device),
        dtype=str(model.dtype).removeprefix("torch."),
        stored_dtype=str(stored_type).removeprefix("torch."),
        bytes=total,
        layers=len(variants.report.converted),
        share=variants.report.share or 0.0,
        group_size=options.group_size,
        layers_without_groups=_without_groups(model, options.group_size),
        context=len(calibration[0]),
        calibration_tokens=sum(map(len, calibration)),
        rows=rows,
    )


def run(options: argparse.Namespace) -> None:
    texts = _read_texts(options)
    plot_path = results.plot_path(options.plot, _DEFAULT_PLOT)
    _check_json_path(options)
    comparison = _compare(options, texts)
    print(comparison.as_json() if options.json == _STANDARD_OUTPUT else comparison.as_table())
    if options.json not in (None, _STANDARD_OUTPUT):
        results.write(options.json, f"{comparison.as_json()}\n".encode())
    if plot_path is None:
        _note(f"No plot written; {results.NO_MATPLOTLIB}.")
        return
    from lowp_ops._cli import comparison_plot

    results.write_figure(plot_path, comparison_plot.draw(comparison))
    _note(f"Plot written to {plot_path}")
