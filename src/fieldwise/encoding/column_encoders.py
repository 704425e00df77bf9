"""Column encoders, which map the cells of a table's column to features. `roles.py` chooses them.

    Vocabulary     ids or lists of ids: a feature for each frequent id
    HashEncoder    ids or lists of ids: the hashing trick
    BinEncoder     numbers, dates or calendar units: a feature for each bin
    SplineEncoder  numbers or dates: a linear spline basis, with a feature for each knot
    ScaleEncoder   numbers or dates: one standardised real feature

A column has one or more encoders. An encoder numbers its features from 0, and these numbers are
its *codes*. Code 0 stands for a missing cell. An encoder's state is plain data, which is saved with
the model.
"""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldwise.encoding.ids import (
    IdCounts,
    as_ids,
    concat_ids,
    hash_to_buckets,
    ids_as_numbers,
    to_keys,
)
from fieldwise.encoding.tables import (
    CALENDAR,
    MAX_MICROS,
    NUMBER_READERS,
    TICKS_PER_SECOND,
    as_contiguous,
    is_list,
    is_text,
    split_lists,
    unix_times_as_dates,
)
from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import as_readonly

MISSING, RARE, FIRST_ID = range(3)
"""A vocabulary's codes: for a missing cell, for all rare or unseen ids, and for its first id."""
ID_READING = "number of id"
"""The reading of a column that holds ids too, in which any text may occur."""
READINGS = {
    *NUMBER_READERS,
    *(f"{measure} of {unit}" for measure in ("time", *CALENDAR) for unit in TICKS_PER_SECOND),
    ID_READING,
}
"""What a `NumericEncoder` can read from a cell, as "measure" or "measure of source"."""
_NAMED_UNITS: tuple[Any, ...] = ("s", "ms", "us")


class EncodedColumn(NamedTuple):
    """The entries that one column encoder gives for some rows."""

    codes: np.ndarray
    values: np.ndarray | None = None
    """None if all are 1."""
    lengths: np.ndarray | None = None
    """The number of entries in each row; None if each has one."""


@dataclass(frozen=True, eq=False)
class ColumnEncoder(ABC):
    """Maps the cells of one column to a run of consecutive features."""

    column: str

    @property
    @abstractmethod
    def n_features(self) -> int: ...

    @property
    def is_one_hot(self) -> bool:
        """Whether every row has exactly one of the features, with value 1."""
        return True

    @property
    def sums_to_one(self) -> bool:
        """Whether the values of every row's features sum to 1."""
        return self.is_one_hot

    @abstractmethod
    def encode(self, cells: pa.Array) -> EncodedColumn: ...

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def feature_names(self) -> list[str]: ...

    def name_codes(self, codes: np.ndarray) -> np.ndarray:
        """Return the feature name of each of `codes`."""
        return np.array(self.feature_names(), object)[codes]

    def feature_labels(self) -> list[Any]:
        """Label each feature within its column: by its id, or else by its name."""
        return [name.removeprefix(f"{self.column}=") for name in self.feature_names()]


# Ids


@dataclass(frozen=True, eq=False)
class CategoricalEncoder(ColumnEncoder):
    """One-hot encodes ids, or multi-hot encodes lists of them, ignoring order and repeats."""

    is_list: bool

    @property
    def is_one_hot(self) -> bool:
        return not self.is_list

    @abstractmethod
    def _find_codes(self, ids: pa.Array) -> np.ndarray: ...

    def read_ids(self, cells: pa.Array) -> tuple[pa.Array, np.ndarray | None]:
        """Return all the ids in `cells`, and how many each cell holds if they are lists."""
        if self.is_list and is_text(cells.type):
            cells = split_lists(cells)
        if not is_list(cells.type):
            return as_ids(cells, self.column), None
        if not self.is_list:
            raise TypeError(f"column {self.column!r} holds lists, but was read as single ids")
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        return as_ids(as_contiguous(cells.flatten()), self.column), lengths

    def encode(self, cells: pa.Array) -> EncodedColumn:
        ids, lengths = self.read_ids(cells)
        codes = self._find_codes(ids)
        if lengths is None:
            return EncodedColumn(codes)
        rows = np.repeat(np.arange(len(cells)), lengths)[codes != MISSING]
        empty_rows = np.flatnonzero(np.bincount(rows, minlength=len(cells)) == 0)
        # Sort and deduplicate (row, code) pairs, 32 bits each. An empty row gets MISSING.
        pairs = np.sort(np.concatenate([rows << 32 | codes[codes != MISSING], empty_rows << 32]))
        pairs = pairs[np.diff(pairs, prepend=-1) != 0]
        lengths = np.bincount(pairs >> 32, minlength=len(cells))
        return EncodedColumn((pairs & 0xFFFFFFFF).astype(np.int32), lengths=lengths)


@dataclass(frozen=True, eq=False)
class Vocabulary(CategoricalEncoder):
    """A feature for each of `ids`, and one that all other ids share."""

    ids: pa.Array

    @classmethod
    def empty(cls, column: str, is_list: bool) -> Self:
        return cls(column, is_list, pa.array([], pa.int64()))

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the cached index."""
        return {"column": self.column, "is_list": self.is_list, "ids": self.ids}

    @property
    def n_features(self) -> int:
        return FIRST_ID + len(self.ids)

    @cached_property
    def index(self) -> KeyIndex:
        """Maps an id's key to its position in `ids`."""
        return KeyIndex(to_keys(self.ids)[0])

    def _find_codes(self, ids: pa.Array) -> np.ndarray:
        keys, is_present = to_keys(ids)
        return (self.index.find(keys) + FIRST_ID) * is_present  # -1, not found, becomes RARE

    def count_new(self, cells: pa.Array, id_counts: IdCounts) -> None:
        """Add to `id_counts` the ids in `cells` that the vocabulary lacks."""
        ids, _ = self.read_ids(cells)
        keys, is_new = to_keys(ids)
        if len(self.ids):
            is_new &= self.index.find(keys) < 0
        if not is_new.all():
            keys, ids = keys[is_new], ids.filter(is_new)
        id_counts.add(keys, ids=ids)

    def with_counted(self, id_counts: IdCounts, min_frequency: int | None) -> Self:
        """Append the counted ids that occur often enough, the most frequent first."""
        counts = id_counts.counts
        order = np.argsort(-counts, kind="stable")
        frequent = order[counts[order] >= (min_frequency or choose_min_frequency(counts))]
        if len(frequent) == 0:
            return self
        return replace(self, ids=concat_ids([self.ids, id_counts.ids.take(frequent)]))

    def describe(self) -> str:
        return f"{'lists of ' if self.is_list else ''}{len(self.ids):,} ids"

    def feature_names(self) -> list[str]:
        return [f"{self.column}={id_}" for id_ in ["(missing)", "(rare)", *self.ids.to_pylist()]]

    def name_codes(self, codes: np.ndarray) -> np.ndarray:
        is_id = codes >= FIRST_ID  # name only these ids: all the names may take gigabytes
        names = replace(self, ids=self.ids.take(codes[is_id] - FIRST_ID)).feature_names()
        return np.array(names, object)[np.where(is_id, FIRST_ID - 1 + np.cumsum(is_id), codes)]

    def feature_labels(self) -> list[Any]:
        return ["(missing)", "(rare)", *self.ids.to_numpy(zero_copy_only=False).tolist()]


def choose_min_frequency(counts: np.ndarray) -> int:
    """Return the default `min_frequency` for a column whose ids occur `counts` times.

    Where many ids occur once, pooling them trains the feature that unseen ids will get, which
    is worth more than a weight for each.
    """
    return 2 if (counts == 1).sum() > 100 else 1


def has_rare_ids(counts: np.ndarray) -> bool:
    """Whether enough ids occur only a few times to tell what an unseen one is like."""
    return int(np.count_nonzero((counts > 0) & (counts <= 5))) >= 10


def clear_vocabularies(encoders: list[ColumnEncoder]) -> list[ColumnEncoder]:
    """Keep how the columns are read, but not the ids that were seen."""
    return [
        Vocabulary.empty(encoder.column, encoder.is_list)
        if isinstance(encoder, Vocabulary)
        else encoder
        for encoder in encoders
    ]


@dataclass(frozen=True, eq=False)
class HashEncoder(CategoricalEncoder):
    """The hashing trick: ids share a fixed number of features, by their hash."""

    n_buckets: int

    @property
    def n_features(self) -> int:
        return 1 + self.n_buckets

    def _find_codes(self, ids: pa.Array) -> np.ndarray:
        keys, is_present = to_keys(ids)
        return (hash_to_buckets(keys, self.n_buckets) + 1) * is_present

    def describe(self) -> str:
        return f"{'lists of ' if self.is_list else ''}ids in {self.n_buckets:,} hash buckets"

    def feature_names(self) -> list[str]:
        buckets = (f"(hash {bucket})" for bucket in range(self.n_buckets))
        return [f"{self.column}={name}" for name in ["(missing)", *buckets]]


# Numbers and dates


@dataclass(frozen=True, eq=False)
class NumericEncoder(ColumnEncoder):
    """Encodes a number that is read from each cell."""

    reading: str
    """Which number, and from what cells: one of `READINGS`."""

    @property
    def measure(self) -> str:
        """Which number: a key of `NUMBER_READERS`. A time is in seconds, whatever its source."""
        return self.reading.partition(" of ")[0]

    @property
    def source(self) -> str:
        """The unit if the cells are Unix times, "id" if they are ids, and otherwise empty."""
        return self.reading.partition(" of ")[2]

    @property
    def is_calendar_unit(self) -> bool:
        return self.measure in CALENDAR

    @property
    def takes_dates(self) -> bool:
        return self.measure != "number" and not self.source

    def read_numbers(self, cells: pa.Array) -> np.ndarray:
        return read_numbers(self.reading, cells, self.column)

    def _describe_cells(self) -> str:
        if self.source in TICKS_PER_SECOND:
            return f"Unix times ({self.source})"
        return "dates" if self.takes_dates else "numbers"

    def _format_numbers(self, numbers: np.ndarray) -> list[str]:
        """Format distinct numbers, more precisely where their texts would otherwise be equal."""
        candidates = [[f"{number:.12g}" for number in numbers.tolist()]]
        if self.measure == "time":
            micros = np.rint(np.clip(numbers * 1e6, -MAX_MICROS, MAX_MICROS)).astype("M8[us]")
            candidates = [np.datetime_as_string(micros, unit).tolist() for unit in _NAMED_UNITS]
        exact = list(map(repr, numbers.tolist()))
        return next((texts for texts in candidates if len(set(texts)) == len(texts)), exact)


def read_numbers(reading: str, cells: pa.Array, name: str) -> np.ndarray:
    """Read the cells of the column `name` by one of `READINGS`."""
    measure, _, source = reading.partition(" of ")
    if source == "id":
        return ids_as_numbers(cells, name)
    if source:
        cells = unix_times_as_dates(cells, name, source)
    return NUMBER_READERS[measure](cells, name)


@dataclass(frozen=True, eq=False)
class BinEncoder(NumericEncoder):
    """A feature for each interval between `edges`. An edge belongs to the interval above it."""

    edges: np.ndarray

    @property
    def n_features(self) -> int:
        return 2 + len(self.edges)

    def encode(self, cells: pa.Array) -> EncodedColumn:
        numbers = self.read_numbers(cells)
        return EncodedColumn((assign_bins(self.edges, numbers) + 1) * ~np.isnan(numbers))

    def describe(self) -> str:
        if self.is_calendar_unit:
            return self.measure
        return f"{self._describe_cells()} in {len(self.edges) + 1} bins"

    def feature_names(self) -> list[str]:
        if values := CALENDAR.get(self.measure):
            return [f"{self.column}.{self.measure}={value}" for value in ["(missing)", *values]]
        edges = ["-inf", *self._format_numbers(self.edges), "inf"]
        bins = (f"[{low}, {high})" for low, high in itertools.pairwise(edges))
        # Beside ids, `column=(missing)` is taken.
        prefix = f"{self.column}.bin" if self.source == "id" else self.column
        return [f"{prefix}={name}" for name in ["(missing)", *bins]]


def assign_bins(edges: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """`np.searchsorted(edges, numbers, "right")`, faster where the edges are few."""
    bins = np.empty(len(numbers), np.int32)
    _count_edges(as_readonly(edges), as_readonly(numbers), bins)
    return bins


@kernel
def _count_edges(edges: np.ndarray, numbers: np.ndarray, bins: np.ndarray) -> None:
    # Counting vectorises; a binary search mispredicts its branches and takes ten times as long.
    for cell in range(len(numbers)):
        count = 0
        for edge in range(len(edges)):
            count += edges[edge] <= numbers[cell]
        bins[cell] = count


@dataclass(frozen=True, eq=False)
class SplineEncoder(NumericEncoder):
    """A linear B-spline basis (Shtoff et al. 2024): a feature for each of `knots`.

    A number is shared between its two neighbouring knots, by values that sum to 1, so weights and
    factors are interpolated. A number on a knot, or beyond the outermost, has that feature alone.
    """

    knots: np.ndarray
    """One or more, ascending."""

    is_one_hot = False
    sums_to_one = True

    @property
    def n_features(self) -> int:
        return 1 + len(self.knots)

    def encode(self, cells: pa.Array) -> EncodedColumn:
        numbers = as_readonly(self.read_numbers(cells))
        codes, values = np.empty(2 * len(cells), np.int32), np.empty(2 * len(cells), np.float32)
        lengths = np.empty(len(cells), np.int64)
        n_entries = _interpolate(as_readonly(self.knots), numbers, codes, values, lengths)
        return EncodedColumn(codes[:n_entries], values[:n_entries], lengths)

    def describe(self) -> str:
        return f"{self._describe_cells()} on a spline of {len(self.knots)} knots"

    def feature_names(self) -> list[str]:
        knots = self._format_numbers(self.knots)
        return [f"{self.column}~{name}" for name in ["(missing)", *knots]]


@kernel
def _interpolate(knots: Any, numbers: Any, codes: Any, values: Any, lengths: Any) -> int:
    """Write each number's entries but those of value 0, and return how many there are in all."""
    n_entries = 0
    for cell in range(len(numbers)):
        lower = 0  # the code of the last knot that is not above the number
        for knot in range(len(knots)):
            lower += knots[knot] <= numbers[cell]
        share = np.float32(0)
        if 0 < lower < len(knots):
            # Halves, since the difference of two doubles can overflow.
            low, high = knots[lower - 1] / 2, knots[lower] / 2
            if high > low:
                share = np.float32((numbers[cell] / 2 - low) / (high - low))
        elif numbers[cell] < knots[0]:
            lower = 1
        first = n_entries
        codes[n_entries], values[n_entries] = lower, np.float32(1) - share
        n_entries += 1 if share < 1 else 0
        codes[n_entries], values[n_entries] = lower + 1, share
        n_entries += 1 if share > 0 else 0
        lengths[cell] = n_entries - first
    return n_entries


@dataclass(frozen=True, eq=False)
class ScaleEncoder(NumericEncoder):
    """One real feature, `(clip(x, low, high) - centre) / scale`, after the missing indicator."""

    low: float
    high: float
    centre: float
    scale: float

    n_features = 2
    is_one_hot = False

    @classmethod
    def fit(cls, column: str, reading: str, numbers: np.ndarray) -> Self:
        """Standardise by the mean and standard deviation of some finite `numbers`."""
        if len(numbers) == 0:
            return cls(column, reading, -1e3, 1e3, 0, 1)
        low, high = float(numbers.min()), float(numbers.max())
        size = max(-low, high) or 1.0  # dividing by it keeps the squares from overflowing
        centre, scale = size * float(np.mean(numbers / size)), size * float(np.std(numbers / size))
        scale = scale if scale > 1e-12 * size else size
        # Clip, since a product of two values extrapolates wildly far outside the training range.
        return cls(column, reading, low - 4 * scale, high + 4 * scale, centre, scale)

    def encode(self, cells: pa.Array) -> EncodedColumn:
        numbers = self.read_numbers(cells)
        is_present = ~np.isnan(numbers)
        values = (np.clip(numbers, self.low, self.high) - self.centre) / self.scale
        values = np.where(is_present, values, 1).astype(np.float32)
        return EncodedColumn(is_present.astype(np.int32), values)

    def describe(self) -> str:
        return "a real value"

    def feature_names(self) -> list[str]:
        return [f"{self.column}.value=(missing)", self.column]
