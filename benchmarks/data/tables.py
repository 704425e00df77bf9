"""Each data set as raw tables, split into training, validation and test rows."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.data import click_log

GENERATED = "clicks"
PUBLIC_TARGETS = {
    "ml100k": "rating",
    "ml1m": "rating",
    "criteo": "click",
    "amazon": "ACTION",
    "frappe": "used",
}
TARGETS = {name: PUBLIC_TARGETS[name] for name in ("frappe", "criteo")} | {
    GENERATED: click_log.TARGET
}
"""Of the sets that `load_tables` splits."""


def load_tables(name: str, data: Path | None) -> dict[str, pa.Table]:
    """Return the `train`, `validation` and `test` tables.

    `data` holds `<name>/train.parquet` and `<name>/test.parquet`; the click log needs no files.
    """
    if name == GENERATED:
        log = click_log.click_table(650_000)
        return {"train": log[:500_000], "validation": log[500_000:550_000], "test": log[550_000:]}
    if data is None:
        raise FileNotFoundError(f"{name} is read from files: give the folder that holds them")
    rows = pq.read_table(data / name / "train.parquet")
    # The files are in random order, so their last tenth is a fair sample.
    n_train = len(rows) - len(rows) // 10
    test = pq.read_table(data / name / "test.parquet")
    return {"train": rows[:n_train], "validation": rows[n_train:], "test": test}
