"""Hold rows out, and measure a model on them."""

from dataclasses import dataclass

import numpy as np

from fieldwise.model.losses import Link
from fieldwise.solvers.examples import Examples

_ENOUGH_HELD_OUT = 50_000
_LEAST_GAIN = 1e-4
"""Without it, a search on separable classes would go on to ever surer scores."""


def default_fraction(n_rows: int) -> float:
    """The share of the rows to hold out."""
    return min(0.1 if n_rows > 20_000 else 0.2, _ENOUGH_HELD_OUT / n_rows)


def split_rows(
    examples: Examples, link: Link, fraction: float | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers to train on and to hold out; each class is held out in proportion."""
    fraction = fraction or default_fraction(len(examples))
    order = rng.permutation(len(examples))
    if link.is_classifier:
        order = order[np.argsort(examples.targets[order].astype(np.int16), kind="stable")]
    held = np.diff(np.floor(np.arange(len(order) + 1) * fraction + 0.25)) > 0
    return np.sort(order[~held]), np.sort(order[held])


@dataclass(frozen=True)
class Measure:
    """How well some scores fit the validation rows."""

    row_losses: np.ndarray
    """Each row's share in the chosen metric, weighted by importance."""
    figures: dict[str, float]
    loss: float
    """The chosen metric, turned so that lower is better."""

    @classmethod
    def of(cls, scores: np.ndarray, examples: Examples, link: Link, metric: str) -> "Measure":
        losses = link.row_losses(scores, examples.targets) * examples.sample_weight
        loss = float(losses.sum() / examples.sample_weight.sum())
        figures = {"validation_loss": link.to_user_loss(loss)}
        if metric == "auc":
            ranked = link.predictions(scores), examples.targets, examples.sample_weight
            figures["validation_auc"], losses = auc(*ranked), _shares_of_misranking(*ranked)
            loss = -figures["validation_auc"]
        return cls(losses, figures, loss if np.isfinite(loss) else np.inf)

    def clearly_beats(self, other: "Measure") -> bool:
        """Whether this is better by more than the choice of rows could well explain."""
        if not np.isfinite(other.loss):
            return self.loss < other.loss
        gains = other.row_losses - self.row_losses
        return bool(gains.mean() > max(gains.std() / np.sqrt(len(gains)), _LEAST_GAIN))


UNMEASURED = Measure(np.zeros(0), {}, np.inf)


def auc(probabilities: np.ndarray, targets: np.ndarray, weights: np.ndarray | None) -> float:
    """For more than two classes, the mean over classes of one against the rest."""
    from sklearn.metrics import roc_auc_score  # slow to import

    present = np.unique(targets).astype(int)
    if len(present) < 2:
        raise ValueError("eval_metric='auc' needs two classes among the validation rows")
    if not np.isfinite(probabilities).all():
        return 0.0
    areas = [
        roc_auc_score(targets == c, probabilities[:, c], sample_weight=weights)
        for c in (present[1:] if probabilities.shape[1] == 2 else present)
    ]
    return float(np.mean(areas))


def _shares_of_misranking(
    probabilities: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """A number for each row, whose mean is 1 - AUC and whose spread is that of DeLong's test."""
    present, shares = np.unique(targets).astype(int), []
    for number in present[1:] if probabilities.shape[1] == 2 else present:
        is_own, ranks = (
            targets == number,
            np.unique(probabilities[:, number], return_inverse=True)[1],
        )
        own, other = (np.bincount(ranks, weights * rows) for rows in (is_own, ~is_own))
        own_below, other_below = ((np.cumsum(it) - it / 2) / it.sum() for it in (own, other))
        misranked = np.where(is_own, 1 - other_below[ranks], own_below[ranks])
        mean = np.average(misranked, weights=weights)
        sizes = np.where(is_own, own.sum(), other.sum()) / weights.sum()
        shares.append(weights * (mean + (misranked - mean) / sizes))
    return np.mean(shares, axis=0)
