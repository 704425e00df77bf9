"""Compute the background statistics of Shapley values, and update them in incremental training.

A *slot* is what a `Background` keeps statistics for: a feature, or for an imported FFM a feature
in one field.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from fieldwise.explaining.attribution import MeanFactors, add_attributions
from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import Rows, unsigned
from fieldwise.model.crosses import NO_COMBINATIONS, Crosses, features_by_column
from fieldwise.model.model import Background, Model, count_feature_slots
from fieldwise.model.terms.base import NO_FLOATS
from fieldwise.model.terms.poly2 import split_keys
from fieldwise.model.weights import Weights, invert_index_map


def compute_background(model: Model, chunks: Iterable[Rows], n_rows: int) -> Background:
    """Summarise `n_rows` rows.

    `chunks` hold all of them or a uniform sample, with fields if the model's term uses them.
    """
    weights, slot_groups = model.weights, _make_singleton_groups(model)
    n_slots, zero_mean = slot_groups.size, MeanFactors.zeros(weights)
    sums, terms = np.zeros(n_slots), np.zeros((n_slots * weights.n_outputs, 1))
    counts, unweighted_chunks, n_seen = np.zeros(model.n_combinations), [NO_COMBINATIONS], 0
    leaf_counts = np.zeros(model.trees.leaves.shape[:2]) if model.trees else None
    for rows in chunks:
        n_seen += rows.n_rows
        values = NO_FLOATS if rows.values is None else rows.values
        _scatter_add(as_readonly(find_slots(model, rows)), as_readonly(values), sums)
        add_attributions(weights, rows, slot_groups, zero_mean, terms, sum_rows=True)
        if model.crosses:
            features = features_by_column(rows, model.encoder.offsets)
            unweighted_chunks.append(_count_combinations(model.crosses, features, counts))
        if model.trees:
            leaf_counts += model.trees.count_leaves(rows, model.encoder.offsets)
    unweighted = np.concatenate(unweighted_chunks)
    counts, unweighted = _append_unweighted(counts, unweighted, np.ones(len(unweighted)))
    return Background(
        float(n_rows),
        (sums / n_seen).astype(np.float32),
        (terms / n_seen).astype(np.float32).reshape(n_slots, -1),
        (counts * (n_rows / n_seen)).astype(np.float32),
        unweighted,
        None if leaf_counts is None else (leaf_counts * (n_rows / n_seen)).astype(np.float32),
    )


def make_zero_background(model: Model) -> Background:
    """Return the background of one row without any features."""
    means = np.zeros(np.prod(get_slot_shape(model)), np.float32)
    terms = np.zeros((len(means), model.weights.n_outputs), np.float32)
    return Background(1.0, means, terms, NO_FLOATS, NO_COMBINATIONS)


def _count_combinations(crosses: Crosses, features: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Count the combinations that have a weight in `counts`, and return the others."""
    combinations = crosses.index.find(crosses.columns, features)
    _scatter_add(as_readonly(combinations.ravel()), as_readonly(NO_FLOATS), counts)
    cross, row = np.nonzero(combinations < 0)
    return features[crosses.columns[cross], row[:, None]]


def _append_unweighted(
    counts: np.ndarray, unweighted: np.ndarray, unweighted_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merge equal `unweighted` combinations. Return `counts` followed by theirs, and them."""
    if len(unweighted) == 0:
        return counts, unweighted
    order = np.lexsort(unweighted.T)
    starts = np.flatnonzero(np.append(True, np.diff(unweighted[order], axis=0).any(axis=1)))
    merged_counts = np.add.reduceat(unweighted_counts[order], starts)
    return np.append(counts, merged_counts), unweighted[order[starts]]


@kernel
def _scatter_add(indices: Any, values: Any, sums: Any) -> None:
    """`sums[indices] += values`. An index of -1 is skipped, and empty `values` stand for ones."""
    for at in range(len(indices)):
        if indices[at] >= 0:
            sums[unsigned(indices[at])] += values[at] if len(values) else 1


def merge_backgrounds(
    model: Model, added: Background, previous: Model, new_to_old: np.ndarray
) -> Background:
    """Return the background of the `previous` model's rows and the `added` ones, for `model`.

    The earlier rows are gone. Their means and counts carry over exactly. Their terms are those of
    their mean row under the new weights, plus a small residual that keeps the earlier weights.
    """
    earlier, old_to_new = previous.background, invert_index_map(new_to_old)
    assert earlier

    def reindex(by_slot: np.ndarray) -> np.ndarray:
        by_feature = by_slot.reshape(len(old_to_new), -1)
        grown = np.zeros((len(new_to_old), by_feature.shape[1]), np.float32)
        grown[old_to_new] = by_feature
        return grown.reshape(-1, *by_slot.shape[1:])

    residual = reindex(earlier.terms - _attribute_mean_row(previous, earlier.means))
    means = reindex(earlier.means)
    terms = _attribute_mean_row(model, means) + residual * (previous.link.scale / model.link.scale)
    n_rows = earlier.n_rows + added.n_rows
    fraction = np.float32(added.n_rows / n_rows)
    merged = replace(
        added,
        n_rows=n_rows,
        means=means + fraction * (added.means - means),
        terms=(terms + fraction * (added.terms - terms)).astype(np.float32),
        leaf_counts=_merge_leaf_counts(model, added, previous),
    )
    if not (model.crosses and previous.crosses):
        return merged

    old_members = np.concatenate([previous.crosses.members, earlier.unweighted])
    members = np.append(old_to_new, -1).astype(np.int32)[old_members]  # the padding stays -1
    combinations, n_weighted = model.crosses.index.find_combinations(members), model.n_combinations
    counts = added.counts[:n_weighted].astype(np.float64)
    _scatter_add(as_readonly(combinations), as_readonly(earlier.counts), counts)
    # Those without a weight are kept if their cross is still in the model.
    kept = np.flatnonzero(combinations < 0)
    kept = kept[model.crosses.find_crosses(members[kept], model.encoder.offsets) >= 0]
    counts, unweighted = _append_unweighted(
        counts,
        np.concatenate([added.unweighted, members[kept]]),
        np.concatenate([added.counts[n_weighted:], earlier.counts[kept]]),
    )
    return replace(merged, counts=counts.astype(np.float32), unweighted=unweighted)


def _merge_leaf_counts(model: Model, added: Background, previous: Model) -> np.ndarray | None:
    """The earlier rows' counts carry over only if the trees still have the same splits."""
    trees, earlier_trees = model.trees, previous.trees
    if not (trees and earlier_trees and previous.background):
        return added.leaf_counts
    has_same_columns = np.array_equal(trees.columns, earlier_trees.columns)
    if not (has_same_columns and np.array_equal(trees.thresholds, earlier_trees.thresholds)):
        return added.leaf_counts
    assert added.leaf_counts is not None
    return added.leaf_counts + previous.background.leaf_counts


def _attribute_mean_row(model: Model, means: np.ndarray) -> np.ndarray:
    """Return the `Background.terms` of the mean row alone."""
    weights = model.weights
    if weights.term.has_pairs:  # far fewer pairs have a weight than the mean row holds
        gradients = np.column_stack([pairs @ means for pairs in build_pair_matrices(weights)])
        return means[:, None] * (weights.linear + gradients / 2)
    if not weights.term.has_factors:
        return means[:, None] * weights.linear
    slots, slot_fields = np.flatnonzero(means), get_slot_fields(model)
    slots = slots[np.argsort(slot_fields[slots], kind="stable")]
    features, fields = get_slot_features(model, slots).astype(np.int32), slot_fields[slots]
    terms = np.zeros((len(means), weights.n_outputs))
    terms[slots] = means[slots, None] * weights.linear[features]
    # A field is mostly one-hot, so no real row has a pair within it. Add the whole row, and
    # subtract each field as a row of its own.
    field_starts = np.searchsorted(fields, np.arange(weights.n_fields + 1))
    slot_groups, zero_mean = _make_singleton_groups(model), MeanFactors.zeros(weights)
    out = terms.reshape(-1, 1)
    for starts, sign in [(field_starts[[0, -1]], 1), (field_starts, -1)]:
        rows = Rows(starts, features, means[slots], fields)
        add_attributions(weights, rows, slot_groups, zero_mean, out, sum_rows=True, scale=sign)
    return terms


def build_pair_matrices(weights: Weights) -> list[sparse.csr_array]:
    """Return Poly2's weights as a symmetric (features, features) matrix for each output."""
    first, second = split_keys(weights.pairs.keys())
    indices = np.concatenate([first, second]), np.concatenate([second, first])
    shape = (weights.n_features, weights.n_features)
    return [
        sparse.csr_array((np.tile(values, 2), indices), shape) for values in weights.pair_weights.T
    ]


def get_slot_shape(model: Model) -> tuple[int, int]:
    """Return the number of features, and of slots per feature."""
    return model.weights.n_features, count_feature_slots(model.encoder, model.weights)


def get_slot_features(model: Model, slots: np.ndarray) -> np.ndarray:
    return slots // get_slot_shape(model)[1]


def get_slot_fields(model: Model) -> np.ndarray:
    """Return the field of every slot."""
    n_features, per_feature = get_slot_shape(model)
    if per_feature == 1:
        return model.encoder.fields
    return np.tile(np.arange(per_feature, dtype=np.int16), n_features)


def find_slots(model: Model, rows: Rows) -> np.ndarray:
    """Return the slot of each entry."""
    per_feature = get_slot_shape(model)[1]
    return rows.features if per_feature == 1 else rows.features * per_feature + rows.fields


def _make_singleton_groups(model: Model) -> np.ndarray:
    """Put each slot in a group of its own."""
    shape = get_slot_shape(model)
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
