"""Encode single cells by the rules that the encoder's parts hold.

Common Python types take a short way. Any other cell goes through the part as a column of one.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Callable
from datetime import UTC, date, datetime
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from fieldwise.encoding.column_encoders import (
    FIRST_ID,
    BinEncoder,
    CategoricalEncoder,
    ColumnEncoder,
    HashEncoder,
    NumericEncoder,
    ScaleEncoder,
    Vocabulary,
)
from fieldwise.encoding.ids import text_key
from fieldwise.encoding.tables import as_column, as_contiguous, as_numbers, as_seconds
from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.key_index import KeyIndex, find_key, mix64
from fieldwise.serving.kernel import entry_point

Adder = Callable[[Any, list[int], list[float]], None]
"""Appends a cell's features and their values."""

_MOST_PREPARED, _MOST_REMEMBERED = 10_000, 200_000
_DAY, _DAYS_IN_400_YEARS = 86_400, 146_097
_EPOCH = datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=UTC)
_ISO_DATE = re.compile(
    r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:[0-5]\d)?)?", re.ASCII
)
_DECIMAL = re.compile(r"-?\d+(\.\d+)?", re.ASCII)
_INT64 = range(-(2**63), 2**63)
_PLAIN_NUMBERS = {float, bool, np.float64, np.float32, np.int64, np.int32}


def _column_of(cell: Any, part: ColumnEncoder) -> pa.Array:
    return as_contiguous(as_column([cell], part.column))


@kernel
def _code_of(slots: Any, n_buckets: int, text: bytes, number: int) -> Any:
    """Of the id `text`, or `number` if that is empty: hashed if there are buckets."""
    key = text_key(text, 0, len(text)) if len(text) else number
    if n_buckets:
        return 1 + np.int64(mix64(key) % np.uint64(n_buckets))
    return FIRST_ID + find_key(slots, key)


class IdFeatures(dict[Any, int]):
    """The feature of each id. Known ids are remembered, and found again at a dict's speed."""

    def __init__(self, part: CategoricalEncoder, first: int) -> None:
        self.part, self.first = part, first
        self.slots, self.n_buckets = KeyIndex().slots, 0
        if isinstance(part, Vocabulary):
            self.slots, frequent = part._index.slots, part.ids[:_MOST_PREPARED].to_pylist()
            self.update(zip(frequent, range(first + FIRST_ID, 2**31), strict=False))
        elif isinstance(part, HashEncoder):
            self.n_buckets = part.n_buckets
        self[None] = self[""] = first
        self.code_of = entry_point(_code_of, self.slots, 0, b"", 0)

    def __missing__(self, cell: Any) -> int:
        if isinstance(cell, float | np.floating):
            if cell != cell:
                return self.first
            cell = int(cell) if cell.is_integer() and int(cell) in _INT64 else cell
        elif isinstance(cell, int | np.bool_) or type(cell) in (np.int64, np.int32):
            cell = int(cell)
        if isinstance(cell, str):
            code = self.code_of(self.slots, self.n_buckets, cell.encode(), 0)
        elif type(cell) is int and cell in _INT64:
            code = self.code_of(self.slots, self.n_buckets, b"", cell)
        elif isinstance(cell, tuple | frozenset):
            raise TypeError("a list in the place of an id")
        else:
            return self.first + int(self.part.encode(_column_of(cell, self.part)).codes[0])
        if code >= FIRST_ID and not self.n_buckets and len(self) < _MOST_REMEMBERED:
            self[cell] = self.first + code
        return self.first + code


def _number(cell: Any, part: ColumnEncoder) -> float:
    if type(cell) in _PLAIN_NUMBERS or (type(cell) is int and cell in _INT64):
        return float(cell)
    if type(cell) is str and _DECIMAL.fullmatch(cell):
        return float(cell)
    return math.nan if cell is None else as_numbers(_column_of(cell, part), part.column).item()


def _seconds(cell: Any, part: ColumnEncoder) -> float:
    moment = cell
    if type(cell) is str and _ISO_DATE.fullmatch(cell):
        try:
            moment = datetime.fromisoformat(cell)
        except ValueError:  # such as a 13th month, of which the part tells better
            moment = cell
    if isinstance(moment, datetime):
        if moment != moment:  # pandas' NaT
            return math.nan
        since = moment - (_EPOCH if moment.utcoffset() is None else _UTC_EPOCH)
        return ((since.days * _DAY + since.seconds) * 1_000_000 + since.microseconds) / 1e6
    if isinstance(moment, date):
        return float((moment.toordinal() - _EPOCH.toordinal()) * _DAY)
    return math.nan if cell is None else as_seconds(_column_of(cell, part), part.column).item()


def _month(seconds: float) -> int:
    days = math.floor(seconds / _DAY) % _DAYS_IN_400_YEARS  # the calendar repeats
    return date.fromordinal(_EPOCH.toordinal() + days).month


_CALENDAR: dict[str, Callable[[float], int]] = {
    "month": _month,
    "weekday": lambda seconds: (math.floor(seconds / _DAY) + 3) % 7 + 1,
    "hour": lambda seconds: math.floor(seconds / 3600) % 24,
}


def _reader(part: NumericEncoder) -> Callable[[Any, Any], float]:
    """A function of a cell and its part that gives its number, or NaN."""
    if part.reading in ("number", "time"):
        return _number if part.reading == "number" else _seconds
    if (calendar := _CALENDAR.get(part.reading)) is None:
        return lambda cell, part: part.numbers_in(_column_of(cell, part)).item()

    def read(cell: Any, part: ColumnEncoder) -> float:
        seconds = _seconds(cell, part)
        return calendar(seconds) if seconds == seconds else seconds

    return read


class BinFeatures:
    def __init__(self, part: BinEncoder, first: int) -> None:
        self.part, self.first = part, first
        self.read, self.edges = _reader(part), part.edges.tolist()

    def __getitem__(self, cell: Any) -> int:
        number = self.read(cell, self.part)
        return self.first + (1 + bisect_right(self.edges, number) if number == number else 0)


def feature_finder(part: ColumnEncoder, first: int) -> IdFeatures | BinFeatures | None:
    """What maps a cell to its feature, if the part gives exactly one."""
    if isinstance(part, Vocabulary | HashEncoder) and not part.is_list:
        return IdFeatures(part, first)
    return BinFeatures(part, first) if isinstance(part, BinEncoder) else None


def adder(part: ColumnEncoder, first: int) -> Adder:
    """For a part that has no `feature_finder`."""

    def add_any(cell: Any, features: list[int], values: list[float]) -> None:
        entries = part.encode(_column_of(cell, part))
        features += (entries.codes + first).tolist()
        values += [1.0] * len(entries.codes) if entries.values is None else entries.values.tolist()

    if isinstance(part, ScaleEncoder):
        return _scaled_adder(part, first)
    return (
        _list_adder(part, first, add_any) if isinstance(part, Vocabulary | HashEncoder) else add_any
    )


def _scaled_adder(part: ScaleEncoder, first: int) -> Adder:
    read, low, high, centre, scale = _reader(part), part.low, part.high, part.centre, part.scale

    def add(cell: Any, features: list[int], values: list[float]) -> None:
        number = read(cell, part)
        if number == number:
            features.append(first + 1)
            values.append(
                ((low if number < low else high if number > high else number) - centre) / scale
            )
        else:
            features.append(first)
            values.append(1.0)

    return add


def _list_adder(part: CategoricalEncoder, first: int, add_any: Adder) -> Adder:
    find = IdFeatures(part, first).__getitem__

    @lru_cache(4096)
    def in_text(text: str) -> list[int]:
        found: list[int] = []
        add_any(text, found, [])
        return found

    def add(cell: Any, features: list[int], values: list[float]) -> None:
        if isinstance(cell, list | tuple | set | frozenset | np.ndarray):
            found = sorted(set(map(find, cell)) - {first}) or [first]
        elif isinstance(cell, str):
            found = in_text(cell) if len(cell) < 1000 else in_text.__wrapped__(cell)
        else:
            found = [find(cell)]
        features += found
        values += [1.0] * len(found)

    return add
