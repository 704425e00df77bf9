"""Convert any table to Arrow columns, and read a column as numbers or dates.

A table is a data frame, an Arrow table, a dict of columns, a list of dicts, or a NumPy array with
named columns or with text. Numbers are float64, with NaN for a missing cell.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from narwhals.dependencies import is_into_series, is_pandas_like_dataframe, is_pandas_like_series

SECONDS_PER_DAY = 86_400
CALENDAR = {"month": range(1, 13), "weekday": range(1, 8), "hour": range(24)}
"""The values of each calendar unit. Weekday 1 is Monday."""
TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
MAX_MICROS = 9e18
"""Unix times are clipped to this many microseconds from 1970, which fit an int64."""

_ARROW_ERRORS = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError)
_DTYPES_NOT_IN_ARROW = (nw.Object, nw.Int128, nw.UInt128)


class CellError(ValueError):
    """A cell that cannot be read. A caller that works on a slice adds its start to `row`."""

    def __init__(self, column: str, row: int, problem: str) -> None:
        super().__init__(column, row, problem)
        self.column, self.row, self.problem = column, row, problem

    def __str__(self) -> str:
        return f"column {self.column!r}, row {self.row + 1:,} (counting from 1): {self.problem}"


@contextmanager
def renumber_cell_errors(mask: np.ndarray | None, data: Any) -> Iterator[None]:
    """Report a bad cell by its row in `data`, during work on only the rows that `mask` selects."""
    try:
        yield
    except CellError as error:
        # A cell of a side table keeps its row in that table.
        if mask is None or error.column not in getattr(data, "column_names", ()):
            raise
        raise CellError(error.column, int(np.flatnonzero(mask)[error.row]), error.problem) from None


def format_names(names: Sequence[Any], limit: int = 12) -> str:
    """List the first few names, for an error message."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + more or "none"


# Tables


def is_table(data: Any) -> bool:
    """Whether `data` has columns to encode, and is not a matrix of real features."""
    if isinstance(data, Sequence):
        first = data[0] if len(data) else None
        return isinstance(first, Mapping) or (isinstance(first, list | tuple) and _has_text(data))
    if isinstance(data, np.ndarray):
        has_text = data.dtype.kind in "UST" or (data.dtype == object and _has_text(data))
        return data.dtype.names is not None or (data.ndim == 2 and has_text)
    return has_column_names(data) and not _is_wrapped_matrix(data)


def has_column_names(data: Any) -> bool:
    if isinstance(data, Sequence):
        return len(data) > 0 and isinstance(data[0], Mapping)
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None
    if hasattr(type(data), "tocsr"):  # a SciPy matrix, which may even be a dict
        return False
    return isinstance(data, Mapping | pa.RecordBatch) or _as_frame(data) is not None


def _is_wrapped_matrix(data: Any) -> bool:
    """Whether `data` is `pandas.DataFrame(matrix)`, which scikit-learn treats as the matrix."""
    return (
        is_pandas_like_dataframe(data)
        and list(data.columns) == list(range(data.shape[1]))
        and all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in data.dtypes)
        and data.shape[1] > 0
    )


def _has_text(rows: Any) -> bool:
    return any(isinstance(cell, str) for cell in np.asarray(rows, dtype=object).flat)


def _as_frame(data: Any) -> Any:
    """Return `data` as a pandas, Arrow or narwhals frame, or None if it is no data frame."""
    if is_pandas_like_dataframe(data) or isinstance(data, pa.Table):
        return data
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("this table is lazy: collect it first")
    return frame if isinstance(frame, nw.DataFrame) else None


def as_table(data: Any, names: list[str] | None = None) -> pa.Table:
    """Convert the columns `names` of `data`, or all. Unnamed columns are matched by position."""
    columns = _list_columns(data) if has_column_names(data) else _name_columns(data, names)
    counts = Counter(name for name, _ in columns)
    wanted = list(counts) if names is None else names
    if missing := [name for name in wanted if name not in counts]:
        raise ValueError(
            f"the table lacks the column{'s' * (len(missing) > 1)} {format_names(missing)} that "
            f"the model was trained on; it has {format_names(list(counts))}"
        )
    if repeated := [name for name in wanted if counts[name] > 1]:
        raise ValueError(f"the table has more than one column named {format_names(repeated)}")
    by_name = dict(columns)
    arrays = {name: as_column(by_name[name], name) for name in wanted}
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = {name: len(array) for name, array in arrays.items()}
        raise ValueError(f"the table's columns differ in length: {lengths}")
    return pa.table(arrays)


def _list_columns(data: Any) -> list[tuple[str, Any]]:
    """Return the name and cells of each column of a table that has column names."""
    if isinstance(data, Mapping) or is_pandas_like_dataframe(data):
        return [(str(name), column) for name, column in data.items()]
    if isinstance(data, Sequence):
        keys = dict.fromkeys(key for row in data for key in row)
        return [(str(key), [row.get(key) for row in data]) for key in keys]
    if isinstance(data, np.ndarray):
        return [(name, data[name]) for name in data.dtype.names or ()]
    if isinstance(data, pa.Table | pa.RecordBatch):
        return list(zip(data.column_names, data.columns, strict=True))
    return [(column.name, column.to_native()) for column in _as_frame(data).iter_columns()]


def _name_columns(data: Any, names: list[str] | None) -> list[tuple[str, Any]]:
    """Pair the columns of a 2-D array with `names`, or with x0, x1, ..."""
    cells = data if isinstance(data, np.ndarray) else np.asarray(data, dtype=object)
    if cells.ndim != 2:
        raise ValueError(
            f"expected a table or a 2-D array with a column per field, got {type(data).__name__}"
        )
    if names is not None and len(names) != cells.shape[1]:
        raise ValueError(
            f"the array has {cells.shape[1]} columns, but the model was trained on {len(names)}: "
            f"{format_names(names)}"
        )
    names = names or [f"x{position}" for position in range(cells.shape[1])]
    return list(zip(names, cells.T, strict=True))


# Columns


def is_text(dtype: pa.DataType) -> bool:
    return dtype in (pa.string(), pa.large_string(), pa.string_view())


def is_list(dtype: pa.DataType) -> bool:
    return hasattr(dtype, "value_field")


def is_date(dtype: pa.DataType) -> bool:
    return pa.types.is_timestamp(dtype) or pa.types.is_date(dtype)


def is_number(dtype: pa.DataType) -> bool:
    tests = ("is_integer", "is_floating", "is_decimal", "is_duration", "is_time")
    return any(getattr(pa.types, test)(dtype) for test in tests)


def as_column(cells: Any, name: str) -> pa.Array | pa.ChunkedArray:
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    if isinstance(cells, str) or not hasattr(cells, "__len__"):
        raise ValueError(f"column {name!r} is one value, not a column; pass one row as [row]")
    if isinstance(cells, Mapping | Set):
        raise TypeError(f"column {name!r} is a {type(cells).__name__}; pass its cells as a list")
    # Arrow converts a list or a pandas series in less time than narwhals takes to recognise it.
    if not (isinstance(cells, list) or is_pandas_like_series(cells)) and is_into_series(cells):
        series = nw.from_native(cells, series_only=True)
        if series.dtype not in _DTYPES_NOT_IN_ARROW:
            return series.to_arrow()
        cells = series.to_list()
    try:
        return pa.array(cells, from_pandas=True)
    except _ARROW_ERRORS:
        types = {type(cell).__name__ for cell in cells if cell is not None and cell is not np.nan}
        if types == {"Interval"}:  # from `pandas.cut`; Arrow takes them only as a pandas array
            import pandas as pd

            return pa.array(pd.array(list(cells)))
        return _mixed_as_text(list(cells), name)


def _mixed_as_text(cells: list[Any], name: str) -> pa.Array:
    """Convert cells of mixed types to text: they can only be ids, and an id equals its text."""
    containers = (list, tuple, set, frozenset, np.ndarray)

    def as_text(cell: Any) -> str | None:
        if isinstance(cell, (Mapping, complex, *containers)):
            raise TypeError(f"column {name!r} holds {cell!r}, which is no id, number or date")
        is_missing = cell is None or str(cell) in ("nan", "<NA>", "NaT")
        return None if is_missing and not isinstance(cell, str) else str(cell)

    if not any(isinstance(cell, containers) for cell in cells):
        return pa.array(map(as_text, cells), pa.large_string())
    lists = [cell if isinstance(cell, containers) else [cell] for cell in cells]
    return pa.array([list(map(as_text, ids)) for ids in lists], pa.large_list(pa.large_string()))


def as_contiguous(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Combine the chunks of a column into one array, and decode a dictionary type."""
    if pa.types.is_dictionary(column.type):
        chunks = pa.chunked_array(column).chunks or [pa.array([], column.type)]
        decoded = [as_contiguous(chunk.dictionary).take(chunk.indices) for chunk in chunks]
        column = pa.chunked_array(decoded)
    elif is_text(column.type):
        column = column.cast(pa.large_string())  # the combined chunks may exceed 2 GB
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def split_lists(text: pa.Array) -> pa.Array:
    """Read cells such as `a|b`, `a, b`, `a;b` and `['a', 'b']` as lists."""
    trimmed = pc.utf8_trim(text, " \t[]'\"")
    return pc.split_pattern_regex(trimmed, r"""[\s'"]*[|,;][\s'"]*""")


# Numbers and dates


def as_numbers(column: pa.Array, name: str) -> np.ndarray:
    """Read a column as numbers. Dates, durations and times of day count seconds."""
    dtype = column.type
    if column.null_count == len(column):
        return np.full(len(column), np.nan)
    if is_text(dtype):
        return _as_floats(_parse_text(column, [pa.float64()], name, "a number"))
    if is_date(dtype):
        return as_seconds(column, name)
    if pa.types.is_duration(dtype) or pa.types.is_time(dtype):
        return _ticks_as_seconds(column)
    if not (is_number(dtype) or pa.types.is_boolean(dtype)):
        raise TypeError(f"column {name!r} should hold numbers, but its type is {dtype}")
    return _as_floats(column)


def as_seconds(column: pa.Array, name: str) -> np.ndarray:
    """Read dates as seconds since 1970: in UTC if they have a zone, else as they are written."""
    if pc.all(column.is_null(nan_is_null=True), min_count=0).as_py():
        return np.full(len(column), np.nan)
    if is_text(column.type):
        dtypes = [pa.timestamp("us"), pa.timestamp("us", "UTC")]
        expected = "a date such as 2024-03-31 or 2024-03-31 18:30:00"
        column = _parse_text(column, dtypes, name, expected)
    if not is_date(column.type):
        raise TypeError(f"column {name!r} should hold dates, but its type is {column.type}")
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    return _ticks_as_seconds(column)


def unix_times_as_dates(column: pa.Array, name: str, unit: str) -> pa.Array:
    """Convert numbers that count a `unit` of time since 1970 to dates. Dates stay as they are."""
    if is_date(column.type):
        return column
    with np.errstate(over="ignore"):
        micros = as_numbers(column, name) * (1e6 / TICKS_PER_SECOND[unit])
    rounded = np.rint(np.clip(np.nan_to_num(micros), -MAX_MICROS, MAX_MICROS)).astype(np.int64)
    return pa.array(rounded, pa.timestamp("us"), mask=np.isnan(micros))


def _as_months(column: pa.Array, name: str) -> np.ndarray:
    seconds = as_seconds(column, name)
    days = np.floor(np.nan_to_num(seconds) / SECONDS_PER_DAY).astype(np.int64)
    months = days.astype("datetime64[D]").astype("datetime64[M]").astype(int)
    return np.where(np.isnan(seconds), np.nan, months % 12 + 1)


def _as_weekdays(column: pa.Array, name: str) -> np.ndarray:
    days = np.floor(as_seconds(column, name) / SECONDS_PER_DAY)
    return (days + 3) % 7 + 1  # 1970 began on a Thursday


def _as_hours(column: pa.Array, name: str) -> np.ndarray:
    return np.floor(as_seconds(column, name) / 3600) % 24


NUMBER_READERS: dict[str, Callable[[pa.Array, str], np.ndarray]] = {
    "number": as_numbers,
    "time": as_seconds,
    "month": _as_months,
    "weekday": _as_weekdays,
    "hour": _as_hours,
}


def _as_floats(column: pa.Array) -> np.ndarray:
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _ticks_as_seconds(column: pa.Array) -> np.ndarray:
    ticks = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())
    return _as_floats(ticks) / TICKS_PER_SECOND[column.type.unit]


def _parse_text(text: pa.Array, dtypes: list[pa.DataType], name: str, expected: str) -> pa.Array:
    """Cast `text` to the first of `dtypes` that fits all of it, or name the first bad cell."""
    text = pc.utf8_trim_whitespace(text)
    text = pc.if_else(pc.equal(text, ""), None, text)

    def cast(cells: pa.Array) -> pa.Array | None:
        for dtype in dtypes:
            try:
                return cells.cast(dtype)
            except pa.ArrowInvalid:
                continue
        return None

    if (parsed := cast(text)) is not None:
        return parsed
    good, bad = 0, len(text)  # bisect for the longest prefix that parses
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if cast(text[:middle]) is None else (middle, bad)
    raise CellError(name, good, f"{text[good].as_py()!r} is not {expected}")
