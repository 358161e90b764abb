"""The README and the docs: their code runs, and what they name exists."""

import re
import shlex

import pytest

from probes import ROOT, for_installed_transformers

PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
}
# tests/distributed and tests/integrations run their code.
RUN_ELSEWHERE = {"docs/distributed.md", "docs/generation.md"}
API = (ROOT / "tests/public_api.txt").read_text(encoding="utf-8")
SOURCE_FOLDERS = ("csrc", "docs", "examples", "lowp_ops", "perf", "tests", "triton_kernels")
SOURCE_SUFFIXES = (".py", ".h", ".cpp", ".asc")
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


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


@each_page
def test_no_code_escapes_the_tests_under_another_tag(page):
    code = "pycon" if page.startswith("docs/reference/") else "python"  # test_reference.py runs it
    assert {tag for tag, _ in FENCE.findall(PAGES[page])} <= {code, "sh", "text"}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page not in RUN_ELSEWHERE]
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = for_installed_transformers("\n".join(blocks(page, "python")))
    exec(compile(code, page, "exec"), {"__name__": "example"})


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
    listed = re.findall(r"^\| \[[^]]+\]\((docs/[\w-]+\.md)\)", PAGES["README.md"], re.MULTILINE)
    assert {"README.md", *listed} == {page for page in PAGES if "reference/" not in page}


def flags_taken_by(words):
    """None if the command is not one of this project's."""
    match words:
        case ["python", "-m", "lowp_ops", command, *_] | ["make", "demo" as command, *_]:
            options = re.search(rf"^python -m lowp_ops {command}\n((  .*\n)*)", API, re.MULTILINE)
            assert options, command
            return flags_in(options[1])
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
    found = (path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*"))
    files = [str(path) for path in (*found, ROOT / "setup.py") if path.suffix in SOURCE_SUFFIXES]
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


def test_every_variable_is_documented():
    shown = re.findall(r"LOWP_\w+", " ".join(line for page in PAGES for line in quoted(page)))
    assert {"LOWP_BACKEND"} < set(re.findall(r"LOWP_\w+", API)) <= set(shown)


def test_the_command_line_page_has_no_other_flag():
    assert flags_in(PAGES["docs/cli.md"]) == flags_in(API)
