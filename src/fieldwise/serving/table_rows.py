"""Encode one row of a table, given as a dict, with the same result as the batch encoder.

Cells of common Python types take a fast path in plain Python. Any other cell goes through its
column encoder, as a column of one.
"""

import math
import re
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, date, datetime
from functools import lru_cache, partial
from operator import getitem
from typing import Any

import numpy as np
import pyarrow as pa

from fieldwise.encoding.column_encoders import (
    FIRST_ID,
    BinEncoder,
    ColumnEncoder,
    HashEncoder,
    NumericEncoder,
    ScaleEncoder,
    SplineEncoder,
    Vocabulary,
)
from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.ids import BOOLEAN_IDS, NUMERIC_ID, text_key
from fieldwise.encoding.tables import (
    MAX_MICROS,
    SECONDS_PER_DAY,
    TICKS_PER_SECOND,
    as_column,
    as_contiguous,
)
from fieldwise.kernels.compiling import compile_entry_point, kernel
from fieldwise.kernels.key_index import KeyIndex, find_key, mix64
from fieldwise.kernels.rows import NO_FIELDS

type EncodedRow = tuple[np.ndarray, np.ndarray | None, np.ndarray]
"""A row's int32 features, float32 values and int16 fields, as in `Rows`."""
type _Appender = Callable[[Any, list[int], list[float]], None]
"""Appends a cell's features and their values to two lists."""

_MAX_PRELOADED_IDS, _MAX_CACHED_IDS = 10_000, 200_000
_DAYS_IN_400_YEARS = 146_097
_EPOCH = datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=UTC)
_ISO_DATE = re.compile(
    r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:[0-5]\d)?)?", re.ASCII
)
_DECIMAL = re.compile(r"-?\d+(\.\d+)?", re.ASCII)
_NUMERIC_ID = re.compile(NUMERIC_ID, re.ASCII)
_INT64 = range(-(2**63), 2**63)
_FLOAT32 = struct.Struct("f")
"""Rounds a float as NumPy's float32 does, in less time."""
_PLAIN_NUMBERS = {float, bool, np.float64, np.float32, np.int64, np.int32}


class TableRowEncoder:
    """Encodes a dict of cells: one-hot columns by a look-up, and the others by an appender."""

    def __init__(self, encoder: Encoder, with_fields: bool) -> None:
        inputs = encoder.inputs
        self._encoder = encoder
        self._columns = [column_encoder.column for column_encoder in inputs.column_encoders]
        offsets = inputs.offsets[:-1].tolist()
        cell_encoders = list(map(_build_cell_encoder, inputs.column_encoders, offsets, strict=True))
        self._lookups: list[Any] = [lookup for lookup, _ in cell_encoders]
        self._appenders = [appender for _, appender in cell_encoders]
        self._sides, offset = [], inputs.n_features
        for side in encoder.sides:
            # With this offset, an id maps to its side row, and an unknown one to at most 0.
            self._sides.append((side, _IdLookup(side.ids, 1 - FIRST_ID), offset))
            offset += side.encoder.n_features
        self.has_values = any(self._appenders) or bool(self._sides)
        self._fields = encoder.fields if with_fields else None

    def encode(self, row: Any) -> EncodedRow:
        try:
            cells = map(row.__getitem__, self._columns)
            if self.has_values:
                features, values = self._encode_with_values(row, cells)
            else:
                looked_up = map(getitem, self._lookups, cells)  # noqa: B912  (`strict` costs time)
                features, values = np.fromiter(looked_up, np.int32), None
        except AttributeError, IndexError, KeyError, TypeError:
            features, values = self._encode_as_table(row)
        return features, values, NO_FIELDS if self._fields is None else self._fields.take(features)

    def _encode_with_values(
        self, row: Any, cells: Iterable[Any]
    ) -> tuple[np.ndarray, np.ndarray | None]:
        main_features: list[int] = []
        main_values: list[float] = []
        for lookup, append, cell in zip(self._lookups, self._appenders, cells, strict=True):
            if append:
                append(cell, main_features, main_values)
            else:
                main_features.append(lookup[cell])
                main_values.append(1.0)
        features, values = [np.array(main_features, np.int32)], [np.array(main_values, np.float32)]
        if not self._sides:
            return features[0], values[0]
        for side, lookup, offset in self._sides:
            rows, side_row = side.rows, max(lookup[row[side.key]], 0)
            start, stop = rows.starts[side_row : side_row + 2].tolist()
            features.append(rows.features[start:stop] + offset)
            values.append(
                np.ones(stop - start, "f4") if rows.values is None else rows.values[start:stop]
            )
        return np.concatenate(features, dtype=np.int32), np.concatenate(values, dtype=np.float32)

    def _encode_as_table(self, row: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Fall back on the batch encoder, which reads unusual rows and explains bad ones."""
        if not (isinstance(row, Mapping) or hasattr(row, "keys")):
            raise TypeError(
                f"a row is a dict from column names to cells, not a {type(row).__name__}"
            ) from None
        try:
            rows = self._encoder.encode_span(self._encoder.prepare([dict(row)]), (0, 1), False)
        except (TypeError, ValueError) as error:
            raise error from None  # the fast path's own error would only confuse
        values = np.ones(len(rows.features), np.float32) if rows.values is None else rows.values
        return rows.features, values if self.has_values else None


def _build_cell_encoder(
    encoder: ColumnEncoder, offset: int
) -> tuple[_IdLookup | _BinLookup, None] | tuple[None, _Appender]:
    """Build a look-up from a cell to its one feature, or else an appender.

    `offset` is the column encoder's first feature.
    """
    match encoder:
        case Vocabulary(is_list=True) | HashEncoder(is_list=True):
            return None, _build_list_appender(encoder, offset)
        case Vocabulary() | HashEncoder():
            return _IdLookup(encoder, offset), None
        case BinEncoder():
            return _BinLookup(encoder, offset), None
        case SplineEncoder():
            return None, _build_spline_appender(encoder, offset)
        case ScaleEncoder():
            return None, _build_scale_appender(encoder, offset)
    return None, partial(_append_any, encoder, offset)


def _append_any(
    encoder: ColumnEncoder, offset: int, cell: Any, features: list[int], values: list[float]
) -> None:
    """The appender of any column encoder that has no fast path."""
    encoded = encoder.encode(_as_column_of_one(cell, encoder))
    features += (encoded.codes + offset).tolist()
    values += [1.0] * len(encoded.codes) if encoded.values is None else encoded.values.tolist()


def _as_column_of_one(cell: Any, encoder: ColumnEncoder) -> pa.Array:
    return as_contiguous(as_column([cell], encoder.column))


# Ids


class _IdLookup(dict[Any, int]):
    """Maps an id to its feature. Ids of the vocabulary are cached, so they cost a dict look-up."""

    def __init__(self, encoder: Vocabulary | HashEncoder, offset: int) -> None:
        self.encoder, self.offset = encoder, offset
        if isinstance(encoder, Vocabulary):
            self.slots, self.n_buckets = encoder.index.slots, 0
            frequent = encoder.ids[:_MAX_PRELOADED_IDS].to_pylist()
            self.update(zip(frequent, range(offset + FIRST_ID, 2**31), strict=False))
        else:
            self.slots, self.n_buckets = KeyIndex().slots, encoder.n_buckets
        self[None] = self[""] = offset
        self.find_code = compile_entry_point(_find_code, self.slots, 0, b"", 0)

    def __missing__(self, cell: Any) -> int:
        if isinstance(cell, float | np.floating):
            if cell != cell:
                return self.offset
            cell = int(cell) if cell.is_integer() and int(cell) in _INT64 else cell
        elif isinstance(cell, int | np.bool_) or type(cell) in (np.int64, np.int32):
            cell = int(cell)
        if isinstance(cell, str):
            code = self.find_code(self.slots, self.n_buckets, cell.encode(), 0)
        elif type(cell) is int and cell in _INT64:
            code = self.find_code(self.slots, self.n_buckets, b"", cell)
        elif isinstance(cell, tuple | frozenset):
            raise TypeError("a list in the place of an id")
        else:
            encoded = self.encoder.encode(_as_column_of_one(cell, self.encoder))
            return self.offset + int(encoded.codes[0])
        if code >= FIRST_ID and not self.n_buckets and len(self) < _MAX_CACHED_IDS:
            self[cell] = self.offset + code
        return self.offset + code


@kernel
def _find_code(slots: np.ndarray, n_buckets: int, text: bytes, number: int) -> Any:
    """The code of the id `text`, or of `number` if the text is empty; hashed if with buckets."""
    key = text_key(text, 0, len(text)) if len(text) else number
    if n_buckets:
        return 1 + np.int64(mix64(key) % np.uint64(n_buckets))
    return FIRST_ID + find_key(slots, key)


def _build_list_appender(encoder: Vocabulary | HashEncoder, offset: int) -> _Appender:
    look_up = _IdLookup(encoder, offset).__getitem__

    @lru_cache(4096)
    def parse(text: str) -> list[int]:
        return (encoder.encode(_as_column_of_one(text, encoder)).codes + offset).tolist()

    def append(cell: Any, features: list[int], values: list[float]) -> None:
        if isinstance(cell, list | tuple | set | frozenset | np.ndarray):
            # The missing feature counts only in a list that has no other.
            cell_features = sorted(set(map(look_up, cell)) - {offset}) or [offset]
        elif isinstance(cell, str):
            cell_features = parse(cell) if len(cell) < 1000 else parse.__wrapped__(cell)
        else:
            cell_features = [look_up(cell)]
        features += cell_features
        values += [1.0] * len(cell_features)

    return append


# Numbers and dates. `number == number` is the fastest test that a number is not NaN.


class _BinLookup:
    """Maps a number or date to the feature of its bin."""

    def __init__(self, encoder: BinEncoder, offset: int) -> None:
        self.read, self.edges, self.offset = _build_reader(encoder), encoder.edges.tolist(), offset

    def __getitem__(self, cell: Any) -> int:
        number = self.read(cell)
        return self.offset + (1 + bisect_right(self.edges, number) if number == number else 0)


def _build_spline_appender(encoder: SplineEncoder, offset: int) -> _Appender:
    read, knots = _build_reader(encoder), encoder.knots.tolist()
    halves, widths = (encoder.knots / 2).tolist(), np.diff(encoder.knots / 2).tolist()
    pack, unpack = _FLOAT32.pack, _FLOAT32.unpack

    def append(cell: Any, features: list[int], values: list[float]) -> None:
        number = read(cell)
        lower, share = bisect_right(knots, number), 0.0
        if number != number:
            lower = 0
        elif lower == 0:
            lower = 1
        elif lower < len(knots) and (width := widths[lower - 1]):
            [share] = unpack(pack((number / 2 - halves[lower - 1]) / width))
        if share < 1:
            features.append(offset + lower)
            values.append(1 - share)
        if share > 0:
            features.append(offset + lower + 1)
            values.append(share)

    return append


def _build_scale_appender(encoder: ScaleEncoder, offset: int) -> _Appender:
    read = _build_reader(encoder)
    low, high, centre, scale = encoder.low, encoder.high, encoder.centre, encoder.scale

    def append(cell: Any, features: list[int], values: list[float]) -> None:
        number = read(cell)
        if number == number:
            clipped = low if number < low else high if number > high else number
            features.append(offset + 1)
            values.append((clipped - centre) / scale)
        else:
            features.append(offset)
            values.append(1.0)

    return append


def _build_reader(encoder: NumericEncoder) -> Callable[[Any], float]:
    """Build the function that reads a cell as `encoder` does: as a number, or NaN."""
    read_plain: Callable[[Any], float | None] = _read_date if encoder.takes_dates else _read_number
    if encoder.source == "id":
        read_plain = _read_numeric_id
    elif encoder.source:
        read_plain = partial(_read_unix_time, 1e6 / TICKS_PER_SECOND[encoder.source])
    to_unit = _CALENDAR_UNITS.get(encoder.measure)

    def read(cell: Any) -> float:
        if cell is None:
            return math.nan
        if (number := read_plain(cell)) is None:
            return encoder.read_numbers(_as_column_of_one(cell, encoder)).item()
        return to_unit(number) if to_unit and number == number else number

    return read


# These readers return None for a cell that they leave to the batch encoder.


def _read_number(cell: Any) -> float | None:
    if type(cell) in _PLAIN_NUMBERS or (type(cell) is int and cell in _INT64):
        return float(cell)
    return float(cell) if type(cell) is str and _DECIMAL.fullmatch(cell) else None


def _read_numeric_id(cell: Any) -> float | None:
    if type(cell) is not str:
        number = _read_number(cell)
        # A fraction becomes an id as text, and is then read back.
        is_exact = number is None or number != number or (number % 1 == 0 and abs(number) < 2**63)
        return number if is_exact else None
    if _NUMERIC_ID.fullmatch(cell):
        return float(cell)
    return None if cell.lower() in BOOLEAN_IDS else math.nan


def _read_unix_time(micros_per_tick: float, cell: Any) -> float | None:
    """In seconds."""
    ticks = _read_number(cell)
    if ticks is None or ticks != ticks:
        return ticks
    return round(min(max(ticks * micros_per_tick, -MAX_MICROS), MAX_MICROS)) / 1e6


def _read_date(moment: Any) -> float | None:
    """In seconds."""
    if type(moment) is str and _ISO_DATE.fullmatch(moment):
        try:
            moment = datetime.fromisoformat(moment)
        except ValueError:  # such as a 13th month, for which the batch has the better message
            return None
    if isinstance(moment, datetime):
        if moment != moment:  # pandas' NaT
            return math.nan
        delta = moment - (_EPOCH if moment.utcoffset() is None else _UTC_EPOCH)
        seconds = delta.days * SECONDS_PER_DAY + delta.seconds
        return (seconds * 1_000_000 + delta.microseconds) / 1e6
    if isinstance(moment, date):
        return float((moment.toordinal() - _EPOCH.toordinal()) * SECONDS_PER_DAY)
    return None


def _to_month(seconds: float) -> int:
    days = math.floor(seconds / SECONDS_PER_DAY) % _DAYS_IN_400_YEARS  # the calendar repeats
    return date.fromordinal(_EPOCH.toordinal() + days).month


_CALENDAR_UNITS: dict[str, Callable[[float], int]] = {
    "month": _to_month,
    "weekday": lambda seconds: (math.floor(seconds / SECONDS_PER_DAY) + 3) % 7 + 1,
    "hour": lambda seconds: math.floor(seconds / 3600) % 24,
}
