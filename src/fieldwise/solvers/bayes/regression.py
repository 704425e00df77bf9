"""Draw the coefficients of a sparse regression, one column at a time.

Columns come in groups. A group's coefficients are 0 or normal, with a learned share of zeros and a
learned variance, so a group that explains nothing costs next to nothing.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.rows import unsigned
from fieldwise.solvers.bayes.noise import gamma, normal, uniform

VARIANCE, SHARE_USED, USUAL_VARIANCE, DOUBT = range(4)
FIXED = -1.0
"""As `USUAL_VARIANCE`: the group's prior is not learned."""


class Columns(NamedTuple):
    """A CSC matrix whose groups of columns lie side by side."""

    starts: np.ndarray
    rows: np.ndarray
    values: np.ndarray
    group_starts: np.ndarray

    @classmethod
    def of(cls, matrix: sparse.csc_array, group_sizes: Any) -> Columns:
        return cls(
            matrix.indptr.astype(np.int64),
            matrix.indices.astype(np.int32, copy=False),
            matrix.data.astype(np.float32, copy=False),
            np.cumsum([0, *group_sizes], dtype=np.int64),
        )


class Coefficients(NamedTuple):
    """Float64 arrays."""

    values: np.ndarray
    priors: np.ndarray
    """(groups, 4). `DOUBT` is the prior odds against a coefficient's being used."""
    earlier: np.ndarray
    """(columns, 2): the precision, and precision times estimate, that earlier rows gave."""
    sums: np.ndarray
    """(columns, 3): over kept sweeps, the value, then what `earlier` will be next."""

    @classmethod
    def blank(cls, n_columns: int, variances: Any, fixed: Any) -> Coefficients:
        priors = np.ones((len(variances), 4))
        priors[:, VARIANCE], priors[:, USUAL_VARIANCE] = (
            variances,
            np.where(fixed, FIXED, variances),
        )
        return cls(np.zeros(n_columns), priors, np.zeros((n_columns, 2)), np.zeros((n_columns, 3)))


@piece
def _draw_column(
    columns: Any,
    column: int,
    coefficients: Any,
    prior: Any,
    residuals: Any,
    precisions: Any,
    seed: int,
    keep: bool,
) -> None:
    first, stop = columns.starts[column], columns.starts[column + 1]
    precision = pull = 0.0
    for entry in range(first, stop):
        row, value = unsigned(columns.rows[unsigned(entry)]), columns.values[unsigned(entry)]
        precision += precisions[row] * value * value
        pull += precisions[row] * value * residuals[row]
    old = coefficients.values[column]
    pull += precision * old + coefficients.earlier[column, 1]
    precision += coefficients.earlier[column, 0]
    variance = 1 / (precision + 1 / prior[VARIANCE])
    mean, used = pull * variance, prior[SHARE_USED]
    if used < 1:
        evidence = math.sqrt(variance / prior[VARIANCE]) * math.exp(min(50.0, pull * mean / 2))
        used = used * evidence / (used * evidence + 1 - used)
    new = mean
    if seed >= 0:
        new = (
            mean + math.sqrt(variance) * normal(seed, column) if uniform(seed, column) < used else 0
        )
    if keep:
        coefficients.sums[column, 0] += new
        coefficients.sums[column, 1] += precision
        coefficients.sums[column, 2] += pull
    coefficients.values[column] = new
    if new != old:
        change = np.float32(new - old)
        for entry in range(first, stop):
            row = unsigned(columns.rows[unsigned(entry)])
            residuals[row] -= change * columns.values[unsigned(entry)]


@piece
def draw_coefficients(
    columns: Any, coefficients: Any, residuals: Any, precisions: Any, seed: int, keep: bool
) -> None:
    """Update `residuals` too. A negative `seed` takes each mode instead, under fixed priors."""
    for group in range(len(coefficients.priors)):
        prior, n_used, squares = coefficients.priors[group], 0, 0.0
        first, stop = columns.group_starts[group], columns.group_starts[group + 1]
        for column in range(first, stop):
            _draw_column(columns, column, coefficients, prior, residuals, precisions, seed, keep)
            n_used += coefficients.values[column] != 0
            squares += coefficients.values[column] ** 2
        if prior[USUAL_VARIANCE] != FIXED:
            index = -3 * (group + 1)
            rate = prior[USUAL_VARIANCE] + squares / 2
            prior[VARIANCE] = rate / gamma(1 + n_used / 2, seed, index)
            used = gamma(1.0 + n_used, seed, index + 1)
            unused = gamma(prior[DOUBT] + stop - first - n_used, seed, index + 2)
            prior[SHARE_USED] = used / (used + unused)


@kernel
def draw_regression(
    columns: Any, coefficients: Any, residuals: Any, precisions: Any, seed: int, keep: bool
) -> None:
    draw_coefficients(columns, coefficients, residuals, precisions, seed, keep)
