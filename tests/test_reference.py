"""The API reference: it is current, covers all of public_api.txt, and its examples run."""

import doctest
import pydoc
import re
import runpy

import pytest
import torch

import lowp_ops

from probes import ROOT, for_installed_transformers

GENERATOR = runpy.run_path(str(ROOT / "docs/reference/generate.py"))
PAGES = GENERATOR["pages"]()
API = (ROOT / "tests/public_api.txt").read_text(encoding="utf-8")
CALLED_BY_LIBRARIES = {
    *("__call__", "forward", "extra_repr", "reset_parameters"),
    *("from_dict", "on_optimizer_step", "on_train_begin", "state"),
}
RESULTS = {
    "the report of convert, freeze and enable_8bit_all_gather": "ConversionReport",
    "the result of diagnose": "Diagnosis",
    "one of its rows": "Row",
    "the result of evaluate": "Evaluation",
    "the result of sensitivity": "Sensitivity",
    "one of its costs": "Cost",
    "a frozen nn.Linear": "FrozenLayer",
}
ENTRIES = {
    "torch.ops.lowp." * (path == "reference/ops.md" and name.startswith("hifloat8_")) + name: text
    for path, page in PAGES.items()
    if path != "reference.md"
    for name, text in re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", page, re.DOTALL | re.MULTILINE)
}


def pinned():
    """Each name's signature and bases, and the signatures of its members. Attributes have none."""
    found = {}
    for line in API.partition("\npython -m lowp_ops")[0].splitlines():
        if line in RESULTS:
            found[RESULTS[line]] = "", "", (members := {})
        elif op := re.match(r"  lowp::(\w+)\((.*?)\) ->", line):
            untyped = ", ".join(each.split()[-1] for each in op[2].split(", "))
            found[f"torch.ops.lowp.{op[1]}"] = f"({untyped.replace('.,', '.0,')})", "", {}
        elif member := re.match(r"    \.(\w+)(\(.*\))?", line):
            members[member[1]] = re.sub("self(, )?", "", member[2] or "")
        elif entry := re.match(r"  (?:class )?(\w+)(\(.*\))?(?: extends (\w+))?", line):
            found[entry[1]] = entry[2] or "", entry[3], (members := {})
    return found


PINNED = pinned()


def check_call(text, name, signature):
    """It shows the signature, and describes those arguments in order, and no others."""
    assert name + signature.replace("'", '"') in " ".join(text.split())
    bare = re.sub(r"=(\(.*?\)|[^,]*)", "", signature[1:-1])
    listed = "".join(re.findall(r"\*\*Arguments\*\*\n\n((?:- .*\n)+)", text))
    assert re.findall(r"^- `(.+?)`: \S", listed, re.MULTILINE) == re.findall(r"\**\w+", bare)


def test_the_pages_are_current():
    paths = [ROOT / "docs/reference.md", *ROOT.glob("docs/reference/*.md")]
    written = {str(path.relative_to(ROOT / "docs")): path.read_text("utf-8") for path in paths}
    assert written == PAGES, "run `make reference`"


def test_there_is_an_entry_for_each_public_name_and_no_other():
    assert {"freeze", "qint8", "Row", "torch.ops.lowp.hifloat8_amax"} < PINNED.keys()
    assert ENTRIES.keys() == PINNED.keys()


@pytest.mark.parametrize("name", PINNED)
def test_an_entry_has_every_argument_and_member(name):
    signature, base, members = PINNED[name]
    own, *methods = ENTRIES[name].split("\n### ")
    if signature:
        check_call(own, name, signature)
    methods += ENTRIES.get(base, "").split("\n### ")[1:]
    for member, arguments in members.items():
        text = next((each for each in methods if re.match(rf"\w+\.{member}\n", each)), None)
        if not arguments:
            assert f"`{member}`" in own
        elif text or member not in CALLED_BY_LIBRARIES:
            check_call(text or "", member, arguments)


@pytest.mark.parametrize("name", PINNED)
def test_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (example,) = re.findall(r"```pycon\n(.*?)```", ENTRIES[name], re.DOTALL)
    assert name in example or name in RESULTS.values()
    names = {"torch": torch, "lowp_ops": lowp_ops, "__name__": "example"}
    test = doctest.DocTestParser().get_doctest(
        for_installed_transformers(example), names, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner(verbose=False).run(test)
    assert attempted > failed == 0


@pytest.mark.parametrize("name", ["freeze", "qint8", "torch.ops.lowp.hifloat8_amax"])
def test_help_shows_the_example(name):
    value = GENERATOR["look_up"](name)[0]
    assert re.search(rf">>> .*{name}", pydoc.render_doc(value, renderer=pydoc.plaintext))
