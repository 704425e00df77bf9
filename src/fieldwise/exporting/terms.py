"""The terms of the score, as operators. Each gives doubles (N, C)."""

from collections.abc import Iterable
from functools import reduce

import numpy as np

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.exporting.blocks import Block, gathered
from fieldwise.exporting.graph import Graph, Value
from fieldwise.model.crosses import Crosses
from fieldwise.model.model import Model
from fieldwise.model.weights import Weights

_KEY_END = 2**63


def total(values: Iterable[Value]) -> Value:
    return reduce(Value.__add__, values)


def table_terms(graph: Graph, model: Model, all_blocks: Iterable[Block]) -> Value:
    weights, blocks, terms = model.weights, [], []
    by_field: dict[int, list[Value]] = {}
    for block in all_blocks:
        own, factors = block.sums(weights)
        blocks.append(block)
        terms.append(own)
        if factors:
            by_field.setdefault(block.field * weights.term.uses_fields, []).append(factors)
    if by_field:
        sums = graph.joined([total(by_field[field]) for field in range(len(by_field))])
        terms.append(factor_term(weights, sums))
    if weights.term.has_pairs:
        entries = [block.entries for block in blocks]
        values = [own or (features * 0 + 1).cast("f8") for features, own in entries]
        terms.append(
            pair_term(weights, graph.joined([own for own, _ in entries]), graph.joined(values))
        )
    if model.crosses and isinstance(model.encoder, TableEncoder):
        terms += _cross_terms(graph, model.crosses, model.encoder, blocks)
    return total(terms)


def factor_term(weights: Weights, sums: Value) -> Value:
    """Half the sum over all ordered pairs, from the fields' sums (N, fields, C × factors)."""
    n_fields = weights.n_fields if weights.term.uses_fields else 1
    sums = sums.then("Reshape", [-1, n_fields, *weights.factors.shape[1:]])
    if weights.kind == "ffm":
        return (sums * sums.then("Transpose", perm=[0, 3, 2, 1, 4])).sum(1, 3, 4) * 0.5
    if (by_fields := weights.term.field_weights_in(weights.shared)) is None:
        return (sums * sums).sum(1, 3) * 0.5
    sums = sums.then("Transpose", perm=[0, 2, 1, 3])
    return (sums * sums.graph.node("MatMul", by_fields.astype("f8"), sums)).sum(2, 3) * 0.5


def pair_term(weights: Weights, features: Value, values: Value) -> Value:
    """Poly2, from entries (N, length). Only ascending pairs have a weight."""
    features.graph.subject = "the weights of pairs"
    keys = features.with_axes(2) * 2**32 + features.with_axes(1)
    found = _weights_of(keys, weights.pairs.keys(), weights.pair_weights)
    return (found * values.with_axes(2, 3) * values.with_axes(1, 3)).sum(1, 2)


def _weights_of(keys: Value, known: np.ndarray, weights: np.ndarray) -> Value:
    numbers = keys.look_up(known, np.arange(len(known)), len(known))
    return gathered(keys.graph, np.pad(weights, ((0, 1), (0, 0))), numbers)


def _cross_terms(
    graph: Graph, crosses: Crosses, encoder: TableEncoder, blocks: list[Block]
) -> list[Value]:
    numbers, terms = crosses.find_crosses(crosses.members, encoder.offsets), []
    for number, padded in enumerate(crosses.columns.tolist()):
        parts, own = [part for part in padded if part >= 0], np.flatnonzero(numbers == number)
        graph.subject = (
            f"the cross of {' and '.join(repr(encoder.column_encoders[at].column) for at in parts)}"
        )
        members = crosses.members[own].astype(np.int64)
        keys, known = blocks[parts[0]].entries[0], members[:, 0]
        for position, part in enumerate(parts[1:], 1):
            if (
                encoder.n_features ** (position + 1) >= _KEY_END
            ):  # number the pairs, or keys overflow
                distinct, known = np.unique(known, return_inverse=True)
                keys = keys.look_up(distinct, np.arange(len(distinct)), len(distinct))
            keys = keys * encoder.n_features + blocks[part].entries[0]
            known = known * encoder.n_features + members[:, position]
        terms.append(_weights_of(keys, known, crosses.weights[own]).then("Squeeze", [1]))
    return terms
