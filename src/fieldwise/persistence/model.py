"""Convert a model, its encoder or a network to the content of an archive, and back.

Every key is a literal, in `_KEYS` or in a `dump_` function, so that renaming an attribute cannot
change the file format. The `restore_` functions validate every shape and index, because kernels
check no bounds. They raise `ValueError`, `KeyError` or `TypeError` for content that is incomplete
or inconsistent.

Pickles of models and networks hold the same content, and pass the same validation.
"""

import copyreg
import dataclasses
import math
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fieldwise.archive import Content
from fieldwise.encoding.column_encoders import (
    READINGS,
    BinEncoder,
    ColumnEncoder,
    HashEncoder,
    NumericEncoder,
    ScaleEncoder,
    SplineEncoder,
    Vocabulary,
)
from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.matrix_encoder import MatrixEncoder
from fieldwise.encoding.side_tables import JoinedEncoder, SideTable
from fieldwise.encoding.sparse_encoder import NORMALIZATIONS, ImportedEncoder, SparseEncoder
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import LINE_FLOATS
from fieldwise.kernels.rows import MAX_FIELDS, NO_FIELDS, Rows
from fieldwise.model.crosses import MAX_ARITY, Crosses
from fieldwise.model.losses import LOSSES, Link
from fieldwise.model.model import Background, Model, count_feature_slots
from fieldwise.model.network import Layer, Network
from fieldwise.model.terms import TERMS
from fieldwise.model.terms.poly2 import split_keys
from fieldwise.model.trees import DEPTH, N_LEAVES, Trees
from fieldwise.model.variance import PredictiveVariance
from fieldwise.model.weights import MAX_FACTORS, Weights, aligned_copy

_MATRIX_KEYS = ("fields", "field_names", "centres", "scales")
_SPARSE_KEYS = (*_MATRIX_KEYS, "keys", "has_fields", "hash_size")
_KEYS: dict[type, tuple[str, ...]] = {
    Link: ("loss", "n_outputs", "offset", "scale", "is_probit", "low", "high"),
    Crosses: ("parts", "members", "weights"),
    Trees: ("positions", "parts", "thresholds", "leaves"),
    PredictiveVariance: ("noise", "base", "features", "crosses"),
    Background: ("n_rows", "means", "terms", "counts", "strays", "leaf_counts"),
    MatrixEncoder: _MATRIX_KEYS,
    SparseEncoder: _SPARSE_KEYS,
    ImportedEncoder: (*_SPARSE_KEYS, "normalization"),
    Vocabulary: ("column", "is_list", "ids"),
    HashEncoder: ("column", "is_list", "n_buckets"),
    BinEncoder: ("column", "reading", "edges"),
    SplineEncoder: ("column", "reading", "knots"),
    ScaleEncoder: ("column", "reading", "low", "high", "centre", "scale"),
}
"""The dataclasses that a file holds field by field: the key of each field, in the fields' order."""
_COLUMN_ENCODERS: dict[str, type[ColumnEncoder]] = {
    "Vocabulary": Vocabulary,
    "Hashed": HashEncoder,
    "Bins": BinEncoder,
    "Spline": SplineEncoder,
    "Scaled": ScaleEncoder,
}
_COLUMN_ENCODER_TYPES = {kind: name for name, kind in _COLUMN_ENCODERS.items()}
"""The value of a column encoder's `type` key."""


def _map_keys_to_fields(kind: type) -> dict[str, str]:
    names = [field.name for field in dataclasses.fields(kind)]
    return dict(zip(_KEYS[kind], names, strict=True))


def _dump_fields(record: Any) -> Content:
    return {key: getattr(record, name) for key, name in _map_keys_to_fields(type(record)).items()}


def _restore_fields[T](kind: type[T], content: Content) -> T:
    """An unknown key raises `KeyError`, and a missing one `TypeError` unless it has a default."""
    names = _map_keys_to_fields(kind)
    return kind(**{names[key]: value for key, value in content.items()})


# Validation


def require(condition: Any, subject: str) -> None:
    if not condition:
        raise ValueError(f"{subject} does not fit the rest of the model")


def unpack(content: Content, *required: str, **defaults: Any) -> list[Any]:
    """Return the values of the keys, in the arguments' order. Any other key raises `KeyError`."""
    if unknown := content.keys() - {*required, *defaults}:
        raise KeyError(f"unknown keys {sorted(unknown)}")
    optional = [content.get(key, default) for key, default in defaults.items()]
    return [*(content[key] for key in required), *optional]


def are_finite_numbers(*values: Any) -> bool:
    return all(isinstance(value, int | float) and math.isfinite(value) for value in values)


def is_array(array: Any, dtype: type, shape: tuple[int, ...]) -> bool:
    """Whether `array` has this type and shape, and only finite values."""
    if (array.dtype, array.shape) != (dtype, shape):
        return False
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


# Models


def dump_model(model: Model) -> Content:
    return {
        "link": _dump_fields(model.link),
        "encoder": _dump_encoder(model.encoder),
        "weights": _dump_weights(model.weights),
        "crosses": model.crosses and _dump_fields(model.crosses),
        "trees": model.trees and _dump_fields(model.trees),
        "spread": model.variance and _dump_fields(model.variance),
        "background": model.background and _dump_fields(model.background),
    }


def restore_model(content: Content) -> Model:
    link = _restore_link(content["link"])
    encoder = _restore_encoder(content["encoder"])
    model = Model(encoder, _restore_weights(content["weights"], encoder, link.n_outputs), link)
    if content["crosses"] is not None:
        model = replace(model, crosses=_restore_crosses(content["crosses"], model))
    if content["trees"] is not None:
        model = replace(model, trees=_restore_trees(content["trees"], model))
    if content["spread"] is not None:
        model = replace(model, variance=_restore_variance(content["spread"], model))
    if content.get("background"):
        model = replace(model, background=_restore_background(content["background"], model))
    return model


def _restore_link(content: Content) -> Link:
    link, subject = _restore_fields(Link, content), "the link"
    require(link.loss in LOSSES and are_finite_numbers(link.offset, link.scale), subject)
    require(link.scale > 0 and type(link.n_outputs) is int, subject)
    require(link.n_outputs > 2 if link.loss == "softmax" else link.n_outputs == 1, subject)
    require(link.is_probit is False or link.loss == "logistic", subject)
    if (link.low, link.high) != (None, None):
        # Subtracting raises `TypeError` for texts, which comparing would not.
        require(link.loss == "squared" and content["low"] - content["high"] <= 0, subject)
    return replace(link, offset=float(link.offset), scale=float(link.scale))


def _dump_weights(weights: Weights) -> Content:
    return {
        "kind": weights.kind,
        "n_factors": weights.n_factors,
        "pair_keys": weights.pairs.keys(),
        "intercept": weights.intercept,
        "shared": weights.shared,
        "linear": weights.linear,
        "vectors": weights.vectors,
        "pair_weights": weights.pair_weights,
    }


def _restore_weights(content: Content, encoder: Encoder, n_outputs: int) -> Weights:
    kind, n_factors, keys = content["kind"], content["n_factors"], content["pair_keys"]
    n_features, n_fields = encoder.n_features, len(encoder.field_names)
    term = TERMS[kind](n_factors, n_fields)
    require(type(n_factors) is int and term.has_factors <= n_factors <= MAX_FACTORS, "n_factors")
    first, second = split_keys(keys)
    require(keys.dtype == np.int64 and keys.ndim == 1, "pair_keys")
    require(((first >= 0) & (first < second) & (second < n_features)).all(), "pair_keys")
    pairs = KeyIndex(keys)

    def read_array(key: str, *shape: int) -> np.ndarray:
        require(content[key].shape == shape and content[key].dtype == np.float32, key)
        # No copy, so that the arrays of a memory-mapped file stay in the map.
        return np.require(content[key], requirements=["C", "A", "W"])

    weights = Weights(
        kind,
        n_factors,
        n_fields,
        intercept=read_array("intercept", n_outputs),
        shared=read_array("shared", n_outputs, len(term.initial_shared())),
        linear=read_array("linear", n_features, n_outputs),
        vectors=read_array("vectors", n_features, n_outputs, term.stride),
        pairs=pairs,
        pair_weights=read_array("pair_weights", pairs.n_keys, n_outputs),
    )
    is_misaligned = weights.vectors.ctypes.data % (4 * LINE_FLOATS)  # as from a pickle
    if is_misaligned and term.stride % LINE_FLOATS == 0:
        weights.vectors = aligned_copy(weights.vectors)
    require(weights.are_finite(), "a weight that is not finite")
    return weights


def _restore_crosses(content: Content, model: Model) -> Crosses:
    crosses, n_columns = _restore_fields(Crosses, content), len(model.encoder.column_encoders)
    columns, members, weights = crosses.columns, crosses.members, crosses.weights
    require(is_array(columns, np.int32, (len(columns), MAX_ARITY)), "crosses")
    require(columns.min() >= -1 and columns[:, :2].min() >= 0, "crosses")
    require(columns.max() < n_columns and _are_combinations(members, model), "crosses")
    require(is_array(weights, np.float32, (len(members), model.link.n_outputs)), "crosses")
    return crosses


def _are_combinations(members: np.ndarray, model: Model) -> bool:
    """Whether each row of `members` is two or three of the model's features, padded with -1."""
    return (
        is_array(members, np.int32, (len(members), MAX_ARITY))
        and all(members[:, at].min(initial=0) >= lowest for at, lowest in enumerate((0, 0, -1)))
        and members.max(initial=0) < model.encoder.n_features
    )


def _restore_trees(content: Content, model: Model) -> Trees:
    trees, subject = _restore_fields(Trees, content), "the list of trees"
    columns, thresholds, n_trees = trees.columns, trees.thresholds, len(trees.columns)
    require(n_trees and is_array(columns, np.int32, (n_trees, DEPTH)), subject)
    require(columns.min() >= 0 and columns.max() < len(model.encoder.column_encoders), subject)
    # An infinite threshold is a split that sends all rows one way.
    require((thresholds.dtype, thresholds.shape) == (np.float32, columns.shape), subject)
    require(not np.isnan(thresholds).any(), subject)
    require(is_array(trees.positions, np.float32, (model.encoder.n_features,)), subject)
    require(is_array(trees.leaves, np.float32, (n_trees, N_LEAVES, model.link.n_outputs)), subject)
    return trees


def _restore_variance(content: Content, model: Model) -> PredictiveVariance:
    variance, weights = _restore_fields(PredictiveVariance, content), model.weights
    crosses_shape, subject = (model.n_combinations, weights.n_outputs), "the predictive variance"
    require(0 <= variance.noise < np.inf, "the noise")
    require(is_array(variance.base, np.float32, weights.intercept.shape), subject)
    require(is_array(variance.features, np.float32, weights.linear.shape), subject)
    require(is_array(variance.crosses, np.float32, crosses_shape), subject)
    return variance


def _restore_background(content: Content, model: Model) -> Background:
    background, weights = _restore_fields(Background, content), model.weights
    n_slots = weights.n_features * count_feature_slots(model.encoder, weights)
    n_counts, subject = model.n_combinations + len(background.unweighted), "the background"
    require(0 < background.n_rows < np.inf, subject)
    require(is_array(background.means, np.float32, (n_slots,)), subject)
    require(is_array(background.terms, np.float32, (n_slots, weights.n_outputs)), subject)
    require(_are_combinations(background.unweighted, model), subject)
    require(is_array(background.counts, np.float32, (n_counts,)), subject)
    require(_are_leaf_counts(background.leaf_counts, model.trees), subject)
    return background


def _are_leaf_counts(counts: np.ndarray | None, trees: Trees | None) -> bool:
    if counts is None or trees is None:
        return counts is None and trees is None
    has_shape = is_array(counts, np.float32, (len(trees.columns), N_LEAVES))
    return has_shape and bool(counts.min() >= 0 and counts.any(axis=1).all())


# Encoders. A file does not name its encoder's class: the keys that are present tell it.


def _dump_encoder(encoder: Encoder) -> Content:
    if not isinstance(encoder, TableEncoder):
        return _dump_fields(encoder)
    content = {"parts": dump_column_encoders(encoder.inputs)}
    if isinstance(encoder, JoinedEncoder):
        content["sides"] = [dump_side_table(side) for side in encoder.sides]
    return content


def _restore_encoder(content: Content) -> Encoder:
    if "parts" not in content:
        return _restore_matrix_encoder(content)
    encoder = restore_table_encoder(content)
    if "sides" in content:
        sides = [restore_side_table(side, encoder) for side in content["sides"]]
        encoder = JoinedEncoder.from_sides(encoder, sides)
    subject = "the list of columns"
    require(encoder.column_encoders and len(encoder.field_names) <= MAX_FIELDS, subject)
    require((np.diff(encoder.column_encoder_fields) >= 0).all(), subject)
    return encoder


def _restore_matrix_encoder(content: Content) -> MatrixEncoder:
    kind = SparseEncoder if "keys" in content else MatrixEncoder
    encoder = _restore_fields(ImportedEncoder if "normalization" in content else kind, content)
    if isinstance(encoder, SparseEncoder):
        require(_has_valid_keys(encoder), "the list of indices")
    require(not encoder.is_imported or content["normalization"] in NORMALIZATIONS, "normalization")
    fields, names, shape = encoder.fields, encoder.field_names, (encoder.n_features,)
    require(fields.shape == encoder.centres.shape == encoder.scales.shape == shape, "scaling")
    require(np.isfinite([encoder.centres, encoder.scales]).all(), "scaling")
    require(all(isinstance(name, str) for name in names), "fields")
    require(fields.dtype == np.int16 and fields.min() >= 0, "fields")
    require(fields.max() < len(names) <= MAX_FIELDS and len(set(names)) == len(names), "fields")
    return encoder


def _has_valid_keys(encoder: SparseEncoder) -> bool:
    keys, hash_size = encoder.keys, encoder.hash_size
    return (
        is_array(keys, np.int64, encoder.fields.shape)
        and bool((np.diff(keys, prepend=-1) > 0).all())
        and (hash_size is None or (type(hash_size) is int and hash_size > 0))
        and (not encoder.has_fields or all(name.isdecimal() for name in encoder.field_names))
    )


def dump_column_encoders(encoder: TableEncoder) -> list[Content]:
    """The value of a `parts` key."""
    return [
        {"type": _COLUMN_ENCODER_TYPES[type(column_encoder)], **_dump_fields(column_encoder)}
        for column_encoder in encoder.column_encoders
    ]


def restore_table_encoder(content: Content) -> TableEncoder:
    """Restore the column encoders under the `parts` key of `content`."""
    return TableEncoder([_restore_column_encoder(item) for item in content["parts"]])


def _restore_column_encoder(content: Content) -> ColumnEncoder:
    content = dict(content)
    encoder = _restore_fields(_COLUMN_ENCODERS[content.pop("type")], content)
    column = encoder.column
    require(isinstance(column, str) and is_valid_column_encoder(encoder), f"column {column!r}")
    return encoder


def is_valid_column_encoder(encoder: ColumnEncoder) -> bool:
    if isinstance(encoder, NumericEncoder) and encoder.reading not in READINGS:
        return False
    match encoder:
        case Vocabulary(ids=ids):
            return isinstance(ids, pa.Array) and encoder.index.n_keys == len(ids)
        case HashEncoder(n_buckets=n_buckets):
            return type(n_buckets) is int and n_buckets > 0
        case BinEncoder(edges=edges):
            return _is_ascending(edges)
        case SplineEncoder(knots=knots):
            return _is_ascending(knots) and len(knots) > 0 and bool(np.isfinite(knots).all())
        case ScaleEncoder():
            return encoder.low <= encoder.centre <= encoder.high and encoder.scale > 0
    return True


def _is_ascending(numbers: np.ndarray) -> bool:
    is_vector = numbers.ndim == 1 and numbers.dtype == np.float64
    return is_vector and bool((numbers[1:] > numbers[:-1]).all())


def dump_side_table(side: SideTable) -> Content:
    return {
        "key": side.key,
        "ids": side.ids.ids,
        "parts": dump_column_encoders(side.encoder),
        "starts": side.rows.starts,
        "features": side.rows.features,
        "values": side.rows.values,
    }


def restore_side_table(content: Content, main_encoder: TableEncoder) -> SideTable:
    """Restore a side table whose key is a column of `main_encoder`."""
    ids, encoder = Vocabulary(content["key"], False, content["ids"]), restore_table_encoder(content)
    starts, features, values = content["starts"], content["features"], content["values"]
    subject = f"side table {ids.column!r}"
    require(ids.column in main_encoder.field_names and is_valid_column_encoder(ids), subject)
    require(is_array(starts, np.int64, (len(ids.ids) + 2,)) and starts[0] == 0, subject)
    require((np.diff(starts) > 0).all() and is_array(features, np.int32, (starts[-1],)), subject)
    require(features.min() >= 0 and features.max() < encoder.n_features, subject)
    require(values is None or is_array(values, np.float32, features.shape), subject)
    return SideTable(ids, encoder, Rows(starts, features, values, NO_FIELDS))


# Networks


def dump_network(network: Network) -> Content:
    return {
        "fm": dump_model(network.fm),
        "layers": [{"weights": layer.weights, "biases": layer.biases} for layer in network.layers],
        "fm_share": network.fm_share,
    }


def restore_network(content: Content) -> Network:
    fm, fm_share = restore_model(content["fm"]), content["fm_share"]
    require(isinstance(fm_share, float) and np.isfinite(fm_share), "the FM's share")
    layers = [Layer(*unpack(layer, "weights", "biases")) for layer in content["layers"]]
    n_inputs = fm.weights.n_fields * (fm.weights.n_outputs + fm.weights.factors[0].size)
    for weights, biases in layers:
        require(biases.size and is_array(biases, np.float32, (biases.size,)), "a layer")
        require(is_array(weights, np.float32, (n_inputs, biases.size)), "a layer")
        n_inputs = biases.size
    require(layers and n_inputs == fm.weights.n_outputs, "the last layer")
    return Network(fm, layers, fm_share)


# Every estimator and `load_scorer` import this module, so it is in place before a model exists.
copyreg.pickle(Model, lambda model: (restore_model, (dump_model(model),)))
copyreg.pickle(Network, lambda network: (restore_network, (dump_network(network),)))
