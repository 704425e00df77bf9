"""Read a column as float64 numbers, with NaN for what is missing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldwise.encoding.tables import is_text

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_DAY = 86_400


class CellError(ValueError):
    """A cell that cannot be read. Callers that cut a table up add to `row`."""

    def __init__(self, column: str, row: int, problem: str) -> None:
        super().__init__(column, row, problem)
        self.column, self.row, self.problem = column, row, problem

    def __str__(self) -> str:
        return f"column {self.column!r}, row {self.row + 1:,} (counting from 1): {self.problem}"


@contextmanager
def counting_all_rows(kept: np.ndarray | None, data: Any) -> Iterator[None]:
    """For work on the `kept` rows of `data`: a bad cell's row counts the others too."""
    try:
        yield
    except CellError as error:
        # A side table has rows of its own.
        if kept is None or error.column not in getattr(data, "column_names", ()):
            raise
        raise CellError(error.column, int(np.flatnonzero(kept)[error.row]), error.problem) from None


def is_date(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)


def is_number(kind: pa.DataType) -> bool:
    tests = ("is_integer", "is_floating", "is_decimal", "is_duration", "is_time")
    return any(getattr(pa.types, test)(kind) for test in tests)


def _parsed(text: pa.Array, kinds: list[pa.DataType], name: str, expected: str) -> pa.Array:
    """Cast `text` to the first of `kinds` that fits all of it."""
    text = pc.utf8_trim_whitespace(text)
    text = pc.if_else(pc.equal(text, ""), None, text)

    def cast(cells: pa.Array) -> pa.Array | None:
        for kind in kinds:
            try:
                return cells.cast(kind)
            except pa.ArrowInvalid:
                continue
        return None

    if (parsed := cast(text)) is not None:
        return parsed
    good, bad = 0, len(text)  # the longest prefix that parses ends at the culprit
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if cast(text[:middle]) is None else (middle, bad)
    raise CellError(name, good, f"{text[good].as_py()!r} is not {expected}")


def _floats(column: pa.Array) -> np.ndarray:
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _seconds(column: pa.Array) -> np.ndarray:
    ticks = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())
    return _floats(ticks) / _PER_SECOND[column.type.unit]


def as_numbers(column: pa.Array, name: str) -> np.ndarray:
    """Durations and times of day count seconds."""
    kind = column.type
    if column.null_count == len(column):
        return np.full(len(column), np.nan)
    if is_text(kind):
        return _floats(_parsed(column, [pa.float64()], name, "a number"))
    if is_date(kind):
        return as_seconds(column, name)
    if pa.types.is_duration(kind) or pa.types.is_time(kind):
        return _seconds(column)
    if not (is_number(kind) or pa.types.is_boolean(kind)):
        raise TypeError(f"column {name!r} should hold numbers, but its type is {kind}")
    return _floats(column)


def as_seconds(column: pa.Array, name: str) -> np.ndarray:
    """Seconds since 1970: in UTC if the dates have a zone, else as they are written."""
    if pc.all(column.is_null(nan_is_null=True), min_count=0).as_py():
        return np.full(len(column), np.nan)
    if is_text(column.type):
        kinds = [pa.timestamp("us"), pa.timestamp("us", "UTC")]
        column = _parsed(column, kinds, name, "a date such as 2024-03-31 or 2024-03-31 18:30:00")
    if not is_date(column.type):
        raise TypeError(f"column {name!r} should hold dates, but its type is {column.type}")
    return _seconds(column.cast(pa.timestamp("ms")) if pa.types.is_date(column.type) else column)


def _month(column: pa.Array, name: str) -> np.ndarray:
    seconds = as_seconds(column, name)
    days = np.floor(np.nan_to_num(seconds) / _DAY).astype(np.int64).astype("datetime64[D]")
    return np.where(np.isnan(seconds), np.nan, days.astype("datetime64[M]").astype(int) % 12 + 1)


READINGS: dict[str, Callable[[pa.Array, str], np.ndarray]] = {
    "number": as_numbers,
    "time": as_seconds,
    "month": _month,
    # 1 is Monday; 1970 began on a Thursday.
    "weekday": lambda column, name: (np.floor(as_seconds(column, name) / _DAY) + 3) % 7 + 1,
    "hour": lambda column, name: np.floor(as_seconds(column, name) / 3600) % 24,
}
CALENDAR = {"month": range(1, 13), "weekday": range(1, 8), "hour": range(24)}
