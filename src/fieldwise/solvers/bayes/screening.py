"""Find the crosses of columns that the residuals call for.

A cross promises a gain if rows of one key have like residuals, or if residuals go with the key's
count. Both are score tests, which need one pass over the rows and no fit.
"""

from itertools import combinations
from typing import Any

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.rows import unsigned
from fieldwise.kernels.threads import run_all
from fieldwise.kernels.vectors import broadcast, load, store
from fieldwise.model.crosses import MAX_ARITY
from fieldwise.solvers.bayes.design import Column, rows_by_key
from fieldwise.solvers.bayes.keys import Keys

Cross = tuple[int, ...]
"""Parts, ascending."""

_MARGIN_OVER_CHANCE = 1.5
_LEAST_GAIN_PER_ROW = 2e-4
"""A cross must pay for its time and size too."""
_WORTH_ANOTHER_LOOK = 1.0
_MOST_COLUMNS = 48
_MOST_ROWS = 1_000_000
_MOST_VISITS = 3e8
"""Rows times candidates in one round."""
_SUM, _SQUARES, _CURVATURE, _COUNT = range(4)
_N_LEVELS = 8


class Screen:
    def __init__(self, columns: list[Column], targets: np.ndarray, n_threads: int) -> None:
        usable = [column for column in columns if column.keys.n_keys > 1]
        if len(usable) > _MOST_COLUMNS:
            usable.sort(key=lambda column: -_main_effect(column.keys, targets))
        self.keys = {column.part: column.keys for column in usable[:_MOST_COLUMNS]}
        self.n_threads = n_threads
        self.gains: dict[Cross, float] = {}
        """The last gain measured for each cross."""

    def best(
        self, present: dict[Cross, Keys], slopes: np.ndarray, curvatures: np.ndarray, most: int
    ) -> list[Cross]:
        """The most promising crosses that are not `present`: pairs, and present pairs extended."""
        bases = {(part,): keys for part, keys in self.keys.items()} | present
        routes: dict[Cross, tuple[Cross, int]] = {
            (first, second): ((first,), second)
            for first, second in combinations(sorted(self.keys), 2)
        }
        for base in present:
            for part in self.keys if len(base) < MAX_ARITY else ():
                if part not in base:
                    routes.setdefault(tuple(sorted((*base, part))), (base, part))
        candidates = [
            cross
            for cross in routes
            if cross not in present and self.gains.get(cross, np.inf) > _WORTH_ANOTHER_LOOK
        ]
        rows = np.column_stack([slopes, slopes**2, curvatures, np.ones_like(slopes)])
        by_base: dict[Cross, list[Cross]] = {}
        for cross in candidates[: int(_MOST_VISITS / min(len(rows), _MOST_ROWS))]:
            by_base.setdefault(routes[cross][0], []).append(cross)

        def measure(base: Cross) -> dict[Cross, float]:
            others = [self.keys[routes[cross][1]] for cross in by_base[base]]
            return dict(zip(by_base[base], _gains(bases[base], others, rows), strict=True))

        measured = {
            cross: gain
            for gains in run_all(measure, by_base, self.n_threads)
            for cross, gain in gains.items()
        }
        self.gains |= measured
        by_chance = _MARGIN_OVER_CHANCE + np.log(len(routes) + 10)  # the best of so many
        least = max(by_chance, _LEAST_GAIN_PER_ROW * min(len(rows), _MOST_ROWS))
        ranked = sorted(measured, key=lambda cross: -measured[cross])
        return [cross for cross in ranked[:most] if measured[cross] > least]


def _main_effect(keys: Keys, targets: np.ndarray) -> float:
    """The squares that a column explains by itself, beyond chance."""
    centred = targets - targets.mean()
    sums, squares = (np.bincount(keys.codes, centred**power, keys.n_keys) for power in (1, 2))
    return float(np.sum((sums**2 - squares) / keys.counts))


def _gains(base: Keys, others: list[Keys], rows: np.ndarray) -> list[float]:
    """The promise of crossing `base` with each of `others`."""
    by_key = rows_by_key(base)
    starts = by_key.indptr.astype(np.int64)
    starts = starts[: np.searchsorted(starts, _MOST_ROWS) + 1]  # whole keys, so counts stay true
    order = by_key.indices[: starts[-1]].astype(np.int32, copy=False)
    ordered, keys = rows.take(order, axis=0), np.empty((len(order) + 1, 4), np.float32)
    gains = []
    for other in others:
        scratch = np.zeros((other.n_keys, 4), np.float32), np.empty(other.n_keys + 1, np.int32)
        n_keys = _sum_by_key(starts, order, other.codes, ordered, *scratch, keys)
        is_new = n_keys > max(int(np.count_nonzero(np.diff(starts))), other.n_keys) * 1.02
        gains.append(_promise(keys[:n_keys], np.zeros((_N_LEVELS, 2))) if is_new else 0.0)
    return gains


@kernel
def _sum_by_key(
    starts: Any, order: Any, codes: Any, rows: Any, sums: Any, met: Any, keys: Any
) -> int:
    """Sum `rows`, which are in `order`, by their stretch of `starts` and their code."""
    n_keys = 0
    for stretch in range(len(starts) - 1):
        n_met = 0
        for at in range(starts[stretch], starts[stretch + 1]):
            code = np.int64(codes[unsigned(order[unsigned(at)])])
            met[unsigned(n_met)] = code
            n_met += sums[unsigned(code), _COUNT] == 0
            store(sums, 4 * code, load(sums, 4 * code, 4) + load(rows, 4 * at, 4))
        for index in range(n_met):
            store(keys, 4 * (n_keys + index), load(sums, 4 * np.int64(met[index]), 4))
            store(sums, 4 * np.int64(met[index]), broadcast(0, 4))
        n_keys += n_met
    return n_keys


@kernel
def _promise(keys: Any, levels: Any) -> float:
    """Half the squared z-scores of both tests: roughly, the log likelihood to be gained."""
    agreement = variance = float32(0)
    for key in range(len(keys)):
        curvature, count = keys[key, _CURVATURE], keys[key, _COUNT]
        weight = float32(1) / (float32(1) + float32(0.1) * curvature) ** 2
        agreement += weight * (keys[key, _SUM] ** 2 - keys[key, _SQUARES])
        variance += (weight * curvature) ** 2 * (float32(2) - float32(2) / count)
    for key in range(len(keys)):
        level: Any = min(_N_LEVELS - 1, (np.float32(keys[key, _COUNT]).view(np.int32) >> 23) - 127)
        levels[unsigned(level), 0] += keys[key, _SUM]
        levels[unsigned(level), 1] += keys[key, _CURVATURE]
    trend = 0.0
    for level in range(_N_LEVELS):
        trend += max(0.0, levels[level, 0] ** 2 / (levels[level, 1] + 5) - 2) / 2
    return trend + max(0, agreement) ** 2 / (variance + 1) / 2
