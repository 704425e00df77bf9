"""The holdout of every solver. It stands in for new rows, so it must differ from the training rows
as much as new rows will.

Groups stay on one side. If the rows have a time, the holdout is the latest rows as well as random
ones. A log in the order of its time, or one whose time the user named, is for predicting the
future, so there the latest rows count most. A shuffled table was likely split at random.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from fieldwise.encoding.roles import EncodingSettings, find_time_column, read_times
from fieldwise.encoding.tables import as_contiguous, format_names
from fieldwise.training.examples import Examples
from fieldwise.training.groups import Groups, find_groups

_MAX_HOLDOUT_ROWS = 50_000
_LATEST_WEIGHTS = {True: 0.8, False: 0.02}
"""The latest rows' share of the holdout, by whether the model is for forecasts."""
_MAX_STEPS_BACK = 0.05
_MAX_LATEST_SHARE = 0.3
"""A last time that has more of the rows, as one of three years does, is too dear to hold out."""


class Holdout(NamedTuple):
    train: np.ndarray
    rows: np.ndarray
    """Both are ascending row indices."""
    weights: np.ndarray
    """What each of `rows` counts for, beside its sample weight. Their mean is 1."""
    is_latest: np.ndarray
    """Whether each of `rows` is held out for its time."""
    description: str
    """How it was made, for the summary."""


class ValidationSet(NamedTuple):
    """The rows that steer a fit's choices: the user's `eval_set`, or else the holdout."""

    examples: Examples
    held_out: np.ndarray
    """Their indices among the training rows; none for an `eval_set`."""
    is_latest: np.ndarray
    """Whether each is held out for its time, and so may have drifted in a way that is over."""


@dataclass(frozen=True, eq=False)
class RowStructure:
    """The ways in which the training rows are not independent draws."""

    groups: Groups | None = None
    times: np.ndarray | None = None
    """Each row's time, or NaN."""
    time_column: str | None = None
    is_forecast: bool = False
    """Whether new rows will be later than these."""

    @classmethod
    def find(
        cls,
        data: Any,
        targets: np.ndarray,
        encoding: EncodingSettings,
        groups: pa.Array | str | None,
    ) -> Self:
        """`groups` is a column's name, a label for each row, or None to look for groups."""
        if groups is None:
            found = find_groups(data, targets)
        elif isinstance(groups, str):
            found = Groups.from_labels(_get_group_column(data, groups), groups, targets)
        else:
            found = Groups.from_labels(groups, None, targets)
        if not isinstance(data, pa.Table) or not (time := find_time_column(data, encoding)):
            return cls(found)
        times = read_times(data, time)
        steps = np.diff(times[np.isfinite(times)])
        is_sorted = np.count_nonzero(steps < 0) < _MAX_STEPS_BACK * len(steps)
        return cls(found, times, time, bool(is_sorted or encoding.time))

    @property
    def shares(self) -> np.ndarray | None:
        """The share of one observation that each row is. None if every row is one."""
        return self.groups.shares if self.groups else None

    @property
    def originals(self) -> np.ndarray | None:
        """One row of each observation. None if every row is one."""
        return self.groups.originals if self.groups else None

    def assign_folds(self, n_rows: int, n_folds: int, rng: np.random.Generator) -> np.ndarray:
        """A random fold for each row, and one for all rows of a group."""
        folds = rng.integers(n_folds, size=n_rows)
        return folds[self.groups.codes] if self.groups else folds

    def split(
        self, strata: np.ndarray, fraction: float | None, rng: np.random.Generator
    ) -> Holdout:
        """Hold out about `fraction` of the rows, and that share of each of the `strata`."""
        n_rows = len(strata)
        fraction = fraction or choose_validation_fraction(n_rows)
        group_of = self.groups.codes if self.groups else np.arange(n_rows)
        latest_share = _LATEST_WEIGHTS[self.is_forecast]
        is_latest = self._select_latest(fraction * latest_share, group_of)
        if self.times is not None:  # random rows stand for those without a time
            latest_share *= float(np.isfinite(self.times).mean())
        has_latest = bool(is_latest.any())
        random_fraction = fraction * (1 - latest_share * has_latest)
        is_random = _sample_groups(group_of, strata, random_fraction, rng)
        if self.groups and not (has_latest or is_random.any()):
            is_random = _select_smallest_group(group_of)
        is_held_out = is_latest | is_random
        parts = [f"{np.count_nonzero(is_random & ~is_latest):,} random rows"]
        if has_latest:
            parts.append(f" and the latest {np.count_nonzero(is_latest):,} by {self.time_column!r}")
        if self.groups:
            parts.append(f", with {self.groups.description} kept together")
        train, rows = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
        weights, n_latest = np.ones(len(rows)), np.count_nonzero(is_latest)
        if 0 < n_latest < len(rows):
            weights = np.where(
                is_latest[rows],
                latest_share / n_latest,
                (1 - latest_share) / (len(rows) - n_latest),
            )
        weights *= len(rows) / max(weights.sum(), 1)
        return Holdout(train, rows, weights, is_latest[rows], "".join(parts))

    def _select_latest(self, fraction: float, group_of: np.ndarray) -> np.ndarray:
        """A mask of the latest rows and their groups."""
        if self.times is not None and (is_known := np.isfinite(self.times)).any():
            start_time = float(np.quantile(self.times[is_known], 1 - fraction, method="higher"))
            is_latest = np.isin(group_of, group_of[is_known & (self.times >= start_time)])
            if is_latest.mean() <= max(_MAX_LATEST_SHARE, 1.5 * fraction):
                return is_latest
        return np.zeros(len(group_of), bool)


def _get_group_column(data: Any, name: str) -> pa.Array:
    if not isinstance(data, pa.Table):
        raise ValueError(f"groups is the name {name!r}, but X has no named columns")
    if name not in data.column_names:
        raise ValueError(
            f"groups names {name!r}; the columns are {format_names(data.column_names)}"
        )
    return as_contiguous(data[name])


def _sample_groups(
    group_of: np.ndarray, strata: np.ndarray, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """A mask of rows, by systematic sampling of shuffled groups within strata."""
    group_strata = np.full(group_of.max() + 1, -1, np.int16)
    group_strata[group_of] = strata
    # Without a group that has most of the rows, too few would be left to train on.
    group_strata[np.bincount(group_of) > max(1, len(group_of) / 2)] = -1
    order = rng.permutation(np.flatnonzero(group_strata >= 0))
    order = order[np.argsort(group_strata[order], kind="stable")]
    is_sampled = np.zeros(len(group_strata), bool)
    is_sampled[order] = np.diff(np.floor(np.arange(len(order) + 1) * fraction + 0.25)) > 0
    return is_sampled[group_of]


def _select_smallest_group(group_of: np.ndarray) -> np.ndarray:
    """A mask of its rows, or of none if it is the only group."""
    is_member = group_of == np.bincount(group_of).argmin()
    return is_member & ~is_member.all()


def choose_validation_fraction(n_rows: int) -> float:
    return min(0.1 if n_rows > 20_000 else 0.2, _MAX_HOLDOUT_ROWS / n_rows)


def check_holdout(n_train: int, n_holdout: int) -> None:
    if n_train == 0 or n_holdout == 0:
        raise ValueError(
            f"{n_train + n_holdout:,} rows are too few to hold some out, or their groups are: "
            "change validation_fraction, or set early_stopping=False"
        )


def can_hold_out(targets: np.ndarray) -> bool:
    """Whether these training rows are enough to stop early by default."""
    usual_target = np.median(targets[:: max(1, len(targets) // 1000)])
    return has_enough_for_holdout(len(targets), int(np.count_nonzero(targets != usual_target)))


def has_enough_for_holdout(n_rows: int, n_minority_rows: int) -> bool:
    """A holdout whose rows all had one target would reward any model that is sure of it."""
    return n_rows >= 100 and n_minority_rows >= 15
