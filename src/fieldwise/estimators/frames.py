"""Give results back in the library that the rows came in."""

from importlib.util import find_spec
from typing import Any

import narwhals.stable.v2 as nw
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
    # pandas warns of a frame in a hundred blocks.
    table = pd.DataFrame(columns, index=labels, copy=len(columns) > 99)
    return table.set_index(index) if index else table
