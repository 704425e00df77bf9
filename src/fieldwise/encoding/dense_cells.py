"""Read a dense matrix in one pass over its cells, where NumPy would take eight."""

from typing import Any

import numpy as np

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import unsigned


def not_finite(value: float, row: int, column: int) -> ValueError:
    return ValueError(
        f"X holds {'NaN' if np.isnan(value) else 'infinity'} at [{row}, {column}]. A matrix "
        "must be finite; a table with named columns may have missing cells"
    )


def scaled_entries(
    matrix: np.ndarray, span: tuple[int, int], centres: np.ndarray, multipliers: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """(starts, columns, values) of the cells off their centres; values are None if all are 1."""
    cells = as_readonly(matrix[slice(*span)])
    starts = np.zeros(len(cells) + 1, np.int64)
    # Room that stays unused costs no memory.
    columns, values = np.empty(cells.size, np.int32), np.empty(cells.size, np.float32)
    _scale(cells, as_readonly(centres), as_readonly(multipliers), starts, columns, values)
    columns, values = columns[: starts[-1]], values[: starts[-1]]
    low, high = values.min(initial=1), values.max(initial=1)
    if not (np.isfinite(low) and np.isfinite(high)):
        _require_finite(cells, span[0])  # a cell that only overflows gives a score that is refused
    return starts, columns, None if low == high else values


def add_moments(matrix: np.ndarray, span: tuple[int, int], moments: np.ndarray) -> None:
    """`moments` has a row for each column: its count of non-zeros, sum and sum of squares."""
    cells = as_readonly(matrix[slice(*span)])
    _add_moments(cells, moments)
    if not np.isfinite(moments).all():
        _require_finite(cells, span[0])


def _require_finite(cells: np.ndarray, first_row: int) -> None:
    for row, column in np.argwhere(~np.isfinite(cells))[:1].tolist():
        raise not_finite(cells[row, column], first_row + row, column)


@kernel
def _scale(
    cells: Any, centres: Any, multipliers: Any, starts: Any, columns: Any, values: Any
) -> None:
    entry = 0
    for row in range(cells.shape[0]):
        for column in range(cells.shape[1]):
            value = cells[row, column] - centres[column]
            columns[unsigned(entry)], values[unsigned(entry)] = column, value * multipliers[column]
            entry += value != 0
        starts[row + 1] = entry


@kernel
def _add_moments(cells: Any, moments: Any) -> None:
    for row in range(cells.shape[0]):
        for column in range(cells.shape[1]):
            value = np.float64(cells[row, column])
            moments[column, 0] += value != 0
            moments[column, 1] += value
            moments[column, 2] += value * value
