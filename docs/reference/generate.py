"""Writes the API reference from the docstrings, which are in Google's style. Run `make reference`.

Signatures leave out annotations, which print differently in each Python and torch.
"""

import ast
import dataclasses
import inspect
import itertools
import re
import textwrap
from pathlib import Path

import torch
from docstring_parser import google

import lowp_ops
from lowp_ops._formats import hifloat8
from lowp_ops._inference import costs, evaluation, frozen_layer
from lowp_ops._models import report
from lowp_ops._models.diagnose import report as diagnosis
from lowp_ops.integrations import transformers

DOCS = Path(__file__).parents[1]
PAGES = {
    "training": (
        "Training",
        "convert revert ConversionReport linear grouped_linear HiFloat8Linear "
        "HiFloat8GroupedLinear HiFloat8AdamW compress_saved_tensors register_layer",
    ),
    "recipes": (
        "Recipes and strategies",
        "diagnose Diagnosis Row DelayedScaling update_scales scaling_state_dict "
        "load_scaling_state_dict HiFloat8Quantizer INPUT_WEIGHT_FORMAT_MAX GRADIENT_FORMAT_MAX "
        "HiFloat8LinearStrategy LinearStrategy preserve_fp32_parameters",
    ),
    "inference": (
        "Inference",
        "freeze FrozenLayer unfreeze calibrate save load export evaluate Evaluation sensitivity "
        "Sensitivity Cost",
    ),
    "integrations": (
        "transformers and distributed training",
        "HiFloat8Config HiFloat8Cache DelayedScalingCallback enable_8bit_all_gather "
        "enable_expert_parallel",
    ),
    "tensors": (
        "Tensors and formats",
        "quantize_weight quantize_activation absmax_scale QuantizedTensor hifloat8_matmul group "
        "ungroup QType qhifloat8 qint8 qfloat8_e4m3fn qfloat8_e5m2 qmxfp8",
    ),
    "ops": (
        "Ops and backends",
        "torch.ops.lowp.hifloat8_quantize torch.ops.lowp.hifloat8_dequantize "
        "torch.ops.lowp.hifloat8_amax torch.ops.lowp.hifloat8_encode "
        "torch.ops.lowp.hifloat8_matmul torch.ops.lowp.hifloat8_grouped_matmul "
        "available_backends use_backend",
    ),
}
NOTICE = "<!-- Written from the docstrings by make reference. Edit those, and not this page. -->"
INTRODUCTION = """\
Every public function, class and op, with its arguments and an example. `help()` shows the same
text. The examples assume `import torch` and `import lowp_ops`. "Float" means float32, bfloat16 or
float16, and the [glossary](glossary.md) explains the other terms.

Classes that are listed without a module are what our functions return, and cannot be imported.
[Command line](cli.md) has the commands, and [Backends](backends.md) the environment variables."""

MODULES = lowp_ops, lowp_ops.nn, lowp_ops.optim, lowp_ops.distributed, transformers
PUBLIC = {name: module for module in MODULES for name in module.__all__}
RESULTS = {
    cls.__name__: cls
    for cls in (
        *(report.ConversionReport, diagnosis.Diagnosis, diagnosis.Row, frozen_layer.FrozenLayer),
        *(evaluation.Evaluation, costs.Sensitivity, costs.Cost),
    )
}
PAGE_OF = {name: page for page, (_, names) in PAGES.items() for name in names.split()}


def signature(function):
    parameters = dict(inspect.signature(function).parameters)
    parameters.pop("self", None)
    for field in dataclasses.fields(function) if dataclasses.is_dataclass(function) else ():
        if field.default_factory is not dataclasses.MISSING:
            parameters[field.name] = parameters[field.name].replace(default=field.default_factory())
    bare = [each.replace(annotation=each.empty) for each in parameters.values()]
    return str(inspect.Signature(bare)).replace("'", '"')


def constant_docstring(name):
    """The string that follows its assignment, since a float cannot carry one."""
    statements = itertools.pairwise(ast.parse(inspect.getsource(hifloat8)).body)
    return next(b.value.value for a, b in statements if ast.unparse(a).startswith(f"{name} = "))


def look_up(name):
    """Its value, its full name, its declaration and its docstring."""
    if name in RESULTS:
        return RESULTS[name], name, None, RESULTS[name].__doc__
    if name.startswith("torch.ops."):
        op = getattr(torch.ops.lowp, name.rpartition(".")[2])
        declaration, _, docstring = op.__doc__.partition("\n\n")
        return op, name, "torch.ops.lowp." + " ".join(declaration.split()), docstring
    value, full = getattr(PUBLIC[name], name), f"{PUBLIC[name].__name__}.{name}"
    if isinstance(value, float):
        return value, full, f"{full} = {value}", constant_docstring(name)
    if not callable(value):
        return value, full, full, value.__doc__
    return value, full, "class " * inspect.isclass(value) + full + signature(value), value.__doc__


def anchor(name):
    return name.removeprefix("torch.ops.lowp.").lower()


def linked(text, unlinked):
    """Links guides, and the first mention of each public name that is not in `unlinked`."""

    def link(match):
        if (name := match[1]) not in PAGE_OF or name in unlinked:
            return match[0]
        unlinked.add(name)
        return f"[`{name}`]({PAGE_OF[name]}.md#{anchor(name)})"

    text = re.sub(r"docs/([\w-]+\.md)(#[\w-]+)?", r"[\1](../\1\2)", text)
    return re.sub(r"`([\w.]+)`", link, text)


def entry(heading, declaration, docstring, name):
    doc = google.parse(docstring)
    unlinked = {name, *(each.arg_name for each in doc.params)}

    def listing(title, items):
        lines = [f"- `{key}`: {' '.join(text.split())}" for key, text in items]
        return [f"**{title}**", linked("\n".join(lines), unlinked)] if lines else []

    parts = [heading]
    if declaration:
        lines = textwrap.wrap(declaration, 96, subsequent_indent="    ", break_on_hyphens=False)
        parts.append("\n".join(["```text", *lines, "```"]))
    parts.append(linked(doc.description.strip(), unlinked))
    for title, kind in (("Arguments", "param"), ("Attributes", "attribute")):
        items = [(x.arg_name, x.description) for x in doc.params if x.args[0] == kind]
        parts += listing(title, items)
    if doc.returns:
        parts += ["**Returns**", linked(doc.returns.description, unlinked)]
    parts += listing("Raises", [(each.type_name, each.description) for each in doc.raises])
    for example in doc.examples:
        parts += ["**Example**", f"```pycon\n{example.description}\n```"]
    return parts


def entries(name):
    value, _, declaration, docstring = look_up(name)
    yield from entry(f"## {name.removeprefix('torch.ops.lowp.')}", declaration, docstring, name)
    for key, member in vars(value).items() if inspect.isclass(value) else ():
        if inspect.isfunction(member) and member.__doc__ and not key.startswith("_"):
            yield from entry(f"### {name}.{key}", key + signature(member), member.__doc__, name)


def index_row(name):
    _, full, _, docstring = look_up(name)
    summary = google.parse(docstring).short_description
    return f"| [`{full}`](reference/{PAGE_OF[name]}.md#{anchor(name)}) | {summary} |"


def pages():
    """The text of each, by its path within docs/."""
    index, found = ["# API reference", NOTICE, INTRODUCTION], {}
    for page, (title, names) in PAGES.items():
        rows = ["| Name | Summary |", "|---|---|", *map(index_row, names.split())]
        index += [f"## {title}", "\n".join(rows)]
        found[f"reference/{page}.md"] = [
            *(f"# API reference: {title}", NOTICE),
            "Part of the [API reference](../reference.md). "
            "The examples assume `import torch` and `import lowp_ops`.",
            *(part for name in names.split() for part in entries(name)),
        ]
    found["reference.md"] = index
    return {path: "\n\n".join(parts) + "\n" for path, parts in found.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        (DOCS / path).write_text(text, encoding="utf-8")
