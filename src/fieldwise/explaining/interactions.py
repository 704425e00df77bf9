"""Interaction effects: what two inputs add to a score together, beyond what each adds alone.

Between groups p and q in a row, the effect is the second difference

    f(x) − f(p drawn) − f(q drawn) + f(both drawn)

where each drawn group takes its value from a background row of its own, and f is averaged over
those rows. For a pair of features with the strength s(i, j), that is s(i, j)(xᵢ − mᵢ)(xⱼ − mⱼ).

Between two single features, the effect comes from their strength, centred as in a two-way ANOVA.
Adding a constant to the strengths of one user with every city is the same as changing that user's
linear weight, so each id, bin or knot of a column is measured against the column's mean.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fieldwise.encoding.encoder import Encoder
from fieldwise.explaining.background import (
    build_pair_matrices,
    find_slots,
    get_slot_features,
    get_slot_fields,
)
from fieldwise.explaining.crosses import CrossAttribution, weigh_for_pairs
from fieldwise.explaining.shapley import FeatureGroups
from fieldwise.explaining.trees import TreeAttribution
from fieldwise.kernels.memory import require_memory
from fieldwise.kernels.rows import NO_FIELDS, Rows
from fieldwise.kernels.threads import split_range
from fieldwise.model.model import Background, Model, ScoreError
from fieldwise.model.terms.base import Factors

_CHUNK_VALUES = 1 << 21
_CHUNK_PAIRS = 1 << 14


def get_interaction_grouping(model: Model) -> str:
    """Group a matrix by field, since it may have too many columns to list all their pairs."""
    return "field" if model.encoder.input_columns is None else "column"


class InteractionExplainer:
    """Computes the effects between `groups`, which must follow `get_interaction_grouping`."""

    def __init__(self, model: Model, background: Background, groups: FeatureGroups) -> None:
        weights, n_groups = model.weights, len(groups.names)
        self.model, self.names = model, groups.names
        self.shape = (weights.n_outputs, n_groups, n_groups)
        purpose = f"The pairs of {n_groups:,} fields"
        require_memory(64 * math.prod(self.shape), purpose, "Fit with fewer fields.")
        weighting = partial(weigh_for_pairs, n_groups)
        game = model.encoder.offsets, background, groups.slot_groups[:, 0], weighting
        self._crosses = self._trees = None
        if model.crosses:
            self._crosses = CrossAttribution(model.crosses, *game, is_independent=True)
        if model.trees:
            self._trees = TreeAttribution(model.trees, *game, is_independent=True)
        self._term: _FactorEffects | _Poly2Effects | None = None
        if weights.n_factors:
            self._term = _FactorEffects(model, background.means)
        elif weights.term.has_pairs:
            self._term = _Poly2Effects(model, background.means, groups)

    def explain_chunks(self, rows: Rows) -> Iterator[np.ndarray]:
        """Yield (rows, outputs, groups, groups) in raw scores: symmetric, with a zero diagonal."""
        weights, longest = self.model.weights, int(np.diff(rows.starts).max())
        row_size = math.prod(self.shape) + weights.vectors[0].size * weights.n_fields
        row_size += longest**2 * weights.term.has_pairs
        for start, stop in split_range(rows.n_rows, _CHUNK_VALUES // row_size):
            chunk = rows.take(np.arange(start, stop))
            effects = self._explain_crosses_and_trees(chunk)
            if self._term:
                self._term.add_to(effects, chunk)
            np.einsum("...ii->...i", effects)[:] = 0
            if not np.isfinite(effects).all():
                raise ValueError(f"a row {ScoreError.problem}")
            yield self.model.link.scale * effects

    def _explain_crosses_and_trees(self, rows: Rows) -> np.ndarray:
        if not (self._crosses or self._trees):
            return np.zeros((rows.n_rows, *self.shape))
        n_outputs, n_groups, _ = self.shape
        by_pair = np.zeros((n_groups**2, n_outputs, rows.n_rows))
        if self._crosses:
            self._crosses.add_to(by_pair.reshape(-1, rows.n_rows), 0, rows, 1.0)
            for pair, constant in self._crosses.constants.items():
                by_pair[pair] += constant[:, None]
        if self._trees:
            self._trees.add_to(by_pair.reshape(-1, rows.n_rows), 0, rows, 1.0)
        upper = by_pair.T.reshape(rows.n_rows, *self.shape)
        return upper + upper.swapaxes(2, 3)


class _FactorEffects:
    """The effects of FM, FFM and FwFM: the strengths between the fields' sums of (xᵢ − mᵢ)vᵢ."""

    def __init__(self, model: Model, means: np.ndarray) -> None:
        self._model, self._slot_fields = model, get_slot_fields(model)
        groups = model.encoder.field_sources
        self._grouping = sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))))
        self._mean_sums = self._sum_by_field(_make_mean_row(model, means), np.flatnonzero(means))

    def add_to(self, effects: np.ndarray, rows: Rows) -> None:
        weights, grouping = self._model.weights, self._grouping
        fields, term = np.arange(weights.n_fields), weights.term
        centred = self._sum_by_field(rows, find_slots(self._model, rows)) - self._mean_sums
        for row, sums in enumerate(centred):
            for output, shared in enumerate(weights.shared):
                factors = Factors(sums[:, output], fields)
                strengths = term.pair_strengths(factors, factors, shared)
                if grouping.shape[0] < len(fields):
                    strengths = grouping @ (grouping @ strengths).T
                effects[row, output] += strengths

    def _sum_by_field(self, rows: Rows, slots: np.ndarray) -> np.ndarray:
        """Return each field's sum of xᵢvᵢ: (rows, fields, outputs, ...)."""
        weights = self._model.weights
        by_field = _split_rows(rows, self._slot_fields[slots], weights.n_fields, weights.n_features)
        sums = by_field @ weights.vectors.reshape(weights.n_features, -1)
        shape = (rows.n_rows, weights.n_fields, *weights.vectors.shape[1:])
        return weights.term.factors_in(sums.reshape(shape))


class _Poly2Effects:
    """The effects of Poly2's matrix W, block by block, as xᵀWx − xᵀWm − mᵀWx + mᵀWm."""

    def __init__(self, model: Model, means: np.ndarray, groups: FeatureGroups) -> None:
        self._feature_groups, self._n_groups = groups.slot_groups.ravel(), len(groups.names)
        self._matrices = build_pair_matrices(model.weights)
        mean = self._split_by_group(_make_mean_row(model, means))
        self._times_mean = [matrix @ mean.T for matrix in self._matrices]
        self._mean_effects = [(mean @ product).toarray() for product in self._times_mean]

    def add_to(self, effects: np.ndarray, rows: Rows) -> None:
        by_group, lengths = self._split_by_group(rows), np.diff(rows.starts)
        values = np.ones(len(rows.features)) if rows.values is None else rows.values
        # List all ordered pairs of entries within a row.
        entry_rows = np.repeat(np.arange(rows.n_rows), lengths)
        first = np.repeat(np.arange(len(entry_rows)), lengths[entry_rows])
        run_starts = np.cumsum(lengths[entry_rows]) - lengths[entry_rows]
        second = rows.starts[entry_rows[first]] + np.arange(len(first)) - run_starts[first]
        left, right = rows.features[first], rows.features[second]
        indices = (entry_rows[first], self._feature_groups[left], self._feature_groups[right])
        products = values[first] * values[second]
        for output, matrix in enumerate(self._matrices):
            mixed = (by_group @ self._times_mean[output]).toarray().reshape(effects[:, 0].shape)
            effects[:, output] += self._mean_effects[output] - mixed - mixed.swapaxes(1, 2)
            if len(first):
                np.add.at(effects[:, output], indices, matrix[left, right] * products)

    def _split_by_group(self, rows: Rows) -> sparse.csr_array:
        groups = self._feature_groups
        return _split_rows(rows, groups[rows.features], self._n_groups, len(groups))


def _split_rows(rows: Rows, groups: np.ndarray, n_groups: int, n_features: int) -> sparse.csr_array:
    """Split each row by the group of each entry: a (rows * groups, features) matrix."""
    entry_rows = np.repeat(np.arange(rows.n_rows), np.diff(rows.starts))
    values = np.ones(len(groups), np.float32) if rows.values is None else rows.values
    indices = (entry_rows * n_groups + groups, rows.features)
    return sparse.csr_array((values, indices), (rows.n_rows * n_groups, n_features))


def _make_mean_row(model: Model, means: np.ndarray) -> Rows:
    slots = np.flatnonzero(means)
    return Rows(np.array([0, len(slots)]), get_slot_features(model, slots), means[slots], NO_FIELDS)


class FeaturePairs(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    n_rows: np.ndarray
    effects: np.ndarray
    """(pairs, outputs), in raw scores: the centred strength times the root mean square of xᵢxⱼ."""


def measure_feature_pairs(model: Model, rows: Rows, min_rows: int) -> FeaturePairs:
    """Measure the pairs of features that occur together in at least `min_rows` of `rows`.

    Trees do not count: they weigh ranges of inputs, and no pair of features.
    """
    slots, positions = np.unique(find_slots(model, rows), return_inverse=True)
    features = get_slot_features(model, slots)
    matrix = rows._replace(features=positions).to_matrix(len(slots)).astype(np.float64)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    counts = _compute_upper_gram(matrix.power(2).sign())
    kept = (counts.data >= min_rows) & _can_pair(model.encoder, features, counts.row, counts.col)
    first, second, n_rows = counts.row[kept], counts.col[kept], counts.data[kept]
    effects = np.zeros((len(first), model.weights.n_outputs))
    if len(first):
        means = matrix.mean(axis=0)
        centring = _Centring(model.encoder, features, means)
        if model.weights.n_factors:
            effects += _compute_factor_strengths(model, slots, centring, first, second)
        for output, pair_weights in enumerate(_collect_pair_weights(model, features, means)):
            effects[:, output] += centring.centre_pairs(pair_weights, first, second)
        effects *= model.link.scale
        if rows.values is not None:  # the same pairs, in the same order as `counts`
            effects *= np.sqrt(_compute_upper_gram(matrix.power(2)).data[kept] / n_rows)[:, None]
    return FeaturePairs(features[first], features[second], n_rows.astype(np.int64), effects)


def _compute_upper_gram(matrix: sparse.csr_array) -> sparse.coo_array:
    """Return XᵀX above its diagonal."""
    return sparse.triu(matrix.T.tocsr() @ matrix, k=1, format="coo")


def _find_column_encoders(encoder: Encoder, features: np.ndarray) -> np.ndarray:
    """Return the position of each feature's column encoder: 0 for a matrix, which has none."""
    return np.searchsorted(encoder.offsets, features, "right") - 1


def _find_unit_sums(encoder: Encoder) -> np.ndarray:
    """Whether each column encoder's values sum to 1 in every row. A matrix counts as one."""
    return np.array([column.sums_to_one for column in encoder.column_encoders] or [False])


def _can_pair(
    encoder: Encoder, features: np.ndarray, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Exclude features that one cell determines together, such as an id and its side features.

    The items of one list in the input do pair with each other.
    """
    if encoder.input_columns is None:
        return features[first] != features[second]
    columns = _find_column_encoders(encoder, features).astype(np.int32)
    sources = encoder.field_sources[encoder.column_encoder_fields][columns].astype(np.int32)
    is_input = columns < len(encoder.inputs.column_encoders)
    is_list = ~_find_unit_sums(encoder)[columns]  # or a real value, which has no two entries
    is_in_one_list = (columns[first] == columns[second]) & (is_input & is_list)[first]
    return (sources[first] != sources[second]) | is_in_one_list


class _Centring:
    """Subtracts from each of `features` the mean over its column, if that sums to 1 in a row."""

    def __init__(self, encoder: Encoder, features: np.ndarray, means: np.ndarray) -> None:
        self._columns = _find_column_encoders(encoder, features)
        weights = means * _find_unit_sums(encoder)[self._columns]
        self._averaging = sparse.csr_array((weights, (self._columns, np.arange(len(features)))))

    def centre_vectors(self, vectors: np.ndarray) -> np.ndarray:
        flat = vectors.reshape(len(vectors), -1)
        return (flat - (self._averaging @ flat)[self._columns]).reshape(vectors.shape)

    def centre_pairs(
        self, matrix: sparse.csr_array, first: np.ndarray, second: np.ndarray
    ) -> np.ndarray:
        """Return the entries (`first`, `second`) of a symmetric matrix, centred on both sides."""
        marginal_means = self._averaging @ matrix
        grand_means = (marginal_means @ self._averaging.T).toarray()
        left, right = self._columns[first], self._columns[second]
        marginal_means.sort_indices()
        matrix.sort_indices()
        marginals = marginal_means[left, second] + marginal_means[right, first]
        return matrix[first, second] - marginals + grand_means[left, right]


def _compute_factor_strengths(
    model: Model, slots: np.ndarray, centring: _Centring, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Return the dot products of centred factors, for pairs of positions in `slots`."""
    weights, fields = model.weights, get_slot_fields(model)[slots]
    factors = centring.centre_vectors(weights.factors[get_slot_features(model, slots)])
    field_weights = weights.term.field_weights_in(weights.shared)
    strengths = np.empty((len(first), weights.n_outputs))
    for start, stop in split_range(len(first), _CHUNK_PAIRS):
        i, j = first[start:stop].astype(np.intp), second[start:stop].astype(np.intp)
        if factors.ndim == 4:  # FFM
            left, right = factors[i, :, fields[j]], factors[j, :, fields[i]]
        else:
            left, right = factors.take(i, axis=0), factors.take(j, axis=0)
        scales = 1 if field_weights is None else field_weights[:, fields[i], fields[j]].T
        strengths[start:stop] = scales * np.einsum("pck,pck->pc", left, right)
    return strengths


def _collect_pair_weights(
    model: Model, features: np.ndarray, means: np.ndarray
) -> list[sparse.csr_array]:
    """Return Poly2's and the crosses' weights among `features`: a symmetric matrix per output.

    A combination of three counts for each of its pairs, times the frequency of its third feature.
    """
    weights, n_features = model.weights, len(features)
    if not (weights.term.has_pairs or model.crosses):
        return []
    matrices = [matrix[features][:, features] for matrix in build_pair_matrices(weights)]
    if crosses := model.crosses:
        # The padding of a combination of two becomes one more feature, which every row has.
        positions = np.full(weights.n_features + 1, -1, np.int32)
        positions[features], positions[-1] = np.arange(n_features), n_features
        members = positions[crosses.members]
        occurs = (members >= 0).all(axis=1)
        members, frequencies = members[occurs], np.append(means, 1)
        for i, j, third in [(0, 1, 2), (0, 2, 1), (1, 2, 0)]:
            is_pair = members[:, j] < n_features
            paired = members[is_pair]
            for output, cross_weights in enumerate(crosses.weights[occurs][is_pair].T):
                values = cross_weights * frequencies[paired[:, third]]
                indices = paired[:, i], paired[:, j]
                upper = sparse.csr_array((values, indices), (n_features, n_features))
                matrices[output] = matrices[output] + upper + upper.T
    return matrices
