"""Screen candidate crosses of columns against a model's residuals.

A cross promises a random effect if the rows of one key have correlated residuals, or if residuals
depend on the key's count. It promises a target encoding if a row's residual correlates with the
targets of its key's other rows; negatively too, as where the items of a page compete for a click.

These are score tests, which need one pass over the rows and no fit. A cross's *gain* estimates the
log likelihood that adding it would win.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain, combinations
from typing import Any

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.rows import unsigned
from fieldwise.kernels.threads import run_all
from fieldwise.kernels.vectors import broadcast, load, store
from fieldwise.model.crosses import MAX_ARITY
from fieldwise.solvers.crosses.keys import Cross, Keys, group_rows_by_key

_MARGIN_OVER_CHANCE = 1.5
_MIN_GAIN_PER_ROW = 2e-4
"""A cross must pay for its time and size too."""
_MIN_GAIN_TO_RETEST = 1.0
_MIN_KEY_GROWTH = 1.02
"""A cross with hardly more keys than one of its parts is that part again."""
_MAX_COLUMNS = 48
_MAX_ROWS = 1_000_000
_MAX_VISITS = 3e8
"""Rows times candidates in one call of `select`."""
_GRADIENT, _SQUARED_GRADIENT, _HESSIAN, _COUNT = range(4)
"""The statistics of a row, and their sums over a key."""
_TARGET, _PRODUCT = 1, 2
"""For a target encoding, the second and third: the centred target, and that times the gradient."""
_EXTENDED_PAIRS = 8
_N_COUNT_BUCKETS = 8
"""Keys are bucketed by the base-2 logarithm of their count."""
_SMOOTHING_ROWS = 6

type _Test = Callable[[np.ndarray], float]
"""Gives a cross's gain from the statistics' sums over each of its keys."""


class CrossScreen:
    """Forward selection of crosses among one-hot `columns`, given by their encoder's index."""

    def __init__(
        self,
        columns: dict[int, Keys],
        targets: np.ndarray,
        n_threads: int,
        rows: np.ndarray | None = None,
    ) -> None:
        """Only `rows` are tested, if they are given."""
        usable = [column for column, keys in columns.items() if keys.n_keys > 1]
        if len(usable) > _MAX_COLUMNS:
            usable.sort(key=lambda column: -_measure_main_effect(columns[column], targets))
        self.columns = {column: columns[column] for column in usable[:_MAX_COLUMNS]}
        self.n_threads, self.rows = n_threads, rows
        self.gains: dict[Cross, float] = {}
        """The last gain measured for each cross."""

    def select(
        self,
        present: dict[Cross, Keys],
        gradients: np.ndarray,
        hessians: np.ndarray,
        max_crosses: int,
    ) -> list[Cross]:
        """The most promising crosses that are not `present`: pairs, and present pairs extended."""
        extensions = self._list_extensions(present)
        candidates = {
            cross: extension
            for cross, extension in extensions.items()
            if cross not in present and self.gains.get(cross, np.inf) > _MIN_GAIN_TO_RETEST
        }
        statistics = np.column_stack([gradients, gradients**2, hessians, np.ones_like(gradients)])
        gains = self._measure(candidates, present, statistics, _test_random_effect)
        self.gains |= gains
        # The best of many tests gains about the log of their number by chance.
        by_chance = _MARGIN_OVER_CHANCE + np.log(len(extensions) + 10)
        threshold = max(by_chance, _MIN_GAIN_PER_ROW * min(len(statistics), _MAX_ROWS))
        return [cross for cross in _rank(gains)[:max_crosses] if gains[cross] > threshold]

    def rank_encodings(
        self, present: dict[Cross, Keys], gradients: np.ndarray, targets: np.ndarray
    ) -> list[Cross]:
        """The crosses that are not `present`, by the gain of their target encoding.

        They are all pairs, and the present and the best pairs extended. `targets` are centred.
        """
        columns = [gradients, targets, gradients * targets, np.ones_like(gradients)]
        statistics, bases = np.column_stack(columns).astype(np.float32), dict(present)
        gains = dict.fromkeys(present, 0.0)
        for _ in range(MAX_ARITY - 1):
            for pair in [cross for cross in _rank(gains) if len(cross) == 2][:_EXTENDED_PAIRS]:
                bases[pair] = Keys.from_features([self.columns[column].codes for column in pair])
            extensions = self._list_extensions(bases)
            candidates = {cross: extensions[cross] for cross in extensions if cross not in gains}
            gains |= self._measure(candidates, bases, statistics, _test_encoding)
        return _rank(gains)

    def _measure(
        self,
        candidates: dict[Cross, tuple[Cross, int]],
        crosses: dict[Cross, Keys],
        statistics: np.ndarray,
        test: _Test,
    ) -> dict[Cross, float]:
        """The gains of as many `candidates` as are affordable. They extend columns or `crosses`."""
        bases = {(column,): keys for column, keys in self.columns.items()} | crosses
        by_base: dict[Cross, list[Cross]] = {}
        for cross in list(candidates)[: int(_MAX_VISITS / min(len(statistics), _MAX_ROWS))]:
            by_base.setdefault(candidates[cross][0], []).append(cross)

        def measure(base: Cross) -> list[float]:
            others = [self.columns[candidates[cross][1]] for cross in by_base[base]]
            return _measure_gains(bases[base], others, statistics, self.rows, test)

        gains = run_all(measure, by_base, self.n_threads)
        return dict(zip(chain(*by_base.values()), chain(*gains), strict=True))

    def _list_extensions(self, present: dict[Cross, Keys]) -> dict[Cross, tuple[Cross, int]]:
        """Each possible cross as a base, which is a column or is `present`, and one more column."""
        extensions: dict[Cross, tuple[Cross, int]] = {
            (first, second): ((first,), second)
            for first, second in combinations(sorted(self.columns), 2)
        }
        for base in present:
            for column in self.columns if len(base) < MAX_ARITY else ():
                if column not in base:
                    extensions.setdefault(tuple(sorted((*base, column))), (base, column))
        return extensions


def _rank(gains: dict[Cross, float]) -> list[Cross]:
    return sorted((cross for cross in gains if gains[cross] > 0), key=lambda cross: -gains[cross])


def _measure_main_effect(keys: Keys, targets: np.ndarray) -> float:
    """The sum of squares that a column explains by itself, beyond chance."""
    centred = targets - targets.mean()
    sums, squares = (np.bincount(keys.codes, centred**power, keys.n_keys) for power in (1, 2))
    return float(np.sum((sums**2 - squares) / keys.counts))


def _measure_gains(
    base: Keys, others: list[Keys], statistics: np.ndarray, rows: np.ndarray | None, test: _Test
) -> list[float]:
    """The gain of crossing `base` with each of `others`; 0 where that adds hardly any keys."""
    by_key = group_rows_by_key(base if rows is None else replace(base, codes=base.codes[rows]))
    starts = by_key.indptr.astype(np.int64)
    starts = starts[: np.searchsorted(starts, _MAX_ROWS) + 1]  # whole keys, so counts stay true
    order = by_key.indices[: starts[-1]]
    order = (order if rows is None else rows[order]).astype(np.int32, copy=False)
    ordered, key_sums = statistics.take(order, axis=0), np.empty((len(order) + 1, 4), np.float32)
    gains = []
    for other in others:
        scratch = np.zeros((other.n_keys, 4), np.float32), np.empty(other.n_keys + 1, np.int32)
        n_keys = _sum_by_key(starts, order, other.codes, ordered, *scratch, key_sums)
        adds_keys = (
            n_keys > max(int(np.count_nonzero(np.diff(starts))), other.n_keys) * _MIN_KEY_GROWTH
        )
        gains.append(test(key_sums[:n_keys]) if adds_keys else 0.0)
    return gains


def _test_random_effect(key_sums: np.ndarray) -> float:
    return _run_score_tests(key_sums, np.zeros((_N_COUNT_BUCKETS, 2)))


@kernel
def _sum_by_key(
    starts: Any, order: Any, codes: Any, statistics: Any, sums: Any, seen: Any, key_sums: Any
) -> int:
    """Fill `key_sums` for each pair of a base key and a code, and return the number of pairs.

    `statistics` are in `order`, in which `starts` delimits the rows of each base key. `sums` and
    `seen` are scratch space.
    """
    n_keys = 0
    for base_key in range(len(starts) - 1):
        n_seen = 0
        for at in range(starts[base_key], starts[base_key + 1]):
            code = np.int64(codes[unsigned(order[unsigned(at)])])
            seen[unsigned(n_seen)] = code
            n_seen += sums[unsigned(code), _COUNT] == 0
            store(sums, 4 * code, load(sums, 4 * code, 4) + load(statistics, 4 * at, 4))
        for index in range(n_seen):
            store(key_sums, 4 * (n_keys + index), load(sums, 4 * np.int64(seen[index]), 4))
            store(sums, 4 * np.int64(seen[index]), broadcast(0, 4))
        n_keys += n_seen
    return n_keys


@kernel
def _run_score_tests(key_sums: Any, buckets: Any) -> float:
    """Half the squared z-scores of both tests: roughly, the log likelihood to be gained."""
    covariance = variance = float32(0)
    for key in range(len(key_sums)):
        hessian, count = key_sums[key, _HESSIAN], key_sums[key, _COUNT]
        weight = float32(1) / (float32(1) + float32(0.1) * hessian) ** 2
        covariance += weight * (key_sums[key, _GRADIENT] ** 2 - key_sums[key, _SQUARED_GRADIENT])
        variance += (weight * hessian) ** 2 * (float32(2) - float32(2) / count)
    for key in range(len(key_sums)):
        exponent = (np.float32(key_sums[key, _COUNT]).view(np.int32) >> 23) - 127
        bucket: Any = min(_N_COUNT_BUCKETS - 1, exponent)
        buckets[unsigned(bucket), 0] += key_sums[key, _GRADIENT]
        buckets[unsigned(bucket), 1] += key_sums[key, _HESSIAN]
    trend = 0.0
    for bucket in range(_N_COUNT_BUCKETS):
        trend += max(0.0, buckets[bucket, 0] ** 2 / (buckets[bucket, 1] + 5) - 2) / 2
    return trend + max(0, covariance) ** 2 / (variance + 1) / 2


@kernel
def _test_encoding(key_sums: Any) -> float:
    """Half the squared z-score of the gradients' covariance with the leave-one-out encoding."""
    covariance, variance = float32(0), float32(1e-6)
    for key in range(len(key_sums)):
        products = key_sums[key, _GRADIENT] * key_sums[key, _TARGET] - key_sums[key, _PRODUCT]
        term = products / (key_sums[key, _COUNT] + float32(_SMOOTHING_ROWS))
        covariance += term
        variance += term * term
    return covariance**2 / variance / 2
