"""Parts: the runs of features that one column gives. A date has several, most columns have one.

A part's first feature stands for a missing cell. Its rules are plain data, saved with the model.


Decide how to read each column of a table, from the training rows alone."""

import itertools
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldwise.encoding.ids import IdCounts, as_ids, hash_buckets, to_keys
from fieldwise.encoding.tables import (
    CALENDAR,
    NUMBER_READERS,
    as_contiguous,
    format_names,
    is_date,
    is_list,
    is_number,
    is_text,
    split_lists,
)
from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import as_readonly

MISSING, RARE, FIRST_ID = range(3)


class EncodedColumn(NamedTuple):
    """A part's features in some rows, numbered from the part's first."""

    codes: np.ndarray
    values: np.ndarray | None = None
    """None if all are 1."""
    lengths: np.ndarray | None = None
    """Entries in each row; None if each has one."""


@dataclass(frozen=True, eq=False)
class ColumnEncoder(ABC):
    column: str

    @property
    @abstractmethod
    def n_features(self) -> int: ...

    @abstractmethod
    def encode(self, cells: pa.Array) -> EncodedColumn: ...

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def describe(self) -> str: ...

    def names_at(self, codes: np.ndarray) -> np.ndarray:
        return np.array(self.names(), object)[codes]

    def labels(self) -> list[Any]:
        return [name.removeprefix(f"{self.column}=") for name in self.names()]

    @property
    def is_one_hot(self) -> bool:
        """Whether every row has exactly one of the features, with value 1."""
        return True


@dataclass(frozen=True, eq=False)
class CategoricalEncoder(ColumnEncoder):
    """Ids, or lists of them. A list is a set: order and repeats do not count."""

    is_list: bool

    @abstractmethod
    def codes_of(self, ids: pa.Array) -> np.ndarray: ...

    @property
    def is_one_hot(self) -> bool:
        return not self.is_list

    def ids_in(self, cells: pa.Array) -> tuple[pa.Array, np.ndarray | None]:
        """All the ids in `cells`, and how many each cell holds if they are lists."""
        if self.is_list and is_text(cells.type):
            cells = split_lists(cells)
        if not is_list(cells.type):
            return as_ids(cells, self.column), None
        if not self.is_list:
            raise TypeError(f"column {self.column!r} holds lists, but was read as single ids")
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        return as_ids(as_contiguous(cells.flatten()), self.column), lengths

    def encode(self, cells: pa.Array) -> EncodedColumn:
        ids, lengths = self.ids_in(cells)
        codes = self.codes_of(ids)
        if lengths is None:
            return EncodedColumn(codes)
        owners = np.repeat(np.arange(len(cells)), lengths)[codes != MISSING]
        empty = np.flatnonzero(np.bincount(owners, minlength=len(cells)) == 0)
        pairs = np.sort(np.concatenate([owners << 32 | codes[codes != MISSING], empty << 32]))
        pairs = pairs[np.diff(pairs, prepend=-1) != 0]
        lengths = np.bincount(pairs >> 32, minlength=len(cells))
        return EncodedColumn((pairs & 0xFFFFFFFF).astype(np.int32), lengths=lengths)


@dataclass(frozen=True, eq=False)
class Vocabulary(CategoricalEncoder):
    """A feature for each of `ids`, and one that all other ids share."""

    ids: pa.Array

    @property
    def n_features(self) -> int:
        return FIRST_ID + len(self.ids)

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(to_keys(self.ids)[0])

    def __getstate__(self) -> dict[str, Any]:
        return {"column": self.column, "is_list": self.is_list, "ids": self.ids}

    def without_ids(self) -> "Vocabulary":
        return replace(self, ids=pa.array([], pa.int64()))

    def codes_of(self, ids: pa.Array) -> np.ndarray:
        keys, present = to_keys(ids)
        return (self._index.find(keys) + FIRST_ID) * present  # -1, not found, becomes RARE

    def grow(self, cells: pa.Array, min_frequency: int | None) -> "Vocabulary":
        """Add the ids that `cells` hold often enough, the most frequent first."""
        counted = IdCounts()
        self.count_new(cells, counted)
        return self.with_counted(counted, min_frequency)

    def count_new(self, cells: pa.Array, counted: IdCounts) -> None:
        ids, _ = self.ids_in(cells)
        keys, is_new = to_keys(ids)
        if len(self.ids):
            is_new &= self._index.find(keys) < 0
        if not is_new.all():
            keys, ids = keys[is_new], ids.filter(is_new)
        counted.add(keys, ids=ids)

    def with_counted(self, counted: IdCounts, min_frequency: int | None) -> "Vocabulary":
        counts = counted.counts
        by_frequency = np.argsort(-counts, kind="stable")
        kept = by_frequency[counts[by_frequency] >= (min_frequency or choose_min_frequency(counts))]
        if len(kept) == 0:
            return self
        both = [part for part in (self.ids, counted.ids.take(kept)) if len(part)]
        kind = both[0].type if both[0].type == both[-1].type else pa.large_string()
        return replace(self, ids=pa.concat_arrays([part.cast(kind) for part in both]))

    def names(self) -> list[str]:
        return [f"{self.column}={id_}" for id_ in ["(missing)", "(rare)", *self.ids.to_pylist()]]

    def names_at(self, codes: np.ndarray) -> np.ndarray:
        is_id = codes >= FIRST_ID  # all the names together may take gigabytes
        names = replace(self, ids=self.ids.take(codes[is_id] - FIRST_ID)).names()
        return np.array(names, object)[np.where(is_id, FIRST_ID - 1 + np.cumsum(is_id), codes)]

    def labels(self) -> list[Any]:
        return ["(missing)", "(rare)", *self.ids.to_numpy(zero_copy_only=False).tolist()]

    def describe(self) -> str:
        return f"{'lists of ' if self.is_list else ''}{len(self.ids):,} ids"


def clear_vocabularies(encoders: list[ColumnEncoder]) -> list[ColumnEncoder]:
    """Keep how the columns are read, but not the ids that were seen."""
    return [
        encoder.without_ids() if isinstance(encoder, Vocabulary) else encoder
        for encoder in encoders
    ]


def choose_min_frequency(counts: np.ndarray) -> int:
    """The default `min_frequency` for a column whose ids occur `counts` times.

    Where many ids occur once, they teach more together, about the unseen ids to come, than alone.
    """
    return 2 if (counts == 1).sum() > 100 else 1


@dataclass(frozen=True, eq=False)
class HashEncoder(CategoricalEncoder):
    """A fixed number of features that ids share by their hash."""

    n_buckets: int

    @property
    def n_features(self) -> int:
        return 1 + self.n_buckets

    def codes_of(self, ids: pa.Array) -> np.ndarray:
        keys, present = to_keys(ids)
        buckets = np.empty(len(keys), np.int32)
        hash_buckets(as_readonly(keys), self.n_buckets, buckets)
        return (buckets + 1) * present

    def names(self) -> list[str]:
        buckets = (f"(hash {bucket})" for bucket in range(self.n_buckets))
        return [f"{self.column}={name}" for name in ["(missing)", *buckets]]

    def describe(self) -> str:
        return f"{'lists of ' if self.is_list else ''}ids in {self.n_buckets:,} hash buckets"


@dataclass(frozen=True, eq=False)
class NumericEncoder(ColumnEncoder):
    reading: str
    """A key of `NUMBER_READERS`."""

    def numbers_in(self, cells: pa.Array) -> np.ndarray:
        return NUMBER_READERS[self.reading](cells, self.column)

    @property
    def label(self) -> str:
        return f"{self.column}.{self.reading}" if self.reading in CALENDAR else self.column


@dataclass(frozen=True, eq=False)
class BinEncoder(NumericEncoder):
    """A feature for each interval between `edges`; an edge belongs to the interval above it."""

    edges: np.ndarray

    @property
    def n_features(self) -> int:
        return 2 + len(self.edges)

    def encode(self, cells: pa.Array) -> EncodedColumn:
        numbers = self.numbers_in(cells)
        return EncodedColumn((assign_bins(self.edges, numbers) + 1) * ~np.isnan(numbers))

    def names(self) -> list[str]:
        bins: Any = CALENDAR.get(self.reading)
        if bins is None:
            edges = ["-inf", *map(self._edge_name, self.edges.tolist()), "inf"]
            bins = [f"[{low}, {high})" for low, high in itertools.pairwise(edges)]
        return [f"{self.label}={name}" for name in ["(missing)", *bins]]

    def _edge_name(self, edge: float) -> str:
        return str(np.datetime64(int(edge), "s")) if self.reading == "time" else f"{edge:.12g}"

    def describe(self) -> str:
        if self.reading in CALENDAR:
            return self.reading
        return f"{'dates' if self.reading == 'time' else 'numbers'} in {len(self.edges) + 1} bins"


def assign_bins(edges: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """How many of the few `edges` are at most each number."""
    bins = np.empty(len(numbers), np.int32)
    _count_edges(as_readonly(edges), as_readonly(numbers), bins)
    return bins


@kernel
def _count_edges(edges: Any, numbers: Any, bins: Any) -> None:
    # Counting vectorises; a binary search mispredicts its branches and takes ten times as long.
    for cell in range(len(numbers)):
        count = 0
        for edge in range(len(edges)):
            count += edges[edge] <= numbers[cell]
        bins[cell] = count


@dataclass(frozen=True, eq=False)
class ScaleEncoder(NumericEncoder):
    """One real feature: (the number, held within `low` and `high`, less `centre`) / `scale`."""

    low: float
    high: float
    centre: float
    scale: float

    @property
    def n_features(self) -> int:
        return 2

    @property
    def is_one_hot(self) -> bool:
        return False

    def encode(self, cells: pa.Array) -> EncodedColumn:
        numbers = self.numbers_in(cells)
        present = ~np.isnan(numbers)
        values = (np.clip(numbers, self.low, self.high) - self.centre) / self.scale
        return EncodedColumn(
            present.astype(np.int32), np.where(present, values, 1).astype(np.float32)
        )

    def names(self) -> list[str]:
        return [f"{self.column}.value=(missing)", self.column]

    def describe(self) -> str:
        return "a real value"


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
    with_real_values: bool = False
    """Give a binned number its real value too, since bins alone cannot follow a line closely."""

    def declared_roles(self, columns: list[str]) -> dict[str, str]:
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


def fit_column(
    name: str, cells: pa.Array, role: str | None, targets: np.ndarray, settings: EncodingSettings
) -> list[ColumnEncoder]:
    """The parts of one column. `targets` has a number for each row that tells of its target."""
    reading = "time" if is_date(cells.type) else "number"
    chosen = sample_evenly(len(cells), SAMPLE_ROWS)
    if may_be_numeric(cells.type, role):
        numbers = NUMBER_READERS[reading](cells, name)
        finite = np.isfinite(numbers)
        if role == "continuous":
            return [_scaled(name, reading, numbers[finite])]
        sampled = np.flatnonzero(finite)[sample_evenly(int(finite.sum()), SAMPLE_ROWS)]
        bins = BinEncoder(name, reading, find_quantile_edges(numbers[sampled]))
        slope = [_scaled(name, reading, numbers[finite])] if settings.with_real_values else []
        if role == "numeric":
            return [bins, *slope]
        if reading == "time":
            return [bins, *_calendar_parts(name, cells.take(chosen), numbers[sampled])]
        is_time_span = pa.types.is_temporal(cells.type)
        if is_time_span or is_quantity(name, numbers[sampled], targets[sampled]):
            return [bins, *slope]
    many = role == "lists" or is_list(cells.type)
    if settings.hash_size:
        return [HashEncoder(name, many, settings.hash_size)]
    empty = Vocabulary(name, many, pa.array([], pa.int64()))
    return [empty.grow(cells, settings.min_frequency)]


def may_be_numeric(kind: pa.DataType, role: str | None) -> bool:
    return role in ("numeric", "continuous") if role else is_number(kind) or is_date(kind)


def sample_evenly(n_rows: int, n_wanted: int) -> np.ndarray:
    """One row from each stretch: an even stride could fall in step with the data."""
    if n_wanted >= n_rows:
        return np.arange(n_rows)
    edges = np.arange(n_wanted + 1) * n_rows // n_wanted
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def find_quantile_edges(numbers: np.ndarray, n_bins: int | None = None) -> np.ndarray:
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


def _scaled(name: str, reading: str, numbers: np.ndarray) -> ScaleEncoder:
    if len(numbers) == 0:
        return ScaleEncoder(name, reading, -1e3, 1e3, 0, 1)
    low, high = float(numbers.min()), float(numbers.max())
    size = max(-low, high) or 1.0  # so that no square overflows
    centre, scale = size * float(np.mean(numbers / size)), size * float(np.std(numbers / size))
    scale = scale if scale > 1e-12 * size else size
    # Far outside the training range a product of two values is a wild guess.
    return ScaleEncoder(name, reading, low - 4 * scale, high + 4 * scale, centre, scale)


def _calendar_parts(name: str, cells: pa.Array, seconds: np.ndarray) -> list[ColumnEncoder]:
    """The calendar parts that vary, and whose cycle the dates go through more than once."""
    days = np.ptp(seconds) / 86_400 if len(seconds) else 0
    cycle_days = {"month": 365, "weekday": 7, "hour": 1}
    parts = [
        BinEncoder(name, unit, np.array(values[1:]) - 0.5) for unit, values in CALENDAR.items()
    ]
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
    bins = assign_bins(find_quantile_edges(numbers), numbers)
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
