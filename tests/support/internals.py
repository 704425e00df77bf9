"""Random `Weights`, `Trees` and `Rows`, for tests that call kernels directly."""

import numpy as np

from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.rows import NO_FIELDS, Rows
from fieldwise.model.terms import TERMS
from fieldwise.model.terms.poly2 import split_keys
from fieldwise.model.trees import Trees, compute_inputs
from fieldwise.model.weights import Weights

FACTOR_MODELS = [name for name, term in TERMS.items() if term.has_factors]
ODD_FACTORS = [1, 3, 7, 17, 33]
FIELDS = np.array([0, 0, 1, 1, 1, 2, 3, 4, 4])
"""Five fields pass the edge of FFM's widest tile."""


def random_weights(model, n_factors, fields, n_outputs, rng):
    weights = Weights.zeros(model, n_factors, int(fields.max()) + 1, len(fields), n_outputs)
    if weights.term.has_pairs:
        first, second = np.triu_indices(len(fields), 1)
        weights.pairs = KeyIndex(first << 32 | second)
        weights.pair_weights = rng.normal(0, 0.3, (len(first), n_outputs)).astype(np.float32)
    for array in (weights.intercept, weights.linear):
        array[:] = rng.normal(0, 0.3, array.shape)
    weights.factors[:] = rng.normal(0, 0.4 * n_factors**-0.25, weights.factors.shape)
    if (by_fields := weights.term.field_weights_in(weights.shared)) is not None:
        half = rng.normal(0.5, 0.3, by_fields.shape)
        by_fields[:] = half + half.swapaxes(1, 2)
    return weights


def random_trees(rows, offsets, n_trees, n_outputs, rng):
    """Each threshold is some row's input in float32, so a scorer that rounds otherwise fails."""
    positions = rng.normal(size=offsets[-1]).astype(np.float32)
    columns = rng.integers(len(offsets) - 1, size=(n_trees, 3), dtype=np.int32)
    inputs = compute_inputs(rows, offsets, positions)
    thresholds = inputs[columns, rng.integers(rows.n_rows, size=columns.shape)]
    leaves = rng.normal(0, n_trees**-0.5, (n_trees, 8, n_outputs))
    return Trees(positions, columns, thresholds.astype(np.float32), leaves.astype(np.float32))


def parameters_of(weights):
    """The weights in the form that `textbook` takes."""
    outputs = []
    for output in range(weights.n_outputs):
        own = {"w0": weights.intercept[output], "w": weights.linear[:, output]}
        if weights.term.has_factors:
            own["v"] = weights.factors[:, output]
        if weights.term.has_pairs:
            own["pairs"] = np.zeros((weights.n_features, weights.n_features))
            own["pairs"][split_keys(weights.pairs.keys())] = weights.pair_weights[:, output]
        if (by_fields := weights.term.field_weights_in(weights.shared)) is not None:
            own["r"] = by_fields[output]
        outputs.append({name: np.array(array, np.float64) for name, array in own.items()})
    return outputs


def ragged_matrix(n_rows, fields, rng):
    """Rows with absent and many-valued fields, and values that are 1 or not."""
    shape = (n_rows, len(fields))
    values = np.where(rng.random(shape) < 0.5, 1, rng.normal(size=shape))
    return (values * (rng.random(shape) < 0.6)).astype(np.float32).astype(np.float64)


def one_hot_matrix(n_rows, fields, rng):
    matrix = np.zeros((n_rows, len(fields)))
    for field in np.unique(fields):
        matrix[np.arange(n_rows), rng.choice(np.flatnonzero(fields == field), n_rows)] = 1
    return matrix


def rows_of(matrix, fields):
    """The fastest form of `Rows` that holds the matrix, as an encoder would choose it."""
    used = matrix != 0
    starts = np.concatenate([[0], np.cumsum(used.sum(axis=1))])
    features, values = np.nonzero(used)[1].astype(np.int32), matrix[used].astype(np.float32)
    is_regular = all(np.array_equal(fields[row], np.unique(fields)) for row in used)
    entry_fields = NO_FIELDS if is_regular else fields[features].astype(np.int16)
    return Rows(starts, features, None if (values == 1).all() else values, entry_fields)
