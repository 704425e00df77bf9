"""Take any table as Arrow columns."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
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
            f"the table lacks the column{'s' * (len(missing) > 1)} {listed(missing)} that the "
            f"model was trained on; it has {listed(list(counts))}"
        )
    if repeated := [name for name in wanted if counts[name] > 1]:
        raise ValueError(f"the table has more than one column named {listed(repeated)}")
    by_name = dict(columns)
    arrays = {name: as_column(by_name[name], name) for name in wanted}
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = {name: len(array) for name, array in arrays.items()}
        raise ValueError(f"the table's columns differ in length: {lengths}")
    return pa.table(arrays)


def listed(names: Sequence[Any], most: int = 12) -> str:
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
            f"{listed(names)}"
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


def contiguous(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array, with categories replaced by their values."""
    if pa.types.is_dictionary(column.type):
        chunks = pa.chunked_array(column).chunks or [pa.array([], column.type)]
        column = pa.chunked_array([contiguous(one.dictionary).take(one.indices) for one in chunks])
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
