"""The likelihoods, each reduced to a weighted Gaussian regression by data augmentation."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.elementary import exp, log
from fieldwise.solvers.gibbs.random_numbers import draw_kernel_seed, normal, uniform


@dataclass
class WorkingResponse:
    """The Gaussian regression of one output, as float32 arrays with a number per row."""

    targets: np.ndarray
    residuals: np.ndarray
    precisions: np.ndarray
    """0 for a holdout row: its score is tracked, but no effect learns from it."""

    @classmethod
    def zeros(cls, n_rows: int) -> Self:
        return cls(*np.zeros((3, n_rows), np.float32))

    @property
    def scores(self) -> np.ndarray:
        return self.targets - self.residuals


class Gaussian:
    """Squared loss, with a noise variance that is drawn too."""

    def __init__(self, targets: np.ndarray) -> None:
        self.targets = targets.astype(np.float32)
        self.noise_variance = 1.0
        self.noise_evidence = np.zeros(2)
        """The number of rows and their summed squared errors, previous rows included."""
        self.previous_evidence = np.zeros(2)

    def draw(
        self,
        output: int,
        responses: list[WorkingResponse],
        sample_weight: np.ndarray,
        rng: np.random.Generator | None,
    ) -> float:
        """Set the output's working targets and precisions, and return the summed loss.

        Without `rng`, the noise variance stays as it is.
        """
        response = responses[output]
        if not response.targets.any():
            response.residuals += self.targets
            response.targets[:] = self.targets
        squares = _sum_weighted_squares(response.residuals, sample_weight)
        evidence = np.array([sample_weight.sum(dtype=np.float64), squares])
        self.noise_evidence = self.previous_evidence + evidence
        if rng is not None:
            n_rows, all_squares = self.noise_evidence
            self.noise_variance = max(1e-6, all_squares / 2 / rng.gamma(1 + n_rows / 2))
        np.multiply(sample_weight, np.float32(1 / self.noise_variance), out=response.precisions)
        return squares / 2

    def compute_gradients(
        self, output: int, responses: list[WorkingResponse], sample_weight: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's gradient and negative hessian of the log likelihood, for screening crosses.

        Residuals are clipped, since a few outliers share a key in many a cross by chance.
        """
        limit = np.float32(3 * self.noise_variance**0.5)
        precisions = sample_weight / np.float32(self.noise_variance)
        return responses[output].residuals.clip(-limit, limit) * precisions, precisions


class Logistic:
    """Pólya-Gamma augmentation (Polson et al. 2013); a softmax goes one class against the rest.

    Its draws are approximate: see `_draw_polya_gamma`. Its members mean what `Gaussian`'s do.
    """

    noise_variance = 0.0
    noise_evidence = np.zeros(2)

    def __init__(self, targets: np.ndarray, n_outputs: int) -> None:
        classes = [1] if n_outputs == 1 else range(n_outputs)
        self.labels = [(targets == label).astype(np.float32) for label in classes]
        self.exp_scores = np.zeros((n_outputs, len(targets)), np.float32)
        self.exp_sums = np.zeros(len(targets))

    def draw(
        self,
        output: int,
        responses: list[WorkingResponse],
        sample_weight: np.ndarray,
        rng: np.random.Generator | None,
    ) -> float:
        response = responses[output]
        return _draw_polya_gamma(
            self.labels[output],
            self._compute_offsets(output, responses, is_next=output > 0),
            sample_weight,
            response.targets,
            response.residuals,
            response.precisions,
            len(responses) == 1,
            rng is not None,
            draw_kernel_seed(rng),
        )

    def compute_gradients(
        self, output: int, responses: list[WorkingResponse], sample_weight: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        margins = responses[output].scores - self._compute_offsets(output, responses, is_next=False)
        probabilities = 1 / (1 + np.exp(-np.clip(margins, -30, 30)))
        hessians = sample_weight * probabilities * (1 - probabilities)
        return sample_weight * (self.labels[output] - probabilities), hessians

    def _compute_offsets(
        self, output: int, responses: list[WorkingResponse], is_next: bool
    ) -> np.ndarray:
        """log Σ exp of the other classes' scores.

        `is_next` says that only the class before has changed since the last call, which keeps a
        sweep linear in the number of classes.
        """
        if len(responses) == 1:
            return np.zeros(len(self.labels[0]), np.float32)
        for changed in [output - 1] if is_next else range(len(responses)):
            exp_scores = np.exp(np.clip(responses[changed].scores, -60, 60))
            if is_next:
                self.exp_sums += exp_scores.astype(np.float64) - self.exp_scores[changed]
            self.exp_scores[changed] = exp_scores
        if not is_next:
            self.exp_sums = self.exp_scores.sum(axis=0, dtype=np.float64)
        exp_scores = self.exp_scores[output]
        return np.log(np.maximum(self.exp_sums - exp_scores, 1e-14 * exp_scores)).astype(np.float32)


@kernel
def _sum_weighted_squares(residuals: Any, sample_weight: Any) -> float:
    squares = 0.0
    for row in range(len(residuals)):
        squares += sample_weight[row] * residuals[row] * residuals[row]
    return squares


@kernel
def _draw_polya_gamma(
    labels: Any,
    offsets: Any,
    sample_weight: Any,
    targets: Any,
    residuals: Any,
    precisions: Any,
    is_binary: bool,
    is_sampling: bool,
    seed: int,
) -> float:
    """Draw ω ~ PG(weight, margin), or take its mean, and return the summed log loss.

    The draw is an inverse Gaussian of the same mean and variance, to which PG tends as the margin
    grows. It takes any weight, and a twentieth of the time of an exact draw.
    """
    one, half, loss = float32(1), float32(0.5), 0.0
    for row in range(len(labels)):
        score = targets[row] - residuals[row]
        margin = score - offsets[row]
        size = abs(margin) + float32(1e-3)
        odds = exp(-size)
        tanh = (one - odds) / (one + odds)
        mean = tanh / (size + size)
        # variance / mean², by its series where the exact form cancels
        exact = (float32(2) * tanh - size * (one - tanh * tanh)) / (size * tanh * tanh)
        dispersion = exact if size > 0.5 else float32(2 / 3) - size * size * float32(1 / 45)
        weight = sample_weight[row]
        shape = weight if weight > 0.05 else float32(0.05)
        chi = normal(seed, row) ** 2 * dispersion / shape * half
        root = one + chi + math.sqrt(chi * (chi + float32(2)))
        ratio = root if uniform(seed, row) * (one + root) < one else one / root
        mean *= ratio if is_sampling else one
        precisions[row] = weight * mean
        targets[row] = offsets[row] + (labels[row] - half) / mean
        residuals[row] = targets[row] - score
        is_wrong = (margin < 0) == (labels[row] > 0)
        row_loss = log(one + odds) + (size if is_wrong else float32(0))
        loss += weight * row_loss * (one if is_binary else labels[row])
    return loss
