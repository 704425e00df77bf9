"""Convert a model, its encoder or a network to the content of an archive, and back.

Each `dump_` function spells out its keys, so that renaming an attribute cannot change the file
format. Its `restore_` function validates every shape and index, because kernels check no bounds,
and raises `ValueError`, `KeyError` or `TypeError` for content that is incomplete or inconsistent.

Pickles of models and networks hold the same content, and pass the same validation.
"""

import copyreg
import math
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fieldwise.archive import Content
from fieldwise.encoding.column_encoders import (
    BinEncoder,
    ColumnEncoder,
    HashEncoder,
    NumericEncoder,
    ScaleEncoder,
    Vocabulary,
)
from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.matrix_encoder import MatrixEncoder
from fieldwise.encoding.side_tables import JoinedEncoder, SideTable
from fieldwise.encoding.sparse_encoder import NORMALIZATIONS, ImportedEncoder, SparseEncoder
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import NUMBER_READERS
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import LINE_FLOATS
from fieldwise.kernels.rows import MAX_FIELDS, NO_FIELDS, Rows
from fieldwise.model.crosses import MAX_ARITY, Crosses
from fieldwise.model.losses import LOSSES, Link
from fieldwise.model.model import Background, Model, slots_per_feature
from fieldwise.model.network import Layer, Network
from fieldwise.model.terms import TERMS
from fieldwise.model.terms.poly2 import split_keys
from fieldwise.model.variance import PredictiveVariance
from fieldwise.model.weights import MAX_FACTORS, Weights, aligned_copy

_COLUMN_ENCODERS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "Vocabulary": (Vocabulary, ("is_list", "ids")),
    "Hashed": (HashEncoder, ("is_list", "n_buckets")),
    "Bins": (BinEncoder, ("reading", "edges")),
    "Scaled": (ScaleEncoder, ("reading", "low", "high", "centre", "scale")),
}
"""For each `type` in a file: the class, and the keys of its arguments after `column`, in order."""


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
        "link": _dump_link(model.link),
        "encoder": _dump_encoder(model.encoder),
        "weights": _dump_weights(model.weights),
        "crosses": model.crosses and _dump_crosses(model.crosses),
        "spread": model.variance and _dump_variance(model.variance),
        "background": model.background and _dump_background(model.background),
    }


def restore_model(content: Content) -> Model:
    link = _restore_link(content["link"])
    encoder = _restore_encoder(content["encoder"])
    model = Model(encoder, _restore_weights(content["weights"], encoder, link.n_outputs), link)
    if content["crosses"] is not None:
        model = replace(model, crosses=_restore_crosses(content["crosses"], model))
    if content["spread"] is not None:
        model = replace(model, variance=_restore_variance(content["spread"], model))
    if content.get("background"):
        model = replace(model, background=_restore_background(content["background"], model))
    return model


def _dump_link(link: Link) -> Content:
    return {
        "loss": link.loss,
        "n_outputs": link.n_outputs,
        "offset": link.offset,
        "scale": link.scale,
        "is_probit": link.is_probit,
        "low": link.low,
        "high": link.high,
    }


def _restore_link(content: Content) -> Link:
    values = unpack(
        content, "loss", n_outputs=1, offset=0.0, scale=1.0, is_probit=False, low=None, high=None
    )
    link, subject = Link(*values), "the link"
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
    if term.stride % LINE_FLOATS == 0 and weights.vectors.ctypes.data % (
        4 * LINE_FLOATS
    ):  # from a pickle
        weights.vectors = aligned_copy(weights.vectors)
    require(weights.are_finite(), "a weight that is not finite")
    return weights


def _dump_crosses(crosses: Crosses) -> Content:
    return {"parts": crosses.columns, "members": crosses.members, "weights": crosses.weights}


def _restore_crosses(content: Content, model: Model) -> Crosses:
    columns, members, weights = unpack(content, "parts", "members", "weights")
    n_columns = len(model.encoder.column_encoders)
    require(is_array(columns, np.int32, (len(columns), MAX_ARITY)), "crosses")
    require(columns.min() >= -1 and columns[:, :2].min() >= 0, "crosses")
    require(columns.max() < n_columns and _are_combinations(members, model), "crosses")
    require(is_array(weights, np.float32, (len(members), model.link.n_outputs)), "crosses")
    return Crosses(columns, members, weights)


def _are_combinations(members: np.ndarray, model: Model) -> bool:
    """Whether each row of `members` is two or three of the model's features, padded with -1."""
    return (
        is_array(members, np.int32, (len(members), MAX_ARITY))
        and all(members[:, at].min(initial=0) >= lowest for at, lowest in enumerate((0, 0, -1)))
        and members.max(initial=0) < model.encoder.n_features
    )


def _dump_variance(variance: PredictiveVariance) -> Content:
    return {
        "noise": variance.noise,
        "base": variance.base,
        "features": variance.features,
        "crosses": variance.crosses,
    }


def _restore_variance(content: Content, model: Model) -> PredictiveVariance:
    noise, base, features, crosses = unpack(content, "noise", "base", "features", "crosses")
    weights, subject = model.weights, "the predictive variance"
    require(0 <= noise < np.inf, "the noise")
    require(is_array(base, np.float32, weights.intercept.shape), subject)
    require(is_array(features, np.float32, weights.linear.shape), subject)
    require(is_array(crosses, np.float32, (model.n_combinations, weights.n_outputs)), subject)
    return PredictiveVariance(noise, base, features, crosses)


def _dump_background(background: Background) -> Content:
    return {
        "n_rows": background.n_rows,
        "means": background.means,
        "terms": background.terms,
        "counts": background.counts,
        "strays": background.unweighted,
    }


def _restore_background(content: Content, model: Model) -> Background:
    n_rows, means, terms, counts, unweighted = unpack(
        content, "n_rows", "means", "terms", "counts", "strays"
    )
    weights, subject = model.weights, "the background"
    n_slots = weights.n_features * slots_per_feature(model.encoder, weights)
    require(0 < n_rows < np.inf, subject)
    require(is_array(means, np.float32, (n_slots,)), subject)
    require(is_array(terms, np.float32, (n_slots, weights.n_outputs)), subject)
    require(_are_combinations(unweighted, model), subject)
    require(is_array(counts, np.float32, (model.n_combinations + len(unweighted),)), subject)
    return Background(n_rows, means, terms, counts, unweighted)


# Encoders. A file does not name its encoder's class: the keys that are present tell it.


def _dump_encoder(encoder: Encoder) -> Content:
    content: Content
    if isinstance(encoder, TableEncoder):
        content = {"parts": dump_column_encoders(encoder.inputs)}
        if isinstance(encoder, JoinedEncoder):
            content["sides"] = [dump_side_table(side) for side in encoder.sides]
        return content
    assert isinstance(encoder, MatrixEncoder)
    content = {
        "fields": encoder.fields,
        "field_names": encoder.field_names,
        "centres": encoder.centres,
        "scales": encoder.scales,
    }
    if isinstance(encoder, SparseEncoder):
        content["keys"] = encoder.keys
        content["has_fields"] = encoder.has_fields
        content["hash_size"] = encoder.hash_size
    if isinstance(encoder, ImportedEncoder):
        content["normalization"] = encoder.normalization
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
    matrix_keys = ("fields", "field_names", "centres", "scales")
    sparse_keys = (*matrix_keys, "keys", "has_fields")
    encoder: MatrixEncoder
    if "normalization" in content:
        values = unpack(content, *sparse_keys, hash_size=None, normalization=None)
        encoder = ImportedEncoder(*values)
    elif "keys" in content:
        encoder = SparseEncoder(*unpack(content, *sparse_keys, hash_size=None))
    else:
        encoder = MatrixEncoder(*unpack(content, *matrix_keys))
    require(
        not isinstance(encoder, SparseEncoder) or _has_valid_keys(encoder), "the list of indices"
    )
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
    return [_dump_column_encoder(column_encoder) for column_encoder in encoder.column_encoders]


def restore_table_encoder(content: Content) -> TableEncoder:
    """Restore the column encoders under the `parts` key of `content`."""
    return TableEncoder([_restore_column_encoder(item) for item in content["parts"]])


def _dump_column_encoder(encoder: ColumnEncoder) -> Content:
    settings: Content
    match encoder:
        case Vocabulary():
            kind, settings = "Vocabulary", {"is_list": encoder.is_list, "ids": encoder.ids}
        case HashEncoder():
            kind, settings = "Hashed", {"is_list": encoder.is_list, "n_buckets": encoder.n_buckets}
        case BinEncoder():
            kind, settings = "Bins", {"reading": encoder.reading, "edges": encoder.edges}
        case ScaleEncoder():
            kind, settings = "Scaled", {"reading": encoder.reading}
            settings |= {"low": encoder.low, "high": encoder.high}
            settings |= {"centre": encoder.centre, "scale": encoder.scale}
        case _:
            raise TypeError(f"a model file cannot hold a {type(encoder).__name__}")
    return {"type": kind, "column": encoder.column, **settings}


def _restore_column_encoder(content: Content) -> ColumnEncoder:
    encoder_class, keys = _COLUMN_ENCODERS[content["type"]]
    _, column, *settings = unpack(content, "type", "column", *keys)
    encoder = encoder_class(column, *settings)
    require(isinstance(column, str) and is_valid_column_encoder(encoder), f"column {column!r}")
    return encoder


def is_valid_column_encoder(encoder: ColumnEncoder) -> bool:
    if isinstance(encoder, NumericEncoder) and encoder.reading not in NUMBER_READERS:
        return False
    match encoder:
        case Vocabulary(ids=ids):
            return isinstance(ids, pa.Array) and encoder.index.n_keys == len(ids)
        case HashEncoder(n_buckets=n_buckets):
            return type(n_buckets) is int and n_buckets > 0
        case BinEncoder(edges=edges):
            is_vector = edges.ndim == 1 and edges.dtype == np.float64
            return is_vector and bool((edges[1:] > edges[:-1]).all())
        case ScaleEncoder():
            return encoder.low <= encoder.centre <= encoder.high and encoder.scale > 0
    return True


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
