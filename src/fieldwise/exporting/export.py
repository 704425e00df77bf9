"""Write a model as an ONNX graph: the encoder, the terms of the score, and the link.

N counts rows and C outputs. Each term is a tensor of doubles (N, C); weights are stored as float32.

The factors' term is computed from each field's sum of xᵢvᵢ. Squaring those sums also pairs each
feature with itself, which the model does not. So the *self-pairs* ½ s(i, i) xᵢ² are subtracted,
where s(i, j) is the weight of the pair of features i and j: ⟨vᵢ, vⱼ⟩ in an FM.
"""

import json
import math
import os
from collections.abc import Iterable
from functools import reduce

import numpy as np

from fieldwise.atomic import atomic_write, check_output_path
from fieldwise.encoding.encoder import Encoder
from fieldwise.exporting.encoders import (
    MATRIX_INPUTS,
    Block,
    CodeBlock,
    SideListBlock,
    encode_dense,
    encode_lists,
    encode_table,
)
from fieldwise.exporting.graph import Graph, Tensor
from fieldwise.exporting.inputs import plan_table_inputs, takes_fields, takes_lists
from fieldwise.exporting.trees import score_trees
from fieldwise.model.crosses import Crosses
from fieldwise.model.losses import Link
from fieldwise.model.model import Model
from fieldwise.model.terms.poly2 import split_keys
from fieldwise.model.weights import Weights

_LABEL_TYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64}
_KEY_END = 2**63
_ALL_FEATURES = slice(None)


def write_onnx(
    model: Model, classes: np.ndarray | None, path: str | os.PathLike[str], sparse: bool
) -> None:
    """Write the graph. With `sparse`, a model of matrices takes lists of indices and values."""
    check_output_path(path)
    encoder, link = model.encoder, model.link
    if encoder.input_columns is None:
        graph = Graph(MATRIX_INPUTS)
        terms = (_score_lists if takes_lists(model, sparse) else _score_dense)(graph, model)
    elif sparse:
        raise ValueError("sparse is for models of matrices; this one takes a table")
    else:
        graph = Graph([name for name, _ in plan_table_inputs(encoder).values()])
        terms = _score_table(graph, model)
    scores = _add_up(terms) + model.weights.intercept.astype("f8")
    raw_scores = scores * float(link.scale) + float(link.offset)
    output, shape = raw_scores, ["rows", link.n_outputs]
    if link.n_outputs == 1:
        output, shape = raw_scores.apply("Squeeze", [1]), ["rows"]
    if classes is None:
        prediction = _predict_mean(link, output)
        graph.add_output("prediction", prediction, "f8", shape, "The expected value.")
    else:
        _add_class_outputs(graph, link, classes, raw_scores)
    graph.add_output("raw_score", output, "f8", shape, "The score before the link.")
    with atomic_write(path) as draft:
        draft.write_bytes(graph.model.SerializeToString())


# The link


def _predict_mean(link: Link, raw_scores: Tensor) -> Tensor:
    if link.low is not None and link.high is not None:
        return raw_scores.apply("Clip", float(link.low), float(link.high))
    return raw_scores.apply("Min", 700.0).apply("Exp") if link.loss == "poisson" else raw_scores


def _add_class_outputs(graph: Graph, link: Link, classes: np.ndarray, raw_scores: Tensor) -> None:
    logits = raw_scores if link.n_outputs > 1 else raw_scores * np.array([-0.5, 0.5])
    if link.is_probit:  # runtimes have no Erf of doubles
        probabilities = ((logits * math.sqrt(2)).cast("f4").apply("Erf").cast("f8") + 1.0) * 0.5
    else:
        probabilities = logits.apply("Softmax", axis=1)
    labels = np.array(classes.tolist()) if classes.dtype == object else classes
    if labels.dtype.kind in _LABEL_TYPES and labels.max().item() < 2**63:
        labels = labels.astype(_LABEL_TYPES[labels.dtype.kind])
    else:
        labels = labels.astype(str).astype(object)
    predicted = graph.add_node("Gather", labels, logits.apply("ArgMax", axis=1, keepdims=0))
    graph.add_output("label", predicted, labels.dtype, ["rows"], "The most probable class.")
    doc = "Of each class, in the order of the metadata's classes."
    graph.add_output("probabilities", probabilities, "f8", ["rows", len(labels)], doc)
    graph.model.metadata_props.add(key="classes", value=json.dumps(labels.tolist()))


# Tables


def _score_table(graph: Graph, model: Model) -> list[Tensor]:
    weights, blocks, terms = model.weights, [], []
    factor_sums: dict[int, list[Tensor]] = {}  # by field; all in field 0 if the model has none
    for block in encode_table(graph, model.encoder):
        if isinstance(block, CodeBlock):
            term, factor_sum = _sum_codes(graph, weights, block)
        else:
            term, factor_sum = _sum_side_lists(graph, weights, block)
        blocks.append(block)
        terms.append(term)
        if factor_sum:
            factor_sums.setdefault(block.field * weights.term.uses_fields, []).append(factor_sum)
    if factor_sums:
        field_sums = [_add_up(factor_sums[field]) for field in range(len(factor_sums))]
        terms.append(_score_factors(weights, graph.concat(field_sums)))
    if weights.term.has_pairs:
        entries = [block.entries for block in blocks]
        all_values = [values or (features * 0 + 1).cast("f8") for features, values in entries]
        all_features = graph.concat([features for features, _ in entries])
        terms.append(_score_pairs(weights, all_features, graph.concat(all_values)))
    if model.crosses:
        terms += _score_crosses(graph, model.crosses, model.encoder, blocks)
    if model.trees:
        terms.append(score_trees(graph, model.trees, blocks))
    return terms


def _sum_codes(graph: Graph, weights: Weights, block: CodeBlock) -> tuple[Tensor, Tensor | None]:
    """Return a block's linear term less its self-pairs, and its Σ xᵢvᵢ as (N, 1, C × factors)."""
    linear, self_pairs, factors = weights.linear[block.features], None, None
    if weights.n_factors:
        self_pairs = _compute_self_pairs(weights, block.field, block.features) / 2
        factors = graph.gather(_flatten_factors(weights, block.features), block.codes)
    if block.values is None:
        table = linear if self_pairs is None else linear - self_pairs
        return graph.gather(table, block.codes).apply("Squeeze", [1]), factors
    values, coefficients = block.values.unsqueeze(2), graph.gather(linear, block.codes)
    if self_pairs is not None and factors:
        coefficients -= graph.gather(self_pairs, block.codes) * values
        factors = (factors * values).sum(1, keepdims=True)
    return (coefficients * values).sum(1), factors


def _sum_side_lists(
    graph: Graph, weights: Weights, block: SideListBlock
) -> tuple[Tensor, Tensor | None]:
    """Like `_sum_codes`, from sums that are precomputed for each side row."""
    matrix = block.matrix.astype(np.float64)
    table, factors = matrix @ weights.linear[block.features], None
    if weights.n_factors:
        table -= matrix.power(2) @ _compute_self_pairs(weights, block.field, block.features) / 2
        factors = graph.gather(matrix @ _flatten_factors(weights, block.features), block.side_rows)
    return graph.gather(table, block.side_rows).apply("Squeeze", [1]), factors


def _score_crosses(
    graph: Graph, crosses: Crosses, encoder: Encoder, blocks: list[Block]
) -> list[Tensor]:
    """Look up each cross's weight by a key that has its features as digits."""
    base, terms = encoder.n_features, []
    cross_numbers = crosses.find_crosses(crosses.members, encoder.offsets)
    for cross, padded_columns in enumerate(crosses.columns.tolist()):
        columns = [column for column in padded_columns if column >= 0]
        names = (repr(encoder.column_encoders[column].column) for column in columns)
        graph.subject = f"the cross of {' and '.join(names)}"
        combinations = np.flatnonzero(cross_numbers == cross)
        members = crosses.members[combinations].astype(np.int64)
        keys, known_keys = blocks[columns[0]].entries[0], members[:, 0]
        for position, column in enumerate(columns[1:], 1):
            if base ** (position + 1) >= _KEY_END:  # renumber the keys so far, or they overflow
                distinct, known_keys = np.unique(known_keys, return_inverse=True)
                keys = keys.look_up(distinct, np.arange(len(distinct)), len(distinct))
            keys = keys * base + blocks[column].entries[0]
            known_keys = known_keys * base + members[:, position]
        term = _look_up_weights(keys, known_keys, crosses.weights[combinations])
        terms.append(term.apply("Squeeze", [1]))
    return terms


# Matrices, and libsvm and libffm rows


def _score_dense(graph: Graph, model: Model) -> list[Tensor]:
    weights, encoder = model.weights, model.encoder
    x = encode_dense(graph, encoder)

    def multiply(left: Tensor, table: np.ndarray) -> Tensor:
        return left.apply("MatMul", graph.as_tensor(table).cast("f8"))

    def select(columns: np.ndarray) -> Tensor:
        return x.apply("Gather", columns, axis=1)

    terms = [multiply(x, weights.linear)]
    if weights.pairs.n_keys:
        first, second = map(select, split_keys(weights.pairs.keys()))
        terms.append(multiply(first * second, weights.pair_weights))
    if weights.n_factors:
        terms.append(multiply(x * x, _compute_self_pairs(weights, encoder.fields) / -2))
        fields, factors = encoder.fields * weights.term.uses_fields, _flatten_factors(weights)
        by_field = [np.flatnonzero(fields == field) for field in range(fields.max() + 1)]
        sums = [multiply(select(columns), factors[columns]).unsqueeze(1) for columns in by_field]
        terms.append(_score_factors(weights, graph.concat(sums)))
    return terms


def _score_lists(graph: Graph, model: Model) -> list[Tensor]:
    weights = model.weights
    features, values, fields = encode_lists(graph, model.encoder, takes_fields(model))
    x = values.unsqueeze(2)
    terms = [(graph.gather(weights.linear, features) * x).sum(1)]
    if weights.term.has_pairs:
        terms.append(_score_pairs(weights, features, values))
    if weights.n_factors:
        terms.append(_score_list_factors(graph, model, features, x, fields))
    return terms


def _score_list_factors(
    graph: Graph, model: Model, features: Tensor, x: Tensor, fields: Tensor | None
) -> Tensor:
    """Return the factors' term. `x` is (N, length, 1); without `fields`, features imply them."""
    weights, feature_fields = model.weights, model.encoder.fields
    if fields:
        tables = [_compute_self_pairs(weights, field) for field in range(weights.n_fields)]
        self_pairs = graph.gather(np.concatenate(tables), fields * weights.n_features + features)
    else:
        self_pairs = graph.gather(_compute_self_pairs(weights, feature_fields), features)
    factors = graph.gather(_flatten_factors(weights), features) * x
    if weights.term.uses_fields:
        fields = fields or graph.gather(feature_fields.astype(np.int32), features, "i8")
        is_in_field = fields.unsqueeze(1).apply("Equal", np.arange(weights.n_fields)[:, None])
        field_sums = is_in_field.cast("f8").apply("MatMul", factors)
    else:
        field_sums = factors.sum(1, keepdims=True)
    return _score_factors(weights, field_sums) - (self_pairs * x * x).sum(1) * 0.5


# Terms for any kind of input


def _add_up(tensors: Iterable[Tensor]) -> Tensor:
    return reduce(Tensor.__add__, tensors)


def _score_factors(weights: Weights, field_sums: Tensor) -> Tensor:
    """Return half the sum over all ordered pairs, from the sums (N, fields, C × factors)."""
    n_fields = weights.n_fields if weights.term.uses_fields else 1
    sums = field_sums.apply("Reshape", [-1, n_fields, *weights.factors.shape[1:]])
    if weights.kind == "ffm":
        return (sums * sums.apply("Transpose", perm=[0, 3, 2, 1, 4])).sum(1, 3, 4) * 0.5
    if (field_weights := weights.term.field_weights_in(weights.shared)) is None:
        return (sums * sums).sum(1, 3) * 0.5
    sums = sums.apply("Transpose", perm=[0, 2, 1, 3])
    return (sums * sums.graph.add_node("MatMul", field_weights.astype("f8"), sums)).sum(2, 3) * 0.5


def _compute_self_pairs(
    weights: Weights, fields: np.ndarray | int, features: slice = _ALL_FEATURES
) -> np.ndarray:
    """Compute s(i, i) as (features, C). `fields` is each feature's field, or one for all."""
    factors = weights.factors[features]
    if factors.ndim == 4:
        factors = factors[np.arange(len(factors)), :, fields]
    squares = np.einsum("ick,ick->ic", factors, factors, dtype=np.float64)
    field_weights = weights.term.field_weights_in(weights.shared)
    return squares if field_weights is None else squares * field_weights[:, fields, fields].T


def _flatten_factors(weights: Weights, features: slice = _ALL_FEATURES) -> np.ndarray:
    factors = weights.factors[features]
    return factors.reshape(len(factors), -1)


def _score_pairs(weights: Weights, features: Tensor, values: Tensor) -> Tensor:
    """Return Poly2's term. Only pairs in ascending order have a weight, so each counts once."""
    features.graph.subject = "the weights of pairs"
    keys = features.unsqueeze(2) * 2**32 + features.unsqueeze(1)
    pair_weights = _look_up_weights(keys, weights.pairs.keys(), weights.pair_weights)
    return (pair_weights * values.unsqueeze(2, 3) * values.unsqueeze(1, 3)).sum(1, 2)


def _look_up_weights(keys: Tensor, known_keys: np.ndarray, weights: np.ndarray) -> Tensor:
    """Return each key's row of `weights`, or zeros for an unknown key."""
    positions = keys.look_up(known_keys, np.arange(len(known_keys)), len(known_keys))
    return keys.graph.gather(np.pad(weights, ((0, 1), (0, 0))), positions)
