"""The README and the docs: their code runs, what they name exists, and they omit no public name."""

import ast
import contextlib
import functools
import importlib
import inspect
import io
import re
import shlex

import pytest
import torch

from lowp_ops import _cli

from probes import ROOT

PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
ON_SEVERAL_RANKS = {"docs/distributed.md"}  # tests/distributed runs its code
PUBLIC_MODULES = [
    "lowp_ops",
    "lowp_ops.nn",
    "lowp_ops.distributed",
    "lowp_ops.integrations.transformers",
]
SOURCE_FOLDERS = ("csrc", "examples", "lowp_ops", "perf", "tests", "triton_kernels")
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES)


def blocks(page, language):
    return [code for tag, code in FENCE.findall(PAGES[page]) if tag == language]


def prose(page):
    return FENCE.sub("", PAGES[page])


def quoted(page):
    """What the page has in backticks, and each line of its shell blocks."""
    lines = [line for code in blocks(page, "sh") for line in code.splitlines()]
    return [" ".join(each.split()) for each in (*re.findall(r"`([^`]+)`", prose(page)), *lines)]


def read(*names):
    return "\n".join((ROOT / name).read_text(encoding="utf-8") for name in names)


@functools.cache
def source_files():
    suffixes = {".py", ".pyi", ".h", ".cpp", ".asc"}
    found = (path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*"))
    return [path for path in found if path.suffix in suffixes]


def usage(*command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as stop:
        _cli.main([*command, "--help"])
    assert stop.value.code == 0, command
    return printed.getvalue()


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


@each_page
def test_no_code_escapes_the_tests_under_another_tag(page):
    assert {tag for tag, _ in FENCE.findall(PAGES[page])} <= {"python", "sh", "text"}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page not in ON_SEVERAL_RANKS]
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), {"__name__": "example"})


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        target, _, anchor = link.partition("#")
        path = ((ROOT / page).parent / target).resolve() if target else ROOT / page
        assert path.exists(), link
        assert not anchor or anchor in anchors(str(path.relative_to(ROOT))), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[[^]]+\]\((docs/\w+\.md)\)", PAGES["README.md"], re.MULTILINE)
    assert {"README.md", *listed} == PAGES.keys()


def flags_taken_by(words):
    """None if the command is not one of this project's."""
    match words:
        case ["python", "-m", "lowp_ops", command, *_] | ["make", "demo" as command, *_]:
            return flags_in(usage(command))
        case ["make", "gpu", *_]:
            return flags_in(read("perf/gpu/run.py"))
        case ["make", target, *_] if target.startswith("bench"):
            return flags_in(read(*ROOT.glob("perf/*.py")))
        case [script, *_] | ["python", script, *_] if script.endswith(".py"):
            return flags_in(read(script)) if len(words) > 1 else None
    return None


@each_page
def test_commands_exist(page):
    targets = re.findall(r"^([\w-]+):(?!=)", read("Makefile"), re.MULTILINE)
    extras = re.findall(r"^(\w+) = \[", read("pyproject.toml"), re.MULTILINE)
    for line in quoted(page):
        for names in re.findall(r"pip install .*'\.\[(.+)\]'", line):
            assert set(names.split(",")) <= set(extras), line
        # Without the variables that are set first, or torchrun and its own flags.
        command = re.sub(r"^(\w+=\S+ )+|^torchrun .*? (?=\S+\.py)", "", line.partition(" #")[0])
        if not re.match(r"make |python |\S+\.py ", command):
            continue
        words = shlex.split(command)
        assert words[0] != "make" or words[1] in targets, line
        if (taken := flags_taken_by(words)) is not None:
            assert flags_in(command) <= taken, line


@each_page
def test_files_and_variables_exist(page):
    text = "\n".join(quoted(page))
    for name in re.findall(rf"(?<![\w/.])(?:{'|'.join(SOURCE_FOLDERS)})/[\w./*]*(?!\S)", text):
        assert any(ROOT.glob(name)), name
    files = [str(path) for path in (*source_files(), ROOT / "setup.py")]
    for name in re.findall(r"^[\w/]+\.(?:py|h|cpp|asc)$", text, re.MULTILINE):
        assert any(file.endswith(f"/{name}") for file in files), name
    code = read(*files, "CMakeLists.txt", "Makefile")
    assert set(re.findall(r"LOWP_\w+", text)) <= set(re.findall(r"LOWP_\w+", code))


def test_the_layout_lists_every_part_of_the_package():
    layout = blocks("docs/contributing.md", "text")[0]
    package = "".join(re.findall(r"^  .*", layout, re.MULTILINE))
    listed = re.findall(r"(?<= )\w+(?:\.py|/)", package)
    parts = (ROOT / "lowp_ops").glob("*")
    found = [f"{p.name}/" if any(p.glob("*.py")) else p.name for p in parts if "__" not in p.name]
    assert set(listed) == {name for name in found if name.endswith((".py", "/"))}


def as_documented(name, function):
    """A call with every default, and no annotations or `self`."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return name + str(inspect.Signature(parameters)).replace("'", '"')


def public_spellings():
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            is_called = callable(value) and not inspect.isabstract(value)
            yield as_documented(name, value) if is_called else name
            if inspect.isclass(value) and not name.endswith(("Config", "Callback")):
                for key, method in vars(value).items():
                    is_torchs = hasattr(torch.nn.Linear, key) and issubclass(value, torch.nn.Module)
                    if inspect.isfunction(method) and key[0] != "_" and not is_torchs:
                        yield as_documented(key, method)


def test_every_public_name_is_documented_with_its_signature():
    text = "\n".join(line for page in PAGES for line in quoted(page))
    spellings = public_spellings()
    assert [each for each in spellings if not re.search(rf"\b{re.escape(each)}(?!\w)", text)] == []


def test_every_op_is_documented_with_its_arguments():
    table = blocks("docs/ops.md", "text")[0]
    calls = re.findall(r"^(\w+\(.*?\)) ->", table, re.DOTALL | re.MULTILINE)
    documented = {}
    for call in calls:
        [function] = ast.parse(f"def {call}: ...").body
        documented[function.name] = ast.unparse(function.args)
    registered = torch._C._dispatch_get_all_op_names()
    names = [each.removeprefix("lowp::") for each in registered if each.startswith("lowp::hif")]
    assert sorted(documented) == sorted(names)
    for name in names:
        words = []
        for each in getattr(torch.ops.lowp, name).default._schema.arguments:
            words += ["*"] * (each.kwarg_only and "*" not in words)
            words.append(each.name + f"={each.default_value!r}" * each.has_default_value())
        assert documented[name] == ", ".join(words)


def test_every_flag_and_variable_is_documented():
    commands = re.search(r"\{(.+?)\}", usage())[1].split(",")
    assert anchors("docs/cli.md") == {"command-line", *commands}
    taken = flags_in("".join(map(usage, commands))) - {"--help"}
    assert flags_in(PAGES["docs/cli.md"]) == taken

    shipped = [path for path in source_files() if not path.is_relative_to(ROOT / "tests")]
    variables = re.findall(r'(?:environ\.get|getenv)\("(LOWP_\w+)"', read(*shipped, "setup.py"))
    assert set(variables) <= set(re.findall(r"LOWP_\w+", "".join(PAGES.values())))
