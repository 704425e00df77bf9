"""Random effects: a weight for each key of a one-hot column or of a cross.

    weight = prior covariates · coefficients + deviation

Deviations are Student-t with 5 degrees of freedom and scale τ, or all zero. Rows enter only through
each key's summed precision and residual, so τ and the coefficients are drawn with the deviations
integrated out (collapsed Gibbs sampling). That, and over-relaxing the deviations, is what lets
hundreds of overlapping effects mix in a few hundred sweeps.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.elementary import log
from fieldwise.kernels.rows import unsigned
from fieldwise.solvers.crosses.keys import Keys
from fieldwise.solvers.gibbs.covariates import PriorCovariates
from fieldwise.solvers.gibbs.design import Violations
from fieldwise.solvers.gibbs.likelihoods import WorkingResponse
from fieldwise.solvers.gibbs.random_numbers import draw_kernel_seed, gamma_3, normal, uniform
from fieldwise.solvers.gibbs.regression import SparseWeights, draw_coefficients, to_prior_variance

_OVER_RELAXATION = -0.85
"""The correlation of a deviation's z-score with its last one."""
_MEDIAN_SCALE, _LOG_SCALE_STD = 0.15, 1.3
"""The hyperprior: where τ is not zero, it is log-normal."""
_STUDENT_T_VARIANCE = 5 / 3
_SCRATCH_PER_KEY = 6


class _KeyArrays(NamedTuple):
    """Float32, with a number per key."""

    weights: np.ndarray
    deviations: np.ndarray
    local_variances: np.ndarray
    """Each deviation's variance over τ², which makes the Student-t a mixture of normals."""
    previous_evidence: np.ndarray
    """(keys, 2)"""
    sums: np.ndarray
    """(3, keys): the deviation's conditional mean and the evidence, summed over kept sweeps."""

    @classmethod
    def create(cls, size: int) -> Self:
        shapes = {"previous_evidence": (size, 2), "sums": (3, size)}
        arrays = cls(*(np.zeros(shapes.get(name, size), np.float32) for name in cls._fields))
        arrays.local_variances[:] = 1
        return arrays


class RandomEffect:
    """The weights of one column's or cross's keys.

    An `l2` that is not None replaces the learned priors by that ridge penalty.
    """

    def __init__(self, keys: Keys, covariates: PriorCovariates, l2: float | None) -> None:
        self.keys, self.covariates = keys, covariates
        self.arrays = _KeyArrays.create(keys.n_keys + 1)  # the last stands for every unseen key
        self.coefficients = covariates.create_coefficients(l2)
        self.variance = np.array([_MEDIAN_SCALE**2 if l2 is None else to_prior_variance(l2), 0.0])
        """τ², and its sum over kept sweeps."""
        self.is_learned = l2 is None
        self.draws_variance = self.is_learned

    def draw(
        self,
        response: WorkingResponse,
        rng: np.random.Generator | None,
        keep: bool,
        inclusion_probability: float,
        has_heavy_tails: bool = True,
    ) -> None:
        """`inclusion_probability` is the prior probability that τ is not zero."""
        _draw_effect(
            self.keys.codes,
            response.residuals,
            response.precisions,
            self.arrays,
            np.empty(_SCRATCH_PER_KEY * (self.keys.n_keys + 1), np.float32),
            self.covariates.columns,
            self.coefficients,
            self.variance,
            math.log(inclusion_probability / (1 - inclusion_probability)),
            self.draws_variance,
            has_heavy_tails and self.is_learned,
            rng is not None,
            draw_kernel_seed(rng),
            keep,
        )

    def remove_from(self, response: WorkingResponse) -> None:
        response.residuals += self.arrays.weights[self.keys.codes]

    def compute_drift(self) -> float:
        """How far the weights have moved the mean score of the previous rows."""
        precisions, informations = self.arrays.previous_evidence.T
        shift = (precisions * self.arrays.weights - informations).sum()
        return float(shift / (precisions.sum() + 1e-20))

    def list_sums(self) -> list[np.ndarray]:
        """The arrays that add up over kept sweeps."""
        return [self.arrays.sums, self.coefficients.sums, self.variance[1:]]

    def compute_means(self, n_kept: int) -> tuple[np.ndarray, np.ndarray]:
        """Each key's weight for new rows, side features apart, and the covariates' coefficients."""
        coefficients = self.coefficients.sums[:, 0] / n_kept
        prior_means = self.covariates.prediction_matrix @ coefficients
        return self.arrays.sums[0] / n_kept + prior_means, coefficients

    def compute_variances(self, n_kept: int) -> tuple[np.ndarray, float]:
        """Each key's variance given all other effects, and the prior variance."""
        prior = self.variance[1] / n_kept * (_STUDENT_T_VARIANCE if self.is_learned else 1)
        return prior / (1 + prior * self.arrays.sums[1] / n_kept), prior

    def compute_evidence(self, n_kept: int) -> np.ndarray:
        """(keys, 2): the mean evidence for each key that has been seen."""
        return self.arrays.sums[1:, :-1].T / n_kept

    def is_negligible(self, n_kept: int) -> bool:
        """Whether the kept sweeps gave it nothing but its constant."""
        trends = np.abs(self.coefficients.sums[1:, 0]).sum() / n_kept
        return bool(self.variance[1] / n_kept < 0.02**2 and trends < 0.03)


class WithinIdWeights(SparseWeights):
    """Side features' weights within an id, for rows that violate a functional dependency.

    Their prior is centred on the weights between ids, which are coefficients of the `id_effect`.
    This effect's coefficients are the differences, but its evidence is for the whole weights.
    """

    def __init__(self, violations: Violations, id_effect: RandomEffect) -> None:
        super().__init__(violations.matrix, np.array([len(violations.features)]), l2=None)
        self.features, self.id_effect = violations.features, id_effect
        side_features = id_effect.covariates.side_features
        self.is_side = np.isin(self.features, side_features)
        order = np.argsort(side_features)
        positions = np.searchsorted(side_features[order], self.features[self.is_side])
        self.side_columns = id_effect.covariates.side_columns[order][positions]
        self.centres = np.zeros(len(self.features))
        self.previous_evidence = np.zeros_like(self.coefficients.previous_evidence)

    def draw(self, response: WorkingResponse, rng: np.random.Generator | None, keep: bool) -> None:
        centres, coefficients = np.zeros_like(self.centres), self.coefficients
        centres[self.is_side] = self.id_effect.coefficients.values[self.side_columns]
        coefficients.values[:] -= centres - self.centres
        self.centres = centres
        coefficients.previous_evidence[:] = self.previous_evidence
        coefficients.previous_evidence[:, 1] -= self.previous_evidence[:, 0] * centres
        precision_sums = coefficients.sums[:, 1].copy()
        super().draw(response, rng, keep)
        coefficients.sums[:, 2] += (coefficients.sums[:, 1] - precision_sums) * centres


@kernel
def _draw_effect(
    codes: Any,
    residuals: Any,
    row_precisions: Any,
    arrays: Any,
    scratch: Any,
    covariates: Any,
    coefficients: Any,
    variance: Any,
    log_odds: float,
    draws_variance: bool,
    draws_local_variances: bool,
    is_sampling: bool,
    seed: int,
    keep: bool,
) -> None:
    """Draw τ², the coefficients and the deviations. `log_odds` is the prior's for τ > 0.

    Each loop over keys touches few arrays, so that the compiler vectorises it.
    """
    one, tiny, n_keys = float32(1), float32(1e-20), len(arrays.deviations)
    weights, deviations, local_variances = arrays.weights, arrays.deviations, arrays.local_variances
    precisions, estimates = scratch[:n_keys], scratch[n_keys : 2 * n_keys]
    z_scores, marginals = scratch[2 * n_keys : 3 * n_keys], scratch[3 * n_keys : 4 * n_keys]

    # Sum each key's precisions and weighted residuals, and estimate its deviation by least squares.
    row_sums, previous = scratch[4 * n_keys :], arrays.previous_evidence
    for at in range(2 * n_keys):
        row_sums[at] = previous.flat[at]
    for row in range(len(codes)):
        slot = unsigned(2 * codes[row])
        row_sums[slot] += row_precisions[row]
        row_sums[slot + unsigned(1)] += row_precisions[row] * residuals[row]
    for key in range(n_keys):
        precisions[key] = row_sums[2 * key]
        estimates[key] = row_sums[2 * key + 1] - previous.flat[2 * key] * weights[key]
    for key in range(n_keys):
        estimates[key] /= precisions[key] + tiny
    if keep:
        for key in range(n_keys):
            arrays.sums[1, key] += precisions[key]
        for key in range(n_keys):
            arrays.sums[2, key] += precisions[key] * (estimates[key] + weights[key])
    for key in range(n_keys):
        estimates[key] += deviations[key]

    # A deviation's z-score under its conditional distribution is independent of τ and the
    # coefficients, and so can be carried across their draws.
    tau_squared = float32(variance[0])
    for key in range(n_keys):
        prior = tau_squared * local_variances[key]
        conditional_variance = prior / (one + precisions[key] * prior)
        distance = deviations[key] - estimates[key] * precisions[key] * conditional_variance
        z_scores[key] = distance / math.sqrt(conditional_variance + tiny)

    # Draw τ², then the coefficients, for which the estimates are the residuals.
    was_zero = tau_squared == 0
    if draws_variance:
        variance[0] = _draw_variance(
            precisions, estimates, local_variances, variance[0], log_odds, seed
        )
    tau_squared, changes = float32(variance[0]), row_sums[:n_keys]
    for key in range(n_keys):
        precision = precisions[key]
        marginals[key] = precision / (one + precision * tau_squared * local_variances[key])
    for key in range(n_keys):
        changes[key] = estimates[key] - deviations[key]
    draw_coefficients(
        covariates, coefficients, estimates, marginals, is_sampling, seed - 2**40, keep
    )

    # Draw the deviations.
    carried = float32(0 if was_zero or not is_sampling else _OVER_RELAXATION)
    fresh = float32(0 if not is_sampling else math.sqrt(1 - carried**2))
    means = marginals
    for key in range(n_keys):
        means[key] *= estimates[key] * tau_squared * local_variances[key]
    for key in range(n_keys):
        prior = tau_squared * local_variances[key]
        z_score = carried * z_scores[key] + fresh * normal(seed + 2**40, key)
        deviations[key] = means[key] + z_score * math.sqrt(prior / (one + precisions[key] * prior))
    for key in range(n_keys):
        changes[key] += deviations[key] - estimates[key]
    for key in range(n_keys):
        weights[key] += changes[key]
    for row in range(len(codes)):
        residuals[row] -= changes[unsigned(codes[row])]
    if keep:
        variance[1] += tau_squared
        for key in range(n_keys):
            arrays.sums[0, key] += means[key]
    if draws_local_variances and tau_squared > 0:
        for key in range(n_keys):
            rate = float32(2.5) + float32(0.5) * deviations[key] ** 2 / tau_squared
            local_variances[key] = rate / (gamma_3(seed + 2**41, key) + float32(1e-3))


@piece
def _draw_variance(
    precisions: Any,
    estimates: Any,
    local_variances: Any,
    variance: float,
    log_odds: float,
    seed: int,
) -> float:
    """Metropolis steps on τ²: a random walk in log τ, and jumps to and from zero."""
    n_keys, log_median = len(estimates), 2 * math.log(_MEDIAN_SCALE)
    for step in range(0, 2 * min(12, 1 + 3000 // n_keys), 2):
        kind, move = uniform(seed, step), normal(seed, step)
        if variance == 0:
            proposed, log_ratio = math.exp(log_median + 2 * _LOG_SCALE_STD * move), log_odds
        elif kind < 0.25:
            proposed, log_ratio = 0.0, -log_odds
        else:
            proposed = variance * math.exp(move * 2 * (1 + n_keys) ** (-0.7 * (kind - 0.25)))
            log_ratio = (math.log(variance) - log_median) ** 2
            log_ratio -= (math.log(proposed) - log_median) ** 2
            log_ratio /= 8 * _LOG_SCALE_STD**2
        if variance == 0 and kind >= 0.25:  # leaving zero is tried as often as entering it
            continue
        gain = _compute_likelihood_gain(
            precisions, estimates, local_variances, float32(variance), float32(proposed)
        )
        if math.log(uniform(seed, step + 1)) < gain + log_ratio:
            variance = proposed
    return variance


@piece
def _compute_likelihood_gain(
    precisions: Any, estimates: Any, local_variances: Any, old: Any, new: Any
) -> Any:
    """The change in log likelihood, deviations integrated out, as τ² goes from `old` to `new`."""
    gain, one = float32(0), float32(1)
    for key in range(len(estimates)):
        scaled = precisions[key] * local_variances[key]
        before, after = one + scaled * old, one + scaled * new
        explained = estimates[key] ** 2 * precisions[key] * scaled * (new - old)
        gain += explained / (before * after) - log(after / before)
    return gain / 2
