"""What another tool's model file holds, and ways of reading that the tools' readers share."""

import re
import struct
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Foreign:
    intercept: float
    linear: np.ndarray | None
    """(indices,)"""
    factors: np.ndarray | None
    """(indices, k) for FM, or (indices, fields, k) for FFM."""
    task: str | None = None
    normalized: bool | None = None
    """These two are None if the file does not record them."""


class Binary:
    """Reads a file from start to end. Arrays are maps of it, so no size in it can cost memory."""

    def __init__(self, path: Path) -> None:
        self.content, self.position = np.memmap(path, mode="r"), 0

    @property
    def n_left(self) -> int:
        return len(self.content) - self.position

    def take(self, n_bytes: int) -> np.ndarray:
        if not 0 <= n_bytes <= self.n_left:
            raise ValueError("it ends too early for the sizes in its header")
        self.position += n_bytes
        return self.content[self.position - n_bytes : self.position]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")).data)

    def floats(self, count: int) -> np.ndarray:
        return self.take(4 * count).view("<f4")


def text_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="ascii") as file:
        for line in file:
            if not line.endswith("\n"):
                raise ValueError("its last line is cut short")
            yield line


def number_rows(lines: Iterable[str], are_labelled: bool) -> np.ndarray:
    """A row per line. A label such as `v_12_3:` or `w12,3` gives its first number, 12."""

    def index(label: str) -> int:
        return int(re.findall(r"\d+|$", label)[0])

    with warnings.catch_warnings(action="ignore"):  # no lines are no fault here
        return np.loadtxt(
            lines, comments=None, converters={0: index} if are_labelled else None, ndmin=2
        )


def by_index(rows: np.ndarray, n_indices: int) -> np.ndarray:
    """Labelled `number_rows` as (indices, lines of an index, numbers of a line)."""
    per_index = len(rows) // max(1, n_indices)
    if not per_index or not np.array_equal(rows[:, 0], np.arange(n_indices).repeat(per_index)):
        raise ValueError("lines are missing or out of order")
    return rows[:, 1:].reshape(n_indices, per_index, rows.shape[1] - 1)
