"""The text of each marked block on speed in the docs."""

import dataclasses
from collections.abc import Sequence

import cells
import rivals
from cells import pivot, win_or_loss
from rows import Row, Run, file_for, select

CLIFF_TABLES = ("cliffs", "time growth", "scratch growth")
WAYS = {"fast": "HiF8, compiled", "plain": "HiF8, plain `generate`"}


def _setup(run: Run) -> str:
    setup, hardware = run.setup, run.setup["hardware"]
    load = setup["seconds_of_other_work"] / (sum(setup["seconds"].values()) * hardware["threads"])
    file = file_for(hardware["processor"])
    return (
        f"The figures are from one run of `make bench` at commit {setup['commit']}, on "
        f"{hardware['threads']} cores of an {cells.processor(setup)}, in the tier "
        f"`{hardware['tier']}`, with torch {setup['versions']['torch']}.\n"
        f"[Its results file](../{file}) has every case that was timed, with the raw times."
    ) + f"\nOther work took {load:.0%} of the cores, so the times are rough." * (load > 0.25)


def tokens_a_second(rows: Sequence[Row]) -> dict[str, float]:
    """Of each contender in one work."""
    ours = {name: row.ours for way, name in WAYS.items() for row in select(rows, column=way)}
    theirs = {
        "Floats, plain `generate`" if row.against == "floats" else row.against: row.baseline
        for row in sorted(rows, key=lambda row: row.against == "floats")
    }
    return {name: 1 / seconds for name, seconds in (ours | theirs).items()}


def _generation(rows: Sequence[Row]) -> str:
    rates = {row.work: tokens_a_second(select(rows, work=row.work)) for row in rows}

    def cell(name: str, each: dict[str, float]) -> str:
        is_ahead = each[name] > max(each[way] for way in WAYS.values())
        return cells.bold(f"{each[name]:.{0 if each[name] >= 100 else 1}f}", is_ahead)

    names = dict.fromkeys(name for each in rates.values() for name in each)
    lines = ([name, *(cell(name, each) for each in rates.values())] for name in names)
    return cells.table(["Tokens a second", *rates], lines)


def _beside_each_kind(rows: Sequence[Row]) -> str:
    """A column for each kind of rival. A cell names the winners, and has a ratio for each count."""

    def cell(kind: str, work: str) -> str:
        best = sorted(rivals.strongest(select(rows, work=work), kind), key=lambda row: row.threads)
        names = dict.fromkeys(row.variant if kind == "floats" else row.against for row in best)
        return f"{' / '.join(map(win_or_loss, best))} ({' / '.join(names)})" if best else ""

    works = dict.fromkeys(row.work for row in rows)
    lines = ([work, *(cell(kind, work) for kind in rivals.KINDS)] for work in works)
    int8 = [row.baseline_error for row in rivals.strongest(rows, "int8")]
    return (
        f"{cells.table(['', *(f'Over {kind}' for kind in rivals.KINDS)], lines)}\n\n"
        f"In these cases the output is up to {max(row.error for row in rows):.1%} from float32's "
        f"in HiF8, and up to {max(int8):.1%} in int8."
    )


def _listing(rows: Sequence[Row]) -> str:
    def line(row: Row) -> list[str]:
        aim = f"{row.target:g}{', **missed**' * row.is_missed}" if row.target else ""
        time = cells.amount(row.ours, row.unit)
        work = row.label + f", {row.threads} threads" * (row.threads > 1)
        return [work, time, row.baseline_name, cells.figure(row.ratio), aim]

    return cells.table(["", "Our time", "Baseline", "Ratio", "Aim"], map(line, rows))


def _training(rows: Sequence[Row]) -> str:
    layers = select(rows, table="training peers", threads=1)
    found = [row for row in select(rows, table="training") if row.work != "`linear`, 512 rows"]
    found += (row for kind in ("floats", "FP8") for row in rivals.strongest(layers, kind))
    return pivot(
        found,
        line=lambda row: f"{row.work}, {cells.threads(row.threads)}, over {row.baseline_name}",
        column=lambda row: row.column or "`tensorwise`",
    )


def _codec(rows: Sequence[Row]) -> str:
    found = select(rows, table="codec", allocator="reuse", column="bf16")
    works = ("quantize per tensor", "quantize per row", "dequantize")
    ratios = ", ".join(
        f"{cells.figure(row.ratio)} to {row.work}" for row in found if row.work in works
    )
    return f"Over the time to copy a large bf16 matrix, it takes {ratios}."


def _misses(rows: Sequence[Row]) -> str:
    """Of one work, only the column that is furthest from its target."""
    missed = [row for row in rows if row.is_missed and row.table not in CLIFF_TABLES]
    missed.sort(key=lambda row: (not row.is_main, -row.ratio / row.target))
    worst = {}
    for row in missed:
        worst.setdefault((row.work, row.against), row)
    lines = [[x.label, x.baseline_name, cells.ratio(x), f"{x.target:.3g}"] for x in worst.values()]
    return cells.table(["Slower than we aim for", "Baseline", "Ratio", "Aim"], lines) * bool(lines)


def _cliffs(rows: Sequence[Row]) -> str:
    worst = sorted(rows, key=lambda row: row.ratio, reverse=True)[:4]
    return (
        f"Of {len(rows)} awkward cases, {sum(row.is_missed for row in rows)} take over 1.5 times "
        "as long as their nearest plain case, for the same amount of work. These are the worst:\n\n"
        + cells.table(
            ["Case", "Plain case", "Ratio"], ([x.work, x.against, cells.ratio(x)] for x in worst)
        )
    )


def _summary(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """What every processor is described by. `--avx512bw` has its own names for the same work."""
    step = select(rows, work="SmolLM2 step", column="`tensorwise`")
    rows = select(rows, threads=1, allocator="reuse")
    labels = [x for m in (1, 16, 512) for x in (f"matmul, M = {m}, NT", f"matmul NT, M = {m}")]
    return {
        "Matmul of 1 / 16 / 512 rows, over floats": rivals.strongest(
            (row for row in rows if row.label in labels), "floats"
        ),
        "Frozen Llama-3-8B layer on 1 / 16 / 512 tokens, over int8": rivals.llama_layer(
            rows, "layer peers", "int8"
        ),
        "SmolLM2 training step, over floats": step,
        "Quantizing bf16, over a copy": select(
            rows, label="quantize per tensor, bf16", against="`copy_`"
        ),
    }


def _other_processors(runs: Sequence[Run]) -> str:
    def heading(setup: dict) -> str:
        tier = setup["hardware"]["tier"]
        return f"{cells.processor(setup)}, `{tier}`, at commit {setup['commit']}"

    summaries = [_summary(run.rows) for run in runs]
    lines = (
        [work, *(" / ".join(map(win_or_loss, each[work])) or "not timed" for each in summaries)]
        for work in _summary([])
    )
    return cells.table(["", *(heading(run.setup) for run in runs)], lines)


def _demo(rows: Sequence[Row]) -> str:
    def line(row: Row) -> list[str]:
        amounts = (cells.amount(each, row.unit) for each in (row.baseline, row.ours))
        return [row.work, *amounts, f"{row.ratio:.3f}"]

    return cells.table(["", rows[0].variant, "HiF8", "Ratio"], map(line, rows))


def blocks(latest: Run, others: Sequence[Run]) -> dict[str, str]:
    def of(table: str, **fields: object) -> list[Row]:
        return select(latest.rows, table=table, **fields)

    experts = [dataclasses.replace(x, work=f"Qwen3 experts, {x.work}") for x in of("expert peers")]
    few_rows = [row for row in of("avx2") if "int8pack" in row.against]
    calls, steps = of("calls") + few_rows, of("optimizer", column="bf16")
    return {
        "setup": _setup(latest),
        "generation": _generation(of("tokens")),
        "layers": _beside_each_kind(of("layer peers") + experts),
        "formats": pivot(
            of("formats"),
            line=lambda row: f"{row.column}, over {row.against}",
            column=lambda row: row.work.removeprefix("frozen layer, "),
        ),
        "training": _training(latest.rows),
        "codec": _codec(latest.rows),
        "calls": _listing(calls),
        "cliffs": _cliffs(of("cliffs")),
        "misses": _misses([row for row in latest.rows if row not in calls + steps]),
        "other processors": _other_processors(others),
        "optimizer": f"On an {cells.processor(latest.setup)}:\n\n" + _listing(steps),
        "demo": _demo(of("demo")),
    }
