"""Stacking and calibration: small dense regressions on a model's scores for holdout rows."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, softmax

NO_BLEND = np.array([0.0, 1.0, 0.0])
"""The result of `fit_blend` that keeps the first score as it is."""

_L2_GRID = 2.0 ** np.arange(1, 15)
_MIN_CORRECTION_GAIN = 3
"""In log likelihood, beyond what so many coefficients gain by chance."""
_SCORE_INPUT_SCALE = 10
"""A score is one input among hundreds, and must be penalised far less than they are."""
_MIN_BLEND_GAIN = 1.5
_L2_TOWARDS_EVEN_BLEND = 1000
_EVENTS_FOR_EQUAL_TRUST = 200
"""With this many rows outside the commonest class, labels count as much as the posterior does."""


def fit_calibration(
    scores: np.ndarray, probabilities: np.ndarray, labels: np.ndarray, sample_weight: np.ndarray
) -> tuple[float, np.ndarray]:
    """Platt scaling of posterior mean `scores`: one scale, and a shift for each output.

    The posterior mean of the `probabilities` is well calibrated, but the probability of the mean
    score is too extreme. A scale and shift make up nearly all of the difference. They are fitted to
    soft targets, which mix those `probabilities` with the `labels`.
    """
    n_rows, n_outputs = scores.shape
    n_events = n_rows - np.bincount(labels.astype(np.intp)).max()
    label_share = n_events / (n_events + _EVENTS_FOR_EQUAL_TRUST)
    targets = (1 - label_share) * probabilities
    targets[np.arange(n_rows), labels.astype(np.intp)] += label_share
    by_class = np.column_stack([np.zeros(n_rows), scores]) if n_outputs == 1 else scores
    identity = np.append(1.0, np.zeros(by_class.shape[1]))

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        fitted = softmax(parameters[0] * by_class + parameters[1:], axis=1)
        errors = sample_weight[:, None] * (fitted - targets)
        change = parameters - identity  # has a weak ridge, for scores that are all alike
        log_likelihoods = (targets * np.log(fitted + 1e-300)).sum(axis=1)
        loss = -sample_weight @ log_likelihoods + change @ change / 20
        return loss, np.append(np.sum(errors * by_class), errors.sum(axis=0)) + change / 10

    bounds = [(0.05, 1.5)] + [(None, None)] * by_class.shape[1]
    scale, *shifts = minimize(compute_loss_and_gradient, identity, jac=True, bounds=bounds).x
    return float(scale), np.diff(shifts) if n_outputs == 1 else np.array(shifts)


def fit_blend(
    first: np.ndarray, second: np.ndarray, labels: np.ndarray, sample_weight: np.ndarray
) -> np.ndarray:
    """Stack two binary classifiers' scores: a shift, the `first`'s weight and the `second`'s.

    Returns `NO_BLEND` if chance could give as much gain.
    """
    mean = first.mean()
    inputs = np.column_stack([np.ones(len(first)), first - mean, second - first]).astype(np.float32)
    coefficients = fit_logistic_ridge(inputs, labels, sample_weight, 5, offsets=first)
    _, stretch, share = coefficients
    before = _sum_log_loss(first, labels, sample_weight)
    after = _sum_log_loss(first + inputs @ coefficients, labels, sample_weight)
    if before - after < _MIN_BLEND_GAIN or share <= 0 or 1 + stretch <= 0:
        return NO_BLEND
    # Once both count, few rows cannot tell a much better blend than the even one.
    shift, stretch, share = fit_logistic_ridge(
        inputs, labels, sample_weight, _L2_TOWARDS_EVEN_BLEND, offsets=(first + second) / 2
    )
    share = np.clip(share + 0.5, 0, 0.9 * (1 + stretch))
    return np.array([shift - stretch * mean, 1 + stretch - share, share])


def fit_correction(
    inputs: np.ndarray,
    base_scores: np.ndarray,
    scores: np.ndarray,
    targets: np.ndarray,
    sample_weight: np.ndarray,
    noise_variance: float | None = None,
) -> tuple[np.ndarray, float] | None:
    """A ridge regression of what to add to `scores`, or None if nothing clearly gains.

    Returns coefficients for `inputs`, whose first is the constant 1, and one for `base_scores`,
    which are a part of `scores`. Without `noise_variance` the targets are binary.
    """
    mean = base_scores.mean()
    inputs = np.column_stack([inputs, (base_scores - mean) * _SCORE_INPUT_SCALE]).astype(np.float32)
    hessian, gradient = _sum_derivatives(
        inputs, *compute_gradients(scores, targets, sample_weight, noise_variance)
    )
    l2, gain = _select_l2(hessian, gradient, _L2_GRID / (noise_variance or 1))
    if gain < _MIN_CORRECTION_GAIN:
        return None
    if noise_variance is None:
        coefficients = fit_logistic_ridge(inputs, targets, sample_weight, l2, offsets=scores)
    else:
        coefficients = np.linalg.solve(hessian + np.diag([0] + [l2] * (len(hessian) - 1)), gradient)
    base_coefficient = float(coefficients[-1] * _SCORE_INPUT_SCALE)
    coefficients[0] -= base_coefficient * mean
    return coefficients[:-1], base_coefficient


def fit_logistic_ridge(
    inputs: np.ndarray,
    targets: np.ndarray,
    sample_weight: np.ndarray,
    l2: float,
    offsets: np.ndarray | float = 0,
) -> np.ndarray:
    """Logistic regression by Newton's method with step halving. Input 0 is the constant 1."""
    ridge = np.append(1e-3, np.full(inputs.shape[1] - 1, l2))

    def predict(coefficients: np.ndarray) -> np.ndarray:
        return offsets + inputs @ coefficients.astype(np.float32)

    def compute_loss(coefficients: np.ndarray) -> float:
        penalty = ridge @ coefficients**2 / 2
        return _sum_log_loss(predict(coefficients), targets, sample_weight) + penalty

    coefficients = np.zeros(inputs.shape[1])
    if np.ndim(offsets) == 0:
        positives, negatives = sample_weight @ targets, sample_weight @ (1 - targets)
        coefficients[0] = np.log((positives + 0.5) / (negatives + 0.5))
    for _ in range(12):
        hessian, gradient = _sum_derivatives(
            inputs, *compute_gradients(predict(coefficients), targets, sample_weight, None)
        )
        gradient -= ridge * coefficients
        step, loss = np.linalg.solve(hessian + np.diag(ridge), gradient), compute_loss(coefficients)
        while compute_loss(coefficients + step) > loss and step @ gradient > 1e-3:
            step /= 2
        coefficients += step
        if step @ gradient < 0.5:
            break
    return coefficients


def compute_gradients(
    scores: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray, noise_variance: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's gradient and negative hessian of the log likelihood, with respect to its score.

    The likelihood is Gaussian with `noise_variance`, or logistic if that is None.
    """
    if noise_variance is not None:
        return sample_weight * (targets - scores) / noise_variance, sample_weight / noise_variance
    probabilities = expit(scores)
    hessians = sample_weight * probabilities * (1 - probabilities)
    return sample_weight * (targets - probabilities), hessians


def _sum_log_loss(scores: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray) -> float:
    return sample_weight @ (np.logaddexp(0, scores) - targets * scores)


def _sum_derivatives(
    inputs: np.ndarray, gradients: np.ndarray, hessians: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The log likelihood's negative Hessian and gradient, with respect to the coefficients."""
    scaled = inputs * np.sqrt(hessians, dtype=np.float32)[:, None]
    return (scaled.T @ scaled).astype(float), (gradients.astype(np.float32) @ inputs).astype(float)


def _select_l2(hessian: np.ndarray, gradient: np.ndarray, grid: np.ndarray) -> tuple[float, float]:
    """The penalty that Akaike's criterion prefers for a quadratic loss, and its expected gain."""
    means = hessian[0, 1:] / (hessian[0, 0] + 1e-9)  # the intercept is not penalised
    eigenvalues, eigenvectors = np.linalg.eigh(hessian[1:, 1:] - np.outer(means, hessian[0, 1:]))
    eigenvalues = np.maximum(eigenvalues, 0)
    projected = eigenvectors.T @ (gradient[1:] - means * gradient[0])
    penalised = eigenvalues + grid[:, None]
    steps = projected / penalised
    gains = (steps * projected - eigenvalues * steps**2 / 2 - eigenvalues / penalised).sum(axis=1)
    return float(grid[gains.argmax()]), float(gains.max())
