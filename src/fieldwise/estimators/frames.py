"""Give results back in the library that the rows came in."""

from importlib.util import find_spec
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa


def frame_like(
    given: Any, columns: dict[str, Any], keep_index: bool = False, index: str | None = None
) -> Any:
    """pandas for anything but a data frame, and Arrow if pandas is not installed.

    In pandas, `keep_index` takes the index of `given`, and `index` names the column to be that.
    """
    frame = nw.from_native(given, pass_through=True, eager_only=True)
    is_frame = isinstance(frame, nw.DataFrame)
    if is_frame and frame.implementation.is_polars():
        return nw.from_arrow(pa.table(columns), backend="polars").to_native()
    if isinstance(given, pa.Table | pa.RecordBatch) or not find_spec("pandas"):
        return pa.table(columns)
    import pandas as pd

    columns = {
        name: cells.to_pandas().array if isinstance(cells, pa.Array | pa.ChunkedArray) else cells
        for name, cells in columns.items()
    }
    labels = nw.maybe_get_index(frame) if is_frame and keep_index else None
    if index:
        labels = pd.Index(columns.pop(index), name=index)
    if len(columns) < 100:  # from there on, a block for each column is slow, and pandas warns
        return pd.DataFrame(columns, index=labels, copy=False)
    if all(isinstance(cells, np.ndarray) and cells.dtype == float for cells in columns.values()):
        return pd.DataFrame(np.array(list(columns.values())).T, labels, list(columns), copy=False)
    return pd.DataFrame(columns, index=labels)
