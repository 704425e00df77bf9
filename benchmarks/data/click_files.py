"""The generated click log as files: CSV, and libffm text from `fieldwise convert`."""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow.csv

from benchmarks.data.click_log import TARGET, click_batches
from benchmarks.measure import run_fieldwise

_TEST_ROWS = 200_000


@dataclass(frozen=True)
class ClickFiles:
    """Files are written on first use. The test rows are the same for any number of others."""

    work: Path
    n_rows: int

    def csv(self, split: str) -> Path:
        folder = self.work / f"click files {self.n_rows}"
        if not (folder / "train.csv").exists():
            folder.mkdir(parents=True, exist_ok=True)
            batches, n_written = click_batches(_TEST_ROWS + self.n_rows), 0
            first = next(batches)
            options = pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")
            with (
                pyarrow.csv.CSVWriter(
                    folder / "test.csv", first.schema, write_options=options
                ) as test,
                pyarrow.csv.CSVWriter(
                    folder / "part", first.schema, write_options=options
                ) as train,
            ):
                for batch in chain([first], batches):
                    (test if n_written < _TEST_ROWS else train).write(batch)
                    n_written += len(batch)
            (folder / "part").replace(folder / "train.csv")
        return folder / f"{split}.csv"

    def libffm(self, split: str) -> Path:
        path = self.csv(split).with_suffix(".ffm")
        if not path.exists():
            like = ["--like", self.csv("train")] if split == "test" else []
            run_fieldwise(["convert", self.csv(split), "--target", TARGET, "--output", path, *like])
        return path

    def test_labels(self) -> np.ndarray:
        only_target = pyarrow.csv.ConvertOptions(include_columns=[TARGET])
        return pyarrow.csv.read_csv(self.csv("test"), convert_options=only_target)[0].to_numpy()
