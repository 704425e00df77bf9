"""Parts: the runs of features that one column gives. A date has several, most columns have one.

A part's first feature stands for a missing cell. Its rules are plain data, saved with the model.
"""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldwise.encoding.id_counts import IdCounts
from fieldwise.encoding.ids import as_ids, hash_buckets, id_keys
from fieldwise.encoding.numbers import CALENDAR, READINGS
from fieldwise.encoding.tables import contiguous, is_list, is_text, split_lists
from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import as_readonly

MISSING, RARE, FIRST_ID = range(3)


class Entries(NamedTuple):
    """A part's features in some rows, numbered from the part's first."""

    codes: np.ndarray
    values: np.ndarray | None = None
    """None if all are 1."""
    lengths: np.ndarray | None = None
    """Entries in each row; None if each has one."""


@dataclass(frozen=True, eq=False)
class Part(ABC):
    column: str

    @property
    @abstractmethod
    def n_features(self) -> int: ...

    @abstractmethod
    def encode(self, cells: pa.Array) -> Entries: ...

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def describe(self) -> str: ...

    @property
    def is_one_hot(self) -> bool:
        """Whether every row has exactly one of the features, with value 1."""
        return True


@dataclass(frozen=True, eq=False)
class Categories(Part):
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
        return as_ids(contiguous(cells.flatten()), self.column), lengths

    def encode(self, cells: pa.Array) -> Entries:
        ids, lengths = self.ids_in(cells)
        codes = self.codes_of(ids)
        if lengths is None:
            return Entries(codes)
        owners = np.repeat(np.arange(len(cells)), lengths)[codes != MISSING]
        empty = np.flatnonzero(np.bincount(owners, minlength=len(cells)) == 0)
        pairs = np.sort(np.concatenate([owners << 32 | codes[codes != MISSING], empty << 32]))
        pairs = pairs[np.diff(pairs, prepend=-1) != 0]
        lengths = np.bincount(pairs >> 32, minlength=len(cells))
        return Entries((pairs & 0xFFFFFFFF).astype(np.int32), lengths=lengths)


@dataclass(frozen=True, eq=False)
class Vocabulary(Categories):
    """A feature for each of `ids`, and one that all other ids share."""

    ids: pa.Array

    @property
    def n_features(self) -> int:
        return FIRST_ID + len(self.ids)

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(id_keys(self.ids)[0])

    def __getstate__(self) -> dict[str, Any]:
        return {"column": self.column, "is_list": self.is_list, "ids": self.ids}

    def without_ids(self) -> "Vocabulary":
        return replace(self, ids=pa.array([], pa.int64()))

    def codes_of(self, ids: pa.Array) -> np.ndarray:
        keys, present = id_keys(ids)
        return (self._index.find(keys) + FIRST_ID) * present  # -1, not found, becomes RARE

    def extended(self, cells: pa.Array, min_frequency: int | None) -> "Vocabulary":
        """Add the ids that `cells` hold often enough, the most frequent first."""
        counted = IdCounts()
        self.count_new(cells, counted)
        return self.with_counted(counted, min_frequency)

    def count_new(self, cells: pa.Array, counted: IdCounts) -> None:
        ids, _ = self.ids_in(cells)
        keys, is_new = id_keys(ids)
        if len(self.ids):
            is_new &= self._index.find(keys) < 0
        if not is_new.all():
            keys, ids = keys[is_new], ids.filter(is_new)
        counted.add(keys, ids=ids)

    def with_counted(self, counted: IdCounts, min_frequency: int | None) -> "Vocabulary":
        counts = counted.counts
        by_frequency = np.argsort(-counts, kind="stable")
        kept = by_frequency[counts[by_frequency] >= (min_frequency or frequent_enough(counts))]
        if len(kept) == 0:
            return self
        both = [part for part in (self.ids, counted.ids.take(kept)) if len(part)]
        kind = both[0].type if both[0].type == both[-1].type else pa.large_string()
        return replace(self, ids=pa.concat_arrays([part.cast(kind) for part in both]))

    def names(self) -> list[str]:
        return [f"{self.column}={id_}" for id_ in ["(missing)", "(rare)", *self.ids.to_pylist()]]

    def describe(self) -> str:
        return f"{'lists of ' if self.is_list else ''}{len(self.ids):,} ids"


def frequent_enough(counts: np.ndarray) -> int:
    """The default `min_frequency` for a column whose ids occur `counts` times.

    Where many ids occur once, they teach more together, about the unseen ids to come, than alone.
    """
    return 2 if (counts == 1).sum() > 100 else 1


@dataclass(frozen=True, eq=False)
class Hashed(Categories):
    """A fixed number of features that ids share by their hash."""

    n_buckets: int

    @property
    def n_features(self) -> int:
        return 1 + self.n_buckets

    def codes_of(self, ids: pa.Array) -> np.ndarray:
        keys, present = id_keys(ids)
        buckets = np.empty(len(keys), np.int32)
        hash_buckets(as_readonly(keys), self.n_buckets, buckets)
        return (buckets + 1) * present

    def names(self) -> list[str]:
        buckets = (f"(hash {bucket})" for bucket in range(self.n_buckets))
        return [f"{self.column}={name}" for name in ["(missing)", *buckets]]

    def describe(self) -> str:
        return f"{'lists of ' if self.is_list else ''}ids in {self.n_buckets:,} hash buckets"


@dataclass(frozen=True, eq=False)
class Quantity(Part):
    reading: str
    """A key of `READINGS`."""

    def numbers_in(self, cells: pa.Array) -> np.ndarray:
        return READINGS[self.reading](cells, self.column)

    @property
    def label(self) -> str:
        return f"{self.column}.{self.reading}" if self.reading in CALENDAR else self.column


@dataclass(frozen=True, eq=False)
class Bins(Quantity):
    """A feature for each interval between `edges`; an edge belongs to the interval above it."""

    edges: np.ndarray

    @property
    def n_features(self) -> int:
        return 2 + len(self.edges)

    def encode(self, cells: pa.Array) -> Entries:
        numbers = self.numbers_in(cells)
        return Entries((bin_numbers(self.edges, numbers) + 1) * ~np.isnan(numbers))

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


def bin_numbers(edges: np.ndarray, numbers: np.ndarray) -> np.ndarray:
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
class Scaled(Quantity):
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

    def encode(self, cells: pa.Array) -> Entries:
        numbers = self.numbers_in(cells)
        present = ~np.isnan(numbers)
        values = (np.clip(numbers, self.low, self.high) - self.centre) / self.scale
        return Entries(present.astype(np.int32), np.where(present, values, 1).astype(np.float32))

    def names(self) -> list[str]:
        return [f"{self.column}.value=(missing)", self.column]

    def describe(self) -> str:
        return "a real value"


PARTS: dict[str, type[Part]] = {kind.__name__: kind for kind in (Vocabulary, Hashed, Bins, Scaled)}
