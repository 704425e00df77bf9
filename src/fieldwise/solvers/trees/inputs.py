"""What the trees split on: one ordered number for each column encoder.

A quantity keeps its order, and so do a few whole numbers. A few other ids are ordered by their
effects. Many are ordered by their target encoding, which for a rare id must come from other folds
than the row's own.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from fieldwise.encoding.column_encoders import (
    FIRST_ID,
    MISSING,
    CategoricalEncoder,
    ColumnEncoder,
    ScaleEncoder,
    SplineEncoder,
    Vocabulary,
    assign_bins,
)
from fieldwise.encoding.roles import N_BINS as MAX_ORDERED_IDS
from fieldwise.encoding.roles import find_quantile_edges, sample_evenly
from fieldwise.kernels.rows import Rows
from fieldwise.kernels.threads import split_range
from fieldwise.model.crosses import features_by_column
from fieldwise.model.trees import compute_inputs
from fieldwise.solvers.trees.kernels import N_BINS
from fieldwise.training.job import Job

_MAX_BACKFITTED_IDS, _BACKFITTED_ROWS, _BACKFITTING_ROUNDS = 32, 30_000, 4
_N_FOLDS = 5
_SMOOTHING_ROWS = 5
_MIN_ROWS_WITHOUT_FOLDS = 50
"""A frequent id leaks less of a row's target by its own mean than by the differences of folds."""
_MISSING_VALUE = -1e4
_CHUNK_CELLS = 1 << 20


@dataclass(frozen=True)
class InputEncoding:
    """The trees' inputs, for new rows and for the training rows of a job."""

    job: Job
    positions: np.ndarray
    """As `Trees` has them."""
    out_of_fold: dict[int, np.ndarray]
    """For each target-encoded column that has rare ids, the input of each training row."""

    @classmethod
    def fit(cls, job: Job, is_used: np.ndarray, earlier: InputEncoding | None = None) -> Self:
        """Learn from the training rows that are used.

        Frequent ids keep their `earlier` positions, between which splits have been placed.
        """
        encoders, offsets = job.encoder.column_encoders, job.encoder.offsets
        splined = {encoder.column for encoder in encoders if isinstance(encoder, SplineEncoder)}
        orders = [_find_order(encoder, encoder.column in splined) for encoder in encoders]
        encoded = [column for column, order in enumerate(orders) if order is None]
        positions = np.zeros(job.encoder.n_features, np.float32)
        for column, order in enumerate(orders):
            if order is not None:
                positions[offsets[column] : offsets[column + 1]] = order
        encoding = cls(job, earlier.positions.copy() if earlier else positions, {})
        weights = job.evidence_weight * is_used
        targets = job.task.to_scalar_targets(job.train.targets)
        few = [column for column in encoded if encoders[column].n_features <= _MAX_BACKFITTED_IDS]
        if few and not earlier:
            encoding._backfit(few, np.flatnonzero(is_used), targets)
        if len(few) == len(encoded):
            return encoding

        features = features_by_column(job.train.rows, offsets)
        weighted = weights * (targets - np.average(targets, weights=weights))
        folds = job.structure.assign_folds(len(targets), _N_FOLDS, np.random.default_rng(job.seed))
        for column in sorted(set(encoded) - set(few)):
            by_id = encoding.positions[offsets[column] : offsets[column + 1]]
            # A side table that the solver reads by id is in no row.
            codes = np.maximum(features[column] - offsets[column], 0)
            means, by_row, is_frequent = _encode_ids(codes, len(by_id), weights, weighted, folds)
            by_id[:] = np.where(is_frequent, by_id, means) if earlier else means
            if (is_rare := ~is_frequent[codes]).any():
                inputs = np.where(is_rare, by_row, by_id[codes])
                encoding.out_of_fold[column] = inputs.astype(np.float32)
        return encoding

    def _backfit(self, columns: list[int], rows: np.ndarray, targets: np.ndarray) -> None:
        """Order the ids of `columns` by their effects in an additive model with the quantities.

        Their mean targets are confounded: a dear brand whose packs are small looks cheap.
        """
        offsets, rows = self.job.encoder.offsets, rows[sample_evenly(len(rows), _BACKFITTED_ROWS)]
        features = features_by_column(self.job.train.rows.take(rows), offsets)
        splines = [
            column
            for column, encoder in enumerate(self.job.encoder.column_encoders)
            if isinstance(encoder, SplineEncoder)
        ]
        effects, residuals = np.zeros(len(self.positions)), targets[rows] - targets[rows].mean()
        for column in (splines + columns) * _BACKFITTING_ROUNDS:
            by_code = effects[offsets[column] : offsets[column + 1]]
            codes = np.maximum(features[column] - offsets[column], 0)
            residuals += by_code[codes]
            counts = np.bincount(codes, minlength=len(by_code))
            by_code[:] = np.bincount(codes, residuals, len(by_code)) / (counts + _SMOOTHING_ROWS)
            residuals -= by_code[codes]
        for column in columns:
            span = slice(offsets[column], offsets[column + 1])
            self.positions[span] = effects[span]

    def read_new_rows(self, rows: Rows) -> np.ndarray:
        """float32 (column encoders, rows)"""
        offsets = self.job.encoder.offsets
        values = np.empty((len(offsets) - 1, rows.n_rows), np.float32)
        for start, stop in split_range(rows.n_rows, _CHUNK_CELLS // len(values)):
            values[:, start:stop] = compute_inputs(rows.slice(start, stop), offsets, self.positions)
        return values

    def read_training_rows(self, indices: np.ndarray) -> np.ndarray:
        values = self.read_new_rows(self.job.train.rows.take(indices))
        for column, by_row in self.out_of_fold.items():
            values[column] = by_row[indices]
        return values


def _find_order(encoder: ColumnEncoder, has_spline: bool) -> np.ndarray | None:
    """The position of each feature, or None for ids that their target encoding orders."""
    if isinstance(encoder, CategoricalEncoder) and encoder.is_one_hot:
        if not isinstance(encoder, Vocabulary) or has_spline:
            return None
        if encoder.ids.type != pa.int64() or len(encoder.ids) > MAX_ORDERED_IDS:
            return None
        ranks = np.argsort(np.argsort(encoder.ids.to_numpy())) + 1
        commonest = ranks[:1].sum()
        return np.concatenate([[MISSING], [commonest] * (FIRST_ID - 1), ranks])
    if isinstance(encoder, CategoricalEncoder):  # lists have no order
        return np.zeros(encoder.n_features)
    if isinstance(encoder, ScaleEncoder):
        return np.array([_MISSING_VALUE, 1]) * (not has_spline)
    return np.arange(encoder.n_features)


def _encode_ids(
    codes: np.ndarray, n_ids: int, weights: np.ndarray, weighted: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The smoothed mean of the `weighted` targets by id and out of fold, and the frequent ids."""
    cells = codes * _N_FOLDS + folds
    fold_totals, fold_sums = (
        np.bincount(cells, values, n_ids * _N_FOLDS).reshape(n_ids, _N_FOLDS)
        for values in (weights, weighted)
    )
    totals, sums = fold_totals.sum(axis=1), fold_sums.sum(axis=1)
    out_of_fold = (sums[:, None] - fold_sums) / (totals[:, None] - fold_totals + _SMOOTHING_ROWS)
    is_frequent = totals >= _MIN_ROWS_WITHOUT_FOLDS
    return sums / (totals + _SMOOTHING_ROWS), out_of_fold.ravel()[cells], is_frequent


def find_thresholds(values: np.ndarray) -> np.ndarray:
    """The float32 thresholds of one input's bins."""
    return np.unique(find_quantile_edges(values.astype(np.float64), N_BINS).astype(np.float32))


def assign_codes(thresholds: np.ndarray, values: np.ndarray) -> np.ndarray:
    """How many of the `thresholds` each value lies above."""
    edges = np.nextafter(thresholds.astype(np.float64), np.inf)
    return assign_bins(edges, values.astype(np.float64)).astype(np.uint8)
