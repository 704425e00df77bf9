"""The strength of the pairs of features that rows hold, less what each feature does alone.

Adding a number to the strengths of one user with every city changes nothing that a linear weight
could not. So a feature that is one of a column's alternatives is measured against their mean.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.explaining.census import pair_matrices, slot_fields, slot_shape, slots_of
from fieldwise.explaining.players import source_columns
from fieldwise.kernels.rows import Rows
from fieldwise.kernels.threads import spans
from fieldwise.model.model import Model


class FeaturePairs(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    n_rows: np.ndarray
    effects: np.ndarray
    """(pairs, outputs), in raw scores: the strength times the root mean square of xᵢxⱼ."""


def feature_pairs(model: Model, rows: Rows, min_rows: int) -> FeaturePairs:
    """The pairs that at least `min_rows` of `rows` hold."""
    slots, places = np.unique(slots_of(model, rows), return_inverse=True)
    features = slots // slot_shape(model)[1]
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
    sources = source_columns(encoder)[encoder.part_fields][parts].astype(np.int32)
    is_in_one_list = (parts[first] == parts[second]) & (parts < len(encoder.inputs.parts))[first]
    return (sources[first] != sources[second]) | is_in_one_list


class _Centring:
    """Takes the mean of its part from each of `features` that is one of a set of alternatives."""

    def __init__(self, model: Model, features: np.ndarray, means: np.ndarray) -> None:
        encoder, n_used = model.encoder, len(features)
        self.groups, weights = np.zeros(n_used, np.int64), np.zeros(n_used)
        if isinstance(encoder, TableEncoder):
            self.groups = _parts_of(encoder, features)
            weights = means * np.array([part.is_one_hot for part in encoder.parts])[self.groups]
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
    factors = centring.of_vectors(weights.factors[slots // slot_shape(model)[1]])
    by_fields = weights.term.field_weights_in(weights.shared)
    strengths = np.empty((len(first), weights.n_outputs))
    for span in spans(len(first), 1 << 14):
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
