"""Join chunks of rows as they come, so that they are never all in memory twice."""

from collections.abc import Iterable

import numpy as np

from fieldwise.kernels.rows import NO_FIELDS, Rows


def gathered(chunks: Iterable[Rows], n_rows: int) -> Rows:
    """The `n_rows` of `chunks`, of which only some may have values, and only some fields."""
    starts = np.zeros(n_rows + 1, np.int64)
    arrays: dict[str, np.ndarray] = {}
    row = n_fields = 0
    for chunk in chunks:
        if chunk.n_rows == n_rows:
            return chunk
        first, stop = starts[row], starts[row] + len(chunk.features)
        starts[row + 1 : row + 1 + chunk.n_rows] = first + chunk.starts[1:]
        row += chunk.n_rows
        if len(chunk.fields) < len(chunk.features):  # one entry per field, in order
            n_fields = int(chunk.starts[1])
        for name in ("features", "values", "fields"):
            own, array = getattr(chunk, name), arrays.get(name)
            is_given = own is not None and len(own) > 0
            if array is None and is_given:
                array = _implied(name, first, n_fields).astype(own.dtype)
            if array is not None:
                if len(array) < stop:  # room that stays unused costs no memory
                    room = np.empty(int(1.2 * stop * n_rows / row), array.dtype)
                    room[:first], array = array[:first], room
                array[first:stop] = own if is_given else _implied(name, stop - first, n_fields)
                arrays[name] = array
    used = {name: array[: starts[-1]] for name, array in arrays.items()}
    features = used.get("features", chunk.features)
    return Rows(starts, features, used.get("values"), used.get("fields", NO_FIELDS))


def _implied(name: str, n_entries: int, n_fields: int) -> np.ndarray:
    """What a chunk's leaving the array out stands for."""
    return np.resize(np.arange(n_fields) if name == "fields" else 1, n_entries)
