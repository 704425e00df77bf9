"""Some rows of a file, which can say where each of them came from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fieldwise.files.source import DataFileError


@dataclass(frozen=True)
class Batch:
    data: Any
    """An Arrow table, or `SparseRows`."""
    place: Callable[[int], str]
    """The file and line of a row of the batch. It may be slow: it is for messages."""
    n_file_bytes: int
    """The share of the file on disk, for progress."""
    labels: np.ndarray | None = None
    """Those of libsvm and libffm lines, with NaN where a line has none."""
    separator: str | None = None
    """That of a CSV file, whose cells are all still text."""
    weights: np.ndarray | None = None
    starts_file: bool = False

    def filter(self, kept: np.ndarray) -> "Batch":
        """Some of the rows, which can no longer say where they came from."""
        labels, weights = (
            None if all_ is None else all_[kept] for all_ in (self.labels, self.weights)
        )
        data = self.data.filter(kept)
        return replace(self, data=data, place=_unknown_place, labels=labels, weights=weights)

    def error(self, row: int, problem: str, column: str | None = None) -> DataFileError:
        where = self.place(int(row)) + ("" if column is None else f", column {column!r}")
        return DataFileError(f"{where}: {problem}")


def _unknown_place(row: int) -> str:
    return "a row"


def shown(text: str) -> str:
    """A user's text, quoted and cut to fit in a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
