"""Make a classifier's mean score as sure as its draws are together, and no surer.

The mean of the draws' probabilities is well calibrated; the probability of their mean score is too
extreme. One scale on the score, with a shift, makes up nearly all of the difference.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

_EVENTS_WORTH_THE_DRAWS = 200
"""With this many rows outside the commonest class, labels count as much as the draws do."""


def fitted_scale(
    scores: np.ndarray, chances: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """The scale, and shift by output, for the mean `scores` of rows that the sampler did not see.

    They are fitted to a blend of the draws' mean `chances` and the `labels`.
    """
    n_rows, n_outputs = scores.shape
    n_events = n_rows - np.bincount(labels.astype(np.intp)).max()
    trust = n_events / (n_events + _EVENTS_WORTH_THE_DRAWS)
    targets = (1 - trust) * chances
    targets[np.arange(n_rows), labels.astype(np.intp)] += trust
    by_class = np.column_stack([np.zeros(n_rows), scores]) if n_outputs == 1 else scores
    parameters = np.append(1.0, np.zeros(by_class.shape[1]))

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        fitted = softmax(parameters[0] * by_class + parameters[1:], axis=1)
        errors = weights[:, None] * (fitted - targets)
        # A weak pull towards no change, for scores that are all alike.
        change = parameters - np.append(1.0, np.zeros(by_class.shape[1]))
        loss = -weights @ (targets * np.log(fitted + 1e-300)).sum(axis=1) + change @ change / 20
        return loss, np.append(np.sum(errors * by_class), errors.sum(axis=0)) + change / 10

    bounds = [(0.05, 1.5)] + [(None, None)] * by_class.shape[1]
    scale, *shifts = minimize(loss_and_gradient, parameters, jac=True, bounds=bounds).x
    return float(scale), np.diff(shifts) if n_outputs == 1 else np.array(shifts)
