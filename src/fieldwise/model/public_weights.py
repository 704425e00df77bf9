"""Weights in the users' units, so that the textbook formula reproduces the raw score.

Kernels see standardised targets and, for a matrix, standardised columns. Both are folded in here.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fieldwise.encoding.matrix_encoder import MatrixEncoder
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.kernels.threads import split_range
from fieldwise.model.crosses import Crosses
from fieldwise.model.losses import Link
from fieldwise.model.terms.base import Factors
from fieldwise.model.terms.poly2 import split_keys
from fieldwise.model.weights import Weights


@dataclass(frozen=True)
class PublicWeights:
    """Each has a leading axis of outputs."""

    intercept: np.ndarray
    linear: np.ndarray
    factors: np.ndarray
    pairs: list[sparse.csr_array]
    field_weights: np.ndarray | None
    triples: np.ndarray
    """(triples, 3) features, for all outputs."""
    triple_weights: np.ndarray


def public_weights(
    encoder: TableEncoder | MatrixEncoder, weights: Weights, link: Link, crosses: Crosses | None
) -> PublicWeights:
    n_features = weights.n_features
    multipliers, centres = np.ones(n_features), np.zeros(n_features)
    if isinstance(encoder, MatrixEncoder):
        multipliers, centres = encoder.multipliers, encoder.centres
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
        places = tuple(crosses.members[is_pair, :2].T)
        pairs = [sparse.csr_array((own[is_pair], places), pairs[0].shape) for own in by_output]
        triples, triple_weights = crosses.members[~is_pair], by_output[:, ~is_pair]
    intercept = link.raw_scores(weights.intercept)
    linear = link.scale * multipliers * weights.linear.T
    if centres.any():
        for output in range(weights.n_outputs):
            own = Factors(factors[output], encoder.fields)
            slopes = _slopes_at(centres, weights, own, weights.shared[output])
            slopes += pairs[output] @ centres + centres @ pairs[output]
            intercept[output] += (slopes / 2 - linear[output]) @ centres
            linear[output] -= slopes
    for matrix in pairs:
        matrix.eliminate_zeros()
    field_weights = weights.term.field_weights_in(weights.shared)
    for array in (intercept, linear, factors, field_weights):
        if array is not None:
            array.flags.writeable = False  # changing them would not change the model
    return PublicWeights(intercept, linear, factors, pairs, field_weights, triples, triple_weights)


def _slopes_at(point: np.ndarray, weights: Weights, own: Factors, shared: np.ndarray) -> np.ndarray:
    """The gradient at `point` of the interactions that the factors give."""
    used = np.flatnonzero(point)
    right = Factors(own.factors[used], own.fields[used])
    slopes = np.zeros(len(point))
    for start, stop in split_range(len(point), (1 << 20) // len(used)):
        left = Factors(own.factors[start:stop], own.fields[start:stop])
        strengths = weights.term.pair_strengths(left, right, shared)
        strengths[np.arange(start, stop)[:, None] == used] = 0  # no feature pairs with itself
        slopes[start:stop] = strengths @ point[used]
    return slopes
