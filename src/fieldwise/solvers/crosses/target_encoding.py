"""Target encoding, and for a binary target a logistic regression on its out-of-fold form.

Weights that add up to a logit share the credit for a rare outcome, so a cause that is enough by
itself, such as a forbidden pair, is underrated. A key's own rate of positives has no such fault.
Each input belongs to one column or cross, so the regression folds into the weights of its keys.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.threads import run_all
from fieldwise.solvers.crosses.keys import Keys
from fieldwise.training.examples import Examples
from fieldwise.training.stacking import fit_logistic_ridge

FEW_INPUTS, ALL_INPUTS = 4, 8
"""How many inputs `encode_binary_target` can make of a key."""
MAX_FIT_ROWS = 60_000
_N_FOLDS = 30
_SMOOTHING_ROWS = (1, 12)
"""A key's mean target is shrunk towards the overall one twice, by these numbers of pseudo-rows."""
_LOG_COUNT_SCALE = 0.7
_EVENTS_PER_COEFFICIENT = 40
"""With so many rows of the rarer class, the regression gets all inputs and a weaker ridge."""


def encode_real_target(sums: np.ndarray) -> list[np.ndarray]:
    """Inputs by key for a centred real target: smoothed means and counts, all 0 for an unseen key.

    `sums` has the weight of each key's rows, and their weighted targets.
    """
    means = [sums[:, 1] / (sums[:, 0] + prior) for prior in _SMOOTHING_ROWS]
    return [*means, *_encode_counts(sums[:, 0])]


def encode_binary_target(
    sums: np.ndarray, counts: np.ndarray, base_rate: float, n_inputs: int
) -> np.ndarray:
    """(keys, inputs): smoothed rates and log counts, all 0 for an unseen key.

    `sums` has the weight of each key's rows and of its positive rows. Rates go on the arcsine
    scale, which stabilises their variance.
    """
    rows, positives, base = sums[:, 0], sums[:, 1], np.float32(base_rate)
    rates = [(positives + prior * base) / (rows + prior) for prior in _SMOOTHING_ROWS]
    angles = np.arcsin(np.sqrt(np.clip(rates, 0, 1))) - np.arcsin(np.sqrt(base))
    inputs = [angles * 4, *_encode_counts(counts)]
    if n_inputs == ALL_INPUTS:
        by_class = np.maximum([positives, rows - positives], 0)
        inputs += [np.log1p(by_class) * _LOG_COUNT_SCALE, np.minimum(by_class, 1)]
    return np.vstack(inputs, dtype=np.float32).T


def _encode_counts(counts: np.ndarray) -> list[np.ndarray]:
    return [np.log1p(counts, dtype=np.float32) * _LOG_COUNT_SCALE, counts > 0]


@dataclass
class TargetStatistics:
    """The target statistics of one column or cross."""

    keys: Keys
    sums: np.ndarray
    """float32 (keys + 1, 2): the weight of each key's rows, and of its positive rows."""
    is_weak: bool
    """Whether this is a weak cross, in which a key with one row counts as unseen. Most of its keys
    are such, and tell next to nothing."""

    @classmethod
    def from_examples(cls, keys: Keys, examples: Examples, is_weak: bool) -> Self:
        return cls(keys, _sum_targets(keys.codes, keys.n_keys + 1, examples), is_weak)

    def prune(self) -> TargetStatistics:
        """A weak cross's statistics without the keys that count as unseen, and without rows."""
        keys, kept = self.keys, np.flatnonzero(self.keys.counts > 1)
        pruned_keys = Keys(keys.codes[:0], keys.members[kept], keys.counts[kept])
        return TargetStatistics(pruned_keys, self.sums[np.append(kept, -1)], self.is_weak)

    def encode_keys(self, base_rate: float, n_inputs: int) -> np.ndarray:
        """Each key's inputs, as new rows get them."""
        return self._encode(self.sums, np.append(self.keys.counts, 0), base_rate, n_inputs)

    def encode_out_of_fold(
        self,
        rows: np.ndarray,
        folds: np.ndarray,
        examples: Examples,
        base_rate: float,
        n_inputs: int,
    ) -> np.ndarray:
        """The inputs of training `rows`, which must not see their own fold's targets."""
        codes = self.keys.codes
        key_folds = KeyIndex().insert(codes.astype(np.int64) * _N_FOLDS + folds)
        in_fold = _sum_targets(key_folds, 0, examples)[key_folds[rows]]
        sums, counts = self.sums[codes[rows]] - in_fold, self.keys.counts[codes[rows]] - 1
        return self._encode(sums, counts, base_rate, n_inputs)

    def _encode(
        self, sums: np.ndarray, counts: np.ndarray, base_rate: float, n_inputs: int
    ) -> np.ndarray:
        inputs = encode_binary_target(sums, counts, base_rate, n_inputs)
        return inputs * (counts > 1)[:, None] if self.is_weak else inputs


def _sum_targets(codes: np.ndarray, size: int, examples: Examples) -> np.ndarray:
    weights = (examples.sample_weight, examples.sample_weight * examples.targets)
    return np.column_stack([np.bincount(codes, weight, size) for weight in weights]).astype("f4")


@dataclass
class TargetEncodingModel:
    """A logistic regression on the target encodings of columns and crosses."""

    statistics: list[TargetStatistics]
    base_rate: float
    coefficients: np.ndarray
    """The intercept, then `n_inputs` for each of `statistics`."""

    @property
    def n_inputs(self) -> int:
        return len(self.coefficients[1:]) // len(self.statistics)

    def fit(
        self, examples: Examples, holdout: np.ndarray, rng: np.random.Generator, n_threads: int
    ) -> np.ndarray:
        """Fit the coefficients to the rows outside `holdout`, and return the holdout's inputs."""
        train = rng.permutation(np.setdiff1d(np.arange(len(examples)), holdout))[:MAX_FIT_ROWS]
        rows, folds = np.concatenate([holdout, train]), rng.integers(_N_FOLDS, size=len(examples))
        n_events = len(examples) * min(self.base_rate, 1 - self.base_rate)
        has_many_events = n_events >= _EVENTS_PER_COEFFICIENT * ALL_INPUTS * len(self.statistics)
        n_inputs = ALL_INPUTS if has_many_events else FEW_INPUTS

        def encode(statistics: TargetStatistics) -> np.ndarray:
            return statistics.encode_out_of_fold(rows, folds, examples, self.base_rate, n_inputs)

        blocks = run_all(encode, self.statistics, n_threads)
        inputs = np.hstack([np.ones((len(rows), 1), np.float32), *blocks])
        # Among more columns and crosses each tells less, and more of them say the same.
        l2 = max(20, len(self.statistics) ** 2 / 120) / (10 if has_many_events else 1)
        self.coefficients = fit_logistic_ridge(
            inputs[len(holdout) :], examples.targets[train], examples.sample_weight[train], l2
        )
        return inputs[: len(holdout)]

    def compute_key_weights(self) -> list[np.ndarray]:
        """For each of `statistics`, what each key adds to the score."""
        blocks = self.coefficients[1:].reshape(len(self.statistics), -1)
        return [
            statistics.encode_keys(self.base_rate, self.n_inputs) @ coefficients
            for statistics, coefficients in zip(self.statistics, blocks, strict=True)
        ]
