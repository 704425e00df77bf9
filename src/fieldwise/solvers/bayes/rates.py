"""A second opinion for a binary target: a logistic regression on each key's target rate and count.

Weights that add up to a logit share the credit for a rare outcome, so a cause that is enough by
itself, such as a forbidden pair, is underrated. A key's plain rate has no such fault. Each input
belongs to one column or cross, so the regression folds into the weights of the same keys.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.threads import run_all
from fieldwise.solvers.bayes.keys import Keys
from fieldwise.solvers.examples import Examples

_N_FOLDS = 10
_PRIOR_ROWS = (1, 12)
_RIDGE_PER_TALLY = 0.5
_MOST_ROWS = 60_000
N_INPUTS = len(_PRIOR_ROWS) + 2


@dataclass
class Tally:
    """The weight of each key's rows, and of its positive rows; the last key is the unseen one."""

    keys: Keys
    sums: np.ndarray

    @classmethod
    def of(cls, keys: Keys, examples: Examples, earlier: np.ndarray) -> "Tally":
        sums = _sums(keys.codes, keys.n_keys + 1, examples)
        sums[: len(earlier)] += earlier
        return cls(keys, sums)

    def inputs(self, base_rate: float) -> np.ndarray:
        """For new rows, by key."""
        return _inputs(self.sums, np.append(self.keys.counts, 0), base_rate)

    def training_inputs(
        self, rows: np.ndarray, folds: np.ndarray, examples: Examples, base_rate: float
    ) -> np.ndarray:
        """For training rows, which must not see their own fold's targets."""
        codes = self.keys.codes
        cells = KeyIndex().insert(codes.astype(np.int64) * _N_FOLDS + folds)
        own = _sums(cells, 0, examples)[cells[rows]]
        return _inputs(self.sums[codes[rows]] - own, self.keys.counts[codes[rows]] - 1, base_rate)


def _sums(codes: np.ndarray, size: int, examples: Examples) -> np.ndarray:
    weights = (examples.importances, examples.importances * examples.targets)
    return np.column_stack([np.bincount(codes, weight, size) for weight in weights]).astype("f4")


def _inputs(sums: np.ndarray, counts: np.ndarray, base_rate: float) -> np.ndarray:
    """Rates go on the arcsine scale, where their noise is even. All are 0 for an unseen key."""
    rates = [(sums[:, 1] + prior * base_rate) / (sums[:, 0] + prior) for prior in _PRIOR_ROWS]
    angles = np.arcsin(np.sqrt(np.clip(rates, 0, 1))) - np.arcsin(np.sqrt(base_rate))
    return np.vstack([angles * 4, np.log1p(counts) * 0.7, counts > 0]).T.astype(np.float32)


@dataclass
class RateModel:
    tallies: list[Tally]
    base_rate: float
    coefficients: np.ndarray
    """The intercept, then `N_INPUTS` for each tally."""

    def fit(
        self, examples: Examples, held: np.ndarray, rng: np.random.Generator, n_threads: int
    ) -> np.ndarray:
        """Set the coefficients from the rows that are not `held`, and return those rows' scores."""
        chosen = rng.permutation(np.setdiff1d(np.arange(len(examples)), held))[:_MOST_ROWS]
        rows, folds = np.concatenate([held, chosen]), rng.integers(_N_FOLDS, size=len(examples))
        blocks = run_all(
            lambda tally: tally.training_inputs(rows, folds, examples, self.base_rate),
            self.tallies,
            n_threads,
        )
        inputs = np.hstack([np.ones((len(rows), 1), np.float32), *blocks])
        ridge = max(20, _RIDGE_PER_TALLY * len(self.tallies))
        self.coefficients = logistic_ridge(
            inputs[len(held) :], examples.targets[chosen], examples.importances[chosen], ridge
        )
        return inputs[: len(held)] @ self.coefficients

    def weights(self) -> list[np.ndarray]:
        """For each tally, each key's part of the score."""
        by_tally = self.coefficients[1:].reshape(-1, N_INPUTS)
        return [
            tally.inputs(self.base_rate) @ own
            for tally, own in zip(self.tallies, by_tally, strict=True)
        ]


def logistic_ridge(
    inputs: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    l2: float,
    offsets: np.ndarray | float = 0,
) -> np.ndarray:
    """The first input is the constant 1. Newton's method, with steps halved until they gain."""
    ridge = np.append(1e-3, np.full(inputs.shape[1] - 1, l2))

    def loss(coefficients: np.ndarray) -> float:
        scores = offsets + inputs @ coefficients.astype(np.float32)
        return weights @ (np.logaddexp(0, scores) - targets * scores) + ridge @ coefficients**2 / 2

    coefficients = np.zeros(inputs.shape[1])
    coefficients[0] = np.log((weights @ targets + 0.5) / (weights @ (1 - targets) + 0.5))
    coefficients[0] *= np.ndim(offsets) == 0
    for _ in range(12):
        chances = expit(offsets + inputs @ coefficients.astype(np.float32))
        gradient = (weights * (chances - targets)).astype(
            np.float32
        ) @ inputs + ridge * coefficients
        scaled = inputs * np.sqrt(weights * chances * (1 - chances), dtype=np.float32)[:, None]
        step, before = (
            np.linalg.solve(scaled.T @ scaled + np.diag(ridge), gradient),
            loss(coefficients),
        )
        while loss(coefficients - step) > before and step @ gradient > 1e-3:
            step /= 2
        coefficients -= step
        if step @ gradient < 0.5:
            break
    return coefficients
