"""Runs every CPU benchmark, writes this processor's results file, and redraws the docs from it.

Only a whole run in which nothing failed does that. Further arguments, such as `-k matmul`, go to
pytest, and then the figures are only printed.
"""

import argparse
import dataclasses
import datetime
import os
import subprocess
import sys
import time
from pathlib import Path

import llamacpp
import machine
import redraw
import rows
from rows import ROOT

METHOD = (
    "Each figure is the fastest of several rounds by the wall clock. Ours and its baselines take "
    "turns in one process, on weights that rotate through about 128 MiB. glibc keeps freed "
    "memory unless a row's allocator is 'default'. In the table 'tokens' the floats run first, "
    "by themselves. perf/rows.py lists the fields and defaults."
)
# The shell's settings would change what is measured.
_UNSET = ("OMP_", "GOMP_", "MKL_", "ONEDNN_", "ATEN_", "MALLOC_", "LOWP_")


@dataclasses.dataclass(frozen=True)
class Part:
    """Has a process to itself, so that no other leaves it a heap or a setting."""

    arguments: list[str]
    environment: dict[str, str] = dataclasses.field(default_factory=dict)


def _parts(avx512bw: bool) -> dict[str, Part]:
    files = sorted(ROOT.glob("perf/test_*.py"))
    parts = {file.stem.removeprefix("test_"): Part([str(file)]) for file in files}
    if avx512bw:
        return {"avx512bw_speed": parts["avx512bw_speed"]}
    del parts["npu_speed"], parts["avx512bw_speed"]
    parts["avx2_speed"].environment.update(machine.AVX2_ONLY)
    parts["fresh_pages"] = Part([*parts["codec_speed"].arguments, "--allocator=default"])
    return parts


def _pytest(part: Part, *options: str) -> bool:
    kept = {key: value for key, value in os.environ.items() if not key.startswith(_UNSET)}
    command = [sys.executable, "-m", "pytest", "-q", "--benchmark-quiet"]
    command += [*part.arguments, *options]
    return subprocess.run(command, cwd=ROOT, env=kept | part.environment).returncode == 0


def _run(name: str, part: Part, file: Path, setup: dict, options: list[str]) -> bool:
    """Leaves `file` only if the part passes."""
    print(f"\n{name}", flush=True)
    unfinished = file.with_suffix(".unfinished")
    start, other_work = time.monotonic(), machine.seconds_of_other_work()
    file.unlink(missing_ok=True)
    if not _pytest(part, f"--rows={unfinished}", *options):
        return False
    seconds = {
        "seconds": round(time.monotonic() - start),
        "seconds_of_other_work": max(0, round(machine.seconds_of_other_work() - other_work)),
    }
    rows.write(file, {"machine": setup, **seconds}, rows.read(unfinished)[1])
    unfinished.unlink()
    return True


def _publish(files: list[Path], setup: dict, root: Path, results: Path) -> None:
    parts = {file.stem: rows.read(file) for file in files}
    setup = setup | {
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "commit": machine.commit(),
        "method": METHOD,
        "seconds": {name: about["seconds"] for name, (about, _) in parts.items()},
        "seconds_of_other_work": sum(about["seconds_of_other_work"] for about, _ in parts.values()),
    }
    rows.write(root / results, setup, (row for _, each in parts.values() for row in each))
    print(f"\nWrote {root / results} after {sum(setup['seconds'].values())} s", flush=True)
    redraw.redraw(root)


def main(arguments: list[str]) -> int:
    parts = _parts("--avx512bw" in arguments)
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--only", nargs="+", choices=parts, metavar="PART", help=f"of {', '.join(parts)}")
    add("--resume", action="store_true", help="keep the parts that passed on this same build")
    add("--quick", action="store_true", help="one round of each; writes under build/ only")
    add("--avx512bw", action="store_true", help="only that tier's table, which has its own file")
    options, others = parser.parse_known_args(arguments)
    if options.avx512bw and (tier := machine.best_tier()) != "avx512bw":
        parser.error(f"--avx512bw needs a processor that picks that tier, but this picks {tier}")
    if "generation_speed" in (options.only or parts) and not others and not llamacpp.programs():
        parser.error(llamacpp.MISSING)
    quick = ["--quick"] if options.quick else []
    if others:
        names = options.only or (parts if options.avx512bw else [])
        chosen = [parts[name] for name in names] or [Part(["perf"])]
        return sum(not _pytest(part, *quick, *others) for part in chosen)

    folder = ROOT / "build" / ("bench-quick" if options.quick else "bench")
    files, setup, failed = {name: folder / f"{name}.json" for name in parts}, machine.describe(), []
    for name in options.only or parts:
        file = files[name]
        is_done = options.resume and file.exists() and rows.read(file)[0]["machine"] == setup
        if not is_done and not _run(name, parts[name], file, setup, quick):
            failed.append(name)
    if failed:
        print(f"\nFailed: {', '.join(failed)}. No results written; --resume runs only those again.")
        return 1
    if not options.only:
        if options.quick:
            redraw.copy_inputs(folder)
        results = rows.file_for(setup["hardware"]["processor"], "avx512bw" * options.avx512bw)
        _publish(list(files.values()), setup, folder if options.quick else ROOT, results)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
