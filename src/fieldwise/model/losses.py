"""Losses and their links, each written once for every model and solver.

With score s and target y, kernels minimise

    logistic   log(1 + exp(s)) - y s            y is 0 or 1
    softmax    log Σ exp(s_c) - s_y             y is a class number
    squared    (s - y)² / 2                     y is standardised
    poisson    exp(s) - y s + y log(y) - y      y is divided by its mean
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy  # it imports `special` on first use, which spares a scorer's start
from numba import float32

from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.elementary import exp, log

LOSSES = ("logistic", "softmax", "squared", "poisson")
LOGISTIC, SOFTMAX, SQUARED, POISSON = range(4)
LOGITS_PER_PROBIT = 1.702
"""The logistic function of this times s is within 0.01 of the normal CDF of s."""


@piece
def loss_and_gradient(code: int, scores: Any, target: Any) -> Any:
    """Return one row's loss, and overwrite its `scores` with d loss / d score."""
    score, one = scores[0], float32(1)
    if code == LOGISTIC:
        odds = exp(-abs(score))
        scores[0] = (one if score >= 0 else odds) / (one + odds) - target
        return log(one + odds) + (score if score >= 0 else float32(0)) - target * score
    if code == SQUARED:
        scores[0] = score - target
        return float32(0.5) * scores[0] * scores[0]
    if code == POISSON:
        scores[0] = exp(score if score < 40 else float32(40)) - target
        return scores[0] + target * (log(target) - score) if target > 0 else scores[0]
    for output in range(len(scores)):  # softmax: subtract the largest score, against overflow
        score = scores[output] if scores[output] > score else score
    margin, total = score - scores[int(target)], score - score
    for output in range(len(scores)):
        scores[output] = exp(scores[output] - score)
        total += scores[output]
    for output in range(len(scores)):
        scores[output] /= total
    scores[int(target)] -= one
    return margin + log(total)


@kernel
def _row_losses(code: int, scores: Any, targets: Any, losses: Any) -> None:
    for row in range(len(targets)):
        losses[row] = loss_and_gradient(code, scores[row], targets[row])


@dataclass(frozen=True)
class Link:
    """A loss, its link function, and the map `offset + scale * s` from kernel to raw scores.

    Kernels train on standardised targets, so that one default learning rate and penalty suit all.
    """

    loss: str
    n_outputs: int = 1
    offset: float = 0.0
    scale: float = 1.0
    is_probit: bool = False
    low: float | None = None
    high: float | None = None
    """The last three are for models from libFM, which has a probit link and clips predictions."""

    def as_trainable(self) -> Self:
        """This link without libFM's probit and clipping, for which kernels have no loss."""
        return replace(self, is_probit=False, low=None, high=None)

    @classmethod
    def for_targets(cls, loss: str, y: np.ndarray, sample_weight: np.ndarray | None) -> Self:
        """Fit the link that standardises the regression targets `y`."""
        size = float(np.abs(y).max()) or 1.0  # so that no sum or square overflows
        mean = float(np.average(y / size, weights=sample_weight))
        if loss == "poisson":
            return cls(loss, offset=math.log(mean * size))
        std = math.sqrt(np.average((y / size - mean) ** 2, weights=sample_weight))
        return cls(loss, offset=mean * size, scale=size * (std if std > 1e-14 else 1))

    @property
    def code(self) -> int:
        return LOSSES.index(self.loss)

    @property
    def is_classifier(self) -> bool:
        return self.loss in ("logistic", "softmax")

    @property
    def loss_name(self) -> str:
        names = {"squared": "mean squared error", "poisson": "Poisson deviance"}
        return names.get(self.loss, "log loss")

    def scale_targets(self, y: np.ndarray) -> np.ndarray:
        """Convert targets to kernel units."""
        if self.loss == "poisson":
            return y / math.exp(self.offset)
        return (y - self.offset) / self.scale if self.loss == "squared" else y.astype(np.float64)

    def best_constant(self, targets: np.ndarray, sample_weight: np.ndarray | None) -> np.ndarray:
        """The scores of the intercept-only model, for `targets` in kernel units."""
        if not self.is_classifier:
            return np.zeros(1)
        n_classes = max(2, self.n_outputs)
        counts = np.bincount(targets.astype(np.intp), sample_weight, minlength=n_classes)
        logs = np.log(np.where(counts > 0, counts, 0.5))
        return logs[1:] - logs[0] if self.loss == "logistic" else logs - logs.mean()

    def mean_squared_gradient(self, targets: np.ndarray, sample_weight: np.ndarray) -> float:
        """The mean of |d loss / d score|² for the intercept-only model."""
        if not self.is_classifier:
            mean = 1 if self.loss == "poisson" else 0
            return float(np.average((targets - mean) ** 2, weights=sample_weight))
        counts = np.bincount(targets.astype(np.intp), sample_weight, minlength=2) + 0.5
        gini = 1 - float(np.sum((counts / counts.sum()) ** 2))
        return gini / 2 if self.loss == "logistic" else gini

    def raw_scores(self, scores: np.ndarray) -> np.ndarray:
        """Convert scores from kernel units to the user's."""
        raw = np.multiply(scores, self.scale, dtype=np.float64)
        raw += self.offset
        return raw

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        """Expected values (n,) or class probabilities (n, classes), from kernel scores."""
        raw = self.raw_scores(scores)
        if self.is_probit:
            return scipy.special.ndtr(raw * [-1, 1])
        if self.low is not None:
            return np.clip(raw[:, 0], self.low, self.high)
        if self.loss == "logistic":
            # NumPy's exp is vectorised, and SciPy's expit is not.
            probabilities, odds = np.empty((len(raw), 2)), np.negative(raw, out=raw)[:, 0]
            np.exp(np.minimum(odds, 700, out=odds), out=odds)
            np.reciprocal(np.add(odds, 1, out=odds), out=probabilities[:, 1])
            np.subtract(1, probabilities[:, 1], out=probabilities[:, 0])
            return probabilities
        if self.loss == "softmax":
            return scipy.special.softmax(raw, axis=1)
        return np.exp(np.minimum(raw[:, 0], 700)) if self.loss == "poisson" else raw[:, 0]

    def row_losses(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The loss of each row, in kernel units."""
        losses = np.empty(len(targets))
        _row_losses(self.code, np.array(scores, "f8", order="C"), targets.astype("f8"), losses)
        return losses

    def to_user_loss(self, mean_loss: float) -> float:
        """Convert a mean loss from kernel units to the loss that `loss_name` names."""
        if self.loss == "poisson":
            return 2 * math.exp(self.offset) * mean_loss
        return 2 * self.scale * self.scale * mean_loss if self.loss == "squared" else mean_loss
