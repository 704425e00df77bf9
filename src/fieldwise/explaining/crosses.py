"""Explain a model's crosses by tables that are looked up as the crosses are.

Group a cross's parts by their owner. If the groups S keep a row's values and the others take the
background's, the cross adds on average

    term(S) = Σ weight × (share of background rows that hold the members outside S)

over the combinations that match the row within S. That is a table by one, two or three features.
Shapley values and pairwise parts are both sums of these terms, under different *rules*.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import Rows, unsigned
from fieldwise.kernels.vectors import prefetch
from fieldwise.model.crosses import NO_COMBINATIONS, CrossIndex, features_by_column
from fieldwise.model.model import Background, Model
from fieldwise.model.terms.poly2 import split_keys

Parts = tuple[int, ...]
Recipe = list[tuple[int, float]]
"""The targets that a term adds to, each with its factor."""
Rule = Callable[[list[int], Collection[int]], Recipe]
"""From a cross's owners, ascending, and those in S."""
_BLOCK, _AHEAD = 256, 24


def shapley_rule(owners: list[int], kept: Collection[int]) -> Recipe:
    n_owners, n_kept = len(owners), len(kept)

    def factor(n_others: int) -> float:
        return 1 / (n_owners * math.comb(n_owners - 1, n_others))

    return [(owner, factor(n_kept - 1) if owner in kept else -factor(n_kept)) for owner in owners]


def pair_rule(n_players: int) -> Rule:
    """Second differences, with any third owner at the row's value; targets are a flat square."""

    def rule(owners: list[int], kept: Collection[int]) -> Recipe:
        left_out = set(owners) - set(kept)
        pairs = [pair for pair in itertools.combinations(owners, 2) if left_out <= set(pair)]
        return [(first * n_players + second, (-1.0) ** len(left_out)) for first, second in pairs]

    return rule


class _Lookup(NamedTuple):
    first: int
    """The feature or combination that the table's first row is for."""
    table: np.ndarray
    """float32 (keys, lanes)"""
    lanes: np.ndarray
    targets: np.ndarray
    factors: np.ndarray


@dataclass(frozen=True)
class CrossTerms:
    model: Model
    mean: np.ndarray
    """(outputs,): what the crosses add to the background's mean score."""
    constants: dict[int, np.ndarray]
    """By target: (outputs,)"""
    lookups: dict[Parts, _Lookup]
    """By parts."""
    pairs: CrossIndex

    @classmethod
    def of(
        cls, model: Model, background: Background, owners: np.ndarray, rule: Rule, apart: bool
    ) -> "CrossTerms":
        """`owners` has one for each feature. `apart` draws each owner from a row of its own."""
        assert model.crosses and isinstance(model.encoder, TableEncoder)
        offsets, n_outputs = model.encoder.offsets, model.weights.n_outputs
        mean, constants = np.zeros(n_outputs), defaultdict[int, Any](float)
        pair_keys = defaultdict[Parts, KeyIndex](KeyIndex)
        terms, triples = defaultdict[Parts, list[Any]](list), []
        for parts, members, weights, shares in _each_cross(model, background):
            mean += np.einsum("n,nc->c", shares, weights)  # BLAS would wake its threads
            cross = _Cross(parts, members, weights, shares, offsets, pair_keys)
            owner_of = {part: int(owners[offsets[part], 0]) for part in parts}
            for inside, outside, recipe in _coalitions(owner_of, rule, apart):
                if len(inside) == 3:
                    triples.append((parts, recipe))
                elif inside:
                    terms[inside].append((cross.term(inside, outside), recipe))
                else:
                    [constant] = cross.term(inside, outside)
                    for target, factor in recipe:
                        constants[target] += factor * constant
        lookups, n_pairs, found = {}, 0, [NO_COMBINATIONS]
        for parts, own in terms.items():
            if len(parts) == 1:
                first, n_keys = int(offsets[parts[0]]), int(np.diff(offsets)[parts[0]])
            else:
                first, n_keys = n_pairs, pair_keys[parts].n_keys
                keys = pair_keys[parts].keys()
                found.append(np.column_stack([*split_keys(keys), keys * 0 - 1]).astype(np.int32))
                n_pairs += n_keys
            lookups[parts] = _lookup(first, *_side_by_side(own, n_keys), n_outputs)
        for parts, recipe in triples:
            lookups[parts] = _lookup(0, model.crosses.weights, [recipe], n_outputs)
        pairs = CrossIndex.build(np.concatenate(found), np.zeros(n_pairs, np.float32))
        return cls(model, mean, dict(constants), lookups, pairs)

    def add_to(self, out: np.ndarray, first: int, rows: Rows, scale: float) -> None:
        """Add all but the constants for row r to `out[target * outputs + output, first + r]`."""
        assert self.model.crosses and isinstance(self.model.encoder, TableEncoder)
        features = features_by_column(rows, self.model.encoder.offsets)
        for size, index in [(1, None), (2, self.pairs), (3, self.model.crosses.index)]:
            chosen = [parts for parts in self.lookups if len(parts) == size]
            padded = np.array([[*parts, -1, -1][:3] for parts in chosen], np.int32).reshape(-1, 3)
            found = index.find(padded, features) if index else features[padded[:, 0]]
            for parts, keys in zip(chosen, found, strict=True):
                lookup = self.lookups[parts]
                block = np.empty((lookup.table.shape[1], _BLOCK), np.float32)
                _add_lookup(keys, *lookup, block, scale, out, first)


def _coalitions(
    owner_of: dict[int, int], rule: Rule, apart: bool
) -> Iterator[tuple[Parts, list[Parts], Recipe]]:
    """For each S that the rule uses: its parts, and the other parts by the row they come from."""
    owners = sorted(set(owner_of.values()))

    def parts_of(some: Collection[int]) -> Parts:
        return tuple(part for part, owner in owner_of.items() if owner in some)

    for size in range(len(owners) + 1):
        for kept in itertools.combinations(owners, size):
            others = [owner for owner in owners if owner not in kept]
            draws = [[owner] for owner in others] if apart or not others else [others]
            if recipe := rule(owners, kept):
                yield parts_of(kept), list(map(parts_of, draws)), recipe


def _each_cross(model: Model, background: Background) -> Iterator[tuple[Any, ...]]:
    """Its parts, and the members, weights and shares of its combinations, strays included."""
    crosses = model.crosses
    assert crosses and isinstance(model.encoder, TableEncoder)
    members, weights = crosses.members, crosses.weights
    if len(background.unweighted):
        members = np.concatenate([members, background.unweighted])
        weights = np.pad(weights, ((0, len(background.unweighted)), (0, 0)))
    numbers = crosses.find_crosses(members, model.encoder.offsets)
    order = np.argsort(numbers, kind="stable")
    ends = np.searchsorted(numbers[order], np.arange(len(crosses.columns) + 1, dtype=np.int32))
    for parts, start, stop in zip(crosses.columns.tolist(), ends, ends[1:], strict=False):
        if start < stop:
            own = order[start:stop]
            # A cross that `partial_fit` added has counted only the rows since.
            shares = background.counts[own].astype(np.float64)
            shares /= shares.sum() or 1
            used = tuple(part for part in parts if part >= 0)
            yield used, members.take(own, axis=0), weights.take(own, axis=0), shares


@dataclass(frozen=True)
class _Cross:
    """The combinations of one cross, summed by some of their members."""

    parts: Parts
    members: np.ndarray
    weights: np.ndarray
    shares: np.ndarray
    offsets: np.ndarray
    pair_keys: dict[Parts, KeyIndex]
    """All crosses number the pairs of two parts alike."""
    _keys: dict[Parts, np.ndarray] = field(default_factory=dict)

    def keys_in(self, some: Parts) -> np.ndarray:
        """For each combination, the number of its members in one or two parts."""
        if some not in self._keys:
            first, *second = (self.members[:, self.parts.index(part)] for part in some)
            if second:
                pairs = first.astype(np.int64) << 32 | second[0]
                self._keys[some] = self.pair_keys[some].insert(pairs).astype(np.int64)
            else:
                self._keys[some] = first - self.offsets[some[0]]
        return self._keys[some]

    def _shares_of(self, some: Parts) -> np.ndarray:
        """For each combination, the share of rows that hold its members in these parts."""
        if some == self.parts:
            return self.shares
        return np.bincount(self.keys_in(some), self.shares)[self.keys_in(some)]

    def term(self, inside: Parts, outside: list[Parts]) -> np.ndarray:
        """(keys, outputs)"""
        means = self.weights.T
        for some in outside:
            means = means * self._shares_of(some)
        if not inside:
            return means.sum(axis=1)[None]
        return np.column_stack([np.bincount(self.keys_in(inside), own) for own in means])


def _side_by_side(terms: list[Any], n_keys: int) -> tuple[np.ndarray, list[Recipe]]:
    """One table of all terms, or of their sum for each target if that is narrower."""
    tables, recipes = zip(*terms, strict=True)
    targets = sorted({target for recipe in recipes for target, _ in recipe})
    is_summed = len(targets) <= len(terms)
    lanes = np.zeros((len(targets) if is_summed else len(terms), n_keys, tables[0].shape[1]))
    for position, (table, recipe) in enumerate(terms):
        for target, factor in recipe if is_summed else [(0, 1.0)]:
            lanes[targets.index(target) if is_summed else position, : len(table)] += factor * table
    joined = lanes.swapaxes(0, 1).astype(np.float32, order="C").reshape(n_keys, -1)
    return joined, [[(target, 1.0)] for target in targets] if is_summed else list(recipes)


def _lookup(first: int, table: np.ndarray, recipes: list[Recipe], n_outputs: int) -> _Lookup:
    steps = [
        (lane * n_outputs + output, target * n_outputs + output, factor)
        for lane, recipe in enumerate(recipes)
        for target, factor in recipe
        for output in range(n_outputs)
    ]
    return _Lookup(first, as_readonly(table), *map(np.array, zip(*steps, strict=True)))


@kernel
def _add_lookup(
    keys: Any,
    first_key: int,
    table: Any,
    lanes: Any,
    targets: Any,
    factors: Any,
    block: Any,
    scale: float,
    out: Any,
    first: int,
) -> None:
    for start in range(0, len(keys), _BLOCK):
        size = min(_BLOCK, len(keys) - start)
        for row in range(size):
            coming = keys[unsigned(min(start + row + _AHEAD, len(keys) - 1))]
            prefetch(table, max(coming - first_key, 0) * table.shape[1])
            key = keys[unsigned(start + row)] - first_key
            for lane in range(table.shape[1]):
                block[lane, row] = table[unsigned(max(key, 0)), lane] * np.float32(key >= 0)
        for step in range(len(lanes)):
            source, factor = block[lanes[step]], scale * factors[step]
            target = out[targets[step], first + start : first + start + size]
            for row in range(size):
                target[row] += factor * source[row]
