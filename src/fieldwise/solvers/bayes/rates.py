"""A second opinion for a binary target: a logistic regression on each key's target rate and count.

Weights that add up to a logit share the credit for a rare outcome, so a cause that is enough by
itself, such as a forbidden pair, is underrated. A key's plain rate has no such fault. Each input
belongs to one column or cross, so the regression folds into the weights of the same keys.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.threads import run_all
from fieldwise.solvers.bayes.keys import Keys
from fieldwise.training.examples import Examples
from fieldwise.training.stacking import logistic_ridge

_N_FOLDS = 30
_PRIOR_ROWS = (1, 12)
MOST_ROWS = 60_000
FEW_INPUTS, ALL_INPUTS = 4, 8
_EVENTS_PER_COEFFICIENT = 40
"""With so many rows of the rarer class, each tally gets all inputs and a weaker ridge."""


@dataclass
class Tally:
    """The weight of each key's rows, and of its positive rows; the last key is the unseen one."""

    keys: Keys
    sums: np.ndarray
    is_weak: bool
    """Whether a key with one row counts as unseen. Most keys are such, and tell next to nothing."""

    @classmethod
    def of(cls, keys: Keys, examples: Examples, earlier: np.ndarray, is_weak: bool) -> "Tally":
        sums = _sums(keys.codes, keys.n_keys + 1, examples)
        sums[: len(earlier)] += earlier
        return cls(keys, sums, is_weak)

    def pruned(self) -> "Tally":
        """A weak tally without the keys that count as unseen, and without its rows."""
        keys, kept = self.keys, np.flatnonzero(self.keys.counts > 1)
        fewer = Keys(keys.codes[:0], keys.members[kept], keys.counts[kept])
        return Tally(fewer, self.sums[np.append(kept, -1)], self.is_weak)

    def _inputs(self, sums: np.ndarray, counts: np.ndarray, *form: Any) -> np.ndarray:
        inputs = rate_inputs(sums, counts, *form)
        return inputs * (counts > 1)[:, None] if self.is_weak else inputs

    def inputs(self, base_rate: float, n_inputs: int) -> np.ndarray:
        """For new rows, by key."""
        return self._inputs(self.sums, np.append(self.keys.counts, 0), base_rate, n_inputs)

    def training_inputs(
        self,
        rows: np.ndarray,
        folds: np.ndarray,
        examples: Examples,
        base_rate: float,
        n_inputs: int,
    ) -> np.ndarray:
        """For training rows, which must not see their own fold's targets."""
        codes = self.keys.codes
        cells = KeyIndex().insert(codes.astype(np.int64) * _N_FOLDS + folds)
        own = _sums(cells, 0, examples)[cells[rows]]
        others = self.sums[codes[rows]] - own, self.keys.counts[codes[rows]] - 1
        return self._inputs(*others, base_rate, n_inputs)


def _sums(codes: np.ndarray, size: int, examples: Examples) -> np.ndarray:
    weights = (examples.sample_weight, examples.sample_weight * examples.targets)
    return np.column_stack([np.bincount(codes, weight, size) for weight in weights]).astype("f4")


def rate_inputs(
    sums: np.ndarray, counts: np.ndarray, base_rate: float, n_inputs: int
) -> np.ndarray:
    """Rates go on the arcsine scale, where their noise is even. All are 0 for an unseen key."""
    rows, positives, base = sums[:, 0], sums[:, 1], np.float32(base_rate)
    rates = [(positives + prior * base) / (rows + prior) for prior in _PRIOR_ROWS]
    angles = np.arcsin(np.sqrt(np.clip(rates, 0, 1))) - np.arcsin(np.sqrt(base))
    inputs = [angles * 4, np.log1p(counts, dtype=np.float32) * 0.7, counts > 0]
    if n_inputs == ALL_INPUTS:
        by_class = np.maximum([positives, rows - positives], 0)
        inputs += [np.log1p(by_class) * 0.7, np.minimum(by_class, 1)]
    return np.vstack(inputs, dtype=np.float32).T


@dataclass
class RateModel:
    tallies: list[Tally]
    base_rate: float
    coefficients: np.ndarray
    """The intercept, then as many for each tally."""

    def fit(
        self, examples: Examples, held: np.ndarray, rng: np.random.Generator, n_threads: int
    ) -> np.ndarray:
        """Set the coefficients from the rows that are not `held`, and return those rows' inputs."""
        chosen = rng.permutation(np.setdiff1d(np.arange(len(examples)), held))[:MOST_ROWS]
        rows, folds = np.concatenate([held, chosen]), rng.integers(_N_FOLDS, size=len(examples))
        n_events = len(examples) * min(self.base_rate, 1 - self.base_rate)
        is_rich = n_events >= _EVENTS_PER_COEFFICIENT * ALL_INPUTS * len(self.tallies)
        n_inputs = ALL_INPUTS if is_rich else FEW_INPUTS
        blocks = run_all(
            lambda tally: tally.training_inputs(rows, folds, examples, self.base_rate, n_inputs),
            self.tallies,
            n_threads,
        )
        inputs = np.hstack([np.ones((len(rows), 1), np.float32), *blocks])
        # Where there are more tallies each tells less, and more of them say the same.
        ridge = max(20, len(self.tallies) ** 2 / 120) / (10 if is_rich else 1)
        self.coefficients = logistic_ridge(
            inputs[len(held) :],
            examples.targets[chosen],
            examples.sample_weight[chosen],
            ridge,
        )
        return inputs[: len(held)]

    @property
    def n_inputs(self) -> int:
        return len(self.coefficients[1:]) // len(self.tallies)

    def weights(self) -> list[np.ndarray]:
        """For each tally, each key's part of the score."""
        by_tally = self.coefficients[1:].reshape(len(self.tallies), -1)
        return [
            tally.inputs(self.base_rate, self.n_inputs) @ own
            for tally, own in zip(self.tallies, by_tally, strict=True)
        ]
