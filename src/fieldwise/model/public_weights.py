"""Weights in the user's units, with which the textbook formula reproduces the raw score.

Kernels see standardised targets and, for a matrix, standardised columns. This module folds both
scalings into the weights.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fieldwise.encoding.encoder import Encoder
from fieldwise.kernels.threads import split_range
from fieldwise.model.crosses import Crosses
from fieldwise.model.losses import Link
from fieldwise.model.terms.base import Factors
from fieldwise.model.terms.poly2 import split_keys
from fieldwise.model.trees import N_LEAVES, NO_TREES, Trees
from fieldwise.model.weights import Weights


@dataclass(frozen=True)
class PublicWeights:
    """Read-only weights. Those that differ by output have a leading axis of outputs."""

    intercept: np.ndarray
    linear: np.ndarray
    factors: np.ndarray
    pairs: list[sparse.csr_array]
    """(features, features), upper triangular: the weights of Poly2, or of two-column crosses."""
    field_weights: np.ndarray | None
    """FwFM's (fields, fields)."""
    triples: np.ndarray
    """(triples, 3): the features of the combinations in three-column crosses."""
    triple_weights: np.ndarray
    tree_inputs: sparse.csr_array
    """(features, inputs), for the column encoders that some tree reads."""
    tree_splits: np.ndarray
    tree_thresholds: np.ndarray
    tree_leaves: np.ndarray


def compute_public_weights(
    encoder: Encoder, weights: Weights, link: Link, crosses: Crosses | None, trees: Trees | None
) -> PublicWeights:
    n_features, multipliers, centres = weights.n_features, encoder.multipliers, encoder.centres
    factors = np.moveaxis(weights.factors, 1, 0)
    if link.scale != 1 or (multipliers != 1).any():
        by_feature = multipliers.reshape(-1, *[1] * (factors.ndim - 2))
        factors = factors * (np.sqrt(link.scale) * by_feature)
    first, second = split_keys(weights.pairs.keys())
    pair_scales = link.scale * multipliers[first] * multipliers[second]
    pairs = [
        sparse.csr_array((column * pair_scales, (first, second)), (n_features, n_features))
        for column in weights.pair_weights.T
    ]
    triples, triple_weights = np.zeros((0, 3), np.int32), np.zeros((weights.n_outputs, 0))
    if crosses:
        is_pair, by_output = crosses.members[:, 2] < 0, link.scale * crosses.weights.T.astype("f8")
        indices = tuple(crosses.members[is_pair, :2].T)
        pairs = [sparse.csr_array((row[is_pair], indices), pairs[0].shape) for row in by_output]
        triples, triple_weights = crosses.members[~is_pair], by_output[:, ~is_pair]
    intercept = link.raw_scores(weights.intercept)
    linear = link.scale * multipliers * weights.linear.T
    if centres.any():  # expanding products of (x - centre) gives linear and constant terms
        for output in range(weights.n_outputs):
            features = Factors(factors[output], encoder.fields)
            gradient = _interaction_gradient(centres, weights, features, weights.shared[output])
            gradient += pairs[output] @ centres + centres @ pairs[output]
            intercept[output] += (gradient / 2 - linear[output]) @ centres
            linear[output] -= gradient
    for matrix in pairs:
        matrix.eliminate_zeros()
    field_weights = weights.term.field_weights_in(weights.shared)
    tree_inputs, *tree_arrays = _convert_trees(trees or NO_TREES, encoder, link)
    for array in (intercept, linear, factors, field_weights, *tree_arrays):
        if array is not None:
            array.flags.writeable = False  # changing them would not change the model
    return PublicWeights(
        intercept,
        linear,
        factors,
        pairs,
        field_weights,
        triples,
        triple_weights,
        tree_inputs,
        *tree_arrays,
    )


def _convert_trees(
    trees: Trees, encoder: Encoder, link: Link
) -> tuple[sparse.csr_array, np.ndarray, np.ndarray, np.ndarray]:
    """Return the inputs' matrix, and the splits, thresholds and leaves. All numbers are float64."""
    used, splits = trees.number_inputs()
    features = np.flatnonzero(trees.positions)
    columns = np.searchsorted(encoder.offsets, features, "right") - 1
    is_used = np.isin(columns, used)
    features, inputs = features[is_used], np.searchsorted(used, columns[is_used])
    positions = trees.positions[features].astype(np.float64)
    matrix = sparse.csr_array((positions, (features, inputs)), (encoder.n_features, len(used)))
    leaves = link.scale * np.moveaxis(trees.leaves, 2, 0).astype(np.float64)
    leaves = leaves.reshape(link.n_outputs, len(splits), N_LEAVES)  # `NO_TREES` has no outputs
    return matrix, splits, trees.thresholds.astype(np.float64), leaves


def _interaction_gradient(
    point: np.ndarray, weights: Weights, features: Factors, shared: np.ndarray
) -> np.ndarray:
    """The gradient of the factorized interactions with respect to x, at x = `point`."""
    used = np.flatnonzero(point)
    right = Factors(features.factors[used], features.fields[used])
    gradient = np.zeros(len(point))
    for start, stop in split_range(len(point), (1 << 20) // len(used)):
        left = Factors(features.factors[start:stop], features.fields[start:stop])
        strengths = weights.term.pair_strengths(left, right, shared)
        strengths[np.arange(start, stop)[:, None] == used] = 0  # no feature pairs with itself
        gradient[start:stop] = strengths @ point[used]
    return gradient
