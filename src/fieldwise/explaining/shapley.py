"""Exact interventional Shapley values of groups of features, against a background."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fieldwise.explaining.attribution import MeanFactors, add_attributions, count_field_sums
from fieldwise.explaining.background import (
    build_pair_matrices,
    compute_background,
    get_slot_features,
    get_slot_fields,
    get_slot_shape,
    make_zero_background,
)
from fieldwise.explaining.crosses import CrossAttribution, weigh_for_shapley
from fieldwise.explaining.trees import TreeAttribution
from fieldwise.kernels.memory import require_memory
from fieldwise.kernels.rows import NO_FIELDS, Rows
from fieldwise.kernels.threads import run_all, split_range
from fieldwise.model.model import Background, Model, ScoreError, check_finite

_CHUNK_ROWS = 1 << 14
_CHUNK_VALUES = 1 << 22
_MIN_ROWS_PER_THREAD = 2048
_ZERO_ROW = Rows(np.zeros(2, np.int64), np.zeros(0, np.int32), None, NO_FIELDS)


class FeatureGroups(NamedTuple):
    """The players of the Shapley game."""

    names: list[str]
    slot_groups: np.ndarray
    """int32 (features, slots per feature): each slot's position in `names`."""


def get_default_grouping(model: Model) -> str:
    """Group a libffm file by field: its fields are the columns of the table that it came from."""
    return "field" if model.encoder.has_fields or get_slot_shape(model)[1] > 1 else "column"


def group_features(model: Model, by: str) -> FeatureGroups:
    """Group the features by the input "column" that they come from, or by their "field"."""
    shape = get_slot_shape(model)
    if by == "field":
        names, slot_groups = model.encoder.field_names, get_slot_fields(model)
    elif by == "column":
        names, sources = model.encoder.feature_sources()
        slot_groups = np.repeat(sources, shape[1])
    else:
        raise ValueError(f"by must be 'column' or 'field', not {by!r}")
    return FeatureGroups(names, slot_groups.astype(np.int32).reshape(shape))


def select_background(model: Model, prepared: Any | None) -> Background:
    """Return the background of the `prepared` rows, or else that of the training rows."""
    if prepared is not None:
        if prepared.shape[0] == 0:
            raise ValueError("background has no rows")
        background = compute_background(model, encode_chunks(model, prepared), prepared.shape[0])
        if not np.isfinite(background.terms).all():
            raise ValueError(f"a row of background {ScoreError.problem}")
        return background
    if model.background is None and not model.encoder.is_imported:
        raise ValueError("this model knows nothing of its training rows: pass some as background")
    return model.background or make_zero_background(model)


def encode_chunks(model: Model, prepared: Any, max_rows: int = _CHUNK_ROWS) -> Iterator[Rows]:
    for span in split_range(prepared.shape[0], min(max_rows, model.encoder.chunk_rows(prepared))):
        yield model.encoder.encode_span(prepared, span, model.weights.term.uses_fields)


class Explainer:
    """Computes Shapley values, from tables that it builds once. Safe to share among threads."""

    def __init__(self, model: Model, background: Background, groups: FeatureGroups) -> None:
        self.model, self.groups = model, groups
        weights, n_groups, slot_groups = model.weights, len(groups.names), groups.slot_groups
        self._mean_factors = _sum_mean_factors(model, background.means, slot_groups.ravel())
        self._pairs_with_mean = None
        if weights.term.has_pairs:
            self._pairs_with_mean = _attribute_pairs_with_mean(model, background.means, groups)

        # Shapley values average to zero over the background, which fixes their constants.
        terms = background.terms.T.astype(np.float64)
        mean_score = weights.intercept + terms.sum(axis=1)
        constants = -np.column_stack(
            [np.bincount(slot_groups.ravel(), by_slot, n_groups) for by_slot in terms]
        )
        out = constants.reshape(-1, 1)
        add_attributions(weights, _ZERO_ROW, slot_groups, self._mean_factors, out, scale=-1)
        game = model.encoder.offsets, background, slot_groups[:, 0], weigh_for_shapley
        self._crosses = self._trees = None
        if model.crosses:
            self._crosses = CrossAttribution(model.crosses, *game, is_independent=False)
            mean_score += self._crosses.mean
            for group, constant in self._crosses.constants.items():
                constants[group] += constant
        if model.trees:
            self._trees = TreeAttribution(model.trees, *game, is_independent=False)
            mean_score += self._trees.mean
        self._constants = model.link.scale * constants.ravel()
        self.baseline = model.link.raw_scores(mean_score)
        """(outputs,): the background's mean raw score, which SHAP calls the expected value."""

    @property
    def chunk_rows(self) -> int:
        return max(1, min(_CHUNK_ROWS, _CHUNK_VALUES // len(self._constants)))

    def explain(self, prepared: Any, n_threads: int) -> np.ndarray:
        """Return the Shapley values in raw scores: float64 (groups, outputs, rows)."""
        model, n_rows = self.model, prepared.shape[0]
        require_memory(
            8 * len(self._constants) * n_rows,
            f"Explaining {n_rows:,} rows by {len(self.groups.names):,} columns",
            "Explain fewer rows at a time, or by='field'.",
        )
        out = np.empty((len(self._constants), n_rows))

        def explain_chunk(span: tuple[int, int]) -> None:
            rows = model.encoder.encode_span(prepared, span, model.weights.term.uses_fields)
            self._write_values(rows, out, span[0])

        rows_per_thread = max(_MIN_ROWS_PER_THREAD, -(-n_rows // n_threads))
        chunk_rows = min(self.chunk_rows, model.encoder.chunk_rows(prepared), rows_per_thread)
        run_all(explain_chunk, split_range(n_rows, chunk_rows), n_threads)
        return out.reshape(len(self.groups.names), model.weights.n_outputs, n_rows)

    def explain_rows(self, rows: Rows) -> np.ndarray:
        """As `explain`, for rows that are already encoded."""
        out = np.empty((len(self._constants), rows.n_rows))
        self._write_values(rows, out, 0)
        return out.reshape(len(self.groups.names), self.model.weights.n_outputs, rows.n_rows)

    def _write_values(self, rows: Rows, out: np.ndarray, first_row: int) -> None:
        weights, scale = self.model.weights, self.model.link.scale
        slot_groups, values = self.groups.slot_groups, out[:, first_row : first_row + rows.n_rows]
        values[:] = self._constants[:, None]
        add_attributions(
            weights, rows, slot_groups, self._mean_factors, out, first_row=first_row, scale=scale
        )
        if self._pairs_with_mean is not None:
            values += (rows.to_matrix(weights.n_features) @ self._pairs_with_mean).toarray().T
        if self._crosses:
            self._crosses.add_to(out, first_row, rows, scale)
        if self._trees:
            self._trees.add_to(out, first_row, rows, scale)
        if rows.values is not None:
            check_finite(values.T, first_row)


def _sum_mean_factors(model: Model, means: np.ndarray, slot_groups: np.ndarray) -> MeanFactors:
    weights, zeros = model.weights, MeanFactors.zeros(model.weights)
    if not weights.term.has_factors:
        return zeros
    slots, n_fields = np.flatnonzero(means), count_field_sums(weights)
    slot_fields = get_slot_fields(model)[slots] * weights.term.uses_fields
    keys, positions = np.unique(
        slot_groups[slots].astype(np.int64) * n_fields + slot_fields, return_inverse=True
    )
    indices = positions, get_slot_features(model, slots)
    summing = sparse.csr_array((means[slots], indices), (len(keys), weights.n_features))
    vectors = summing @ weights.vectors.reshape(weights.n_features, -1)
    vectors = vectors.reshape(len(keys), *weights.vectors.shape[1:])
    groups, fields = (array.astype(np.int32) for array in np.divmod(keys, n_fields))
    by_field = np.zeros((n_fields, *vectors.shape[1:]))
    np.add.at(by_field, fields, vectors)
    zeros.by_field[:] = by_field.swapaxes(0, 1)
    return MeanFactors(vectors, fields, groups, zeros.by_field)


def _attribute_pairs_with_mean(
    model: Model, means: np.ndarray, groups: FeatureGroups
) -> sparse.csr_array:
    """Return what Poly2's pairs with the mean row add, as a (features, groups * outputs) matrix.

    The pair of xᵢ and mⱼ adds half of its term to the group of i, and takes half from that of j.
    """
    feature_groups, n_outputs = groups.slot_groups.ravel(), model.weights.n_outputs
    values, features, results = [], [], []
    for output, pairs in enumerate(build_pair_matrices(model.weights)):
        entries = pairs.tocoo()
        halves = entries.data * means[entries.col] * np.float64(model.link.scale / 2)
        values += [halves, -halves]
        features += [entries.row, entries.row]
        results += [feature_groups[ends] * n_outputs + output for ends in entries.coords]
    indices = np.concatenate(features), np.concatenate(results)
    shape = (len(feature_groups), len(groups.names) * n_outputs)
    return sparse.csr_array((np.concatenate(values), indices), shape)
