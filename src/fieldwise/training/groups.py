"""Find groups of rows that are one observation: copies of a row, or the rows of one entity.

Logs repeat rows through oversampling, retries and joins. A model that takes each copy for fresh
evidence learns them by heart, and a holdout that shares copies with the training rows rewards it.

A *key* is a hash of some columns. It *decides the target* if rows with the same key have the same
target far more often than other rows do. The candidates are all columns but up to two, which finds
copies and near copies; each column alone, which finds an entity's id; and the float columns
together, which identify an entity that has no id. Rows that repeat no more often than chance would
have them are no copies, but the cells of a noise-free table, which new rows will repeat too.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate, takewhile
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from fieldwise.encoding.ids import as_ids, to_keys
from fieldwise.encoding.roles import sample_evenly
from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.encoding.tables import as_contiguous, format_names, is_list
from fieldwise.kernels.key_index import KeyIndex

_SAMPLE_ROWS, _SAMPLE_CELLS = 30_000, 1_000_000
_N_SAMPLES = 3
_MAX_VARYING_COLUMNS = 2
_MIN_GROUPS = 100
_MAX_MEAN_GROUP_SIZE = 30
"""Fewer or larger groups are the cells of a design, and new rows will fall into them too."""
_MIN_REPEAT_SHARE = 0.01
_MAX_CORRELATED_SHARE = 0.1
_MIN_ODDS_RATIO = 30
"""Of two rows having one target, within a group against between groups."""
_UNIQUE_SHARE = 0.98
_CHANCE_RATIO = 0.8
"""Counts that come this close to those of independent columns are put down to chance."""
_MAX_CHANCE_ENTRIES = 16
"""A matrix's rows with more entries do not repeat by chance."""


@dataclass(frozen=True, eq=False)
class Groups:
    """Rows that every holdout keeps on one side."""

    codes: np.ndarray
    """Each row's group, numbered from 0 without gaps."""
    description: str
    column: str | None
    """The column that names the groups, if one does."""
    originals: np.ndarray | None = None
    """If the groups decide the target, a group's rows with one target are one observation. This has
    the first row of each."""
    shares: np.ndarray | None = None
    """float32: then, 1 over the number of rows of each row's observation."""

    @classmethod
    def from_labels(cls, labels: pa.Array, column: str | None, targets: np.ndarray) -> Self:
        """The user's groups. A row without a label is a group of its own."""
        keys, is_present = to_keys(as_ids(labels, column or "groups"))
        codes = KeyIndex().insert(keys)
        codes[~is_present] = codes.max() + 1 + np.arange(np.count_nonzero(~is_present))
        codes = KeyIndex().insert(codes.astype(np.int64))  # close the gap that nulls left
        groups = cls(codes, _describe_given_groups(column), column)
        return groups.with_copies(targets) if _Targets(targets).are_decided_by(codes) else groups

    def with_copies(self, targets: np.ndarray) -> Self:
        first_rows = _find_first_rows(_mix(self.codes) + _hash_numbers(targets))
        sizes = np.bincount(first_rows)
        shares = (1 / sizes[first_rows]).astype(np.float32)
        return replace(self, originals=np.flatnonzero(sizes), shares=shares)


class GroupKey(NamedTuple):
    """Rows that are equal in these columns are a group. It tells any batch's groups on its own."""

    columns: list[str]
    description: str
    is_given: bool = False
    """Whether the user named the column. A row without a label is then a group of its own."""

    @classmethod
    def from_name(cls, data: Any, name: str) -> Self:
        get_group_labels(data, name)  # refuses a wrong name
        return cls([name], _describe_given_groups(name), is_given=True)

    def hash_rows(self, data: Any, seed: int = 0) -> np.ndarray:
        """A uniform int64 hash of each row's group. Rows without a label draw theirs by `seed`."""
        if not self.is_given:
            return _mix(hash_columns(data, self.columns))
        [name] = self.columns
        keys, is_present = to_keys(as_ids(get_group_labels(data, name), name))
        return np.where(is_present, _mix(keys), draw_hashes(len(keys), seed))


def get_group_labels(data: Any, name: str) -> pa.Array:
    if not isinstance(data, pa.Table):
        raise ValueError(f"groups is the name {name!r}, but X has no named columns")
    if name not in data.column_names:
        raise ValueError(
            f"groups names {name!r}; the columns are {format_names(data.column_names)}"
        )
    return as_contiguous(data[name])


def _describe_given_groups(column: str | None) -> str:
    return f"groups of {column!r}" if column else "the given groups"


def find_groups(data: Any, targets: np.ndarray) -> Groups | None:
    """The largest groups that decide the target, if there are any."""
    if len(targets) < 2 * _MIN_GROUPS:
        return None
    columns = _list_columns(data)
    rows = _sample_whole_groups(columns, len(targets))
    hashes = {name: hash_rows(rows) for name, hash_rows in columns.items()}
    if (best := _select_key(data, rows, hashes, _Targets(targets[rows]))) is None:
        return None
    keys = np.sum([columns[name](None) for name in best.columns], axis=0)
    column = best.columns[0] if len(best.columns) == 1 and isinstance(data, pa.Table) else None
    groups = Groups(KeyIndex().insert(keys), best.description, column)
    others = [hashes[name] for name in hashes if name not in best.columns]
    if any(_tells_members_apart(ids, groups.codes[rows], targets[rows]) for ids in others):
        return groups
    return groups.with_copies(targets)


def _tells_members_apart(ids: np.ndarray, codes: np.ndarray, targets: np.ndarray) -> bool:
    """Whether the members of groups have `ids` that predict their targets in other groups.

    A chain's shops may share each year's figures. Each must still learn its own weight from them.
    """
    is_member = np.bincount(codes)[codes] > 1
    ids, codes, targets = ids[is_member], codes[is_member], targets[is_member]
    first_rows = _find_first_rows(ids)
    is_pair = codes != codes[first_rows]
    n_recurring = _count_distinct(ids[is_pair])
    n_varying = _count_distinct(_mix(codes) + ids) - _count_distinct(codes.astype(np.int64))
    if min(n_recurring, n_varying) < _MIN_GROUPS:
        return False
    centred = targets - targets.mean()
    return bool(np.mean((centred * centred[first_rows])[is_pair]) > centred.var() / 2)


def _are_repeats_by_chance(columns: list[np.ndarray]) -> bool:
    """Whether about as many rows repeat after each column of hashes is shuffled on its own."""
    rng, n_rows = np.random.default_rng(0), len(columns[0])
    shuffled = [rng.permutation(hashes) for hashes in columns]
    n_distinct = _count_distinct(np.sum(columns, axis=0))
    n_by_chance = _count_distinct(np.sum(shuffled, axis=0))
    # A few copies show in the number of repeats, and many in the number of distinct rows.
    repeats_match = n_rows - n_by_chance > _CHANCE_RATIO * (n_rows - n_distinct)
    return repeats_match and n_distinct > _CHANCE_RATIO * n_by_chance


def _are_matrix_repeats_by_chance(data: Any, rows: np.ndarray) -> bool:
    """The rows' first entries count as a column, and so on, which undoes one-hot encoding."""
    if isinstance(data, SparseRows):
        is_sampled = np.isin(np.arange(len(data)), rows)
        starts, features, values, _ = data.filter(is_sampled).span(0, len(rows))
    else:
        matrix = sparse.csr_array(data[rows])
        starts, features, values = matrix.indptr, matrix.indices, matrix.data
    lengths = np.diff(starts)
    if lengths.max() > _MAX_CHANCE_ENTRIES:
        return False
    entries = _mix(features + (0 if values is None else _hash_numbers(values)))
    hashes = np.zeros((len(rows), _MAX_CHANCE_ENTRIES), np.int64)
    hashes[np.arange(_MAX_CHANCE_ENTRIES) < lengths[:, None]] = entries
    return _are_repeats_by_chance(list(hashes.T))


# Hashing rows

type _Hasher = Callable[[np.ndarray | None], np.ndarray]
"""Gives an int64 hash of a column's cell in each of some rows, or in all."""


def _list_columns(data: Any) -> dict[str, _Hasher]:
    """A matrix counts as one column."""
    if not isinstance(data, pa.Table):
        hashes = _hash_matrix_rows(data)
        return {"the row": lambda rows: hashes if rows is None else hashes[rows]}

    def create_hasher(salt: int, name: str) -> _Hasher:
        def hash_rows(rows: np.ndarray | None) -> np.ndarray:
            cells = as_contiguous(data[name] if rows is None else data[name].take(rows))
            return _mix(_hash_cells(cells, name) + salt)

        return hash_rows

    return {name: create_hasher(salt, name) for salt, name in enumerate(data.column_names)}


def hash_columns(data: Any, names: list[str]) -> np.ndarray:
    """An int64 hash of each row's cells in these columns."""
    columns = _list_columns(data)
    return reduce(np.add, (columns[name](None) for name in names))


def draw_hashes(n_rows: int, seed: int) -> np.ndarray:
    """The hashes of rows that are each a group of their own."""
    return np.random.default_rng(seed).integers(-(2**63), 2**63, n_rows)


def to_unit_interval(hashes: np.ndarray) -> np.ndarray:
    """A uniform number from 0 to below 1 for each of the int64 `hashes`."""
    return (hashes.view(np.uint64) >> 11) * 2.0**-53


def _list_float_columns(data: Any) -> list[str]:
    fields = data.schema if isinstance(data, pa.Table) else []
    return [field.name for field in fields if pa.types.is_floating(field.type)]


def _hash_cells(cells: pa.Array, name: str) -> np.ndarray:
    if is_list(cells.type):
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        sums = np.cumsum(np.append(0, _mix(_hash_cells(as_contiguous(cells.flatten()), name))))
        return np.diff(sums[np.append(0, np.cumsum(lengths))])
    if pa.types.is_temporal(cells.type):
        cells = cells.view(pa.int32() if cells.type.bit_width == 32 else pa.int64())
    if pa.types.is_floating(cells.type):
        return _hash_numbers(cells.to_numpy(zero_copy_only=False))
    keys, is_present = to_keys(as_ids(cells, name))
    return np.where(is_present, _mix(keys), 0)


def _hash_matrix_rows(data: Any) -> np.ndarray:
    if isinstance(data, SparseRows):
        sums = []
        for chunk in data.chunks:
            # A chunk whose values are all 1 has none, and must hash as if it had them.
            values = _hash_numbers(np.ones(1) if chunk.values is None else chunk.values)
            running = np.cumsum(np.append(0, _mix(chunk.features + values)))
            sums.append(np.diff(running[chunk.starts]))
        return np.concatenate(sums)
    projection = np.random.default_rng(0).random(data.shape[1])
    # BLAS may round equal rows differently, by where they lie in its blocks.
    projected = data @ projection if sparse.issparse(data) else np.einsum("ij,j", data, projection)
    return _hash_numbers(projected)


def _hash_numbers(numbers: np.ndarray) -> np.ndarray:
    return _mix(np.where(np.isnan(numbers), np.inf, numbers.astype(np.float64) + 0).view(np.int64))


def _mix(keys: np.ndarray) -> np.ndarray:
    """A non-linear hash, so that sums of hashes do not collide."""
    mixed = (keys + np.int64(1)) * np.int64(0x2545F4914F6CDD1D)
    return (mixed ^ (mixed >> 29)) * np.int64(0x1E3779B97F4A7C15)


def _find_first_rows(keys: np.ndarray) -> np.ndarray:
    """For each row, the first row that has its key."""
    codes = KeyIndex().insert(keys.astype(np.int64, copy=False))
    is_new = np.diff(np.maximum.accumulate(codes), prepend=-1) > 0
    return np.flatnonzero(is_new)[codes]


def _count_distinct(hashes: np.ndarray) -> int:
    return KeyIndex(hashes).n_keys


# Sampling whole groups. A uniform sample of a long log would hold hardly two rows of any one.


def _choose_sample_size(n_columns: int) -> int:
    return max(2000, min(_SAMPLE_ROWS, _SAMPLE_CELLS // n_columns))


def _has_repeats(hashes: np.ndarray) -> bool:
    return _MIN_GROUPS <= _count_distinct(hashes) < _UNIQUE_SHARE * len(hashes)


def _sample_whole_groups(columns: dict[str, _Hasher], n_rows: int) -> np.ndarray:
    """Sample by the hash of the most varied column that repeats, which a row's copies share."""
    if n_rows <= (n_samples := _choose_sample_size(len(columns))):
        return np.arange(n_rows)
    probe = sample_evenly(n_rows, n_samples // 4)
    sizes = {name: _count_distinct(hash_rows(probe)) for name, hash_rows in columns.items()}
    for name in sorted(sizes, key=lambda name: -sizes[name])[:_N_SAMPLES]:
        hashes = columns[name](None)
        rows = np.flatnonzero((hashes >> 20) % n_rows < n_samples)[: 4 * n_samples]
        if _has_repeats(hashes[rows]):
            return rows
    return np.arange(n_samples)  # copies often lie side by side


class GroupSampling(NamedTuple):
    """A plan for such samples in one pass over rows that are not in memory.

    Only the samples show which column repeats, so there is one for each of the most varied.
    """

    keys: list[list[str]]
    """For each sample, the columns whose hash selects its rows."""
    rate: float
    max_rows: int
    """A sample that has caught a very frequent value stops here."""

    @classmethod
    def plan(cls, sizes: dict[str, int], n_rows: int, max_samples: float = math.inf) -> Self:
        """`sizes` estimates each column's number of distinct values."""
        n_samples = int(min(_choose_sample_size(len(sizes)), max_samples))
        rate, names = n_samples / n_rows, sorted(sizes, key=lambda name: -sizes[name])
        keys = []
        for first in range(min(_N_SAMPLES, len(names))):
            # A column with too few values to sample from is joined by the next ones.
            n_values = accumulate((sizes[name] for name in names[first:]), operator.mul)
            n_short = sum(1 for _ in takewhile(lambda n: n < 2 * _MIN_GROUPS / rate, n_values))
            keys.append(names[first : first + n_short + 1])
        return cls(keys, rate, 4 * n_samples)

    def find_key(self, samples: Iterable[tuple[Any, np.ndarray]]) -> GroupKey | None:
        """Look in the first of the `samples`, each of rows and their targets, whose key repeats."""
        for names, (data, targets) in zip(self.keys, samples, strict=True):
            if len(targets) >= 2 * _MIN_GROUPS and _has_repeats(hash_columns(data, names)):
                hashes = {name: hash_rows(None) for name, hash_rows in _list_columns(data).items()}
                return _select_key(data, np.arange(len(targets)), hashes, _Targets(targets))
        return None


def _select_key(
    data: Any, rows: np.ndarray, hashes: dict[str, np.ndarray], targets: _Targets
) -> GroupKey | None:
    """The key of the largest groups that decide the `targets` of a sample of `rows`."""

    def score_key(key: _Key) -> float:
        # In a sparse sample of copies, any id's rows are mostly copies too, so it seems to decide
        # the target. It must join more rows than the odds ratio lets chance add.
        _, n_agreeing = targets.count_agreements(np.sum([hashes[name] for name in key.columns], 0))
        return n_agreeing * (1 + key.are_copies * 2 / _MIN_ODDS_RATIO)

    candidates = _find_keys(hashes, targets, _list_float_columns(data))
    if (best := max(candidates, key=score_key, default=None)) is None:
        return None
    if not isinstance(data, pa.Table) and _are_matrix_repeats_by_chance(data, rows):
        return None
    return GroupKey(best.columns, best.description)


def estimate_column_sizes(sample: Any, n_rows: int) -> dict[str, int]:
    """Each column's distinct values among `n_rows`, roughly: those seen once stand for more."""
    sizes = {}
    for name, hash_rows in _list_columns(sample).items():
        counts = np.bincount(KeyIndex().insert(hash_rows(None)))
        n_singletons = np.count_nonzero(counts == 1)
        sizes[name] = len(counts) + int(n_singletons * (math.sqrt(n_rows / counts.sum()) - 1))
    return sizes


# Testing keys


@dataclass(frozen=True)
class _Targets:
    values: np.ndarray

    @cached_property
    def chance_agreement(self) -> float:
        """The probability that two rows have the same target."""
        counts = np.bincount(KeyIndex().insert(_hash_numbers(self.values)))
        return float(np.sum((counts / counts.sum()) ** 2))

    def count_agreements(self, keys: np.ndarray) -> tuple[int, int]:
        """How many rows repeat an earlier row's key, and how many of those its target too."""
        first_rows = _find_first_rows(keys)
        repeats = np.flatnonzero(first_rows != np.arange(len(keys)))
        return len(repeats), int(np.sum(self.values[repeats] == self.values[first_rows[repeats]]))

    def are_decided_by(self, keys: np.ndarray, looser_keys: np.ndarray | None = None) -> bool:
        """Rows that share only their `looser_keys` show how much agreement the features explain."""
        n_repeats, n_agreeing = self.count_agreements(keys)
        n_groups = len(keys) - n_repeats
        has_many_small_groups = max(_MIN_GROUPS, len(keys) / _MAX_MEAN_GROUP_SIZE) <= n_groups
        if not has_many_small_groups or 2 * n_agreeing < max(n_repeats, 1):
            return False
        expected = self.chance_agreement
        if looser_keys is not None:
            originals = np.unique(_find_first_rows(keys))
            n_loose, n_loose_agreeing = _Targets(self.values[originals]).count_agreements(
                looser_keys[originals]
            )
            expected = max(expected, (n_loose_agreeing + 20 * expected) / (n_loose + 20))
        odds = n_agreeing / (n_repeats - n_agreeing + 0.5)
        return bool(odds * (1 - expected) > _MIN_ODDS_RATIO * expected)


class _Key(NamedTuple):
    columns: list[str]
    description: str
    are_copies: bool = False


def _find_keys(
    hashes: dict[str, np.ndarray], targets: _Targets, float_columns: list[str]
) -> Iterator[_Key]:
    """Yield the candidates that decide the target."""
    n_rows = len(targets.values)
    sizes = {name: _count_distinct(column) for name, column in hashes.items()}
    # A row's own id or time differs between its copies.
    names = [name for name in sizes if sizes[name] < (1 - _MIN_REPEAT_SHARE) * n_rows]
    names.sort(key=lambda name: -sizes[name])
    varied = [name for name in names if sizes[name] >= _MIN_GROUPS]
    for name in varied:
        if targets.are_decided_by(hashes[name]):
            description = f"groups of {name!r}" if len(hashes) > 1 else "copies of a row"
            yield _Key([name], description)
    float_columns = [name for name in varied if name in float_columns]
    if len(float_columns) > 1:
        keys = np.sum([hashes[name] for name in float_columns], axis=0)
        if targets.are_decided_by(keys):
            description = f"groups of {format_names(float_columns)}"
            yield _Key(float_columns, description)
    if len(names) > 1:
        yield from _find_near_copies({name: hashes[name] for name in names}, targets)


def _find_near_copies(hashes: dict[str, np.ndarray], targets: _Targets) -> Iterator[_Key]:
    """Backward elimination, from all columns. `hashes` has the most varied ones first."""
    names, n_rows = list(hashes), len(targets.values)
    keys = np.sum(list(hashes.values()), axis=0)
    looser_keys = hashes[names[0]] + hashes[names[1]] * (len(names) > 2)
    half_keys = np.sum([hashes[name] for name in names[: len(names) // 2]], axis=0)
    for n_dropped in range(_MAX_VARYING_COLUMNS + 1):
        n_repeats = n_rows - _count_distinct(keys)
        # Correlated columns, such as a survey's answers, make a few rows equal, and rows that share
        # half of them agree as well. Among many repeats, those may be copies that differ more.
        are_few = n_repeats < _MAX_CORRELATED_SHARE * n_rows
        if (
            n_repeats > _MIN_REPEAT_SHARE * n_rows
            and targets.are_decided_by(keys, looser_keys)
            and (not are_few or targets.are_decided_by(keys, half_keys))
            and not _are_repeats_by_chance([hashes[name] for name in names])
        ):
            description = "near " * bool(n_dropped) + "copies of a row"
            yield _Key(list(names), description, are_copies=True)
        if len(names) <= 3 or n_dropped == _MAX_VARYING_COLUMNS:
            return
        # The column without which the most further rows agree, and the fewest disagree.
        counts = {name: targets.count_agreements(keys - hashes[name]) for name in names[2:]}
        scores = {name: 10 * agreeing - 9 * repeats for name, (repeats, agreeing) in counts.items()}
        dropped = max(scores, key=lambda name: scores[name])
        names.remove(dropped)
        keys = keys - hashes[dropped]
