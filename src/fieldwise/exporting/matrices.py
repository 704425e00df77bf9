"""The score of a dense matrix, or of padded lists of indices and values."""

import numpy as np

from fieldwise.encoding.matrix_encoder import MatrixEncoder
from fieldwise.encoding.sparse_encoder import LINEAR_TWIN, ImportedEncoder, SparseEncoder
from fieldwise.encoding.sparse_rows import INDEX_BITS
from fieldwise.exporting.blocks import flat_factors, gathered, self_strengths
from fieldwise.exporting.graph import Graph, Value
from fieldwise.exporting.inputs import takes_fields
from fieldwise.exporting.terms import factor_term, pair_term, total
from fieldwise.model.model import Model
from fieldwise.model.terms.poly2 import split_keys

INPUT_NAMES = ["X", "indices", "values", "fields"]
_ALL = slice(None)


def dense_terms(graph: Graph, model: Model, encoder: MatrixEncoder) -> Value:
    weights = model.weights
    x = graph.input("X", np.float64, ["rows", encoder.n_features], "Finite numbers.")
    x = (x - encoder.centres) * encoder.multipliers

    def times(left: Value, table: np.ndarray) -> Value:
        return left.then("MatMul", graph.constant(table).cast("f8"))

    terms = [times(x, weights.linear)]
    if weights.pairs.n_keys:
        first, second = (x.then("Gather", own, axis=1) for own in split_keys(weights.pairs.keys()))
        terms.append(times(first * second, weights.pair_weights))
    if weights.n_factors:
        terms.append(times(x * x, self_strengths(weights, _ALL, encoder.fields) / -2))
        fields, factors = encoder.fields * weights.term.uses_fields, flat_factors(weights, _ALL)
        columns = [np.flatnonzero(fields == field) for field in range(fields.max() + 1)]
        sums = [times(x.then("Gather", own, axis=1), factors[own]).with_axes(1) for own in columns]
        terms.append(factor_term(weights, graph.joined(sums)))
    return total(terms)


def listed_terms(graph: Graph, model: Model, encoder: MatrixEncoder) -> Value:
    if isinstance(encoder, SparseEncoder) and encoder.hash_size:
        raise ValueError("ONNX has no operator that hashes 'indices': fit without hash_size")
    weights, shape = model.weights, ["rows", "length"]
    # One more entry, so that no list is empty.
    keys = graph.input("indices", np.int64, shape, "Padded with -1.").padded(0, 1, -1)
    values = graph.input("values", np.float64, shape, "Finite numbers.").padded(0, 1, 0.0)
    is_padding, fields = keys.then("Less", 0), None
    values = is_padding.choose(0.0, values)
    if takes_fields(model):
        fields = graph.input("fields", np.int64, shape, "As in a libffm file.").padded(0, 1, 0)
    if isinstance(encoder, ImportedEncoder):
        features, values = _known(encoder, *_normalised(encoder, keys, values))
        if fields:
            fields = fields.then("Min", weights.n_fields - 1).then("Max", 0)
    else:
        if fields:
            keys = is_padding.choose(keys, keys + fields * 2**INDEX_BITS)
        features, values = _merged(*_shifted(encoder, *_known(encoder, keys, values)))
        values *= graph.node("Gather", encoder.multipliers, features)
        fields = None
    spread = values.with_axes(2)
    terms = [(gathered(graph, weights.linear, features) * spread).sum(1)]
    if weights.term.has_pairs:
        terms.append(pair_term(weights, features, values))
    if weights.n_factors:
        terms.append(_factor_terms(graph, model, features, spread, fields))
    return total(terms)


def _factor_terms(
    graph: Graph, model: Model, features: Value, values: Value, fields: Value | None
) -> Value:
    """`values` are (N, length, 1), and `fields` are given if they are not the features' own."""
    weights, own_fields = model.weights, model.encoder.fields
    if fields:
        by_field = [np.full(len(own_fields), field) for field in range(weights.n_fields)]
        table = np.concatenate([self_strengths(weights, _ALL, own) for own in by_field])
        selves = gathered(graph, table, fields * weights.n_features + features)
    else:
        selves = gathered(graph, self_strengths(weights, _ALL, own_fields), features)
    factors = gathered(graph, flat_factors(weights, _ALL), features) * values
    if weights.term.uses_fields:
        fields = fields or graph.node("Gather", own_fields.astype(np.int32), features).cast("i8")
        is_in = fields.with_axes(1).then("Equal", np.arange(weights.n_fields)[:, None])
        sums = is_in.cast("f8").then("MatMul", factors)
    else:
        sums = factors.sum(1, keep=True)
    return factor_term(weights, sums) - (selves * values * values).sum(1) * 0.5


def _normalised(encoder: ImportedEncoder, keys: Value, values: Value) -> tuple[Value, Value]:
    if encoder.normalization == "none":
        return keys, values
    squares = (values * values).sum(1, keep=True)
    norms = squares.then("Greater", 0.0).choose(squares, 1.0).then("Sqrt")
    values /= norms
    if encoder.normalization == "unit":
        return keys, values
    twins = keys.then("Less", 0).choose(keys, keys + LINEAR_TWIN)
    return keys.graph.joined([keys, twins]), keys.graph.joined([values / norms, values])


def _known(encoder: MatrixEncoder, keys: Value, values: Value) -> tuple[Value, Value]:
    """Features and values; what has no feature becomes feature 0 with the value 0."""
    n_features = encoder.n_features
    if isinstance(encoder, SparseEncoder) and encoder.keys[-1] != n_features - 1:
        keys = keys.look_up(encoder.keys, np.arange(n_features), -1)
    is_known = keys.then("GreaterOrEqual", 0).then("And", keys.then("Less", n_features))
    return is_known.choose(keys, 0), is_known.choose(values, 0.0)


def _shifted(encoder: MatrixEncoder, features: Value, values: Value) -> tuple[Value, Value]:
    """With an entry that takes its centre from each centred column."""
    if len(centred := encoder.centred) == 0:
        return features, values
    graph, zeros = features.graph, features.cut(0, 1) * 0
    shifts = zeros.cast("f8") - encoder.centres[centred]
    return graph.joined([features, zeros + centred]), graph.joined([values, shifts])


def _merged(features: Value, values: Value) -> tuple[Value, Value]:
    """Entries of one feature add up to one entry."""
    ordered, places = features.sorted()
    runs = ordered.cut(1).then("Greater", ordered.cut(0, -1)).cast("i8").padded(1, 0, 0)
    runs, zeros = runs.then("CumSum", 1), features * 0
    values = values.then("GatherElements", places, axis=1)
    return (
        zeros.then("ScatterElements", runs, ordered, axis=1, reduction="max"),
        zeros.cast("f8").then("ScatterElements", runs, values, axis=1, reduction="add"),
    )
