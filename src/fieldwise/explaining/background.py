"""Sum rows up as a `Background`, and join the backgrounds of successive fits."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.explaining.attribution import Probes, add_split
from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import Rows, unsigned
from fieldwise.model.crosses import NO_COMBINATIONS, features_by_column
from fieldwise.model.model import Background, Model, slots_per_feature
from fieldwise.model.terms.base import NO_FLOATS
from fieldwise.model.terms.poly2 import split_keys
from fieldwise.model.weights import Weights, invert_index_map


def get_slot_shape(model: Model) -> tuple[int, int]:
    return model.weights.n_features, slots_per_feature(model.encoder, model.weights)


def slot_fields(model: Model) -> np.ndarray:
    n_features, per_feature = get_slot_shape(model)
    if per_feature == 1:
        return model.encoder.fields
    return np.tile(np.arange(per_feature, dtype=np.int16), n_features)


def slots_of(model: Model, rows: Rows) -> np.ndarray:
    per_feature = get_slot_shape(model)[1]
    return rows.features if per_feature == 1 else rows.features * per_feature + rows.fields


def pair_matrices(weights: Weights) -> list[sparse.csr_array]:
    """For each output, Poly2's weights in both triangles."""
    first, second = split_keys(weights.pairs.keys())
    places = np.concatenate([first, second]), np.concatenate([second, first])
    shape = (weights.n_features, weights.n_features)
    return [sparse.csr_array((np.tile(own, 2), places), shape) for own in weights.pair_weights.T]


def compute_background(model: Model, chunks: Iterable[Rows], n_rows: int) -> Background:
    """`chunks` are `n_rows` rows or an even sample of them, with fields if the term uses them."""
    weights, shape = model.weights, get_slot_shape(model)
    selves = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    sums, terms = np.zeros(selves.size), np.zeros((selves.size * weights.n_outputs, 1))
    counts, strays = np.zeros(len(model.crosses.weights) if model.crosses else 0), []
    probes, n_seen = Probes.none(weights), 0
    for rows in chunks:
        n_seen += rows.n_rows
        values = NO_FLOATS if rows.values is None else rows.values
        _add_values(as_readonly(slots_of(model, rows)), as_readonly(values), sums)
        add_split(weights, rows, selves, probes, terms, None)
        if model.crosses:
            strays.append(_count_combinations(model, rows, counts))
    found = np.concatenate([NO_COMBINATIONS, *strays])
    counts, found = _with_strays(counts, found, np.ones(len(found)))
    return Background(
        float(n_rows),
        (sums / n_seen).astype(np.float32),
        (terms / n_seen).astype(np.float32).reshape(selves.size, -1),
        (counts * (n_rows / n_seen)).astype(np.float32),
        found,
    )


@kernel
def _add_values(places: Any, values: Any, sums: Any) -> None:
    """Places of -1 are skipped, and no `values` stand for ones."""
    for at in range(len(places)):
        if places[at] >= 0:
            sums[unsigned(places[at])] += values[at] if len(values) else 1


def _count_combinations(model: Model, rows: Rows, counts: np.ndarray) -> np.ndarray:
    """Add to `counts`, and return the combinations that have no place there."""
    assert model.crosses and isinstance(model.encoder, TableEncoder)
    features, parts = features_by_column(rows, model.encoder.offsets), model.crosses.columns
    numbers = model.crosses.index.find(parts, features)
    _add_values(as_readonly(numbers.ravel()), as_readonly(NO_FLOATS), counts)
    cross, row = np.nonzero(numbers < 0)
    return features[parts[cross], row[:, None]]


def _with_strays(
    counts: np.ndarray, strays: np.ndarray, stray_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`counts` followed by the summed counts of the distinct strays, and those."""
    if len(strays) == 0:
        return counts, strays
    order = np.lexsort(strays.T)
    firsts = np.flatnonzero(np.append(True, np.diff(strays[order], axis=0).any(axis=1)))
    return np.append(counts, np.add.reduceat(stray_counts[order], firsts)), strays[order[firsts]]


def empty_row(model: Model) -> Background:
    means = np.zeros(np.prod(get_slot_shape(model)), np.float32)
    terms = np.zeros((len(means), model.weights.n_outputs), np.float32)
    return Background(1.0, means, terms, NO_FLOATS, NO_COMBINATIONS)


def merge_backgrounds(
    model: Model, added: Background, previous: Model, new_to_old: np.ndarray
) -> Background:
    """The background of the `previous` model's rows and the `added` ones, under the new weights.

    The earlier rows are gone. Their means and counts carry over exactly. What their pairs add
    beyond the pairs of their mean row, which is little, stays as the earlier weights had it.
    """
    earlier, old_to_new = previous.background, invert_index_map(new_to_old)
    assert earlier

    def renumbered(by_slot: np.ndarray) -> np.ndarray:
        by_feature = by_slot.reshape(len(old_to_new), -1)
        grown = np.zeros((len(new_to_old), by_feature.shape[1]), np.float32)
        grown[old_to_new] = by_feature
        return grown.reshape(-1, *by_slot.shape[1:])

    beyond = renumbered(earlier.terms - _terms_of_mean_row(previous, earlier.means))
    means = renumbered(earlier.means)
    terms = _terms_of_mean_row(model, means) + beyond * (previous.link.scale / model.link.scale)
    n_rows = earlier.n_rows + added.n_rows
    share = np.float32(added.n_rows / n_rows)
    added = replace(
        added,
        n_rows=n_rows,
        means=means + share * (added.means - means),
        terms=(terms + share * (added.terms - terms)).astype(np.float32),
    )
    if not (model.crosses and previous.crosses):
        return added
    assert isinstance(model.encoder, TableEncoder)
    members = np.append(old_to_new, -1).astype(np.int32)[
        np.concatenate([previous.crosses.members, earlier.unweighted])
    ]
    numbers, n_weighted = model.crosses.index.find_combinations(members), len(model.crosses.members)
    counts = added.counts[:n_weighted].astype(np.float64)
    _add_values(as_readonly(numbers), as_readonly(earlier.counts), counts)
    lost = np.flatnonzero(numbers < 0)
    lost = lost[model.crosses.find_crosses(members[lost], model.encoder.offsets) >= 0]
    counts, strays = _with_strays(
        counts,
        np.concatenate([added.unweighted, members[lost]]),
        np.concatenate([added.counts[n_weighted:], earlier.counts[lost]]),
    )
    return replace(added, counts=counts.astype(np.float32), unweighted=strays)


def _terms_of_mean_row(model: Model, means: np.ndarray) -> np.ndarray:
    weights = model.weights
    if weights.term.has_pairs:  # far fewer pairs have a weight than the mean row holds
        slopes = np.column_stack([pairs @ means for pairs in pair_matrices(weights)])
        return means[:, None] * (weights.linear + slopes / 2)
    if not weights.term.has_factors:
        return means[:, None] * weights.linear
    slots = np.flatnonzero(means)
    slots = slots[np.argsort(slot_fields(model)[slots], kind="stable")]
    features, fields = (
        (slots // get_slot_shape(model)[1]).astype(np.int32),
        slot_fields(model)[slots],
    )
    selves = np.arange(len(means), dtype=np.int32).reshape(get_slot_shape(model))
    terms = np.zeros((len(means), weights.n_outputs))
    terms[slots] = means[slots, None] * weights.linear[features]
    # A field's features are mostly alternatives, which no real row pairs: take those pairs out.
    by_field = np.searchsorted(fields, np.arange(weights.n_fields + 1))
    for starts, sign in [(by_field[[0, -1]], 1), (by_field, -1)]:
        rows = Rows(starts, features, means[slots], fields)
        add_split(weights, rows, selves, Probes.none(weights), terms.reshape(-1, 1), None, sign)
    return terms
