"""Stacking and calibration: small dense regressions on a model's scores for holdout rows."""

from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import LinearConstraint, minimize
from scipy.special import expit, log_softmax

from fieldwise.model.losses import Link
from fieldwise.training.holdout import ValidationSet

_L2_GRID = 2.0 ** np.arange(1, 15)
_MIN_CORRECTION_GAIN = 3
"""In log likelihood, beyond what so many coefficients gain by chance."""
_SCORE_INPUT_SCALE = 10
"""A score is one input among hundreds, and must be penalised far less than they are."""
_L2_TOWARDS_EVEN, _WEAK_L2 = 30, 2
_MIN_SHARE = 0.08
"""A learner with less of the weight is not worth its time and size."""
_MIN_WEIGHT, _MAX_WEIGHT = 0.05, 1.5
"""Of the first learner, and of all of a classifier's learners together."""
_EVENTS_FOR_EQUAL_TRUST = 200
"""With this many rows outside the commonest class, labels count as much as the prior does."""


class Stack(NamedTuple):
    """score = Σ weights[learner] · the learner's score + shift + trend_share · the trend"""

    weights: np.ndarray
    shift: np.ndarray
    """By output."""
    trend_share: float
    scores: np.ndarray
    """That score for the validation rows."""


def fit_stack(
    scores: np.ndarray, validation: ValidationSet, link: Link, trend: np.ndarray | None = None
) -> Stack:
    """Stack learners by their `scores`, (learners, rows, outputs), and drop those that add little.

    The first learner always stays. A regression's weights sum to 1. A classifier's are free, and
    with the shift they calibrate it, as Platt scaling does.
    """
    targets = validation.examples.targets[:, None]
    if link.is_classifier:
        targets = (targets == np.arange(max(2, link.n_outputs))).astype(float)
    trend = np.zeros(scores.shape[1:]) if trend is None else trend
    kept = list(range(len(scores)))
    while True:
        # With a strong prior, a useless learner would keep its place.
        stack = _StackLoss(scores[kept], trend, targets, validation, link, _WEAK_L2).minimise()
        if stack.weights[1:].min(initial=np.inf) >= _MIN_SHARE * stack.weights.sum():
            break
        del kept[1 + stack.weights[1:].argmin()]
    if link.is_classifier:
        # Few events cannot tell a better stack than the even one, so it is mixed into the labels.
        n_events = len(targets) - targets.sum(axis=0).max()
        label_share = n_events / (n_events + _EVENTS_FOR_EQUAL_TRUST)
        even = link.predictions(scores[kept].mean(axis=0))
        targets = label_share * targets + (1 - label_share) * even
    stack = _StackLoss(scores[kept], trend, targets, validation, link).minimise()
    weights = np.zeros(len(scores))
    weights[kept] = stack.weights
    return stack._replace(weights=weights)


def match_probabilities(
    scores: np.ndarray, probabilities: np.ndarray, validation: ValidationSet, link: Link
) -> Stack:
    """The scale and shift at which a sampler's mean `scores` give its mean `probabilities`.

    Those are well calibrated, where the probability of the mean score is too extreme.
    """
    no_drift = validation._replace(is_latest=np.zeros(len(scores), bool))
    return _StackLoss(scores[None], np.zeros_like(scores), probabilities, no_drift, link).minimise()


class _StackLoss:
    """The negative log posterior of a stack, whose prior weighs all learners alike.

    Its parameters are the weights, the trend's share, and for a classifier two shifts. The second
    takes up the drift of the latest rows, which the final model has learned.
    """

    def __init__(
        self,
        scores: np.ndarray,
        trend: np.ndarray,
        targets: np.ndarray,
        validation: ValidationSet,
        link: Link,
        l2: float = _L2_TOWARDS_EVEN,
    ) -> None:
        self.l2 = l2
        self.targets, self.link, self.is_latest = targets, link, validation.is_latest
        weights = validation.examples.sample_weight
        self.sample_weight = weights * weights.sum() / (weights @ weights)  # sums to the ESS
        self.centre = np.average(scores.mean(axis=0), axis=0, weights=weights)
        self.inputs = np.concatenate([scores - self.centre, trend[None]])
        self.n_learners = len(scores)
        self.prior = np.append(np.full(len(scores), 1 / len(scores)), 0)

    def minimise(self) -> Stack:
        n_learners, n_shifts = self.n_learners, 2 * self.link.n_outputs
        start, size = np.append(self.prior, np.zeros(n_shifts)), self.sample_weight.sum()
        bounds: list[Any] = [(_MIN_WEIGHT, None)] + [(0, None)] * (n_learners - 1) + [(0, 1)]
        bounds += [(None, None) if self.link.is_classifier else (0, 0)] * n_shifts
        is_weight = np.arange(len(start)) < n_learners
        lowest, highest = (0, _MAX_WEIGHT) if self.link.is_classifier else (1, 1)

        def evaluate(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = self._evaluate(parameters)
            return loss / size, gradient / size

        total = LinearConstraint(is_weight, lowest, highest)
        options = {"ftol": 1e-8}
        best = minimize(
            evaluate, start, jac=True, bounds=bounds, constraints=total, options=options
        ).x
        best = best if np.isfinite(best).all() else start
        trend_share = float(best[n_learners]) * (best[n_learners] > 0.01)
        weights, shift = best[:n_learners], best[n_learners + 1 :][: self.link.n_outputs]
        scores = self.centre + shift + np.tensordot(best[: n_learners + 1], self.inputs, 1)
        return Stack(weights, shift + self.centre * (1 - weights.sum()), float(trend_share), scores)

    def _evaluate(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights, shifts = np.split(parameters, [self.n_learners + 1])
        shift, drift = shifts.reshape(2, -1)
        scores = self.centre + shift + np.tensordot(weights, self.inputs, 1)
        scores[self.is_latest] += drift
        if self.link.is_classifier:
            by_class = np.pad(scores, ((0, 0), (self.link.n_outputs == 1, 0)))
            logs = log_softmax(by_class, axis=1)
            loss = -self.sample_weight @ (self.targets * logs).sum(axis=1)
            errors = (np.exp(logs) - self.targets)[:, -self.link.n_outputs :]
        else:  # with the noise variance at its best
            size, errors = self.sample_weight.sum(), scores - self.targets
            variance = self.sample_weight @ errors[:, 0] ** 2 / size + 1e-12
            loss, errors = size / 2 * np.log(variance), errors / variance
        errors = errors * self.sample_weight[:, None]
        distances = weights - self.prior
        loss += self.l2 * distances @ distances / 2 + shifts @ shifts / 20
        by_weight = np.tensordot(self.inputs, errors, 2) + self.l2 * distances
        by_shift = np.append(errors.sum(axis=0), errors[self.is_latest].sum(axis=0)) + shifts / 10
        return loss, np.append(by_weight, by_shift)


class Correction(NamedTuple):
    coefficients: np.ndarray
    base_coefficient: float
    degrees_of_freedom: float


def fit_correction(
    inputs: np.ndarray,
    base_scores: np.ndarray,
    scores: np.ndarray,
    targets: np.ndarray,
    sample_weight: np.ndarray,
    noise_variance: float | None = None,
) -> Correction | None:
    """A ridge regression of what to add to `scores`, or None if nothing clearly gains.

    Returns coefficients for `inputs`, whose first is the constant 1, and one for `base_scores`,
    which are a part of `scores`. Without `noise_variance` the targets are binary.
    """
    mean = base_scores.mean()
    inputs = np.column_stack([inputs, (base_scores - mean) * _SCORE_INPUT_SCALE]).astype(np.float32)
    hessian, gradient = _sum_derivatives(
        inputs, *compute_gradients(scores, targets, sample_weight, noise_variance)
    )
    l2, gain, degrees_of_freedom = _select_l2(hessian, gradient, _L2_GRID / (noise_variance or 1))
    if gain < _MIN_CORRECTION_GAIN:
        return None
    if noise_variance is None:
        coefficients = fit_logistic_ridge(inputs, targets, sample_weight, l2, offsets=scores)
    else:
        coefficients = np.linalg.solve(hessian + np.diag([0] + [l2] * (len(hessian) - 1)), gradient)
    base_coefficient = float(coefficients[-1] * _SCORE_INPUT_SCALE)
    coefficients[0] -= base_coefficient * mean
    return Correction(coefficients[:-1], base_coefficient, degrees_of_freedom)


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


def _select_l2(
    hessian: np.ndarray, gradient: np.ndarray, grid: np.ndarray
) -> tuple[float, float, float]:
    """The penalty that Akaike's criterion prefers, its expected gain and its degrees of freedom."""
    means = hessian[0, 1:] / (hessian[0, 0] + 1e-9)  # the intercept is not penalised
    eigenvalues, eigenvectors = np.linalg.eigh(hessian[1:, 1:] - np.outer(means, hessian[0, 1:]))
    eigenvalues = np.maximum(eigenvalues, 0)
    projected = eigenvectors.T @ (gradient[1:] - means * gradient[0])
    penalised = eigenvalues + grid[:, None]
    steps = projected / penalised
    gains = (steps * projected - eigenvalues * steps**2 / 2 - eigenvalues / penalised).sum(axis=1)
    best = gains.argmax()
    return float(grid[best]), float(gains[best]), float(np.sum(eigenvalues / penalised[best]))
