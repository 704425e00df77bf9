"""Fold a chain's means into an ordinary model."""

from collections.abc import Iterator

import numpy as np

from fieldwise.model.crosses import MAX_ARITY, Crosses
from fieldwise.model.model import Model
from fieldwise.model.weights import Weights
from fieldwise.solvers.bayes.chain import Chain, Output
from fieldwise.solvers.bayes.design import Column, Design
from fieldwise.solvers.bayes.sketch import Sketch
from fieldwise.solvers.crosses.keys import Keys


def by_feature(design: Design, column: Column, by_key: np.ndarray, out: np.ndarray) -> None:
    """Write a number or vector for each key, the last being for unseen keys, to their features."""
    out[design.features_of(column.part)] = by_key[-1]
    out[column.keys.members[:, 0]] = by_key[:-1]


def linear_weights(chain: Chain, output: Output) -> tuple[float, np.ndarray]:
    """The intercept, and a weight for each of the design's features."""
    design, linear = chain.design, np.zeros(len(chain.design.part_of))
    loose = np.concatenate([output.dense.means(chain.n_kept), output.sparse.means(chain.n_kept)])
    intercept, linear[design.loose_features[: len(loose) - 1]] = loose[0], loose[1:]
    for column, effect in zip(design.columns, output.columns, strict=False):
        by_key, coefficients = effect.means(chain.n_kept)
        places, features = effect.parents.side_features
        linear[features] = coefficients[places]
        if (within := output.departures.get(column.part)) and column.side is not None:
            linear[within.features] += (differences := within.means(chain.n_kept))
            by_key[:-1] -= column.side[:, within.features] @ differences
        # The column's constant belongs in the intercept, since only their sum is known.
        by_feature(design, column, by_key - coefficients[0], linear)
        intercept += coefficients[0]
    return intercept, linear


def new_sketch(chain: Chain, n_factors: int, rank: int) -> Sketch:
    """A sketch for what `Factors.for_new_rows` gives."""
    entities = [np.append(column.keys.counts, 0) for column in chain.design.factored]
    sides = [
        counts @ parents.matrix[:, parents.side_features[0]].power(2)
        for counts, parents in zip(entities, chain.factored_parents, strict=True)
    ]
    counts = np.concatenate([*entities, chain.design.loose.power(2).sum(axis=0), *sides])
    return Sketch(counts, n_factors, rank, chain.job.n_threads)


def place_vectors(chain: Chain, vectors: np.ndarray, out: np.ndarray) -> None:
    """Write what is laid out as `Factors.for_new_rows` to the features that it belongs to."""
    design, first = chain.design, 0
    for column in design.factored:
        by_feature(design, column, vectors[first : first + column.keys.n_keys + 1], out)
        first += column.keys.n_keys + 1
    sides = [parents.side_features[1] for parents in chain.factored_parents]
    rest = vectors[first:]
    out[np.concatenate([design.loose_features, *sides])[: len(rest)]] = rest


def _side_fields(chain: Chain) -> Iterator[np.ndarray]:
    """The fields of each id that has side features, and of those features."""
    fields, design = chain.job.encoder.fields, chain.design
    for column, parents in zip(design.columns, chain.parents, strict=True):
        if len(features := parents.side_features[1]):
            yield np.unique(fields[[column.keys.members[0, 0], *features]])


def exported(chain: Chain, vectors: list[np.ndarray]) -> Model:
    """`vectors` has each output's factors, laid out as `Factors.for_new_rows`, or nothing."""
    job, encoder = chain.job, chain.job.encoder
    together = list(_side_fields(chain))
    kind = (
        "fwfm"
        if vectors and together
        else "fm"
        if vectors
        else "poly2"
        if job.settings.model == "poly2"
        else "linear"
    )
    rank = vectors[0].shape[1] if vectors else 0
    weights = Weights.zeros(
        kind, rank, len(encoder.field_names), encoder.n_features, len(chain.outputs)
    )
    weights.pairs = chain.design.pairs
    weights.pair_weights = np.zeros((weights.pairs.n_keys, weights.n_outputs), np.float32)
    for number, output in enumerate(chain.outputs):
        weights.intercept[number], linear = linear_weights(chain, output)
        weights.linear[:, number], weights.pair_weights[:, number] = np.split(
            linear, [encoder.n_features]
        )
        if vectors:
            place_vectors(chain, vectors[number], weights.factors[:, number])
    if (field_weights := weights.term.field_weights_in(weights.shared)) is not None:
        for fields in together:  # an id and its side features act as one vector
            field_weights[:, fields[:, None], fields] = 0
    means = [
        [effect.means(chain.n_kept)[0] for effect in output.crosses.values()]
        for output in chain.outputs
    ]
    unseen, by_combination = relative_to_unseen(means)
    weights.intercept += unseen
    crosses = as_crosses(chain.cross_keys, by_combination) if chain.cross_keys else None
    if not (job.train.targets.any() or job.link.is_classifier or chain.n_earlier_rows):
        weights = weights.rescale(0)  # a constant target: all else is the draws' noise
    return Model(encoder, weights, job.link, crosses)


def relative_to_unseen(numbers: list[list[np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Split numbers by output, cross and key into the sum for unseen keys, and the rest."""
    unseen = [sum(by_key[-1] for by_key in crosses) for crosses in numbers]
    rest = [
        np.concatenate([[], *(by_key[:-1] - by_key[-1] for by_key in crosses)])
        for crosses in numbers
    ]
    return np.array(unseen, np.float32), np.column_stack(rest).astype(np.float32)


def as_crosses(by_cross: dict[tuple[int, ...], Keys], weights: np.ndarray) -> Crosses:
    def padded(blocks: list[np.ndarray]) -> np.ndarray:
        wide = [
            np.pad(block, ((0, 0), (0, MAX_ARITY - block.shape[1])), constant_values=-1)
            for block in blocks
        ]
        return np.concatenate(wide, dtype=np.int32, casting="unsafe")

    parts = padded([np.array([cross]) for cross in by_cross])
    return Crosses(parts, padded([keys.members for keys in by_cross.values()]), weights)
