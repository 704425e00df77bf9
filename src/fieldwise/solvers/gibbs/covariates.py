"""Prior covariates: what predicts a key's weight and factors before any of its rows are seen.

A key's prior mean is a regression on a constant, trends in its count and in its value, its
co-occurrence SVD and its side features. Each matrix has a row per key, and one for unseen keys.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.column_encoders import FIRST_ID, BinEncoder, Vocabulary
from fieldwise.solvers.crosses.keys import Keys
from fieldwise.solvers.gibbs.design import Column, Design
from fieldwise.solvers.gibbs.regression import (
    EXCLUSION_ODDS,
    Coefficients,
    GroupedColumns,
    to_prior_variance,
)
from fieldwise.training.holdout import RowStructure

_MIN_KEYS_FOR_COUNT_TREND = 20
_COUNT_KNOTS = np.array([0, 1, 2, 4, 8, 16, 32, 64, 128, 512, 2048])
_N_COSINES = 6
_MAX_KEYS_FOR_COSINES = 5000
_SVD_BANDS = [4, 12, 28]
"""The leading singular vectors tell more than the rest, so each band has its own prior."""


class CovariateGroup(NamedTuple):
    """Covariates whose coefficients share a prior."""

    matrix: sparse.csc_array
    variance: float
    """The typical variance of a coefficient."""
    prediction_matrix: sparse.csc_array | None = None
    """The covariates as new rows see them, if they differ from `matrix`."""
    features: np.ndarray | None = None
    """For side features, their numbers: they are not folded into the key, and stay features."""
    exclusion_odds: float = 1
    """The prior odds against including each coefficient."""


class PriorCovariates:
    """All covariates of a column or cross. The first of the `groups` is the constant."""

    def __init__(self, groups: list[CovariateGroup]) -> None:
        self.groups = [group for group in groups if group.matrix.shape[1]]
        matrices = [group.matrix for group in self.groups]
        self.matrix = sparse.hstack(matrices, format="csc", dtype="f4")
        group_sizes = [matrix.shape[1] for matrix in matrices]
        self.columns = GroupedColumns.from_matrix(self.matrix, group_sizes)
        self.n_columns = self.matrix.shape[1]

    def create_coefficients(self, l2: float | None) -> Coefficients:
        """Zero coefficients. The constant's prior is neither learned nor replaced by `l2`."""
        variances = np.array([group.variance for group in self.groups], float)
        if l2 is not None:
            variances[1:] = to_prior_variance(l2)
        is_learned = [False] + [l2 is None] * (len(self.groups) - 1)
        coefficients = Coefficients.zeros(self.n_columns, variances, is_learned)
        coefficients.priors[:, EXCLUSION_ODDS] = [group.exclusion_odds for group in self.groups]
        return coefficients

    @cached_property
    def prediction_matrix(self) -> sparse.csc_array:
        """The covariates that fold into the keys' weights, as new rows see them."""

        def get_block(group: CovariateGroup) -> sparse.csc_array:
            if group.features is not None:
                return sparse.csc_array(group.matrix.shape, dtype=np.float32)
            return group.matrix if group.prediction_matrix is None else group.prediction_matrix

        return sparse.hstack([get_block(group) for group in self.groups], format="csc", dtype="f4")

    @cached_property
    def prediction_shift(self) -> sparse.csr_array:
        return (self.prediction_matrix - self.matrix).tocsr()

    @cached_property
    def _features(self) -> np.ndarray:
        """Each covariate's feature, or -1 if it is no side feature."""
        return np.concatenate(
            [
                np.full(group.matrix.shape[1], -1) if group.features is None else group.features
                for group in self.groups
            ]
        )

    @cached_property
    def side_columns(self) -> np.ndarray:
        """The positions of the covariates that are side features."""
        return np.flatnonzero(self._features >= 0)

    @property
    def side_features(self) -> np.ndarray:
        return self._features[self.side_columns]


def build_column_covariates(design: Design, column: Column, with_trends: bool) -> PriorCovariates:
    """Without trends, a column has only its constant and its side features."""
    keys, groups = column.keys, [_build_constant(column.keys, 1.0)]
    if with_trends:
        if not column.is_binned and keys.n_keys >= _MIN_KEYS_FOR_COUNT_TREND:
            groups.append(_build_count_trend(keys, design.structure))
        if (values := _find_key_values(design, column)) is not None:
            groups.append(_build_value_trend(keys, values))
        if column.svd is not None:
            groups += [
                _build_dense(band, 0.01) for band in np.split(column.svd, _SVD_BANDS, axis=1)
            ]
    if column.side is not None:
        groups += _build_side_groups(column.side, design.group_of)
    return PriorCovariates(groups)


def build_cross_covariates(design: Design, keys: Keys) -> PriorCovariates:
    count_trend = _build_count_trend(keys, design.structure)
    return PriorCovariates([_build_constant(keys, 0.1), count_trend])


def _build_constant(keys: Keys, variance: float) -> CovariateGroup:
    return _build_dense(np.ones((keys.n_keys, 1)), variance, unseen=1)


def _build_dense(values: np.ndarray, variance: float, unseen: float = 0) -> CovariateGroup:
    matrix = np.vstack([values, np.full(values.shape[1], unseen)])
    return CovariateGroup(sparse.csc_array(matrix.astype(np.float32)), variance)


def _build_side_groups(side: sparse.csr_array, group_of: np.ndarray) -> list[CovariateGroup]:
    matrix = sparse.vstack([side, sparse.csr_array((1, side.shape[1]))], format="csc")
    used = np.flatnonzero(np.diff(matrix.indptr))
    by_group = np.split(used, np.flatnonzero(np.diff(group_of[used])) + 1)
    return [CovariateGroup(matrix[:, features], 0.02, features=features) for features in by_group]


def _compute_odds_against_trend(keys: Keys) -> float:
    """Few rows cannot rule a trend out, so the prior must."""
    return 1 + 4000 / keys.counts.sum()


def _build_count_trend(keys: Keys, structure: RowStructure) -> CovariateGroup:
    """Count encoding: a linear spline in the log of a key's count, as ramps between knots."""
    other_rows = np.append(keys.count_others(structure), 0)
    # A ramp needs keys on both sides of it, or it is one more constant.
    n_above = len(other_rows) - np.cumsum(np.bincount(np.minimum(other_rows, _COUNT_KNOTS[-1])))
    lows, highs = _COUNT_KNOTS[:-1], _COUNT_KNOTS[1:]
    is_used = (lows < len(n_above)) & (highs > other_rows[:-1].min())
    is_used[is_used] = n_above[lows[is_used]] >= 3

    def build_ramps(counts: np.ndarray) -> sparse.csc_array:
        logs, above = np.log1p(counts, dtype=np.float32), np.arange(len(counts), dtype=np.int32)
        starts, rows, values = [0], [above[:0]], [logs[:0]]
        for low, high in zip(lows[is_used], highs[is_used], strict=True):
            above = above[counts[above] > low]
            rise = (logs[above] - np.log1p(low)) / (np.log1p(high) - np.log1p(low))
            starts.append(starts[-1] + len(above))
            rows.append(above)
            values.append(np.minimum(rise, 1).astype(np.float32))
        entries = (np.concatenate(values), np.concatenate(rows), starts)
        return sparse.csc_array(entries, (len(counts), len(starts) - 1))

    prediction_matrix = build_ramps(np.append(keys.counts, 0))
    odds = _compute_odds_against_trend(keys)
    return CovariateGroup(build_ramps(other_rows), 0.02, prediction_matrix, exclusion_odds=odds)


def _build_value_trend(keys: Keys, values: np.ndarray) -> CovariateGroup:
    """A line in the keys' `values`, and a cosine basis in their quantiles; 0 for a NaN value."""
    has_value = ~np.isnan(values)
    if has_value.sum() < 3:
        return _build_dense(np.zeros((keys.n_keys, 0)), 1)
    order = np.flatnonzero(has_value)[np.argsort(values[has_value])]
    counts, ordered = keys.counts[order], values[order]
    quantiles = (np.cumsum(counts) - counts / 2) / counts.sum()
    centred = ordered - np.average(ordered, weights=counts)
    line = centred / np.sqrt(np.average(centred**2, weights=counts) + 1e-300)
    n_cosines = min(_N_COSINES, len(order) // 3) if len(order) <= _MAX_KEYS_FOR_COSINES else 1
    frequencies = np.arange(1, n_cosines + 1)
    cosines = np.cos(np.pi * quantiles[:, None] * frequencies) / frequencies**0.5
    basis = np.zeros((keys.n_keys, 1 + n_cosines))
    basis[order] = np.column_stack([line, cosines])
    return _build_dense(basis, 0.01)._replace(exclusion_odds=_compute_odds_against_trend(keys))


def _find_key_values(design: Design, column: Column) -> np.ndarray | None:
    """Each key's bin number or integer id, or None if the keys have no order."""
    if column.group >= len(design.column_encoders):
        return None
    encoder = design.column_encoders[column.group]
    splined = {design.column_encoders[group].column for group in design.splines}
    is_calendar_unit = isinstance(encoder, BinEncoder) and encoder.is_calendar_unit
    if encoder.column in splined and not is_calendar_unit:
        return None  # the spline has the trend
    codes = column.keys.features - design.find_features(column.group)[0]
    if column.is_binned:
        return np.where(codes > 0, codes, np.nan)
    if isinstance(encoder, Vocabulary) and encoder.ids.type == pa.int64():
        # Whole numbers read as ids may yet be quantities.
        return np.concatenate([np.full(FIRST_ID, np.nan), encoder.ids.to_numpy()])[codes]
    return None
