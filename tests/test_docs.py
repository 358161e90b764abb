"""The code in the README and the docs runs, and their links lead somewhere."""

import re

import pytest

from probes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "name", ["README.md", "docs/ops.md", "docs/training.md", "docs/backends.md"]
)
def test_examples_run(name):
    text = (ROOT / name).read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), name, "exec"), {"__name__": "example"})


def test_links():
    for page in PAGES:
        links = re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8"))
        for target, anchor in links:
            text = (page.parent / (target or page.name)).read_text(encoding="utf-8")
            assert f"# {anchor.replace('-', ' ')}" in text.lower(), (
                f"{page.name}: {target}#{anchor}"
            )
