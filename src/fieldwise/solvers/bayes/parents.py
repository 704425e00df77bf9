"""What predicts a key's weight and factors before any of its own rows are seen."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fieldwise.solvers.bayes.regression import DOUBT, VARIANCE, Coefficients, Columns
from fieldwise.solvers.crosses.keys import Keys

_COUNT_KNOTS = np.array([0, 1, 2, 4, 8, 16, 32, 64, 128, 512, 2048])
_N_WAVES = 6
_DOUBT_OF_A_BEND = 15
_MOST_KEYS_FOR_WAVES = 5000


class Group(NamedTuple):
    """Columns of parents that share a prior, with a row per key and one for unseen keys."""

    matrix: sparse.csc_array
    variance: float
    """The usual variance of a coefficient."""
    for_new_rows: sparse.csc_array | None = None
    """Where it differs from `matrix`."""
    features: np.ndarray | None = None
    """For side features, their numbers: they are not folded into the key, and stay features."""
    doubt: float = 1
    """The prior odds against each coefficient."""


@dataclass
class Parents:
    groups: list[Group]
    """The first is the constant."""
    has_fixed_priors: bool = False
    columns: Columns = field(init=False)

    def __post_init__(self) -> None:
        self.groups = [group for group in self.groups if group.matrix.shape[1]]
        self.matrix = sparse.hstack(
            [group.matrix for group in self.groups], format="csc", dtype="f4"
        )
        self.columns = Columns.of(self.matrix, [group.matrix.shape[1] for group in self.groups])
        self.n_columns = self.matrix.shape[1]

    def blank_coefficients(self) -> Coefficients:
        variances = [group.variance for group in self.groups]
        is_fixed = [True] + [self.has_fixed_priors] * (len(self.groups) - 1)
        coefficients = Coefficients.blank(self.n_columns, variances, is_fixed)
        coefficients.priors[:, DOUBT] = [group.doubt for group in self.groups]
        return coefficients

    def fix_priors(self, coefficients: Coefficients, variance: float) -> None:
        """Give all but the constant the prior `variance`."""
        coefficients.priors[1:, VARIANCE] = variance

    @cached_property
    def shift_for_new_rows(self) -> sparse.csr_array:
        return (self.for_new_rows - self.matrix).tocsr()

    @cached_property
    def for_new_rows(self) -> sparse.csc_array:
        def folded(group: Group) -> sparse.csc_array:
            if group.features is not None:
                return sparse.csc_array(group.matrix.shape, dtype=np.float32)
            return group.matrix if group.for_new_rows is None else group.for_new_rows

        return sparse.hstack([folded(group) for group in self.groups], format="csc", dtype="f4")

    @cached_property
    def side_features(self) -> tuple[np.ndarray, np.ndarray]:
        """The columns that are side features, and which features they are."""
        features = np.concatenate(
            [
                np.full(group.matrix.shape[1], -1) if group.features is None else group.features
                for group in self.groups
            ]
        )
        return np.flatnonzero(features >= 0), features[features >= 0]


def constant(keys: Keys, variance: float) -> Group:
    return dense_group(np.ones((keys.n_keys, 1)), variance, unseen=1)


def dense_group(values: np.ndarray, variance: float, unseen: float = 0) -> Group:
    matrix = np.vstack([values, np.full(values.shape[1], unseen)])
    return Group(sparse.csc_array(matrix.astype(np.float32)), variance)


def _doubt_of_a_trend(keys: Keys) -> float:
    """Few rows cannot rule a trend out, so the prior must."""
    return 1 + 4000 / keys.counts.sum()


def count_trend(keys: Keys) -> Group:
    """Ramps in the log of the number of *other* rows that hold the key.

    A training row does not count itself, so it looks just as a new row would.
    """
    others = np.append(keys.counts - 1, 0)
    # A ramp needs keys on both sides of it, or it is one more constant.
    n_above = len(others) - np.cumsum(np.bincount(np.minimum(others, _COUNT_KNOTS[-1])))
    lows, highs = _COUNT_KNOTS[:-1], _COUNT_KNOTS[1:]
    used = (lows < len(n_above)) & (highs > others[:-1].min())
    used[used] = n_above[lows[used]] >= 3

    def ramps(counts: np.ndarray) -> sparse.csc_array:
        logs, above = np.log1p(counts, dtype=np.float32), np.arange(len(counts), dtype=np.int32)
        starts, rows, values = [0], [above[:0]], [logs[:0]]
        for low, high in zip(lows[used], highs[used], strict=True):
            above = above[counts[above] > low]
            rise = (logs[above] - np.log1p(low)) / (np.log1p(high) - np.log1p(low))
            starts.append(starts[-1] + len(above))
            rows.append(above)
            values.append(np.minimum(rise, 1).astype(np.float32))
        entries = (np.concatenate(values), np.concatenate(rows), starts)
        return sparse.csc_array(entries, (len(counts), len(starts) - 1))

    for_new_rows = ramps(np.append(keys.counts, 0))
    return Group(ramps(others), 0.02, for_new_rows, doubt=_doubt_of_a_trend(keys))


def value_trend(keys: Keys, values: np.ndarray, sloped: np.ndarray | None) -> Group:
    """A line and slow waves over keys that have an order. NaN `values` have no place in it.

    `sloped` has each key's mean of a real feature that has a weight of its own. The trend leaves
    that direction to it, since two effects that say the same mix slowly.
    """
    known = ~np.isnan(values)
    if known.sum() < 3:
        return dense_group(np.zeros((keys.n_keys, 0)), 1)
    order = np.flatnonzero(known)[np.argsort(values[known])]
    counts, ordered = keys.counts[order], values[order]
    quantiles = (np.cumsum(counts) - counts / 2) / counts.sum()
    centred = ordered - np.average(ordered, weights=counts)
    line = centred / np.sqrt(np.average(centred**2, weights=counts) + 1e-300)
    n_waves = min(_N_WAVES, len(order) // 3) if len(order) <= _MOST_KEYS_FOR_WAVES else 1
    waves = np.arange(1, n_waves + 1)
    basis = np.zeros((keys.n_keys, 1 + n_waves))
    basis[order] = np.column_stack([line, np.cos(np.pi * quantiles[:, None] * waves) / waves**0.5])
    if sloped is not None:
        slope = sloped[order] - np.average(sloped[order], weights=counts)
        basis[order] -= np.outer(slope, (counts * slope) @ basis[order] / (counts @ slope**2))
    doubt = _doubt_of_a_trend(keys) + (0 if sloped is None else _DOUBT_OF_A_BEND)
    return dense_group(basis, 0.01)._replace(doubt=doubt)


def profile_groups(profile: np.ndarray) -> list[Group]:
    """The leading directions of a profile tell more than the rest, so they have priors apart."""
    return [dense_group(band, 0.01) for band in np.split(profile, [4, 12, 28], axis=1)]
