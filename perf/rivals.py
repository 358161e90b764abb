"""Groups the baselines by what a user would choose between, and finds the fastest of each."""

from collections.abc import Iterable

from rows import Row

KINDS = {
    "floats": ("floats", "floats, compiled", "float32 `mm`", "bf16 `mm`"),
    "int8": ("int8pack", "`_int_mm`", "quanto qint8"),
    "FP8": (
        *("float8", "float8, compiled", "`_scaled_mm`", "quanto qfloat8"),
        *("torchao", "torchao, compiled"),
    ),
}


def strongest(rows: Iterable[Row], kind: str) -> list[Row]:
    """For each work, column and number of threads, the row with the kind's fastest baseline."""
    races: dict[tuple, list[Row]] = {}
    for row in rows:
        if row.against in KINDS[kind]:
            races.setdefault((row.label, row.threads), []).append(row)
    return [min(race, key=lambda row: row.baseline) for race in races.values()]


def llama_layer(rows: Iterable[Row], table: str, kind: str) -> list[Row]:
    """The table's rows for a layer of Llama-3-8B, on one thread."""
    chosen = (row for row in rows if (row.table, row.threads) == (table, 1))
    return strongest((row for row in chosen if "Llama-3-8B" in row.work), kind)
