"""Small dense regressions that join scores and target rates into one score."""

import numpy as np
from scipy.special import expit

_RIDGES = 2.0 ** np.arange(1, 15)
_LEAST_GAIN = 3
"""In log likelihood, beyond what so many coefficients gain by chance."""
_SCORE_SIZE = 10
"""A score is one input among hundreds, and must be held back far less than they are."""


def logistic_ridge(
    inputs: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    l2: float,
    offsets: np.ndarray | float = 0,
) -> np.ndarray:
    """The first input is the constant 1. Newton's method, with steps halved until they gain."""
    ridge = np.append(1e-3, np.full(inputs.shape[1] - 1, l2))

    def loss(coefficients: np.ndarray) -> float:
        scores = offsets + inputs @ coefficients.astype(np.float32)
        return weights @ (np.logaddexp(0, scores) - targets * scores) + ridge @ coefficients**2 / 2

    coefficients = np.zeros(inputs.shape[1])
    coefficients[0] = np.log((weights @ targets + 0.5) / (weights @ (1 - targets) + 0.5))
    coefficients[0] *= np.ndim(offsets) == 0
    for _ in range(12):
        chances = expit(offsets + inputs @ coefficients.astype(np.float32))
        gram, pull = _sums(inputs, weights * (targets - chances), weights * chances * (1 - chances))
        pull -= ridge * coefficients
        step, before = np.linalg.solve(gram + np.diag(ridge), pull), loss(coefficients)
        while loss(coefficients + step) > before and step @ pull > 1e-3:
            step /= 2
        coefficients += step
        if step @ pull < 0.5:
            break
    return coefficients


def _sums(
    inputs: np.ndarray, slopes: np.ndarray, curvatures: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The log likelihood's negative Hessian, and its gradient."""
    scaled = inputs * np.sqrt(curvatures, dtype=np.float32)[:, None]
    return (scaled.T @ scaled).astype(float), (slopes.astype(np.float32) @ inputs).astype(float)


def _best_ridge(gram: np.ndarray, pull: np.ndarray, ridges: np.ndarray) -> tuple[float, float]:
    """The ridge that Akaike's criterion prefers for a quadratic loss, and its gain on new rows."""
    means = gram[0, 1:] / (gram[0, 0] + 1e-9)  # the constant is free
    sizes, directions = np.linalg.eigh(gram[1:, 1:] - np.outer(means, gram[0, 1:]))
    sizes, pulls = np.maximum(sizes, 0), directions.T @ (pull[1:] - means * pull[0])
    held_back = sizes + ridges[:, None]
    steps = pulls / held_back
    gains = (steps * pulls - sizes * steps**2 / 2 - sizes / held_back).sum(axis=1)
    return float(ridges[gains.argmax()]), float(gains.max())


def slopes_of(
    scores: np.ndarray, targets: np.ndarray, weights: np.ndarray, noise: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's gradient of the log likelihood, and its curvature: for normal `noise` of this
    variance, or else for two classes."""
    if noise is not None:
        return weights * (targets - scores) / noise, weights / noise
    chances = expit(scores)
    return weights * (targets - chances), weights * chances * (1 - chances)


def correction(
    inputs: np.ndarray,
    own: np.ndarray,
    scores: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    noise: float | None = None,
) -> tuple[np.ndarray, float] | None:
    """What to add to held-out `scores`: coefficients for `inputs`, and one for `own`, which is a
    part of those scores. None if nothing clearly gains."""
    middle = own.mean()
    inputs = np.column_stack([inputs, (own - middle) * _SCORE_SIZE]).astype(np.float32)
    gram, pull = _sums(inputs, *slopes_of(scores, targets, weights, noise))
    l2, gain = _best_ridge(gram, pull, _RIDGES / (noise or 1))
    if gain < _LEAST_GAIN:
        return None
    if noise is None:
        found = logistic_ridge(inputs, targets, weights, l2, offsets=scores)
    else:
        found = np.linalg.solve(gram + np.diag([0] + [l2] * (len(gram) - 1)), pull)
    stretch = float(found[-1] * _SCORE_SIZE)
    found[0] -= stretch * middle
    return found[:-1], stretch
