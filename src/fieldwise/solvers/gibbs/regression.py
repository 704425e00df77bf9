"""Bayesian linear regression: the weights of real-valued features and of prior covariates.

Sparse columns are drawn one at a time, in groups with a spike-and-slab prior: a coefficient is 0 or
normal, with a learned inclusion probability and variance, so a group that explains nothing costs
next to nothing. Dense columns are drawn as one block.

Throughout, an `l2` that is not None replaces the learned priors by that ridge penalty.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.linalg.lapack import dtrtrs

from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.rows import unsigned
from fieldwise.solvers.gibbs.likelihoods import WorkingResponse
from fieldwise.solvers.gibbs.random_numbers import draw_kernel_seed, gamma, normal, uniform

VARIANCE, INCLUSION_PROBABILITY, TYPICAL_VARIANCE, EXCLUSION_ODDS, IS_LEARNED = range(5)
"""A group's prior, then its hyperprior: the variance's scale, and the prior odds against including
a coefficient."""
_TYPICAL_WEIGHT_VARIANCE = 0.02
_INTERCEPT_PRECISION = 1e-4
_CHUNK_ROWS = 1 << 13
"""Longer sums would lose accuracy in float32."""


def to_prior_variance(l2: float) -> float:
    """The variance of the normal prior that a ridge penalty stands for."""
    return 1 / max(l2, 1e-6)


class GroupedColumns(NamedTuple):
    """A CSC matrix whose groups of columns lie side by side."""

    starts: np.ndarray
    rows: np.ndarray
    values: np.ndarray
    group_starts: np.ndarray

    @classmethod
    def from_matrix(cls, matrix: sparse.csc_array, group_sizes: np.ndarray | list[int]) -> Self:
        return cls(
            matrix.indptr.astype(np.int64),
            matrix.indices.astype(np.int32, copy=False),
            matrix.data.astype(np.float32, copy=False),
            np.cumsum([0, *group_sizes], dtype=np.int64),
        )


class Coefficients(NamedTuple):
    """The coefficients of `GroupedColumns`, as float64 arrays."""

    values: np.ndarray
    priors: np.ndarray
    """(groups, 5), indexed by `VARIANCE` and the constants beside it."""
    previous_evidence: np.ndarray
    """(columns, 2)"""
    sums: np.ndarray
    """(columns, 3): the value and the evidence, summed over kept sweeps."""

    @classmethod
    def zeros(cls, n_columns: int, variances: np.ndarray, is_learned: ArrayLike) -> Self:
        """`variances` and `is_learned` are by group."""
        priors = np.ones((len(variances), 5))
        priors[:, VARIANCE] = priors[:, TYPICAL_VARIANCE] = variances
        priors[:, IS_LEARNED] = is_learned
        return cls(np.zeros(n_columns), priors, np.zeros((n_columns, 2)), np.zeros((n_columns, 3)))


class SparseWeights:
    """The weights of sparse real-valued and multi-hot features."""

    def __init__(self, matrix: sparse.csc_array, group_sizes: np.ndarray, l2: float | None) -> None:
        self.columns = GroupedColumns.from_matrix(matrix, group_sizes)
        variance = _TYPICAL_WEIGHT_VARIANCE if l2 is None else to_prior_variance(l2)
        variances = np.full(len(group_sizes), variance)
        self.coefficients = Coefficients.zeros(matrix.shape[1], variances, is_learned=l2 is None)

    def draw(self, response: WorkingResponse, rng: np.random.Generator | None, keep: bool) -> None:
        seed = draw_kernel_seed(rng)
        if len(self.coefficients.values):
            rows = (response.residuals, response.precisions)
            _draw_sparse_weights(
                self.columns, self.coefficients, *rows, rng is not None, seed, keep
            )

    def list_sums(self) -> list[np.ndarray]:
        return [self.coefficients.sums]

    def compute_means(self, n_kept: int) -> np.ndarray:
        return self.coefficients.sums[:, 0] / n_kept

    def compute_variances(self, n_kept: int) -> np.ndarray:
        """Each weight's variance, given all others."""
        group_sizes = np.diff(self.columns.group_starts)
        prior_variances = np.repeat(self.coefficients.priors[:, VARIANCE], group_sizes)
        return 1 / (self.coefficients.sums[:, 1] / n_kept + 1 / prior_variances)


class DenseWeights:
    """The intercept and the weights of dense features, drawn at once since they often correlate.

    Weights are Student-t with 5 degrees of freedom around zero, on one learned scale τ.
    """

    def __init__(self, matrix: np.ndarray, l2: float | None) -> None:
        """`matrix` is float32 (features, rows); its first feature is the constant 1."""
        self.matrix, size = matrix, len(matrix)
        self.values = np.zeros(size)
        self.is_learned = l2 is None
        self.variance = _TYPICAL_WEIGHT_VARIANCE if l2 is None else to_prior_variance(l2)
        self.local_variances = np.ones(size - 1)
        """Each weight's variance over τ², which makes the Student-t a mixture of normals."""
        self.previous_evidence = np.zeros((size, size + 1))
        """A precision matrix, with the information vector as its last column."""
        self.evidence_sums, self.mean_sums = np.zeros((size, size + 1)), np.zeros(size)

    def draw(
        self, response: WorkingResponse, rng: np.random.Generator | None, keep: bool, drift: float
    ) -> None:
        """`drift` is how far the random effects have moved the previous rows' mean score.

        Each effect has its own evidence of those rows, so together they would follow new rows too
        far. The intercept takes that back.
        """
        evidence = self._compute_evidence(response)
        evidence[:, -1] -= self.previous_evidence[:, 0] * drift
        cholesky, whitened, log_posterior = self._factorize(evidence, self.variance)
        learns_prior = self.is_learned and len(self.local_variances)
        if rng and learns_prior:  # a Metropolis step on τ², with the weights integrated out
            proposed = self.variance * np.exp(rng.normal() * 3 / np.sqrt(len(self.values)))
            *factorized, proposed_log_posterior = self._factorize(evidence, proposed)
            if np.log(rng.random()) < proposed_log_posterior - log_posterior:
                self.variance, (cholesky, whitened) = proposed, factorized
        noise = 0 if rng is None else rng.normal(size=len(whitened))
        mean, values = dtrtrs(cholesky.T, np.column_stack([whitened, whitened + noise]))[0].T
        response.residuals -= np.dot((values - self.values).astype(np.float32), self.matrix)
        self.values = values
        if rng and learns_prior:
            rates = 2.5 + values[1:] ** 2 / self.variance / 2
            self.local_variances = rates / rng.gamma(3, size=len(rates))
        if keep:
            self.evidence_sums += evidence
            self.mean_sums += mean

    def list_sums(self) -> list[np.ndarray]:
        return [self.evidence_sums, self.mean_sums]

    def compute_means(self, n_kept: int) -> np.ndarray:
        return self.mean_sums / n_kept

    def compute_variances(self, n_kept: int) -> np.ndarray:
        """Each weight's variance, given all others."""
        prior_precisions = self._compute_prior_precisions(self.variance)
        return 1 / (self.evidence_sums.diagonal() / n_kept + prior_precisions)

    def _compute_prior_precisions(self, variance: float) -> np.ndarray:
        return np.append(_INTERCEPT_PRECISION, 1 / (variance * self.local_variances))

    def _compute_evidence(self, response: WorkingResponse) -> np.ndarray:
        evidence = np.zeros_like(self.previous_evidence)
        for start in range(0, self.matrix.shape[1], _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            weighted = self.matrix[:, rows] * response.precisions[rows]
            evidence[:, :-1] += weighted @ self.matrix[:, rows].T
            evidence[:, -1] += weighted @ response.residuals[rows]
        evidence[:, -1] += evidence[:, :-1] @ self.values
        return evidence + self.previous_evidence

    def _factorize(
        self, evidence: np.ndarray, variance: float
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """The posterior precision's Cholesky factor, the whitened mean, and τ²'s log posterior."""
        priors, gram = self._compute_prior_precisions(variance), evidence[:, :-1]
        cholesky = np.linalg.cholesky(gram + np.diag(priors + 2e-6 * gram.diagonal()))
        whitened = dtrtrs(cholesky, evidence[:, -1], lower=True)[0]
        log_determinant = np.log(cholesky.diagonal()).sum()
        log_likelihood = (whitened @ whitened + np.log(priors).sum()) / 2 - log_determinant
        # log τ is normal, with a standard deviation of 1.5 around a typical weight's size.
        log_prior = -(np.log(variance / _TYPICAL_WEIGHT_VARIANCE) ** 2) / 18
        return cholesky, whitened, log_likelihood + log_prior


@kernel
def _draw_sparse_weights(
    columns: Any,
    coefficients: Any,
    residuals: Any,
    precisions: Any,
    is_sampling: bool,
    seed: int,
    keep: bool,
) -> None:
    draw_coefficients(columns, coefficients, residuals, precisions, is_sampling, seed, keep)


@piece
def draw_coefficients(
    columns: Any,
    coefficients: Any,
    residuals: Any,
    precisions: Any,
    is_sampling: bool,
    seed: int,
    keep: bool,
) -> None:
    """Draw each group's coefficients and then its prior, and update `residuals`.

    Unless `is_sampling` it takes each coefficient's mode, and no prior may be a learned one.
    """
    for group in range(len(coefficients.priors)):
        prior, n_included, squares = coefficients.priors[group], 0, 0.0
        first, stop = columns.group_starts[group], columns.group_starts[group + 1]
        for column in range(first, stop):
            _draw_coefficient(
                columns, column, coefficients, prior, residuals, precisions, is_sampling, seed, keep
            )
            n_included += coefficients.values[column] != 0
            squares += coefficients.values[column] ** 2
        if prior[IS_LEARNED]:
            index = -3 * (group + 1)  # columns use the seed's numbers from 0 up
            rate = prior[TYPICAL_VARIANCE] + squares / 2
            prior[VARIANCE] = rate / gamma(1 + n_included / 2, seed, index)
            included = gamma(1.0 + n_included, seed, index + 1)
            excluded = gamma(prior[EXCLUSION_ODDS] + stop - first - n_included, seed, index + 2)
            prior[INCLUSION_PROBABILITY] = included / (included + excluded)  # a Beta draw


@piece
def _draw_coefficient(
    columns: Any,
    column: int,
    coefficients: Any,
    prior: Any,
    residuals: Any,
    precisions: Any,
    is_sampling: bool,
    seed: int,
    keep: bool,
) -> None:
    first, stop = columns.starts[column], columns.starts[column + 1]
    precision = information = 0.0
    for entry in range(first, stop):
        row, value = unsigned(columns.rows[unsigned(entry)]), columns.values[unsigned(entry)]
        precision += precisions[row] * value * value
        information += precisions[row] * value * residuals[row]
    old = coefficients.values[column]
    information += precision * old + coefficients.previous_evidence[column, 1]
    precision += coefficients.previous_evidence[column, 0]
    variance = 1 / (precision + 1 / prior[VARIANCE])
    mean, inclusion = information * variance, prior[INCLUSION_PROBABILITY]
    if inclusion < 1:
        shrinkage = math.sqrt(variance / prior[VARIANCE])
        bayes_factor = shrinkage * math.exp(min(50.0, information * mean / 2))
        inclusion = inclusion * bayes_factor / (inclusion * bayes_factor + 1 - inclusion)
    new = mean
    if is_sampling:
        is_included = uniform(seed, column) < inclusion
        new = mean + math.sqrt(variance) * normal(seed, column) if is_included else 0
    if keep:
        coefficients.sums[column, 0] += new
        coefficients.sums[column, 1] += precision
        coefficients.sums[column, 2] += information
    coefficients.values[column] = new
    if new != old:
        change = np.float32(new - old)
        for entry in range(first, stop):
            row = unsigned(columns.rows[unsigned(entry)])
            residuals[row] -= change * columns.values[unsigned(entry)]
