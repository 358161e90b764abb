"""Rewrites the docs' marked blocks and their pictures from the results files."""

import re
import shutil
from pathlib import Path

import accuracy_tables
import headline
import rows
import tables
from accuracy_tables import ACCURACY_RESULTS
from rows import ROOT

PAGES = ["README.md", "docs/performance.md", "docs/accuracy.md", "docs/optimizer.md"]
_BLOCK = re.compile(r"(<!-- bench: ([\w -]+) -->\n).*?(<!-- /bench -->)", re.DOTALL)


def copy_inputs(root: Path) -> None:
    """So that `root` can be redrawn in the repository's stead."""
    shutil.copytree(ROOT / "perf/results", root / "perf/results", dirs_exist_ok=True)
    (root / "docs").mkdir(exist_ok=True)
    for page in PAGES:
        shutil.copy(ROOT / page, root / page)


def pages(root: Path) -> dict[str, str]:
    """Each page's text as it should be."""
    (latest, *others), used = rows.runs(root), []
    blocks = tables.blocks(latest, others) | {"headline": headline.text(latest)}
    blocks |= accuracy_tables.blocks(root / ACCURACY_RESULTS)

    def fill(match: re.Match[str]) -> str:
        used.append(match[2])
        return f"{match[1]}{blocks.get(match[2])}\n{match[3]}"

    texts = {page: _BLOCK.sub(fill, (root / page).read_text(encoding="utf-8")) for page in PAGES}
    if sorted(used) != sorted(blocks):
        raise ValueError(f"the pages must mark each of {sorted(blocks)} once, got {sorted(used)}")
    return texts


def redraw(root: Path) -> None:
    import picture  # matplotlib is slow to import
    import roofline

    for page, text in pages(root).items():
        (root / page).write_text(text, encoding="utf-8")
    latest = rows.runs(root)[0]
    if rows.select(latest.rows, table="tokens"):
        picture.draw(latest, root / "docs/speed.png")
    roofline.draw(latest.rows, root / "docs/roofline.png")
    print(f"Redrew {', '.join(PAGES)}, docs/speed.png and docs/roofline.png")


if __name__ == "__main__":
    redraw(ROOT)
