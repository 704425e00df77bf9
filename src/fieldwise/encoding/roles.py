"""Choose and fit the encoders of a table's columns, from the training rows alone.

A column's *role* is how it is read. Unless the user declares one, it follows from the cells:

    text, booleans, lists   ids
    whole numbers           ids, a quantity or both: see `_read_whole_numbers`
    other floats            a quantity
    dates, Unix times       a quantity, and the calendar units that vary
"""

import re
from dataclasses import dataclass, replace
from enum import Flag, auto
from typing import Literal, Self

import numpy as np
import pyarrow as pa

from fieldwise.encoding.column_encoders import (
    ID_READING,
    BinEncoder,
    ColumnEncoder,
    HashEncoder,
    ScaleEncoder,
    SplineEncoder,
    Vocabulary,
    assign_bins,
    read_numbers,
)
from fieldwise.encoding.ids import IdCounts
from fieldwise.encoding.tables import (
    CALENDAR,
    NUMBER_READERS,
    SECONDS_PER_DAY,
    TICKS_PER_SECOND,
    as_contiguous,
    format_names,
    is_date,
    is_list,
    is_number,
    is_text,
)

ROLES = ("categorical", "numeric", "continuous", "lists")
"""The ways of reading a column that a user can declare."""
N_BINS = 32
SAMPLE_ROWS = 200_000
"""Rows that suffice to estimate quantiles and to infer a column's role."""

ROW_ID_SHARE = 0.95
"""A column with so many ids per row is the row's own id, which tells nothing of new rows."""
_MIN_KNOTS, _MAX_KNOTS = 4, 16
_FORECAST_HORIZON = 0.5
"""How far past the last time a trend may go on, as a share of the time that the rows span."""
_ID_NAME = re.compile(r"(^|[\W_])(?i:ids?|key|uid|zip)$|[a-z](Id|ID)$")
"""Matches column names such as `user_id` and `movieId`."""
_TIME_NAME = re.compile(r"(?i)(^|[\W_])(year|quarter|month|week|day|date|time|period|step|ts)$")
_YEARS = (1850, 2100)
_UNIX_SECONDS = (5e8, 2.5e9)
"""From 1985 to 2049."""
_CYCLE_DAYS = {"month": 365, "weekday": 7, "hour": 1}


@dataclass(frozen=True)
class EncodingSettings:
    """How to encode the columns. The estimators document the parameters of these names."""

    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    continuous: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    min_frequency: int | None = None
    hash_size: int | None = None
    time: str | Literal[False] | None = None
    is_forecast: bool = False
    """Whether new rows will be later. Ids or bins of the time would then tell nothing of them."""
    keeps_rare_ids: bool = False
    """Whether `min_frequency` defaults to 1, for a solver whose priors shrink rare ids."""
    basis: Literal["splines", "bins", "bins and line", "stacked"] = "splines"
    """How a quantity is encoded. "stacked" adds to the spline what the default fit's other terms
    need: a line for whole numbers too, bins for a date's crosses, and a knot in the future for a
    trend."""
    max_knots: int = _MAX_KNOTS
    n_rows: int | None = None
    """The number of training rows, if the encoders are fitted on a sample of them."""

    def check_roles(self, columns: list[str]) -> dict[str, str]:
        """Check the declared roles against a table's columns, and return them by column."""
        roles: dict[str, str] = {}
        for role in ROLES:
            for name in getattr(self, role):
                if name not in columns:
                    raise ValueError(
                        f"{role} names {name!r}; the columns are {format_names(columns)}"
                    )
                if roles.setdefault(name, role) != role:
                    raise ValueError(f"column {name!r} is in both {roles[name]} and {role}")
        return roles

    def adapt_to(self, schema: pa.Schema, n_rows: int) -> Self:
        """The settings with as many knots as the rows can pay for in all columns of numbers."""
        n_numeric = sum(may_be_numeric(dtype, None) for dtype in schema.types)
        n_knots = int(np.sqrt((self.n_rows or n_rows) / max(1, n_numeric)) / 2)
        return replace(self, max_knots=min(n_knots, _MAX_KNOTS))


class _Reading(Flag):
    IDS = auto()
    QUANTITY = auto()
    BOTH = IDS | QUANTITY


def fit_column(
    name: str, cells: pa.Array, role: str | None, targets: np.ndarray, settings: EncodingSettings
) -> list[ColumnEncoder]:
    """Choose and fit the encoders of one column.

    A `role` of None is inferred from the cells and from `targets`, which has one number per row:
    its target, or a numeric summary of it.
    """
    is_time_as_text = name == settings.time and role is None and is_text(cells.type)
    if not (is_time_as_text or may_be_numeric(cells.type, role)):
        return [_fit_ids(name, cells, role, settings)]
    reading = "time" if is_time_as_text or is_date(cells.type) else "number"
    numbers = NUMBER_READERS[reading](cells, name)
    finite = np.flatnonzero(np.isfinite(numbers))
    if role == "continuous":
        return [ScaleEncoder.fit(name, reading, numbers[finite])]
    sample = finite[sample_evenly(len(finite), SAMPLE_ROWS)]
    is_plain_number = not (is_time_as_text or pa.types.is_temporal(cells.type))
    if is_plain_number and (unit := _find_unix_unit(name, numbers[sample])):
        reading = f"time of {unit}"
        numbers = read_numbers(reading, cells, name)
    if reading != "number":
        encoders = _fit_time(name, reading, numbers[finite], settings)
        if role is None:
            dates = cells.take(sample_evenly(len(cells), SAMPLE_ROWS))
            encoders += _fit_calendar_units(name, reading, dates, numbers[sample])
        return encoders

    readings = _Reading.QUANTITY
    if role is None and not pa.types.is_temporal(cells.type) and _are_whole(numbers[sample]):
        if _is_row_counter(numbers[finite]):
            readings = _Reading.IDS
        else:
            readings = _read_whole_numbers(name, numbers[sample], targets[sample])
    if name == settings.time:
        readings = _Reading.QUANTITY if settings.is_forecast else readings | _Reading.QUANTITY
    if readings is _Reading.BOTH and settings.basis.startswith("bins"):
        readings = _Reading.IDS
    if readings is _Reading.BOTH:
        reading = ID_READING
    encoders = [_fit_ids(name, cells, role, settings)] if _Reading.IDS in readings else []
    if _Reading.QUANTITY in readings:
        fit = _fit_time if name == settings.time else _fit_quantity
        encoders += fit(name, reading, numbers[finite], settings)
    return encoders


def may_be_numeric(dtype: pa.DataType, role: str | None) -> bool:
    return role in ("numeric", "continuous") if role else is_number(dtype) or is_date(dtype)


def sample_evenly(n_rows: int, n_samples: int) -> np.ndarray:
    """Draw one row from each of `n_samples` equal strata; a fixed stride could alias the data."""
    if n_samples >= n_rows:
        return np.arange(n_rows)
    edges = np.arange(n_samples + 1) * n_rows // n_samples
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


# Ids


def _fit_ids(
    name: str, cells: pa.Array, role: str | None, settings: EncodingSettings
) -> ColumnEncoder:
    has_lists = role == "lists" or is_list(cells.type)
    if settings.hash_size:
        return HashEncoder(name, has_lists, settings.hash_size)
    return grow_vocabulary(Vocabulary.empty(name, has_lists), cells, settings)


def grow_vocabulary(
    vocabulary: Vocabulary, cells: pa.Array, settings: EncodingSettings
) -> Vocabulary:
    """Return a vocabulary that also has the ids that `cells` hold often enough."""
    id_counts, min_frequency = IdCounts(), settings.min_frequency
    vocabulary.count_new(cells, id_counts)
    if min_frequency is None and settings.keeps_rare_ids:
        is_row_id = len(id_counts.counts) > ROW_ID_SHARE * len(cells) and not vocabulary.is_list
        if not is_row_id or vocabulary.column in settings.categorical:
            min_frequency = 1
    return vocabulary.with_counted(id_counts, min_frequency)


# Quantities. These functions take all of a column's finite numbers.


def _fit_quantity(
    name: str, reading: str, numbers: np.ndarray, settings: EncodingSettings
) -> list[ColumnEncoder]:
    sample = numbers[sample_evenly(len(numbers), SAMPLE_ROWS)]
    line = ScaleEncoder.fit(name, reading, numbers)
    if settings.basis.startswith("bins"):
        bins = BinEncoder(name, reading, find_quantile_edges(sample))
        return [bins] if settings.basis == "bins" else [bins, line]
    knots = find_knots(sample, max(2, settings.max_knots))
    spline = SplineEncoder(name, reading, knots)
    if len(knots) == 1:  # no row tells what another number would do
        return [spline]
    if settings.max_knots < _MIN_KNOTS:
        return [line]
    # An FM pairs a number's two knots with each other, which spoils products of splines alone.
    has_line = settings.basis == "stacked" or not _are_whole(sample)
    return [spline, line] if has_line else [spline]


def _fit_time(
    name: str, reading: str, numbers: np.ndarray, settings: EncodingSettings
) -> list[ColumnEncoder]:
    """A time has no line, so that its level holds past the last row."""
    sample = numbers[sample_evenly(len(numbers), SAMPLE_ROWS)]
    if settings.basis.startswith("bins"):
        return [BinEncoder(name, reading, find_quantile_edges(sample))]
    knots = find_knots(sample, max(2, settings.max_knots))
    if settings.basis == "splines":
        return [SplineEncoder(name, reading, knots)]
    if name == settings.time and len(knots) > 1:
        knots = np.append(knots, knots[-1] + _FORECAST_HORIZON * np.ptp(knots))
    spline = SplineEncoder(name, reading, knots)
    if len(np.unique(sample)) <= N_BINS or (name == settings.time and settings.is_forecast):
        return [spline]
    # Later times get a bin of their own, so that the noise of the last rows is not theirs.
    edges = np.append(find_quantile_edges(sample), numbers.max() + 1)
    return [BinEncoder(name, reading, edges), spline]


def find_knots(numbers: np.ndarray, n_knots: int) -> np.ndarray:
    """Find up to `n_knots` quantiles. They are closer in the tails, where numbers are far apart."""
    distinct, counts = np.unique(numbers, return_counts=True)
    if len(distinct) <= n_knots:
        return distinct if len(distinct) else np.zeros(1)
    # Cap the counts, so that a very frequent value takes one knot and not the share of many.
    ranks = np.cumsum(np.minimum(counts, max(1, len(numbers) // n_knots)))
    quantiles = (1 - np.cos(np.linspace(0, np.pi, n_knots))) / 2
    return distinct[np.unique(np.searchsorted(ranks, quantiles * ranks[-1]))]


def find_quantile_edges(numbers: np.ndarray, n_bins: int | None = None) -> np.ndarray:
    """Find the edges of bins of about equal count, each halfway between two of the `numbers`."""
    n_bins = n_bins or int(np.clip(np.sqrt(len(numbers)) / 2, 4, N_BINS))
    distinct, counts = np.unique(numbers, return_counts=True)
    above = np.arange(1, len(distinct))  # the first distinct value above each edge
    if len(distinct) > n_bins:
        # Cap the counts, so that a very frequent value takes one bin and not the share of many.
        counts = np.minimum(counts, max(1, len(numbers) // n_bins))
        midranks = np.cumsum(counts) - counts / 2
        above = np.unique(np.searchsorted(midranks, np.arange(1, n_bins) * counts.sum() / n_bins))
        above = above[(above > 0) & (above < len(distinct))]
    halfway = distinct[above - 1] / 2 + distinct[above] / 2
    return np.where(halfway > distinct[above - 1], halfway, distinct[above])


# Times


def find_time_column(table: pa.Table, settings: EncodingSettings) -> str | None:
    """The user's `time`, or else the column that most likely tells when each row happened."""
    if settings.time is False:
        return None
    if (name := settings.time) is not None:
        if name not in table.column_names:
            columns = format_names(table.column_names)
            raise ValueError(f"time names {name!r}; the columns are {columns}")
        if name in (*settings.categorical, *settings.lists):
            raise ValueError(f"time names {name!r}, which is declared to hold ids")
        return name
    sample = sample_evenly(table.num_rows, 2000)
    ranks = {
        name: _rank_as_time(name, table.select([name]).take(sample))
        for name, dtype in zip(table.column_names, table.schema.types, strict=True)
        if (is_date(dtype) or pa.types.is_integer(dtype) or pa.types.is_floating(dtype))
        and name not in (*settings.categorical, *settings.continuous)
    }
    return max(ranks, key=lambda name: ranks[name]) if any(ranks.values()) else None


def read_times(table: pa.Table, name: str) -> np.ndarray:
    """The numbers of a time column, or the seconds of its dates; NaN where it has none."""
    cells = as_contiguous(table[name])
    return NUMBER_READERS["number" if is_number(cells.type) else "time"](cells, name)


def _rank_as_time(name: str, sample: pa.Table) -> int:
    """0 for no time. A log is mostly sorted by its time, which outranks all other evidence."""
    numbers = read_times(sample, name)
    numbers = numbers[np.isfinite(numbers)]
    if len(np.unique(numbers)) < 3:
        return 0
    is_sorted, is_named = bool((np.diff(numbers) >= 0).all()), bool(_TIME_NAME.search(name))
    if is_date(sample[name].type) or _find_unix_unit(name, numbers):
        return 3 + is_named + 4 * is_sorted
    are_years = _YEARS[0] <= numbers.min() and numbers.max() <= _YEARS[1] and _are_whole(numbers)
    are_years |= name.lower() == "year"
    if (are_years and not _ID_NAME.search(name)) or (is_named and is_sorted):
        return 1 + is_named + 4 * is_sorted
    return 0


def _find_unix_unit(name: str, numbers: np.ndarray) -> str | None:
    """The unit, from seconds to nanoseconds, in which the numbers count from 1970, if they do."""
    if len(numbers) == 0 or _ID_NAME.search(name):
        return None
    low, high = _UNIX_SECONDS
    for unit, ticks in TICKS_PER_SECOND.items():
        if low * ticks <= numbers.min() and numbers.max() <= high * ticks:
            # Long ids can lie in that range too, but they recur far more often than moments do.
            is_time = _TIME_NAME.search(name) or len(np.unique(numbers)) > len(numbers) / 4
            return unit if is_time else None
    return None


def holds_unix_times(name: str, cells: pa.ChunkedArray) -> bool:
    """Whether `fit_column` reads these cells as Unix times."""
    if not is_number(cells.type) or pa.types.is_temporal(cells.type):
        return False
    numbers = read_numbers("number", as_contiguous(cells), name)
    finite = numbers[np.isfinite(numbers)]
    return _find_unix_unit(name, finite[sample_evenly(len(finite), SAMPLE_ROWS)]) is not None


def _fit_calendar_units(
    name: str, reading: str, dates: pa.Array, seconds: np.ndarray
) -> list[BinEncoder]:
    """Encode each calendar unit that varies, if the dates span more than one of its cycles."""
    n_days = np.ptp(seconds) / SECONDS_PER_DAY if len(seconds) else 0
    units = [
        BinEncoder(name, reading.replace("time", unit), np.array(values[1:]) - 0.5)
        for unit, values in CALENDAR.items()
    ]
    return [
        encoder
        for encoder in units
        if n_days > _CYCLE_DAYS[encoder.measure]
        and np.count_nonzero(np.bincount(encoder.encode(dates).codes)[1:]) > 1
    ]


# Whole numbers


def _are_whole(numbers: np.ndarray) -> bool:
    return bool((numbers == np.floor(numbers)).all())


def _is_row_counter(numbers: np.ndarray) -> bool:
    """Whether each number of a range occurs once, so that no new row can lie among them."""
    return len(numbers) > N_BINS and np.ptp(numbers) + 1 == len(numbers) == len(np.unique(numbers))


def _read_whole_numbers(name: str, numbers: np.ndarray, targets: np.ndarray) -> _Reading:
    """Whole numbers are a quantity if the target follows their size, and ids if it follows their
    identity. Where the rows show neither, those that recur are ids.
    """
    distinct, inverse, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    n_bins = min(N_BINS, len(distinct) // 3)
    if n_bins < 2:
        return _Reading.IDS
    typical_count, is_named = np.median(counts[inverse]), bool(_ID_NAME.search(name))
    # Neighbouring quantities are about equally frequent; neighbouring ids are not.
    jumps = np.diff(np.sqrt(counts)) ** 2 / (counts[1:] + counts[:-1] + 8)
    are_uneven = len(distinct) > N_BINS and typical_count >= 30 and np.median(jumps) > 0.05
    if are_uneven or (is_named and typical_count > 1):
        return _Reading.IDS

    bins = assign_bins(find_quantile_edges(numbers, n_bins), numbers)
    n_bins, residuals = len(np.unique(bins)), targets - targets.mean()
    by_size = _measure_group_effect(residuals, bins, n_fitted=1)
    residuals -= (np.bincount(bins, residuals) / np.maximum(1, np.bincount(bins)))[bins]
    by_identity = _measure_group_effect(residuals, inverse, n_fitted=n_bins)
    # An F-test, since the ids' own effects make their bins differ too.
    is_by_chance = by_size / n_bins <= 4 * by_identity / (len(distinct) - n_bins)
    if is_by_chance or by_size < by_identity:
        is_id = by_identity or is_named or typical_count > 3 or len(distinct) <= N_BINS
        return _Reading.IDS if is_id else _Reading.QUANTITY
    is_id = by_identity or is_named or len(distinct) <= N_BINS
    return _Reading.BOTH if is_id else _Reading.QUANTITY


def _measure_group_effect(residuals: np.ndarray, groups: np.ndarray, n_fitted: int) -> float:
    """Return the between-group sum of squares beyond chance, or 0 if it is not significant.

    It sums the products of residuals within groups, which holds under heteroscedastic noise too.
    `n_fitted` means have been subtracted from the residuals.
    """
    counts = np.maximum(1, np.bincount(groups))
    sums, squares, fourths = (np.bincount(groups, residuals**power) for power in (1, 2, 4))
    correction = n_fitted * np.mean(residuals**2)
    excess = np.sum((sums**2 - squares) / counts) + correction
    standard_error = np.sqrt(2 * np.sum(np.abs(squares**2 - fourths) / counts**2))
    return float(excess) if excess > 3 * standard_error + correction / 2 else 0.0
