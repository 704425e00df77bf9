"""The pairwise parts of scores: what two columns do together beyond what each does alone.

The part of columns p and q is f(x) − f(p drawn) − f(q drawn) + f(both drawn), where a drawn column
takes its value from a background row of its own, and f is averaged over those rows. For a term in
two features it is s(i, j)(xᵢ − mᵢ)(xⱼ − mⱼ).


The strength of the pairs of features that rows hold, less what each feature does alone.

Adding a number to the strengths of one user with every city changes nothing that a linear weight
could not. So a feature that is one of a column's alternatives is measured against their mean.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.explaining.background import get_slot_shape, pair_matrices, slot_fields, slots_of
from fieldwise.explaining.crosses import CrossTerms, pair_rule
from fieldwise.explaining.shapley import Players, source_columns
from fieldwise.kernels.memory import require_memory
from fieldwise.kernels.rows import Rows
from fieldwise.kernels.threads import split_range
from fieldwise.model.model import Background, Model, ScoreError
from fieldwise.model.terms.base import Factors

_CHUNK_NUMBERS = 1 << 21


def pair_grouping(model: Model) -> str:
    """A matrix may have too many columns to square."""
    return "column" if isinstance(model.encoder, TableEncoder) else "field"


class PairParts:
    """All that does not depend on the rows. `players` are by `pair_grouping`."""

    def __init__(self, model: Model, background: Background, players: Players) -> None:
        weights, n_players = model.weights, len(players.names)
        self.model, self.names = model, players.names
        self.shape = (weights.n_outputs, n_players, n_players)
        purpose = f"The pairs of {n_players:,} fields"
        require_memory(64 * math.prod(self.shape), purpose, "Fit with fewer fields.")
        self.crosses, self.add_terms = None, None
        if model.crosses:
            rule = pair_rule(n_players)
            self.crosses = CrossTerms.of(model, background, players.owners, rule, apart=True)
        if weights.term.has_factors or weights.term.has_pairs:
            kind = _Factors if weights.n_factors else _Poly2
            self.add_terms = kind(model, background.means, players)

    def chunks(self, rows: Rows) -> Iterator[np.ndarray]:
        """Of (rows, outputs, players, players) raw scores: symmetric, with a zero diagonal."""
        weights, longest = self.model.weights, int(np.diff(rows.starts).max())
        size = math.prod(self.shape) + weights.vectors[0].size * weights.n_fields
        size += longest**2 * weights.term.has_pairs
        for start, stop in split_range(rows.n_rows, _CHUNK_NUMBERS // size):
            chunk = rows.take(np.arange(start, stop))
            parts = self._of_crosses(chunk)
            if self.add_terms:
                self.add_terms(chunk, parts)
            np.einsum("...ii->...i", parts)[:] = 0
            if not np.isfinite(parts).all():
                raise ValueError(f"a row {ScoreError.problem}")
            yield self.model.link.scale * parts

    def _of_crosses(self, rows: Rows) -> np.ndarray:
        n_outputs, n_players, _ = self.shape
        if not self.crosses:
            return np.zeros((rows.n_rows, *self.shape))
        upper = np.zeros((n_players**2, n_outputs, rows.n_rows))
        self.crosses.add_to(upper.reshape(-1, rows.n_rows), 0, rows, 1.0)
        for target, constant in self.crosses.constants.items():
            upper[target] += constant[:, None]
        parts = upper.T.reshape(rows.n_rows, *self.shape)
        return parts + parts.swapaxes(2, 3)


def _by_group(rows: Rows, groups: np.ndarray, n_groups: int, n_features: int) -> sparse.csr_array:
    """(rows * groups, features), given each entry's group."""
    owners = np.repeat(np.arange(rows.n_rows), np.diff(rows.starts))
    values = np.ones(len(groups), np.float32) if rows.values is None else rows.values
    places = (owners * n_groups + groups, rows.features)
    return sparse.csr_array((values, places), (rows.n_rows * n_groups, n_features))


def _mean_row(model: Model, means: np.ndarray) -> tuple[Rows, np.ndarray]:
    """With each entry's slot."""
    slots = np.flatnonzero(means)
    features = slots // get_slot_shape(model)[1]
    return Rows(np.array([0, len(slots)]), features, means[slots], slots[:0]), slots


class _Factors:
    def __init__(self, model: Model, means: np.ndarray, players: Players) -> None:
        encoder = model.encoder
        self.model, self.fields = model, slot_fields(model)
        numbers = np.arange(model.weights.n_fields)
        owners = source_columns(encoder) if isinstance(encoder, TableEncoder) else numbers
        self.by_player = sparse.csr_array((np.ones(len(numbers)), (owners, numbers)))
        self.mean = self._sums(*_mean_row(model, means))

    def _sums(self, rows: Rows, slots: np.ndarray) -> np.ndarray:
        """Each field's sum of xᵢ times factors: (rows, fields, outputs, ...)."""
        weights = self.model.weights
        summing = _by_group(rows, self.fields[slots], weights.n_fields, weights.n_features)
        sums = summing @ weights.vectors.reshape(weights.n_features, -1)
        shape = (rows.n_rows, weights.n_fields, *weights.vectors.shape[1:])
        return weights.term.factors_in(sums.reshape(shape))

    def __call__(self, rows: Rows, parts: np.ndarray) -> None:
        weights, by_player = self.model.weights, self.by_player
        fields, term = np.arange(weights.n_fields), weights.term
        for row, sums in enumerate(self._sums(rows, slots_of(self.model, rows)) - self.mean):
            for output, shared in enumerate(weights.shared):
                own = Factors(sums[:, output], fields)
                strengths = term.pair_strengths(own, own, shared)
                if by_player.shape[0] < len(fields):
                    strengths = by_player @ (by_player @ strengths).T
                parts[row, output] += strengths


class _Poly2:
    def __init__(self, model: Model, means: np.ndarray, players: Players) -> None:
        self.owners, self.n_players = players.owners.ravel(), len(players.names)
        self.pairs = pair_matrices(model.weights)
        mean = self._grouped(_mean_row(model, means)[0])
        self.with_mean = [pairs @ mean.T for pairs in self.pairs]
        self.of_mean = [(mean @ own).toarray() for own in self.with_mean]

    def _grouped(self, rows: Rows) -> sparse.csr_array:
        return _by_group(rows, self.owners[rows.features], self.n_players, len(self.owners))

    def __call__(self, rows: Rows, parts: np.ndarray) -> None:
        grouped, lengths = self._grouped(rows), np.diff(rows.starts)
        values = np.ones(len(rows.features)) if rows.values is None else rows.values
        # Each entry beside each entry of its row.
        owners = np.repeat(np.arange(rows.n_rows), lengths)
        first = np.repeat(np.arange(len(owners)), lengths[owners])
        runs = np.cumsum(lengths[owners]) - lengths[owners]
        second = rows.starts[owners[first]] + np.arange(len(first)) - runs[first]
        left, right = rows.features[first], rows.features[second]
        for output, pairs in enumerate(self.pairs):
            mixed = (grouped @ self.with_mean[output]).toarray().reshape(parts[:, 0].shape)
            parts[:, output] += self.of_mean[output] - mixed - mixed.swapaxes(1, 2)
            if len(first):
                places = (owners[first], self.owners[left], self.owners[right])
                products = values[first] * values[second]
                np.add.at(parts[:, output], places, pairs[left, right] * products)


class FeaturePairs(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    n_rows: np.ndarray
    effects: np.ndarray
    """(pairs, outputs), in raw scores: the strength times the root mean square of xᵢxⱼ."""


def feature_pairs(model: Model, rows: Rows, min_rows: int) -> FeaturePairs:
    """The pairs that at least `min_rows` of `rows` hold."""
    slots, places = np.unique(slots_of(model, rows), return_inverse=True)
    features = slots // get_slot_shape(model)[1]
    matrix = rows._replace(features=places).to_matrix(len(slots)).astype(np.float64)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    counts = _summed_products(matrix.power(2).sign())
    kept = (counts.data >= min_rows) & _may_pair(model, features, counts.row, counts.col)
    first, second, n_rows = counts.row[kept], counts.col[kept], counts.data[kept]
    effects = np.zeros((len(first), model.weights.n_outputs))
    if len(first):
        means = matrix.mean(axis=0)
        centring = _Centring(model, features, means)
        if model.weights.n_factors:
            effects += _by_factors(model, slots, centring, first, second)
        for output, pairs in enumerate(_by_weights(model, features, means)):
            effects[:, output] += centring.of_pairs(pairs, first, second)
        effects *= model.link.scale
        if rows.values is not None:  # the same pairs, in the same order as `counts`
            effects *= np.sqrt(_summed_products(matrix.power(2)).data[kept] / n_rows)[:, None]
    return FeaturePairs(features[first], features[second], n_rows.astype(np.int64), effects)


def _summed_products(matrix: sparse.csr_array) -> sparse.coo_array:
    """Of each pair of columns, once."""
    return sparse.triu(matrix.T.tocsr() @ matrix, k=1, format="coo")


def _parts_of(encoder: TableEncoder, features: np.ndarray) -> np.ndarray:
    return np.searchsorted(encoder.offsets, features, "right") - 1


def _may_pair(
    model: Model, features: np.ndarray, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Features that one cell decides together, such as an id and its side features, are no pair."""
    encoder = model.encoder
    if not isinstance(encoder, TableEncoder):
        return features[first] != features[second]
    parts = _parts_of(encoder, features).astype(np.int32)
    sources = source_columns(encoder)[encoder.column_encoder_fields][parts].astype(np.int32)
    is_in_one_list = (parts[first] == parts[second]) & (
        parts < len(encoder.inputs.column_encoders)
    )[first]
    return (sources[first] != sources[second]) | is_in_one_list


class _Centring:
    """Takes the mean of its part from each of `features` that is one of a set of alternatives."""

    def __init__(self, model: Model, features: np.ndarray, means: np.ndarray) -> None:
        encoder, n_used = model.encoder, len(features)
        self.groups, weights = np.zeros(n_used, np.int64), np.zeros(n_used)
        if isinstance(encoder, TableEncoder):
            self.groups = _parts_of(encoder, features)
            weights = (
                means * np.array([part.is_one_hot for part in encoder.column_encoders])[self.groups]
            )
        self.averaging = sparse.csr_array((weights, (self.groups, np.arange(n_used))))

    def of_vectors(self, vectors: np.ndarray) -> np.ndarray:
        flat = vectors.reshape(len(vectors), -1)
        return (flat - (self.averaging @ flat)[self.groups]).reshape(vectors.shape)

    def of_pairs(
        self, pairs: sparse.csr_array, first: np.ndarray, second: np.ndarray
    ) -> np.ndarray:
        with_mean = self.averaging @ pairs
        of_means = (with_mean @ self.averaging.T).toarray()
        left, right = self.groups[first], self.groups[second]
        with_mean.sort_indices()
        pairs.sort_indices()
        mixed = with_mean[left, second] + with_mean[right, first]
        return pairs[first, second] - mixed + of_means[left, right]


def _by_factors(
    model: Model, slots: np.ndarray, centring: _Centring, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    weights, fields = model.weights, slot_fields(model)[slots]
    factors = centring.of_vectors(weights.factors[slots // get_slot_shape(model)[1]])
    by_fields = weights.term.field_weights_in(weights.shared)
    strengths = np.empty((len(first), weights.n_outputs))
    for span in split_range(len(first), 1 << 14):
        i, j = first[slice(*span)].astype(np.intp), second[slice(*span)].astype(np.intp)
        left, right = (
            (factors[i, :, fields[j]], factors[j, :, fields[i]])
            if factors.ndim == 4
            else (factors.take(i, axis=0), factors.take(j, axis=0))
        )
        scales = 1 if by_fields is None else by_fields[:, fields[i], fields[j]].T
        strengths[slice(*span)] = scales * np.einsum("pck,pck->pc", left, right)
    return strengths


def _by_weights(model: Model, features: np.ndarray, means: np.ndarray) -> list[sparse.csr_array]:
    """For each output, the symmetric weights of pairs of `features`.

    A combination of three counts for each of its pairs, times the share of its third feature.
    """
    weights, shape = model.weights, (len(features), len(features))
    if not (weights.term.has_pairs or model.crosses):
        return []
    matrices = [pairs[features][:, features] for pairs in pair_matrices(weights)]
    if crosses := model.crosses:
        places = np.full(weights.n_features + 1, -1, np.int32)
        places[features], places[-1] = np.arange(len(features)), len(features)
        members = places[crosses.members]
        is_held = (members >= 0).all(axis=1)
        members, shares = members[is_held], np.append(means, 1)
        for i, j, third in [(0, 1, 2), (0, 2, 1), (1, 2, 0)]:
            is_pair = members[:, j] < len(features)
            own = members[is_pair]
            for output, column in enumerate(crosses.weights[is_held][is_pair].T):
                values = column * shares[own[:, third]]
                upper = sparse.csr_array((values, (own[:, i], own[:, j])), shape)
                matrices[output] = matrices[output] + upper + upper.T
    return matrices
