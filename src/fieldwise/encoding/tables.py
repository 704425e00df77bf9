"""Take any table as Arrow columns.

Read a column as float64 numbers, with NaN for what is missing."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from narwhals.dependencies import is_into_series, is_pandas_like_dataframe, is_pandas_like_series

_UNCONVERTIBLE = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError)
_NOT_IN_ARROW = (nw.Object, nw.Int128, nw.UInt128)


def is_table(data: Any) -> bool:
    """Whether `data` has columns to encode, as against being a matrix of real features."""
    if isinstance(data, Sequence):
        first = data[0] if len(data) else None
        return isinstance(first, Mapping) or (isinstance(first, list | tuple) and _has_text(data))
    if isinstance(data, np.ndarray):
        is_text = data.dtype.kind in "UST" or (data.dtype == object and _has_text(data))
        return data.dtype.names is not None or (data.ndim == 2 and is_text)
    return has_column_names(data) and not _is_wrapped_matrix(data)


def _is_wrapped_matrix(data: Any) -> bool:
    """scikit-learn's contract: `pandas.DataFrame(matrix)` trains as the matrix does."""
    return (
        is_pandas_like_dataframe(data)
        and list(data.columns) == list(range(data.shape[1]))
        and all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in data.dtypes)
        and data.shape[1] > 0
    )


def has_column_names(data: Any) -> bool:
    if isinstance(data, Sequence):
        return len(data) > 0 and isinstance(data[0], Mapping)
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None
    if hasattr(type(data), "tocsr"):  # a SciPy matrix, which may even be a dict
        return False
    return isinstance(data, Mapping | pa.RecordBatch) or _as_frame(data) is not None


def _has_text(rows: Any) -> bool:
    return any(isinstance(cell, str) for cell in np.asarray(rows, dtype=object).flat)


def _as_frame(data: Any) -> Any:
    if is_pandas_like_dataframe(data) or isinstance(data, pa.Table):
        return data
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("this table is lazy: collect it first")
    return frame if isinstance(frame, nw.DataFrame) else None


def as_table(data: Any, names: list[str] | None = None) -> pa.Table:
    """The columns `names` of `data`, or all of them. Columns without names go by position."""
    columns = _named_columns(data, names)
    counts = Counter(name for name, _ in columns)
    wanted = list(counts) if names is None else names
    if missing := [name for name in wanted if name not in counts]:
        raise ValueError(
            f"the table lacks the column{'s' * (len(missing) > 1)} {format_names(missing)} that the "
            f"model was trained on; it has {format_names(list(counts))}"
        )
    if repeated := [name for name in wanted if counts[name] > 1]:
        raise ValueError(f"the table has more than one column named {format_names(repeated)}")
    by_name = dict(columns)
    arrays = {name: as_column(by_name[name], name) for name in wanted}
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = {name: len(array) for name, array in arrays.items()}
        raise ValueError(f"the table's columns differ in length: {lengths}")
    return pa.table(arrays)


def format_names(names: Sequence[Any], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more or "none"


def _named_columns(data: Any, names: list[str] | None) -> list[tuple[str, Any]]:
    if not has_column_names(data):
        return _positional_columns(data, names)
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


def _positional_columns(data: Any, names: list[str] | None) -> list[tuple[str, Any]]:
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


def as_column(cells: Any, name: str) -> pa.Array | pa.ChunkedArray:
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    if isinstance(cells, str) or not hasattr(cells, "__len__"):
        raise ValueError(f"column {name!r} is one value, not a column; pass one row as [row]")
    if isinstance(cells, Mapping | Set):
        raise TypeError(f"column {name!r} is a {type(cells).__name__}; pass its cells as a list")
    # Arrow takes a list or a pandas series sooner than narwhals would tell what it is.
    if not (isinstance(cells, list) or is_pandas_like_series(cells)) and is_into_series(cells):
        series = nw.from_native(cells, series_only=True)
        if series.dtype not in _NOT_IN_ARROW:
            return series.to_arrow()
        cells = series.to_list()
    try:
        return pa.array(cells, from_pandas=True)
    except _UNCONVERTIBLE:
        kinds = {type(cell).__name__ for cell in cells if cell is not None and cell is not np.nan}
        if kinds == {"Interval"}:  # of `pandas.cut`: Arrow takes only arrays of them
            import pandas as pd

            return pa.array(pd.array(list(cells)))
        return _mixed_as_text(list(cells), name)


def _mixed_as_text(cells: list[Any], name: str) -> pa.Array:
    """Cells of several types can only be ids, and an id is the same as its text."""
    containers = (list, tuple, set, frozenset, np.ndarray)

    def text(cell: Any) -> str | None:
        if isinstance(cell, (Mapping, complex, *containers)):
            raise TypeError(f"column {name!r} holds {cell!r}, which is no id, number or date")
        is_missing = cell is None or str(cell) in ("nan", "<NA>", "NaT")
        return None if is_missing and not isinstance(cell, str) else str(cell)

    if not any(isinstance(cell, containers) for cell in cells):
        return pa.array(map(text, cells), pa.large_string())
    lists = [cell if isinstance(cell, containers) else [cell] for cell in cells]
    return pa.array([list(map(text, items)) for items in lists], pa.large_list(pa.large_string()))


def as_contiguous(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array, with categories replaced by their values."""
    if pa.types.is_dictionary(column.type):
        chunks = pa.chunked_array(column).chunks or [pa.array([], column.type)]
        column = pa.chunked_array(
            [as_contiguous(one.dictionary).take(one.indices) for one in chunks]
        )
    elif is_text(column.type):
        column = column.cast(pa.large_string())  # joined chunks may pass 2 GB
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def split_lists(text: pa.Array) -> pa.Array:
    """Read cells such as `a|b`, `a, b`, `a;b` and `['a', 'b']` as lists."""
    trimmed = pc.utf8_trim(text, " \t[]'\"")
    return pc.split_pattern_regex(trimmed, r"""[\s'"]*[|,;][\s'"]*""")


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_list(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_field")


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
def renumber_cell_errors(kept: np.ndarray | None, data: Any) -> Iterator[None]:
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


NUMBER_READERS: dict[str, Callable[[pa.Array, str], np.ndarray]] = {
    "number": as_numbers,
    "time": as_seconds,
    "month": _month,
    # 1 is Monday; 1970 began on a Thursday.
    "weekday": lambda column, name: (np.floor(as_seconds(column, name) / _DAY) + 3) % 7 + 1,
    "hour": lambda column, name: np.floor(as_seconds(column, name) / 3600) % 24,
}
CALENDAR = {"month": range(1, 13), "weekday": range(1, 8), "hour": range(24)}
