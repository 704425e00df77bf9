"""The holdout of every solver. It stands in for new rows, so it must differ from the training rows
as much as new rows will.

Groups stay on one side. If the rows have a time, the holdout is the latest rows as well as random
ones. A log in the order of its time, or one whose time the user named, is for predicting the
future, so there the latest rows count most. A shuffled table was likely split at random.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from fieldwise.encoding.roles import EncodingSettings, find_time_column, read_times
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.training.examples import Examples
from fieldwise.training.groups import (
    GroupKey,
    Groups,
    draw_hashes,
    find_groups,
    get_group_labels,
    to_unit_interval,
)

_MAX_HOLDOUT_ROWS = 50_000
_LATEST_WEIGHTS = {True: 0.8, False: 0.005}
"""The latest rows' share of the holdout, by whether the model is for forecasts."""
_MAX_STEPS_BACK = 0.05
_N_PERIODS = 10
_SAMPLE_SEED, FIRST_BATCH_SEED = 1, 2
"""For the hashes of rows that belong to no group."""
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

    def list_training_rows(self, n_rows: int) -> np.ndarray:
        """The indices of those among `n_rows` that are not held out."""
        return np.delete(np.arange(n_rows), self.held_out)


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
            found = Groups.from_labels(get_group_labels(data, groups), groups, targets)
        else:
            found = Groups.from_labels(groups, None, targets)
        return replace(cls.find_times(data, encoding), groups=found)

    @classmethod
    def find_times(cls, data: Any, encoding: EncodingSettings) -> Self:
        """The structure without groups. `data` may be a sample, in the order of the rows."""
        if not isinstance(data, pa.Table) or not (time := find_time_column(data, encoding)):
            return cls()
        times = read_times(data, time)
        steps = np.diff(times[np.isfinite(times)])
        is_sorted = np.count_nonzero(steps < 0) < _MAX_STEPS_BACK * len(steps)
        return cls(None, times, time, bool(is_sorted or encoding.time))

    @property
    def shares(self) -> np.ndarray | None:
        """The share of one observation that each row is. None if every row is one."""
        return self.groups.shares if self.groups else None

    @property
    def originals(self) -> np.ndarray | None:
        """One row of each observation. None if every row is one."""
        return self.groups.originals if self.groups else None

    def assign_folds(self, n_rows: int, n_folds: int, rng: np.random.Generator) -> np.ndarray:
        """A fold for each row, and one for all rows of a group. A forecast's are spans of time."""
        folds = rng.integers(n_folds, size=n_rows)
        if (spans := self._split_times(n_folds)) is not None:
            folds = np.where(spans < 0, folds, spans)
        if not self.groups:
            return folds
        by_group = np.zeros_like(folds)
        by_group[self.groups.codes] = folds
        return by_group[self.groups.codes]

    @cached_property
    def periods(self) -> np.ndarray | None:
        """For a forecast, each row's span of time, from 1; 0 for a row that has no time.

        A new row lies in a period of its own, so it cannot know the other rows of its period.
        """
        spans = self._split_times(_N_PERIODS)
        return None if spans is None else (spans + 1).astype(np.int8)

    def _split_times(self, n_spans: int) -> np.ndarray | None:
        """Cut a forecast's time into spans of about equally many rows. No time gives -1."""
        if (
            self.times is None
            or not self.is_forecast
            or not (known := np.isfinite(self.times)).any()
        ):
            return None
        edges = np.quantile(self.times[known], np.arange(1, n_spans) / n_spans)
        return np.where(known, np.searchsorted(edges, self.times, "right"), -1)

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
        train, rows = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
        weights, n_latest = np.ones(len(rows)), int(np.count_nonzero(is_latest))
        if 0 < n_latest < len(rows):
            weights = np.where(
                is_latest[rows],
                latest_share / n_latest,
                (1 - latest_share) / (len(rows) - n_latest),
            )
        weights *= len(rows) / max(weights.sum(), 1)
        description = describe_holdout(
            len(rows) - n_latest, self.groups, n_latest, self.time_column
        )
        return Holdout(train, rows, weights, is_latest[rows], description)

    def _select_latest(self, fraction: float, group_of: np.ndarray) -> np.ndarray:
        """A mask of the latest rows and their groups."""
        if self.times is not None:
            is_late = _is_since(self.times, _find_start_time(self.times, fraction))
            if _can_spare(is_latest := np.isin(group_of, group_of[is_late]), fraction):
                return is_latest
        return np.zeros(len(group_of), bool)


@dataclass(frozen=True, eq=False)
class HoldoutRule:
    """The holdout of rows that come in batches: a rule that tells each row's side on its own.

    A group's side follows from the hash of its key. There are no weights, so the latest rows are
    held out only for a forecast, where they are most of the holdout anyway.
    """

    key: GroupKey | None = None
    threshold: float = 0
    """The groups whose hash, from 0 to 1, lies below this are held out at random."""
    largest_group: int | None = None
    """The hash of one that has most of the rows, and so must be trained on."""
    time_column: str | None = None
    start_time: float = np.inf
    """The rows from this time on are the latest."""
    latest_groups: KeyIndex | None = None
    """The hashes of the groups that have such a row."""

    @classmethod
    def fit(
        cls,
        sample: Any,
        batches: Iterable[Any],
        encoding: EncodingSettings,
        fraction: float,
        key: GroupKey | None,
    ) -> HoldoutRule:
        """Hold out about `fraction` of the rows of `batches`, judging by a uniform `sample`.

        The `batches` are read only to list the latest groups, if groups can span several times.
        """
        rule, structure = HoldoutRule(key), RowStructure.find_times(sample, encoding)
        hashes, latest_fraction = (
            rule.hash_rows(sample, _SAMPLE_SEED),
            fraction * _LATEST_WEIGHTS[True],
        )
        if structure.is_forecast and (times := structure.times) is not None:
            start_time = _find_start_time(times, latest_fraction)
            timed = replace(rule, time_column=structure.time_column, start_time=start_time)
            spans_times = key is not None and structure.time_column not in key.columns
            if key and spans_times and _can_spare(_is_since(times, start_time), latest_fraction):
                index = KeyIndex()
                for data in batches:
                    index.insert(key.hash_rows(data.filter(timed._select_late(data))))
                timed = replace(timed, latest_groups=index)
            if _can_spare(timed.select(sample, hashes)[1], latest_fraction):
                rule, fraction = timed, fraction - latest_fraction * np.isfinite(times).mean()
        if key is None:
            return replace(rule, threshold=fraction)
        return rule._fit_threshold(hashes, fraction)

    def _fit_threshold(self, hashes: np.ndarray, fraction: float) -> Self:
        """Take a quantile of a sample's `hashes`, since groups may be few and uneven."""
        groups, sizes = np.unique(hashes, return_counts=True)
        largest = int(groups[sizes.argmax()]) if sizes.max() > len(hashes) / 2 else None
        positions, n_wanted = (
            np.sort(to_unit_interval(hashes[hashes != largest])),
            fraction * len(hashes),
        )
        if len(positions) == 0:
            return self
        last = positions[min(int(n_wanted), len(positions) - 1)]
        # Stop before that group or after it, whichever comes nearer, but hold out at least one.
        n_before, n_after = np.count_nonzero(positions < last), np.count_nonzero(positions <= last)
        takes_last = n_before == 0 or n_after - n_wanted < n_wanted - n_before
        threshold = float(np.nextafter(last, 1) if takes_last else last)
        return replace(self, threshold=threshold, largest_group=largest)

    def _select_late(self, data: Any) -> np.ndarray:
        if self.time_column is None:
            return np.zeros(data.shape[0], bool)
        return _is_since(read_times(data, self.time_column), self.start_time)

    def hash_rows(self, data: Any, seed: int) -> np.ndarray:
        """Each row's group. Each batch needs its own `seed`, from `FIRST_BATCH_SEED` on."""
        return self.key.hash_rows(data, seed) if self.key else draw_hashes(data.shape[0], seed)

    def select(self, data: Any, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the rows that are held out at random, and of those held out for their time."""
        is_latest = self._select_late(data)
        if self.latest_groups:
            is_latest |= self.latest_groups.find(hashes) >= 0
        is_random = (to_unit_interval(hashes) < self.threshold) & ~is_latest
        if self.largest_group is not None:
            is_random &= hashes != self.largest_group
        return is_random, is_latest

    def describe(self, n_random: int, n_latest: int) -> str:
        return describe_holdout(n_random, self.key, n_latest, self.time_column)


def describe_holdout(
    n_random: int,
    groups: Groups | GroupKey | None,
    n_latest: int = 0,
    time_column: str | None = None,
) -> str:
    description = f"{n_random:,} random rows"
    if n_latest:
        description += f" and the latest {n_latest:,} by {time_column!r}"
    return f"{description}, with {groups.description} kept together" if groups else description


def _find_start_time(times: np.ndarray, fraction: float) -> float:
    """The time from which on `fraction` of the known `times` lie, or infinity."""
    known = times[np.isfinite(times)]
    return float(np.quantile(known, 1 - fraction, method="higher")) if len(known) else np.inf


def _is_since(times: np.ndarray, start_time: float) -> np.ndarray:
    return np.isfinite(times) & (times >= start_time)


def _can_spare(is_latest: np.ndarray, fraction: float) -> bool:
    return bool(0 < is_latest.mean() <= max(_MAX_LATEST_SHARE, 1.5 * fraction))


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
    return has_enough_for_holdout(len(targets), count_events(targets))


def count_events(targets: np.ndarray) -> int:
    """The rows whose target is not the usual one, such as the clicks."""
    usual_target = np.median(targets[:: max(1, len(targets) // 1000)])
    return int(np.count_nonzero(targets != usual_target))


def has_enough_for_holdout(n_rows: int, n_minority_rows: int) -> bool:
    """A holdout whose rows all had one target would reward any model that is sure of it."""
    return n_rows >= 100 and n_minority_rows >= 15
