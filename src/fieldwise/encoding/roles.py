"""Decide how to read each column of a table, from the training rows alone."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fieldwise.encoding.numbers import CALENDAR, READINGS, is_date, is_number
from fieldwise.encoding.parts import Bins, Hashed, Part, Scaled, Vocabulary, bin_numbers
from fieldwise.encoding.tables import is_list, listed

N_BINS = 32
SAMPLE_ROWS = 200_000
"""Rows that suffice for quantiles and for a guess."""
_ID_NAME = re.compile(r"(^|[\W_])(?i:ids?|key|uid|zip)$|[a-z](Id|ID)$")
ROLES = ("categorical", "numeric", "continuous", "lists")


@dataclass(frozen=True)
class EncodingSettings:
    """What the user said about the columns; see the estimators."""

    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    continuous: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    min_frequency: int | None = None
    hash_size: int | None = None
    with_slopes: bool = False
    """Give a binned number its real value too, since bins alone cannot follow a line closely."""

    def declared_roles(self, columns: list[str]) -> dict[str, str]:
        roles: dict[str, str] = {}
        for role in ROLES:
            for name in getattr(self, role):
                if name not in columns:
                    raise ValueError(f"{role} names {name!r}; the columns are {listed(columns)}")
                if roles.setdefault(name, role) != role:
                    raise ValueError(f"column {name!r} is in both {roles[name]} and {role}")
        return roles


def plan_column(
    name: str, cells: pa.Array, role: str | None, targets: np.ndarray, settings: EncodingSettings
) -> list[Part]:
    """The parts of one column. `targets` has a number for each row that tells of its target."""
    reading = "time" if is_date(cells.type) else "number"
    chosen = even_sample(len(cells), SAMPLE_ROWS)
    if may_be_quantity(cells.type, role):
        numbers = READINGS[reading](cells, name)
        finite = np.isfinite(numbers)
        if role == "continuous":
            return [_scaled(name, reading, numbers[finite])]
        sampled = np.flatnonzero(finite)[even_sample(int(finite.sum()), SAMPLE_ROWS)]
        bins = Bins(name, reading, quantile_edges(numbers[sampled]))
        slope = [_scaled(name, reading, numbers[finite])] if settings.with_slopes else []
        if role == "numeric":
            return [bins, *slope]
        if reading == "time":
            return [bins, *_calendar_parts(name, cells.take(chosen), numbers[sampled])]
        is_time_span = pa.types.is_temporal(cells.type)
        if is_time_span or is_quantity(name, numbers[sampled], targets[sampled]):
            return [bins, *slope]
    many = role == "lists" or is_list(cells.type)
    if settings.hash_size:
        return [Hashed(name, many, settings.hash_size)]
    empty = Vocabulary(name, many, pa.array([], pa.int64()))
    return [empty.extended(cells, settings.min_frequency)]


def may_be_quantity(kind: pa.DataType, role: str | None) -> bool:
    return role in ("numeric", "continuous") if role else is_number(kind) or is_date(kind)


def even_sample(n_rows: int, n_wanted: int) -> np.ndarray:
    """One row from each stretch: an even stride could fall in step with the data."""
    if n_wanted >= n_rows:
        return np.arange(n_rows)
    edges = np.arange(n_wanted + 1) * n_rows // n_wanted
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def quantile_edges(numbers: np.ndarray, n_bins: int | None = None) -> np.ndarray:
    """Edges of bins of about equal count, each of them halfway between two of the `numbers`."""
    n_bins = n_bins or int(np.clip(np.sqrt(len(numbers)) / 2, 4, N_BINS))
    distinct, counts = np.unique(numbers, return_counts=True)
    above = np.arange(1, len(distinct))
    if len(distinct) > n_bins:
        # A very frequent value fills one bin, not the share of many.
        counts = np.minimum(counts, max(1, len(numbers) // n_bins))
        below = np.cumsum(counts) - counts / 2
        above = np.unique(np.searchsorted(below, np.arange(1, n_bins) * counts.sum() / n_bins))
        above = above[(above > 0) & (above < len(distinct))]
    halfway = distinct[above - 1] / 2 + distinct[above] / 2
    return np.where(halfway > distinct[above - 1], halfway, distinct[above])


def _scaled(name: str, reading: str, numbers: np.ndarray) -> Scaled:
    if len(numbers) == 0:
        return Scaled(name, reading, -1e3, 1e3, 0, 1)
    low, high = float(numbers.min()), float(numbers.max())
    size = max(-low, high) or 1.0  # so that no square overflows
    centre, scale = size * float(np.mean(numbers / size)), size * float(np.std(numbers / size))
    scale = scale if scale > 1e-12 * size else size
    # Far outside the training range a product of two values is a wild guess.
    return Scaled(name, reading, low - 4 * scale, high + 4 * scale, centre, scale)


def _calendar_parts(name: str, cells: pa.Array, seconds: np.ndarray) -> list[Part]:
    """The calendar parts that vary, and whose cycle the dates go through more than once."""
    days = np.ptp(seconds) / 86_400 if len(seconds) else 0
    cycle_days = {"month": 365, "weekday": 7, "hour": 1}
    parts = [Bins(name, unit, np.array(values[1:]) - 0.5) for unit, values in CALENDAR.items()]
    return [
        part
        for part in parts
        if days > cycle_days[part.reading]
        and np.count_nonzero(np.bincount(part.encode(cells).codes)[1:]) > 1
    ]


def is_quantity(name: str, numbers: np.ndarray, targets: np.ndarray) -> bool:
    """Guess whether a column of numbers holds quantities rather than ids.

    Whole numbers are ids unless they rarely repeat, or the target follows their size and not
    their identity. Either way, the reading chosen loses little of what the rows show.
    """
    if (numbers != np.floor(numbers)).any():
        return True
    distinct, which, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    if len(distinct) <= N_BINS or _ID_NAME.search(name):
        return False
    # Neighbouring quantities are about equally frequent; neighbouring ids are not.
    steps = np.diff(np.sqrt(counts)) ** 2 / (counts[1:] + counts[:-1] + 8)
    if np.median(counts[which]) >= 30 and np.median(steps) > 0.05:
        return False
    bins = bin_numbers(quantile_edges(numbers), numbers)
    residuals = targets - targets.mean()
    trend = _explained(residuals, bins, n_fitted=1)
    residuals -= (np.bincount(bins, residuals) / np.maximum(1, np.bincount(bins)))[bins]
    if identity := _explained(residuals, which, n_fitted=len(np.unique(bins))):
        return identity < 0.3 * trend
    return bool(trend > 0 or np.median(counts[which]) <= 3)


def _explained(residuals: np.ndarray, groups: np.ndarray, n_fitted: int) -> float:
    """The sum of squares that `groups` explain beyond chance, or 0 if chance could give as much.

    It sums the products of residuals within groups, which holds also where the noise is uneven.
    `n_fitted` means are already taken out of the residuals.
    """
    counts = np.maximum(1, np.bincount(groups))
    sums, squares, fourths = (np.bincount(groups, residuals**power) for power in (1, 2, 4))
    excess = np.sum((sums**2 - squares) / counts) + n_fitted * np.mean(residuals**2)
    spread = np.sqrt(2 * np.sum(np.abs(squares**2 - fourths) / counts**2))
    return float(excess) if excess > 3 * spread + n_fitted * np.mean(residuals**2) / 2 else 0.0
