"""Give results back in the library that the rows came in."""

from importlib.util import find_spec
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
from narwhals.dependencies import is_pandas_like_dataframe, is_polars_dataframe


def to_frame_like(
    like: Any, columns: dict[str, Any], keep_index: bool = False, index: str | None = None
) -> Any:
    """The `columns` as a data frame of the same library as `like`.

    If `like` is no data frame, that is pandas, or Arrow where pandas is not installed. In pandas,
    `keep_index` takes the index of `like`, and `index` names the column to be that.
    """
    if is_polars_dataframe(like):
        return nw.from_arrow(pa.table(columns), backend="polars").to_native()
    if isinstance(like, pa.Table | pa.RecordBatch) or not find_spec("pandas"):
        return pa.table(columns)
    import pandas as pd

    columns = {name: _to_pandas_column(cells) for name, cells in columns.items()}
    labels = like.index if keep_index and is_pandas_like_dataframe(like) else None
    if index:
        labels = pd.Index(columns.pop(index), name=index)
    if len(columns) < 100:  # from there on, a block for each column is slow, and pandas warns
        return pd.DataFrame(columns, index=labels, copy=False)
    if all(isinstance(cells, np.ndarray) and cells.dtype == float for cells in columns.values()):
        return pd.DataFrame(np.array(list(columns.values())).T, labels, list(columns), copy=False)
    return pd.DataFrame(columns, index=labels)


def _to_pandas_column(cells: Any) -> Any:
    if not isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    if pa.types.is_integer(cells.type):  # as `to_pandas` would give them, without making a series
        return np.require(cells.to_numpy(zero_copy_only=False), requirements="W")
    return cells.to_pandas().array
