"""Validation as every solver does it: measures, early stopping and search."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from fieldwise.model.losses import Link
from fieldwise.training.examples import Examples

_MIN_SEARCH_GAIN = 1e-4
"""Without it, a search on separable classes would go on to ever more confident scores."""
_EARLY_STOPPING_TOLERANCE = 2e-4
"""Relative to the metric. A smaller gain is kept, but does not reset the patience."""


@dataclass(frozen=True)
class Measure:
    """How well a model's scores fit the validation rows."""

    row_losses: np.ndarray
    """Each row's weighted contribution to the `eval_metric`, for paired tests."""
    metrics: dict[str, float]
    """As `history_` reports them."""
    loss: float
    """What to minimise: the validation loss, or minus the AUC."""

    @classmethod
    def from_scores(cls, scores: np.ndarray, examples: Examples, link: Link, metric: str) -> Self:
        targets, weights = examples.targets, examples.sample_weight
        row_losses = link.row_losses(scores, targets) * weights
        loss = float(row_losses.sum() / weights.sum())
        metrics = {"validation_loss": link.to_user_loss(loss)}
        if metric == "auc":
            probabilities = link.predictions(scores)
            metrics["validation_auc"] = compute_auc(probabilities, targets, weights)
            row_losses = _compute_delong_components(probabilities, targets, weights)
            loss = -metrics["validation_auc"]
        return cls(row_losses, metrics, loss if np.isfinite(loss) else np.inf)

    def clearly_beats(self, other: Measure) -> bool:
        """Whether this is better by over one standard error of a paired test."""
        if not np.isfinite(other.loss):
            return self.loss < other.loss
        gain, standard_error = compare_paired(other.row_losses, self.row_losses)
        return gain > max(standard_error, _MIN_SEARCH_GAIN)


UNMEASURED = Measure(np.zeros(0), {}, np.inf)


def compare_paired(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """The mean of `first - second`, and its standard error."""
    differences = first - second
    return float(differences.mean()), float(differences.std() / np.sqrt(len(differences)))


def compute_auc(
    probabilities: np.ndarray, targets: np.ndarray, weights: np.ndarray | None
) -> float:
    """For more than two classes, the mean over classes of one against the rest."""
    from sklearn.metrics import roc_auc_score  # slow to import

    labels = _find_positive_labels(probabilities, targets)
    if not np.isfinite(probabilities).all():
        return 0.0
    areas = [
        roc_auc_score(targets == label, probabilities[:, label], sample_weight=weights)
        for label in labels
    ]
    return float(np.mean(areas))


def _find_positive_labels(probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The classes that are each ranked against the rest."""
    labels = np.unique(targets).astype(int)
    if len(labels) < 2:
        raise ValueError("eval_metric='auc' needs two classes among the validation rows")
    return labels[1:] if probabilities.shape[1] == 2 else labels


def _compute_delong_components(
    probabilities: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """A number for each row, whose mean is 1 - AUC and whose variance is that of DeLong's test."""
    components = []
    for label in _find_positive_labels(probabilities, targets):
        is_positive = targets == label
        ranks = np.unique(probabilities[:, label], return_inverse=True)[1]
        positives = np.bincount(ranks, weights * is_positive)
        negatives = np.bincount(ranks, weights * ~is_positive)
        positives_below = (np.cumsum(positives) - positives / 2) / positives.sum()
        negatives_below = (np.cumsum(negatives) - negatives / 2) / negatives.sum()
        misranked = np.where(is_positive, 1 - negatives_below[ranks], positives_below[ranks])
        mean = np.average(misranked, weights=weights)
        class_shares = np.where(is_positive, positives.sum(), negatives.sum()) / weights.sum()
        components.append(weights * (mean + (misranked - mean) / class_shares))
    return np.mean(components, axis=0)


@dataclass
class EarlyStopping:
    """Tells which epoch to keep, and when to stop. If it is off, it keeps the last epoch."""

    is_on: bool
    max_epochs: int
    patience: int
    min_gain: float = 0.0
    """An absolute gain that an epoch must pass too, to reset the patience."""
    best: Measure = UNMEASURED
    best_epoch: int = 0
    """Counting from 1; 0 until an epoch has been kept."""
    last_gain_epoch: int = 0

    def update(self, epoch: int, measure: Measure) -> bool:
        """Take in an epoch's measure, and return whether to keep that epoch's weights."""
        if self.is_on and self.best_epoch:
            gain = self.best.loss - measure.loss
            if gain > max(self.min_gain, _EARLY_STOPPING_TOLERANCE * abs(measure.loss)):
                self.last_gain_epoch = epoch
            is_kept = gain > 0
        else:
            self.last_gain_epoch = epoch
            is_kept = self.is_on or epoch == self.max_epochs
        if is_kept:
            self.best, self.best_epoch = measure, epoch
        return is_kept

    def should_stop(self, epoch: int) -> bool:
        """Whether `epoch` was the last one to run."""
        return epoch >= self.max_epochs or epoch - self.last_gain_epoch >= self.patience


def hill_climb[Trial](
    start: Trial,
    run_trial: Callable[[Trial, int], Trial],
    is_better: Callable[[Trial, Trial], bool],
    directions: Iterable[int],
    max_steps: int,
    is_plateau: Callable[[Trial, Trial, int], bool] = lambda trial, best, position: False,
) -> tuple[Trial, int]:
    """Tune one hyperparameter: step away from `start` for as long as validation improves.

    `run_trial(best, position)` trains at `position` grid steps from `start`. Of the `directions`,
    1 and -1, the next is tried only if the last gained nothing. The search goes on past a trial
    that is no better if `is_plateau(trial, best, position)`. Returns the best trial and its
    position.
    """
    best, best_position = start, 0
    for direction in directions:
        for position in range(direction, direction * (max_steps + 1), direction):
            trial = run_trial(best, position)
            if is_better(trial, best):
                best, best_position = trial, position
            elif not is_plateau(trial, best, position):
                break
        if best_position:
            break
    return best, best_position
