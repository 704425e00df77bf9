"""Watch what a chain predicts for rows that it is not learning from."""

from dataclasses import dataclass

import numpy as np

from fieldwise.solvers.bayes.chain import Chain
from fieldwise.training.stacking import fit_calibration
from fieldwise.training.validation import Measure

LEAST_ROWS_TO_HOLD_OUT = 50
NO_ROWS = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Held:
    """Means over some sweeps, for each of `rows`."""

    rows: np.ndarray
    scores: np.ndarray
    chances: np.ndarray
    """Of the link's predictions."""
    variances: np.ndarray
    """Of the scores."""

    @classmethod
    def watch(cls, chain: Chain, rows: np.ndarray, n_sweeps: int) -> Held:
        """Run `n_sweeps`, which become the chain's kept ones."""
        chain.forget_sweeps()
        scores = chances = squares = np.zeros(1)
        for _ in range(n_sweeps):
            chain.sweep(keep=True)
            drawn = chain.scores(rows).astype(np.float64)
            scores, squares = scores + drawn, squares + drawn**2
            chances = chances + chain.job.link.predictions(drawn)
        variances = np.maximum(0, squares - scores**2 / n_sweeps) / max(1, n_sweeps - 1)
        return cls(rows, scores / n_sweeps, chances / n_sweeps, variances)

    def joined(self, other: Held) -> Held:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Held(*(np.concatenate(pair) for pair in pairs))

    def measure(self, chain: Chain) -> Measure:
        """How good the mean score is; a classifier's is first calibrated."""
        job, scores = chain.job, self.scores
        examples = job.train.take_targets(self.rows)
        if job.link.is_classifier:
            scale, shift = fit_calibration(
                scores, self.chances, examples.targets, examples.sample_weight
            )
            scores = scale * scores + shift
        return Measure.from_scores(scores, examples, job.link, job.settings.eval_metric)
