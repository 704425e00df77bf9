"""Prepare one row, as `predict_one` takes it, for an explanation or a waterfall plot."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fieldwise.explaining.reports import Output
from fieldwise.kernels.rows import Rows
from fieldwise.model.losses import Link
from fieldwise.model.model import Model
from fieldwise.serving.matrix_rows import MatrixRowEncoder


def encode_single_row(
    model: Model, row: Any, prepare_rows: Callable[[Any], Any]
) -> tuple[Rows, dict[str, str]]:
    """The encoded row, and a table's cells as text. `row` may also be a table or matrix of one."""
    encoder, with_fields = model.encoder, model.weights.term.uses_fields
    is_table_model = encoder.input_columns is not None
    is_single = isinstance(row, Mapping) or getattr(row, "ndim", None) == 1
    is_sequence = isinstance(row, list | tuple)
    if not is_table_model and (is_single or (is_sequence and np.ndim(row) == 1)):
        entries = MatrixRowEncoder(encoder, with_fields).encode(row)
        return Rows(np.array([0, len(entries[0])]), *entries), {}
    data = prepare_rows([dict(row)] if is_single else row)
    if data.shape[0] != 1:
        raise ValueError(f"expected one row, and got {data.shape[0]:,}")
    encoded = encoder.encode_span(data, (0, 1), with_fields)
    cells = data.to_pylist()[0] if is_table_model else {}
    return encoded, {name: _as_text(cell) for name, cell in cells.items()}


def name_score(link: Link, classes: np.ndarray | None, target: str | None, output: Output) -> str:
    """What the raw score of `output` measures, for a plot's axis."""
    if classes is None:
        name = target or "prediction"
        return f"log of {name}" if link.loss == "poisson" else name
    if link.n_outputs > 1:
        return f"raw score of class {classes[output.position]}"
    return f"{'probit' if link.is_probit else 'log odds'} of class {classes[int(output.sign > 0)]}"


def _as_text(cell: Any) -> str:
    if isinstance(cell, list):
        return ", ".join(map(_as_text, cell)) or "(missing)"
    if cell is None or cell == "" or cell != cell:
        return "(missing)"
    return f"{cell:.6g}" if isinstance(cell, float) and not cell.is_integer() else str(cell)
