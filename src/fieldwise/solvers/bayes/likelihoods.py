"""Turn targets into the residuals and precisions of a Gaussian regression."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.elementary import exp, log
from fieldwise.solvers.bayes.noise import new_seed, normal, uniform


@dataclass
class Working:
    """One output's regression, as float32 arrays with a number per row."""

    targets: np.ndarray
    residuals: np.ndarray
    precisions: np.ndarray
    """0 for a row that is held out: its score is followed, but it teaches nothing."""

    @classmethod
    def blank(cls, n_rows: int) -> Working:
        return cls(*np.zeros((3, n_rows), np.float32))

    @property
    def scores(self) -> np.ndarray:
        return self.targets - self.residuals


class Gaussian:
    """Squared loss, with a noise precision that is drawn too."""

    def __init__(self, targets: np.ndarray, earlier: np.ndarray) -> None:
        self.targets = targets.astype(np.float32)
        self.earlier = earlier
        """The number of rows and their summed squared errors, in training before this."""
        self.variance = 1.0
        self.evidence = earlier

    def refresh(
        self, output: int, workings: list[Working], weights: np.ndarray, rng: Any | None
    ) -> float:
        """Set the output's targets and precisions, and return the summed loss.

        Without `rng` nothing is drawn.
        """
        working = workings[output]
        if not working.targets.any():
            working.residuals += self.targets
            working.targets[:] = self.targets
        squares = _weighted_squares(working.residuals, weights)
        self.evidence = self.earlier + np.array([weights.sum(dtype=np.float64), squares])
        if rng is not None:
            self.variance = max(1e-6, self.evidence[1] / 2 / rng.gamma(1 + self.evidence[0] / 2))
        np.multiply(weights, np.float32(1 / self.variance), out=working.precisions)
        return squares / 2

    def slopes(
        self, output: int, workings: list[Working], weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's gradient of the log likelihood, and its curvature.

        Residuals are clipped, since a few outliers share a key in many a cross by chance.
        """
        working, most = workings[output], np.float32(3 * self.variance**0.5)
        return working.residuals.clip(-most, most) * working.precisions, working.precisions


@kernel
def _weighted_squares(residuals: Any, weights: Any) -> float:
    squares = 0.0
    for row in range(len(residuals)):
        squares += weights[row] * residuals[row] * residuals[row]
    return squares


class Logistic:
    """Pólya-Gamma augmentation (Polson et al. 2013); a softmax goes one class against the rest."""

    variance = 0.0
    evidence = np.zeros(2)

    def __init__(self, targets: np.ndarray, n_outputs: int) -> None:
        classes = [1] if n_outputs == 1 else range(n_outputs)
        self.hits = [(targets == number).astype(np.float32) for number in classes]
        self.powers = np.zeros((n_outputs, len(targets)), np.float32)
        self.total = np.zeros(len(targets))

    def _rivals(self, output: int, workings: list[Working], is_next: bool = False) -> np.ndarray:
        """log Σ exp of the other classes' scores. `is_next` says that only the class before has
        changed since the last call, which keeps a sweep linear in the number of classes."""
        if len(workings) == 1:
            return np.zeros(len(self.hits[0]), np.float32)
        for changed in [output - 1] if is_next else range(len(workings)):
            powers = np.exp(np.clip(workings[changed].scores, -60, 60))
            if is_next:
                self.total += powers.astype(np.float64) - self.powers[changed]
            self.powers[changed] = powers
        if not is_next:
            self.total = self.powers.sum(axis=0, dtype=np.float64)
        others = np.maximum(self.total - self.powers[output], 1e-14 * self.powers[output])
        return np.log(others).astype(np.float32)

    def refresh(
        self, output: int, workings: list[Working], weights: np.ndarray, rng: Any | None
    ) -> float:
        rivals, working = self._rivals(output, workings, is_next=output > 0), workings[output]
        arrays = (working.targets, working.residuals, working.precisions)
        seed = -1 if rng is None else new_seed(rng)
        return _augment(self.hits[output], rivals, weights, *arrays, len(workings) == 1, seed)

    def slopes(
        self, output: int, workings: list[Working], weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        margins = workings[output].scores - self._rivals(output, workings)
        chances = 1 / (1 + np.exp(-np.clip(margins, -30, 30)))
        return weights * (self.hits[output] - chances), weights * chances * (1 - chances)


@kernel
def _augment(
    hits: Any,
    rivals: Any,
    weights: Any,
    targets: Any,
    residuals: Any,
    precisions: Any,
    is_binary: bool,
    seed: int,
) -> float:
    """Draw ω ~ PG(weight, margin), or take its mean if `seed` is negative.

    The draw is an inverse Gaussian of the same mean and variance, to which PG tends as the margin
    grows. It takes any weight, and a twentieth of the time of an exact draw.
    """
    one, half, loss = float32(1), float32(0.5), 0.0
    for row in range(len(hits)):
        score = targets[row] - residuals[row]
        margin = score - rivals[row]
        size = abs(margin) + float32(1e-3)
        odds = exp(-size)
        tanh = (one - odds) / (one + odds)
        mean = tanh / (size + size)
        # variance / mean², by its series where the exact form cancels
        exact = (float32(2) * tanh - size * (one - tanh * tanh)) / (size * tanh * tanh)
        spread = exact if size > 0.5 else float32(2 / 3) - size * size * float32(1 / 45)
        weight = weights[row]
        chi = normal(seed, row) ** 2 * spread / (weight if weight > 0.05 else float32(0.05)) * half
        root = one + chi + math.sqrt(chi * (chi + float32(2)))
        ratio = root if uniform(seed, row) * (one + root) < one else one / root
        mean *= ratio if seed >= 0 else one
        precisions[row] = weight * mean
        targets[row] = rivals[row] + (hits[row] - half) / mean
        residuals[row] = targets[row] - score
        is_wrong = (margin < 0) == (hits[row] > 0)
        own_loss = log(one + odds) + (size if is_wrong else float32(0))
        loss += weight * own_loss * (one if is_binary else hits[row])
    return loss
