"""The predictive variance of a model, and the intervals and standard deviations that it gives.

A score is taken to be normally distributed. The functions take its means `scores` and its
`variances`, both (rows, outputs) in kernel units.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # it imports `special` on first use, which spares a scorer's start

from fieldwise.model.losses import Link

_QUADRATURE_NODES = 9


@dataclass(frozen=True, eq=False)
class PredictiveVariance:
    """The posterior variance of a score, which adds up over a row as linear weights do:

    variance = base + Σ features[i] xᵢ² + Σ crosses[the row's combinations]
    """

    noise: float
    """The variance of a regression's target around its true score."""
    base: np.ndarray
    """float32 (outputs,)"""
    features: np.ndarray
    """float32 (features, outputs)"""
    crosses: np.ndarray
    """float32, shaped like the crosses' weights."""

    def rescale(self, factor: float) -> PredictiveVariance:
        """Return the variance of scores that are `factor` times as large."""
        square = np.float32(factor**2)
        return PredictiveVariance(
            self.noise * factor**2,
            self.base * square,
            self.features * square,
            self.crosses * square,
        )


def compute_interval(
    link: Link, scores: np.ndarray, variances: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """The bounds of the central interval of mass `level`, for a target or for a probability."""
    means, stds = _approximate_normal(link, scores, variances)
    half_widths = scipy.special.ndtri((1 + level) / 2) * stds
    lower, upper = means - half_widths, means + half_widths
    if link.is_classifier:
        return scipy.special.expit(lower), scipy.special.expit(upper)
    return lower, upper


def compute_std(link: Link, scores: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The standard deviation of a target, or of a probability by Gauss-Hermite quadrature."""
    means, stds = _approximate_normal(link, scores, variances)
    if not link.is_classifier:
        return stds
    nodes, weights = np.polynomial.hermite_e.hermegauss(_QUADRATURE_NODES)
    probabilities = scipy.special.expit(means[..., None] + stds[..., None] * nodes)
    weights /= weights.sum()
    return np.sqrt((probabilities - (probabilities @ weights)[..., None]) ** 2 @ weights)


def _approximate_normal(
    link: Link, scores: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of the target, or of each class's one-vs-rest log odds."""
    predictions = link.predictions(scores)
    if not link.is_classifier:
        return predictions, link.scale * np.sqrt(variances[:, 0])
    if link.n_outputs == 1:
        return link.raw_scores(scores)[:, 0], np.sqrt(variances[:, 0])
    # The delta method gives the variance of the log-sum-exp of the other classes' scores.
    probabilities = np.clip(predictions, 1e-15, 1 - 1e-15)
    weighted = probabilities**2 * variances
    rest = np.maximum(0, weighted.sum(axis=1, keepdims=True) - weighted) / (1 - probabilities) ** 2
    rest = np.minimum(rest, variances.max(axis=1, keepdims=True))
    return scipy.special.logit(probabilities), np.sqrt(variances + rest)
