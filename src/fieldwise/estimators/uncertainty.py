"""Predictive spreads and intervals, from a score's mean and variance."""

import numpy as np
from scipy.special import expit, logit, ndtri

from fieldwise.model.losses import Link


def _deviations(
    link: Link, scores: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Values and their spreads; for a classifier, each class's log odds against the rest."""
    predictions = link.predictions(scores)
    if not link.is_classifier:
        return predictions, link.scale * np.sqrt(variances[:, 0])
    if link.n_outputs == 1:
        return link.raw_scores(scores)[:, 0], np.sqrt(variances[:, 0])
    chances = np.clip(predictions, 1e-15, 1 - 1e-15)
    weighted = chances**2 * variances
    rivals = np.maximum(0, weighted.sum(axis=1, keepdims=True) - weighted) / (1 - chances) ** 2
    return logit(chances), np.sqrt(
        variances + np.minimum(rivals, variances.max(axis=1, keepdims=True))
    )


def predictive_interval(
    link: Link, scores: np.ndarray, variances: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray]:
    centres, spreads = _deviations(link, scores, variances)
    reach = ndtri((1 + level) / 2) * spreads
    if link.is_classifier:
        return expit(centres - reach), expit(centres + reach)
    return centres - reach, centres + reach


def predictive_std(link: Link, scores: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The standard deviation of a value, or of a probability."""
    centres, spreads = _deviations(link, scores, variances)
    if not link.is_classifier:
        return spreads
    points, weights = np.polynomial.hermite_e.hermegauss(9)
    chances = expit(centres[..., None] + spreads[..., None] * points)
    weights /= weights.sum()
    return np.sqrt((chances - (chances @ weights)[..., None]) ** 2 @ weights)
