"""Builds, checks, tests and times the Triton backend within eight minutes, and writes one file.

It installs nothing and needs no network. With TRITON_INTERPRET=1 it rehearses on the CPU.
"""

import argparse
import contextlib
import datetime
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import triton

ROOT = Path(__file__).resolve().parents[2]
REHEARSAL = triton.knobs.runtime.interpret


def steps(site):
    """Each step's Python arguments, and the share of the time by which it must have ended."""
    offline = ["--no-index", "--no-build-isolation", "--no-deps"]
    workers = min(8, len(os.sched_getaffinity(0)))
    tests = ["-k", "flat_blocks"] if REHEARSAL else ["-n", workers]
    return {
        "build": (["-m", "pip", "install", "-q", *offline, "--target", site, ROOT], 0.25),
        "check": (["-m", "lowp_ops", "check", "--backend", "triton"], 0.45),
        "tests": (["-m", "pytest", "-v", "--tb=short", ROOT / "tests" / "gpu", *tests], 0.75),
        "benchmarks": ([ROOT / "perf" / "gpu" / "benchmarks.py"], 1.0),
    }


def run_step(arguments, seconds, folder, environment):
    start = time.monotonic()
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        options = {"stdout": log, "stderr": log, "start_new_session": True}
        process = subprocess.Popen(command, cwd=folder, env=environment, **options)
        try:
            status = "failed" if process.wait(max(0, seconds)) else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
            process.send_signal(signal.SIGINT)  # pytest then prints the failures so far
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(4)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
            process.wait()
        log.seek(0)
        # The file is meant to be shared, so it names no folder of this machine.
        output = log.read().replace(str(folder), "<build>").replace(str(ROOT), ".")
    seconds = round(time.monotonic() - start, 1)
    return {"status": status, "seconds": seconds, "output": output.splitlines()}


def take_rows(step):
    rows = [line for line in step["output"] if line.startswith('{"work"') and line.endswith("}")]
    step["output"] = [line for line in step["output"] if line not in rows]
    return [json.loads(row) for row in rows]


def describe(row):
    if "ratio" not in row:
        return f"{row['work']}: {row.get('error') or row['baseline_missing']}"
    verdict = ""
    if row["target"] and not REHEARSAL:
        verdict = f"{row['target']} {'met' if row['ratio'] <= row['target'] else 'MISSED'}"
    figures = f"{row['ours_us']:10.1f} us{row['ratio']:7.2f}"
    return f"{row['work']:<60}{row['baseline']:<36}{figures}  {verdict}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="(default: perf/results/<the GPU's name>.json)")
    parser.add_argument("--seconds", type=float, default=450, help="for all the steps together")
    parser.add_argument("--no-build", action="store_true", help="run from the checkout")
    options = parser.parse_args()
    if not (REHEARSAL or torch.cuda.is_available()):
        parser.error(
            f"torch {torch.__version__} finds no GPU. TRITON_INTERPRET=1 rehearses without"
        )
    device = "rehearsal, interpreted" if REHEARSAL else torch.cuda.get_device_name()
    name = re.sub(r"\W+", "-", device.lower()) + ".json"
    output = options.output or ROOT / ("build" if REHEARSAL else "perf/results") / name
    results = {
        "device": device,
        "date": datetime.date.today().isoformat(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "steps": {},
    }

    def save():
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(json.dumps(results, indent=1) + "\n")

    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        site = Path(folder, "site")
        # The checkout comes second, so that a failed build costs no other step its turn on the GPU.
        path = [site, ROOT, ROOT / "triton_kernels", *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "LOWP_TEST_TARGETS": "triton-interpreted" if REHEARSAL else "triton-gpu",
        }
        for name, (arguments, share) in steps(site).items():
            if name == "build" and options.no_build:
                continue
            left = start + share * options.seconds - time.monotonic()
            step = results["steps"][name] = run_step(arguments, left, folder, environment)
            if name == "benchmarks":
                results["benchmarks"] = take_rows(step)
                print(*map(describe, results["benchmarks"]), sep="\n")
            save()
            print(*step["output"][-40:], f"{name}: {step['status']}, {step['seconds']} s", sep="\n")
    print(f"Results written to {output}")
    return int(any(step["status"] != "passed" for step in results["steps"].values()))


if __name__ == "__main__":
    sys.exit(main())
