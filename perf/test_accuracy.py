"""The demo's figures, which docs/accuracy.md quotes."""

import re
import subprocess
import sys

import pytest

import machine
from cases import FLOAT_NAME

# The demo's own label for each, the unit to store it in, and the factor to that unit.
DEMO_LINES = {
    "held-out loss before": ("held-out loss before", "nats", 1),
    "held-out loss after": ("held-out loss after", "nats", 1),
    "median step time": ("median step time (ms)", "s", 1e-3),
    "saved for backward": ("saved for backward (bytes)", "B", 1),
}


@pytest.fixture(autouse=True)
def _all_threads(set_threads):
    set_threads(machine.ALL_THREADS)


def test_demo(record, quick, tmp_path):
    """Giving the default number of steps lifts the demo's time limit."""
    command = [sys.executable, "-m", "lowp_ops", "demo", "--steps", "3" if quick else "300"]
    command += ["--device", "cpu", "--baseline", FLOAT_NAME, "--plot", tmp_path / "demo.png"]
    shown = subprocess.check_output(command, text=True)
    for work, (label, unit, factor) in DEMO_LINES.items():
        figures = re.search(rf"^{re.escape(label)} +(\S+) +(\S+)", shown, re.MULTILINE).groups()
        plain, ours = (float(each.replace(",", "")) * factor for each in figures)
        names = {"table": "demo", "work": work, "against": "floats", "allocator": "default"}
        record(ours=ours, baseline=plain, unit=unit, variant=FLOAT_NAME, **names)
