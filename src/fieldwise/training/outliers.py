"""Keep a few extreme rows from deciding a fit: find wild targets, and trim huge weights.

Both bounds follow the sample's own tail, so they hardly move the mean of a skewed one.
"""

import numpy as np

_TAIL_ROWS = 10
_TAIL_SHARE = 5e-4
"""Up to so many rows, or this share of them if that is more, can be wild."""
_FENCE = 4
"""A wild target is this many times as far from the median as the next ones."""
_MAX_VARIANCE_SHARE = 0.01
_MIN_WEIGHT_CAP = 10
"""In units of the median weight."""


def find_wild_targets(y: np.ndarray) -> np.ndarray:
    """A mask of the targets that lie far beyond all others, such as 999 among ratings."""
    median, is_wild = np.median(y), np.zeros(len(y), bool)
    for sign in (1, -1):
        distances = sign * (y / 2 - median / 2)  # halves cannot overflow
        n_beyond = int(np.count_nonzero(distances > 0))
        if n_tail := min(max(_TAIL_ROWS, int(_TAIL_SHARE * len(y))), n_beyond // 10):
            is_wild |= distances / _FENCE > np.partition(distances, -1 - n_tail)[-1 - n_tail]
    return is_wild


def trim_weights(weights: np.ndarray) -> np.ndarray:
    """Cap the weights, so that no row has over 1% of the variance of a weighted mean.

    One heavy row would otherwise shrink the effective sample size of all rows to a handful. Many
    heavy rows keep their weight.
    """
    floor = _MIN_WEIGHT_CAP * np.median(weights[weights > 0])
    if weights.max() <= floor:
        return weights
    squares = np.sort(weights / weights.max()) ** 2
    n_above = np.arange(len(squares))[::-1]
    totals = np.cumsum(squares) + n_above * squares  # with each weight in turn as the cap
    last_kept = np.flatnonzero(squares <= _MAX_VARIANCE_SHARE * totals).max(initial=-1)
    n_capped = len(squares) - 1 - last_kept
    if n_capped == 0 or n_capped > len(squares) // 20:  # they are no outliers
        return weights
    cap = np.sqrt(squares[: last_kept + 1].sum() / (1 / _MAX_VARIANCE_SHARE - n_capped))
    return np.minimum(weights, max(floor, cap * weights.max()))
