"""Explanations as named columns, for the estimators, the plots and the command line.

`prepared` and `background` are rows as `Encoder.prepare` returns them. A `background` of None
stands for the training rows.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fieldwise.encoding.roles import sample_evenly
from fieldwise.encoding.tables import format_names
from fieldwise.explaining.interactions import (
    InteractionExplainer,
    get_interaction_grouping,
    measure_feature_pairs,
)
from fieldwise.explaining.shapley import (
    Explainer,
    encode_chunks,
    get_default_grouping,
    group_features,
    select_background,
)
from fieldwise.kernels.rows import Rows, concatenate_rows
from fieldwise.model.losses import Link
from fieldwise.model.model import Model
from fieldwise.serving.matrix_rows import MatrixRowEncoder

BASELINE, FIELD = "(baseline)", "(field)"

_MAX_SAMPLE_PAIRS = 20_000_000
"""Interactions are measured on a sample of rows that has about this many ordered pairs."""
_MAX_STRENGTH_ROWS = 10_000


class Output(NamedTuple):
    """Which of a model's scores to explain."""

    position: int
    sign: int = 1
    """-1 for the first of two classes, whose log odds are the raw score negated."""


def select_output(classes: np.ndarray | None, label: Any) -> Output | None:
    """Return the output of the class `label`, or None for all outputs of a multiclass model."""
    if label is None:
        return Output(0) if classes is None or len(classes) == 2 else None
    if classes is None:
        raise ValueError("label chooses a class, and this model is a regression")
    labels = classes.tolist()
    for position, candidate in enumerate(labels):
        if candidate == label or str(candidate) == str(label):
            return Output(position) if len(labels) > 2 else Output(0, sign=2 * position - 1)
    raise ValueError(f"label must be one of {format_names(labels)}, not {label!r}")


def get_explainer(model: Model, background: Any | None, by: str | None) -> Explainer:
    return _get_or_build(Explainer, model, background, by or get_default_grouping(model))


def _get_or_build[T: (Explainer, InteractionExplainer)](
    kind: type[T], model: Model, background: Any | None, by: str
) -> T:
    """Build an explainer. The model caches those of its training rows."""

    def build(model: Model) -> T:
        groups = group_features(model, by)
        return kind(model, select_background(model, background), groups)

    return model.get_or_build((kind.__name__, by), build) if background is None else build(model)


def tabulate_shapley_values(
    explainer: Explainer, values: np.ndarray, output: Output
) -> dict[str, np.ndarray]:
    """Return a column of `values` for each group, and then the baseline."""
    if BASELINE in explainer.groups.names:
        raise ValueError(f"a column named {BASELINE!r} would hide the baseline: rename it")
    by_group = values[:, output.position] if output.sign > 0 else -values[:, output.position]
    baseline = np.full(values.shape[2], output.sign * explainer.baseline[output.position])
    return dict(zip(explainer.groups.names, by_group, strict=True)) | {BASELINE: baseline}


class Importances:
    """Each group's mean absolute Shapley value, over the rows added so far."""

    def __init__(self, explainer: Explainer, output: Output | None) -> None:
        self._explainer, self._output = explainer, output
        self._sums, self._n_rows = np.zeros(len(explainer.groups.names)), 0

    def add(self, prepared: Any) -> None:
        explainer = self._explainer
        for rows in encode_chunks(explainer.model, prepared, explainer.chunk_rows):
            sums = np.abs(explainer.explain_rows(rows)).sum(axis=2)
            self._sums += _reduce_outputs(sums, self._output)
            self._n_rows += rows.n_rows

    def columns(self) -> dict[str, Any]:
        """Return the groups and their importances, largest first."""
        _require_rows(self._n_rows)
        order, names = np.argsort(-self._sums, kind="stable"), self._explainer.groups.names
        return {
            "field": [names[group] for group in order],
            "importance": self._sums[order] / self._n_rows,
        }


def tabulate_importances(
    explainer: Explainer, batches: Iterable[Any], output: Output | None
) -> dict[str, Any]:
    """Return each group's mean absolute Shapley value over prepared `batches`, largest first."""
    names = explainer.groups.names
    sums, n_rows = np.zeros(len(names)), 0
    for prepared in batches:
        for rows in encode_chunks(explainer.model, prepared, explainer.chunk_rows):
            sums += _reduce_outputs(np.abs(explainer.explain_rows(rows)).sum(axis=2), output)
            n_rows += rows.n_rows
    _require_rows(n_rows)
    order = np.argsort(-sums, kind="stable")
    return {"field": [names[group] for group in order], "importance": sums[order] / n_rows}


def compute_interaction_strengths(
    model: Model, prepared: Any, background: Any | None, output: Output | None
) -> tuple[list[str], np.ndarray]:
    """Return the groups' names, and the mean absolute interaction effect of each pair of them."""
    by = get_interaction_grouping(model)
    explainer = _get_or_build(InteractionExplainer, model, background, by)
    n_rows = int(np.clip(_MAX_SAMPLE_PAIRS // len(explainer.names) ** 2, 100, _MAX_STRENGTH_ROWS))
    rows = _sample_rows(model, prepared, n_rows)
    sums = np.zeros(explainer.shape[1:])
    for effects in explainer.explain_chunks(rows):
        sums += _reduce_outputs(np.abs(effects), output).sum(axis=0)
    return explainer.names, sums / rows.n_rows


def tabulate_strengths(names: list[str], strengths: np.ndarray) -> dict[str, Any]:
    """Return a square matrix as columns, after one that names its rows."""
    if FIELD in names:
        raise ValueError(f"a column named {FIELD!r} would hide the names of the rows: rename it")
    return {FIELD: names} | dict(zip(names, strengths, strict=True))


def explain_row_pairs(
    model: Model, row: Rows, background: Any | None, output: Output
) -> dict[str, Any]:
    """Split one row's score into interaction and main effects, largest first, and the baseline.

    A group's main effect is its Shapley value, less half of each of its interaction effects.
    """
    by = get_interaction_grouping(model)
    explainer = get_explainer(model, background, by)
    names = explainer.groups.names
    [chunk] = _get_or_build(InteractionExplainer, model, background, by).explain_chunks(row)
    effects = chunk[0, output.position]
    shapley_values = explainer.explain_rows(row)[:, output.position, 0]
    np.fill_diagonal(effects, shapley_values - effects.sum(axis=1) / 2)
    first, second = np.nonzero(np.triu(effects != 0) | np.eye(len(names), dtype=bool))
    order = np.argsort(-np.abs(effects[first, second]), kind="stable")
    pairs = list(zip(first[order].tolist(), second[order].tolist(), strict=True))
    values = np.append(effects[first, second][order], explainer.baseline[output.position])
    return {
        "first": [*(names[i] for i, _ in pairs), BASELINE],
        "second": [*(None if i == j else names[j] for i, j in pairs), None],
        "value": output.sign * values,
    }


def find_strongest_pairs(
    model: Model,
    classes: np.ndarray | None,
    prepared: Any,
    n: int,
    min_rows: int,
    output: Output | None,
) -> dict[str, Any]:
    """Return the `n` pairs of features with the largest absolute effects."""
    if n < 1:
        raise ValueError(f"n must be at least 1, not {n!r}")
    _require_rows(prepared.shape[0])
    head = next(encode_chunks(model, prepared, 1000))
    pairs_per_row = 1 + np.mean(np.diff(head.starts) ** 2.0)
    rows = _sample_rows(model, prepared, max(10, int(_MAX_SAMPLE_PAIRS / pairs_per_row)))
    pairs = measure_feature_pairs(model, rows, min_rows)
    effects = pairs.effects if output is None else output.sign * pairs.effects[:, [output.position]]
    top, outputs = np.divmod(_find_top(np.abs(effects).ravel(), n), effects.shape[1])
    names = model.encoder.feature_names(np.concatenate([pairs.first[top], pairs.second[top]]))
    columns: dict[str, Any] = {
        "pair": [f"{names[rank]} × {names[len(top) + rank]}" for rank in range(len(top))]
    }
    if output is None and classes is not None:
        columns["class"] = classes[outputs]
    return columns | {"effect": effects[top, outputs], "rows": pairs.n_rows[top]}


def encode_single_row(
    model: Model, row: Any, prepare_rows: Callable[[Any], Any]
) -> tuple[Rows, dict[str, str]]:
    """Encode one row, as `predict_one` takes it or as a table or matrix of one row.

    Also return a table's cells as text, for a waterfall plot.
    """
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
    return encoded, {name: _format_cell(cell) for name, cell in cells.items()}


def name_score(link: Link, classes: np.ndarray | None, target: str | None, output: Output) -> str:
    """Say what the raw score of `output` measures, for a plot's axis."""
    if classes is None:
        name = target or "prediction"
        return f"log of {name}" if link.loss == "poisson" else name
    if link.n_outputs > 1:
        return f"raw score of class {classes[output.position]}"
    return f"{'probit' if link.is_probit else 'log odds'} of class {classes[int(output.sign > 0)]}"


def _require_rows(n_rows: int) -> None:
    if n_rows == 0:
        raise ValueError("the table is empty: it has no rows")


def _reduce_outputs(values: np.ndarray, output: Output | None) -> np.ndarray:
    """Take one output from the second axis, or the mean of all."""
    return values.mean(axis=1) if output is None else values[:, output.position]


def _sample_rows(model: Model, prepared: Any, max_rows: int) -> Rows:
    """Encode an evenly spaced sample."""
    _require_rows(prepared.shape[0])
    indices, chunks, first_row = sample_evenly(prepared.shape[0], max_rows), [], 0
    for rows in encode_chunks(model, prepared):
        start, stop = np.searchsorted(indices, [first_row, first_row + rows.n_rows])
        if start < stop:
            chunks.append(rows.take(indices[start:stop] - first_row))
        first_row += rows.n_rows
    return concatenate_rows(chunks, len(indices))


def _find_top(values: np.ndarray, n: int) -> np.ndarray:
    """Return the positions of the `n` largest positive values in order, without a full sort."""
    threshold = np.partition(values, -n)[-n] if n < len(values) else 0
    candidates = np.flatnonzero((values >= threshold) & (values > 0))
    return candidates[np.argsort(-values[candidates], kind="stable")[:n]]


def _format_cell(cell: Any) -> str:
    if isinstance(cell, list):
        return ", ".join(map(_format_cell, cell)) or "(missing)"
    if cell is None or cell == "" or cell != cell:
        return "(missing)"
    return f"{cell:.6g}" if isinstance(cell, float) and not cell.is_integer() else str(cell)
