"""Keep a few extreme rows from deciding a fit: leave out outlying targets, and cap huge weights.

Both bounds follow the sample's own tail, so they hardly move the mean of a skewed one.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from fieldwise.files.reader import LabelledRows
from fieldwise.training.task import as_regression_targets

_TAIL_ROWS = 10
_TAIL_SHARE = 5e-4
"""Up to so many rows, or this share of them if that is more, can be outliers."""
_FENCE = 4
"""An outlier is this many times as far from the median as the next targets."""
_MAX_VARIANCE_SHARE = 0.01
_MIN_WEIGHT_CAP = 10
"""In units of the median weight."""


class Bounds(NamedTuple):
    """A rule for each row, so that it serves batches and partitions as it does a whole table."""

    loss: str | None = None
    fences: tuple[float, float] = (-math.inf, math.inf)
    """Targets beyond these are outliers, such as 999 among ratings. A classifier has none."""
    max_weight: float = math.inf

    @classmethod
    def find(
        cls, rows: LabelledRows, loss: str | None, histogram: tuple[np.ndarray, np.ndarray]
    ) -> Self:
        """`rows` may be a uniform sample, but the `histogram` of weights counts all rows."""
        targets = np.zeros(0)
        if loss:
            targets = as_regression_targets(loss, rows.y)
            targets = targets if rows.weights is None else targets[rows.weights > 0]
        return cls(loss, find_fences(targets), find_weight_cap(*histogram))

    def contain(self, y: np.ndarray) -> np.ndarray:
        """A mask of the targets that are no outliers."""
        if not self.loss:
            return np.ones(len(y), bool)
        (low, high), targets = self.fences, as_regression_targets(self.loss, y)
        return (low <= targets) & (targets <= high)

    def apply(self, rows: LabelledRows) -> LabelledRows:
        """Cap the weights, and give outliers a weight of zero.

        Such a target may be right, if its row's values are extreme too. Clipped, it would be a
        wrong label on the row with the most leverage.
        """
        weights = 1.0 if rows.weights is None else np.minimum(rows.weights, self.max_weight)
        return rows._replace(weights=weights * self.contain(rows.y))


def find_fences(y: np.ndarray) -> tuple[float, float]:
    """The lowest and the highest target that would be no outlier."""
    if len(y) == 0:
        return -math.inf, math.inf
    median = float(np.median(y))

    def find_reach(distances: np.ndarray) -> float:
        n_beyond = int(np.count_nonzero(distances > 0))
        n_tail = min(max(_TAIL_ROWS, int(_TAIL_SHARE * len(y))), n_beyond // 10)
        if n_tail == 0:
            return math.inf
        return _FENCE * float(np.partition(distances, -1 - n_tail)[-1 - n_tail])

    halves = y / 2 - median / 2  # which cannot overflow
    return median - 2 * find_reach(-halves), median + 2 * find_reach(halves)


def find_weight_cap(weights: np.ndarray, counts: np.ndarray) -> float:
    """The cap under which no row has over 1% of the variance of a weighted mean, or infinity.

    One heavy row would otherwise shrink the effective sample size of all rows to a handful. Many
    heavy rows keep their weight. A sample would miss the one and miscount the many, so this takes a
    histogram of all rows: `counts` of the ascending, positive `weights`.
    """
    if len(weights) == 0:
        return math.inf
    n_rows, ranks = counts.sum(), np.cumsum(counts)
    floor = _MIN_WEIGHT_CAP * float(weights[np.searchsorted(ranks, n_rows / 2, "right")])
    if weights[-1] <= floor:
        return math.inf
    # In units of the floor, and clipped, so that the squares neither overflow nor all vanish.
    squares, n_above = (np.minimum(weights, 1e100 * floor) / floor) ** 2, n_rows - ranks
    sums = np.cumsum(counts * squares)
    totals = sums + n_above * squares  # with each weight in turn as the cap
    kept = np.flatnonzero(squares <= _MAX_VARIANCE_SHARE * totals)
    if len(kept) == 0 or not 0 < (n_capped := n_above[kept[-1]]) <= n_rows // 20:
        return math.inf
    cap = np.sqrt(sums[kept[-1]] / (1 / _MAX_VARIANCE_SHARE - n_capped))
    return floor * max(1, float(cap))
