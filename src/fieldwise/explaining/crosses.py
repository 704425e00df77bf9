"""Attribute a model's crosses to groups of features, by precomputed lookup tables.

Each of a cross's two or three columns belongs to a group. If the groups of a coalition S keep a
row's values and the others take the background's, the cross adds on average

    value(S) = Σ weight × (frequency in the background of the members outside S)

over the combinations that match the row within S. That is a table keyed by one, two or three
features. Shapley values and interaction effects are both linear combinations of these values.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import Rows, unsigned
from fieldwise.kernels.vectors import prefetch
from fieldwise.model.crosses import NO_COMBINATIONS, Crosses, CrossIndex, features_by_column
from fieldwise.model.model import Background
from fieldwise.model.terms.poly2 import split_keys

_BLOCK_ROWS = 256
_PREFETCH_DISTANCE = 24

type Columns = tuple[int, ...]
"""Positions among the column encoders, ascending."""
type Coefficients = list[tuple[int, float]]
"""The results that a coalition's value adds to, each with its coefficient."""
type Weighting = Callable[[list[int], Collection[int]], Coefficients]
"""Gives the coefficients of a coalition, from the cross's groups (ascending) and those in it."""


def weigh_for_shapley(groups: list[int], coalition: Collection[int]) -> Coefficients:
    """The Shapley weights of a coalition's value. There is a result for each group."""
    n_groups, size = len(groups), len(coalition)

    def weigh(n_others: int) -> float:
        return 1 / (n_groups * math.comb(n_groups - 1, n_others))

    return [(group, weigh(size - 1) if group in coalition else -weigh(size)) for group in groups]


def weigh_for_pairs(n_groups: int, groups: list[int], coalition: Collection[int]) -> Coefficients:
    """The signs of second differences, with any third group at the row's value.

    The results are the upper triangle of a flattened (`n_groups`, `n_groups`) matrix.
    """
    absent = set(groups) - set(coalition)
    pairs = [pair for pair in itertools.combinations(groups, 2) if absent <= set(pair)]
    return [(first * n_groups + second, (-1.0) ** len(absent)) for first, second in pairs]


class _Lookup(NamedTuple):
    """A table of values, and the steps `out[results[s]] += coefficients[s] * row[lanes[s]]`."""

    first_key: int
    """The feature or combination that the table's first row is for."""
    table: np.ndarray
    """float32 (keys, lanes)"""
    lanes: np.ndarray
    results: np.ndarray
    coefficients: np.ndarray


class CrossAttribution:
    """The lookup tables of all crosses, for one background and one `weighting`.

    `offsets` has each column encoder's first feature, and `feature_groups` each feature's group.
    If `is_independent`, each absent group is drawn from a background row of its own; otherwise all
    are drawn from the same row.
    """

    def __init__(
        self,
        crosses: Crosses,
        offsets: np.ndarray,
        background: Background,
        feature_groups: np.ndarray,
        weighting: Weighting,
        *,
        is_independent: bool,
    ) -> None:
        self._crosses, self._offsets = crosses, offsets
        n_outputs = crosses.weights.shape[1]
        self.mean = np.zeros(n_outputs)
        """(outputs,): what the crosses add to the background's mean score."""
        self.constants = defaultdict[int, Any](float)
        """(outputs,) for each result: what the empty coalitions add to it."""
        pair_keys = defaultdict[Columns, KeyIndex](KeyIndex)
        tables = defaultdict[Columns, list[tuple[np.ndarray, Coefficients]]](list)
        triples: dict[Columns, _Lookup] = {}
        for cross in _iter_crosses(crosses, offsets, background, pair_keys):
            # BLAS would wake its threads.
            self.mean += np.einsum("n,nc->c", cross.frequencies, cross.weights)
            groups = {column: int(feature_groups[offsets[column]]) for column in cross.columns}
            for present, draws, coefficients in iter_coalitions(groups, weighting, is_independent):
                if len(present) == 3:  # the value is the combination's own weight
                    triples[present] = _build_lookup(0, crosses.weights, [coefficients], n_outputs)
                elif present:
                    tables[present].append((cross.marginalize(present, draws), coefficients))
                else:
                    [constant] = cross.marginalize(present, draws)
                    for result, coefficient in coefficients:
                        self.constants[result] += coefficient * constant

        lookups, n_pairs, pair_members = {}, 0, [NO_COMBINATIONS]
        for columns, column_tables in tables.items():
            if len(columns) == 1:
                first_key, n_keys = int(offsets[columns[0]]), int(np.diff(offsets)[columns[0]])
            else:
                keys = pair_keys[columns].keys()
                first_key, n_keys = n_pairs, len(keys)
                padding = np.full(n_keys, -1)
                pair_members.append(np.column_stack([*split_keys(keys), padding]).astype(np.int32))
                n_pairs += n_keys
            table, by_lane = _stack_tables(column_tables, n_keys)
            lookups[columns] = _build_lookup(first_key, table, by_lane, n_outputs)
        self._lookups = lookups | triples
        self._pairs = CrossIndex.build(np.concatenate(pair_members), np.zeros(n_pairs, np.float32))

    def add_to(self, out: np.ndarray, first_row: int, rows: Rows, scale: float) -> None:
        """Add the values of row r to `out[result * outputs + output, first_row + r]`.

        The caller adds the `constants`.
        """
        features = features_by_column(rows, self._offsets)
        for arity, index in [(1, None), (2, self._pairs), (3, self._crosses.index)]:
            subsets = [columns for columns in self._lookups if len(columns) == arity]
            padded = np.array([[*columns, -1, -1][:3] for columns in subsets], np.int32)
            padded = padded.reshape(-1, 3)
            all_keys = index.find(padded, features) if index else features[padded[:, 0]]
            for columns, keys in zip(subsets, all_keys, strict=True):
                lookup = self._lookups[columns]
                block = np.empty((lookup.table.shape[1], _BLOCK_ROWS), np.float32)
                _add_lookup(keys, *lookup, block, scale, out, first_row)


@dataclass(frozen=True)
class _Cross:
    """The combinations of one cross, with their frequencies in the background."""

    columns: Columns
    members: np.ndarray
    weights: np.ndarray
    frequencies: np.ndarray
    offsets: np.ndarray
    pair_keys: dict[Columns, KeyIndex]
    """Shared by all crosses, so that they number the feature pairs of two columns alike."""
    _keys: dict[Columns, np.ndarray] = field(default_factory=dict)

    def marginalize(self, present: Columns, draws: list[Columns]) -> np.ndarray:
        """Average the weights over the independent `draws`: (keys of `present`, outputs)."""
        weighted = self.weights.T
        for columns in draws:
            weighted = weighted * self._compute_marginal_frequencies(columns)
        if not present:
            return weighted.sum(axis=1)[None]
        keys = self._get_keys(present)
        return np.column_stack([np.bincount(keys, values) for values in weighted])

    def _compute_marginal_frequencies(self, columns: Columns) -> np.ndarray:
        """Return for each combination the frequency of its members in `columns`."""
        if columns == self.columns:
            return self.frequencies
        keys = self._get_keys(columns)
        return np.bincount(keys, self.frequencies)[keys]

    def _get_keys(self, columns: Columns) -> np.ndarray:
        """Number each combination by its members in one or two columns."""
        if columns not in self._keys:
            first, *second = (self.members[:, self.columns.index(column)] for column in columns)
            if second:
                pairs = first.astype(np.int64) << 32 | second[0]
                self._keys[columns] = self.pair_keys[columns].insert(pairs).astype(np.int64)
            else:
                self._keys[columns] = first - self.offsets[columns[0]]
        return self._keys[columns]


def _iter_crosses(
    crosses: Crosses,
    offsets: np.ndarray,
    background: Background,
    pair_keys: dict[Columns, KeyIndex],
) -> Iterator[_Cross]:
    """Yield each cross, including the background's combinations that have no weight."""
    members, weights = crosses.members, crosses.weights
    if len(background.unweighted):
        members = np.concatenate([members, background.unweighted])
        weights = np.pad(weights, ((0, len(background.unweighted)), (0, 0)))
    positions = crosses.find_crosses(members, offsets)
    order = np.argsort(positions, kind="stable")
    starts = np.searchsorted(positions[order], np.arange(len(crosses.columns) + 1, dtype=np.int32))
    for padded, start, stop in zip(crosses.columns.tolist(), starts, starts[1:], strict=False):
        if start < stop:
            combinations = order[start:stop]
            # Normalize by the cross's own total: one that `partial_fit` added has seen fewer rows.
            frequencies = background.counts[combinations].astype(np.float64)
            frequencies /= frequencies.sum() or 1
            yield _Cross(
                tuple(column for column in padded if column >= 0),
                members.take(combinations, axis=0),
                weights.take(combinations, axis=0),
                frequencies,
                offsets,
                pair_keys,
            )


def iter_coalitions(
    column_groups: dict[int, int], weighting: Weighting, is_independent: bool
) -> Iterator[tuple[Columns, list[Columns], Coefficients]]:
    """Yield each weighted coalition's columns, the other columns by draw, and its coefficients."""
    groups = sorted(set(column_groups.values()))

    def get_columns(subset: Collection[int]) -> Columns:
        return tuple(column for column, group in column_groups.items() if group in subset)

    for size in range(len(groups) + 1):
        for coalition in itertools.combinations(groups, size):
            absent = [group for group in groups if group not in coalition]
            draws = [[group] for group in absent] if is_independent or not absent else [absent]
            if coefficients := weighting(groups, coalition):
                yield get_columns(coalition), list(map(get_columns, draws)), coefficients


def _stack_tables(
    tables: list[tuple[np.ndarray, Coefficients]], n_keys: int
) -> tuple[np.ndarray, list[Coefficients]]:
    """Join tables with the same keys into one. Return it, and the coefficients of each lane.

    It has a lane for each table, or one for each result if those are no more.
    """
    results = sorted({result for _, coefficients in tables for result, _ in coefficients})
    lanes = np.zeros((min(len(results), len(tables)), n_keys, tables[0][0].shape[1]))
    if len(results) <= len(tables):
        for table, coefficients in tables:
            for result, coefficient in coefficients:
                lanes[results.index(result), : len(table)] += coefficient * table
        by_lane = [[(result, 1.0)] for result in results]
    else:
        for lane, (table, _) in enumerate(tables):
            lanes[lane, : len(table)] += table
        by_lane = [coefficients for _, coefficients in tables]
    return lanes.swapaxes(0, 1).astype(np.float32, order="C").reshape(n_keys, -1), by_lane


def _build_lookup(
    first_key: int, table: np.ndarray, by_lane: list[Coefficients], n_outputs: int
) -> _Lookup:
    steps = [
        (lane * n_outputs + output, result * n_outputs + output, coefficient)
        for lane, coefficients in enumerate(by_lane)
        for result, coefficient in coefficients
        for output in range(n_outputs)
    ]
    return _Lookup(first_key, as_readonly(table), *map(np.array, zip(*steps, strict=True)))


@kernel
def _add_lookup(
    keys: Any,
    first_key: int,
    table: Any,
    lanes: Any,
    results: Any,
    coefficients: Any,
    block: Any,
    scale: float,
    out: Any,
    first_row: int,
) -> None:
    """Gather a block of table rows, transposed, so that each step is one contiguous loop."""
    for start in range(0, len(keys), _BLOCK_ROWS):
        size = min(_BLOCK_ROWS, len(keys) - start)
        for row in range(size):
            upcoming = keys[unsigned(min(start + row + _PREFETCH_DISTANCE, len(keys) - 1))]
            prefetch(table, max(upcoming - first_key, 0) * table.shape[1])
            key = keys[unsigned(start + row)] - first_key
            for lane in range(table.shape[1]):
                block[lane, row] = table[unsigned(max(key, 0)), lane] * np.float32(key >= 0)
        for step in range(len(lanes)):
            source, coefficient = block[lanes[step]], scale * coefficients[step]
            target = out[results[step], first_row + start : first_row + start + size]
            for row in range(size):
                target[row] += coefficient * source[row]
