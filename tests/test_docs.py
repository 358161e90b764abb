"""The code in the README and the docs runs, and their links lead somewhere."""

import re

import pytest

from probes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_CODE = [
    "README.md",
    "docs/backends.md",
    "docs/diagnose.md",
    "docs/inference.md",
    "docs/memory.md",
    "docs/ops.md",
    "docs/recipes.md",
    "docs/training.md",
    "docs/transformers.md",
]


@pytest.mark.parametrize("name", WITH_CODE)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / name).read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), name, "exec"), {"__name__": "example"})


def test_links():
    for page in PAGES:
        links = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8"))
        for target, anchor in links:
            path = page.parent / (target or page.name)
            assert path.exists(), f"{page.name}: {target}"
            text = path.read_text(encoding="utf-8") if anchor else "# "
            assert f"# {anchor.replace('-', ' ')}" in text.lower(), (
                f"{page.name}: {target}#{anchor}"
            )
