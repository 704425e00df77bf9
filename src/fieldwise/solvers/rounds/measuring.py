"""Measure a model on rows that lie on many workers, from sums that hold none of the rows."""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

from fieldwise.model.losses import Link
from fieldwise.training.examples import Examples
from fieldwise.training.validation import Measure, compute_auc

_N_GROUPS = 256
_N_BINS, _MOST_LOGIT = 8192, 20


class LossSums(NamedTuple):
    losses: np.ndarray
    """The weighted losses of fixed groups of rows: enough to tell whether a gain is chance."""
    weight: float
    histograms: np.ndarray | None
    """For the AUC, (classes, 2, bins): the weights of the rest and of a class, by its logit."""

    @classmethod
    def of(cls, scores: np.ndarray, examples: Examples, link: Link, metric: str) -> "LossSums":
        targets, weights = examples.targets, examples.sample_weight
        groups = np.arange(len(targets)) % _N_GROUPS
        losses = np.bincount(groups, link.row_losses(scores, targets) * weights, _N_GROUPS)
        if metric != "auc":
            return cls(losses, weights.sum(), None)
        places = np.nan_to_num(logit(link.predictions(scores))).clip(-_MOST_LOGIT, _MOST_LOGIT)
        bins = np.rint((places / _MOST_LOGIT + 1) / 2 * (_N_BINS - 1)).astype(np.intp)
        histograms = [
            np.bincount(bins[:, label] + _N_BINS * (targets == label), weights, 2 * _N_BINS)
            for label in ([1] if link.n_outputs == 1 else range(link.n_outputs))
        ]
        return cls(losses, weights.sum(), np.reshape(histograms, (-1, 2, _N_BINS)))

    @staticmethod
    def most_bytes(link: Link, metric: str) -> int:
        return 8 * (_N_GROUPS + (metric == "auc") * link.n_outputs * 2 * _N_BINS)


def measure_of(parts: list[LossSums], link: Link) -> Measure:
    losses, weights, histograms = zip(*parts, strict=True)
    means = np.sum(losses, axis=0) * (_N_GROUPS / sum(weights))
    loss = float(means.mean())
    figures = {"validation_loss": link.to_user_loss(loss)}
    if histograms[0] is not None:
        figures["validation_auc"] = _auc(np.sum(histograms, 0)) if np.isfinite(loss) else 0.0
        loss = -figures["validation_auc"]
    return Measure(means, figures, loss if np.isfinite(loss) else np.inf)


def _auc(histograms: np.ndarray) -> float:
    """Each bin counts as one weighted row of each side."""
    present = [one for one in histograms if one.any(axis=1).all()] or histograms[:1]
    areas = []
    for histogram in present:
        sides, bins = np.nonzero(histogram)
        areas.append(compute_auc(np.column_stack([-bins, bins]), sides, histogram[sides, bins]))
    return float(np.mean(areas))
