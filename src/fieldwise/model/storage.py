"""A model as the content of an archive, and back, checked before any kernel sees it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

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
from fieldwise.encoding.sparse_encoder import ImportedEncoder, SparseEncoder
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import NUMBER_READERS
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import LINE_FLOATS
from fieldwise.kernels.rows import MAX_FIELDS, NO_FIELDS, Rows
from fieldwise.model.background import Background, slots_per_feature
from fieldwise.model.crosses import MAX_ARITY, Crosses
from fieldwise.model.losses import LOSSES, Link
from fieldwise.model.model import Model
from fieldwise.model.spread import Spread
from fieldwise.model.terms import TERMS
from fieldwise.model.terms.poly2 import split_keys
from fieldwise.model.weights import MAX_FACTORS, Weights, aligned_copy

_COLUMN_TYPES: dict[str, tuple[Any, tuple[str, ...]]] = {
    "Vocabulary": (Vocabulary, ("is_list", "ids")),
    "Hashed": (HashEncoder, ("is_list", "n_buckets")),
    "Bins": (BinEncoder, ("reading", "edges")),
    "Scaled": (ScaleEncoder, ("reading", "low", "high", "centre", "scale")),
}
"""For each `type` in a file: the class, and the keys of its arguments after `column`."""


def model_content(model: Model) -> dict[str, Any]:
    link, weights, crosses = model.link, model.weights, model.crosses
    variance, background = model.spread, model.background
    return {
        "link": {
            "loss": link.loss,
            "n_outputs": link.n_outputs,
            "offset": link.offset,
            "scale": link.scale,
            "is_probit": link.is_probit,
            "low": link.low,
            "high": link.high,
        },
        "encoder": _encoder_content(model.encoder),
        "weights": {
            "kind": weights.kind,
            "n_factors": weights.n_factors,
            "pair_keys": weights.pairs.keys(),
            "intercept": weights.intercept,
            "shared": weights.shared,
            "linear": weights.linear,
            "vectors": weights.vectors,
            "pair_weights": weights.pair_weights,
        },
        "crosses": crosses
        and {"parts": crosses.parts, "members": crosses.members, "weights": crosses.weights},
        "spread": variance
        and {
            "noise": variance.noise,
            "base": variance.base,
            "features": variance.features,
            "crosses": variance.crosses,
        },
        "background": background
        and {
            "n_rows": background.n_rows,
            "means": background.means,
            "terms": background.terms,
            "counts": background.counts,
            "strays": background.strays,
        },
    }


def _encoder_content(encoder: Encoder) -> dict[str, Any]:
    content: dict[str, Any]
    if isinstance(encoder, TableEncoder):
        content = {"parts": parts_content(encoder.inputs)}
        if isinstance(encoder, JoinedEncoder):
            content["sides"] = [side_content(side) for side in encoder.sides]
        return content
    content = {
        "fields": encoder.fields,
        "field_names": encoder.field_names,
        "centres": encoder.centres,
        "scales": encoder.scales,
    }
    if isinstance(encoder, SparseEncoder):
        content |= {
            "keys": encoder.keys,
            "has_fields": encoder.has_fields,
            "hash_size": encoder.hash_size,
        }
    if isinstance(encoder, ImportedEncoder):
        content["normalization"] = encoder.normalization
    return content


def parts_content(encoder: TableEncoder) -> list[dict[str, Any]]:
    return [_part_content(part) for part in encoder.column_encoders]


def _part_content(part: ColumnEncoder) -> dict[str, Any]:
    settings: dict[str, Any]
    match part:
        case Vocabulary():
            kind, settings = "Vocabulary", {"is_list": part.is_list, "ids": part.ids}
        case HashEncoder():
            kind, settings = "Hashed", {"is_list": part.is_list, "n_buckets": part.n_buckets}
        case BinEncoder():
            kind, settings = "Bins", {"reading": part.reading, "edges": part.edges}
        case ScaleEncoder():
            kind, settings = "Scaled", {"reading": part.reading, "low": part.low, "high": part.high}
            settings |= {"centre": part.centre, "scale": part.scale}
        case _:
            raise TypeError(f"a model file cannot hold a {type(part).__name__}")
    return {"type": kind, "column": part.column, **settings}


def side_content(side: SideTable) -> dict[str, Any]:
    return {
        "key": side.key,
        "ids": side.ids.ids,
        "parts": parts_content(side.encoder),
        "starts": side.rows.starts,
        "features": side.rows.features,
        "values": side.rows.values,
    }


def model_from(content: dict[str, Any]) -> Model:
    """Raises `ValueError`, `KeyError` or `TypeError` if the content is not a whole model."""
    link = _link_from(content["link"])
    encoder = _encoder_from(content["encoder"])
    weights = _weights_from(content["weights"], encoder, link.n_outputs)
    crosses = spread = None
    if content["crosses"] is not None:
        crosses = _crosses_from(content["crosses"], encoder, link.n_outputs)
    if content["spread"] is not None:
        spread = _spread_from(content["spread"], weights, crosses)
    model = Model(encoder, weights, link, crosses, spread)
    if content.get("background"):
        model = replace(model, background=_background_from(content["background"], model))
    return model


def require(holds: Any, subject: str) -> None:
    if not holds:
        raise ValueError(f"{subject} does not fit the rest of the model")


def unpack(content: dict[str, Any], *required: str, **defaults: Any) -> list[Any]:
    """The values of the keys, in the order of the arguments. Any other key raises `KeyError`."""
    if unknown := content.keys() - {*required, *defaults}:
        raise KeyError(f"unknown keys {sorted(unknown)}")
    optional = [content.get(key, default) for key, default in defaults.items()]
    return [*(content[key] for key in required), *optional]


def are_numbers(*values: Any) -> bool:
    return all(isinstance(value, int | float) and math.isfinite(value) for value in values)


def _link_from(content: dict[str, Any]) -> Link:
    values = unpack(
        content, "loss", n_outputs=1, offset=0.0, scale=1.0, is_probit=False, low=None, high=None
    )
    link, subject = Link(*values), "the link"
    require(link.loss in LOSSES and are_numbers(link.offset, link.scale), subject)
    require(link.scale > 0 and type(link.n_outputs) is int, subject)
    require(link.n_outputs > 2 if link.loss == "softmax" else link.n_outputs == 1, subject)
    require(link.is_probit is False or link.loss == "logistic", subject)
    if (link.low, link.high) != (None, None):
        require(link.loss == "squared" and content["low"] - content["high"] <= 0, subject)
    return replace(link, offset=float(link.offset), scale=float(link.scale))


def _encoder_from(content: dict[str, Any]) -> Encoder:
    if "parts" in content:
        encoder = table_encoder_from(content)
        if "sides" in content:
            sides = [side_from(side, encoder) for side in content["sides"]]
            encoder = JoinedEncoder.from_sides(encoder, sides)
        require(
            encoder.column_encoders and (np.diff(encoder.column_encoder_fields) >= 0).all(),
            "the list of columns",
        )
        require(len(encoder.field_names) <= MAX_FIELDS, "the list of columns")
        return encoder
    matrix_keys = ("fields", "field_names", "centres", "scales")
    sparse_keys = (*matrix_keys, "keys", "has_fields")
    matrix: MatrixEncoder
    if "normalization" in content:
        matrix = ImportedEncoder(*unpack(content, *sparse_keys, hash_size=None, normalization=None))
    elif "keys" in content:
        matrix = SparseEncoder(*unpack(content, *sparse_keys, hash_size=None))
    else:
        matrix = MatrixEncoder(*unpack(content, *matrix_keys))
    require(not isinstance(matrix, SparseEncoder) or matrix.is_sound(), "the list of indices")
    shape = (matrix.n_features,)
    require(matrix.fields.shape == matrix.centres.shape == matrix.scales.shape == shape, "scaling")
    require(np.isfinite([matrix.centres, matrix.scales]).all(), "scaling")
    require(all(isinstance(name, str) for name in matrix.field_names), "fields")
    require(matrix.fields.dtype == np.int16 and matrix.fields.min() >= 0, "fields")
    require(matrix.fields.max() < len(matrix.field_names) <= MAX_FIELDS, "fields")
    require(len(set(matrix.field_names)) == len(matrix.field_names), "fields")
    return matrix


def table_encoder_from(content: dict[str, Any]) -> TableEncoder:
    return TableEncoder([_part_from(dict(part)) for part in content["parts"]])


def is_array(array: Any, dtype: type, shape: tuple[int, ...]) -> bool:
    if (array.dtype, array.shape) != (dtype, shape):
        return False
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def side_from(content: dict[str, Any], own: TableEncoder) -> SideTable:
    ids, encoder = Vocabulary(content["key"], False, content["ids"]), table_encoder_from(content)
    starts, features, values = content["starts"], content["features"], content["values"]
    subject = f"side table {ids.column!r}"
    require(ids.column in own.field_names and is_sound(ids), subject)
    require(is_array(starts, np.int64, (len(ids.ids) + 2,)) and starts[0] == 0, subject)
    require((np.diff(starts) > 0).all() and is_array(features, np.int32, (starts[-1],)), subject)
    require(features.min() >= 0 and features.max() < encoder.n_features, subject)
    require(values is None or is_array(values, np.float32, features.shape), subject)
    return SideTable(ids, encoder, Rows(starts, features, values, NO_FIELDS))


def _crosses_from(content: dict[str, Any], encoder: Encoder, n_outputs: int) -> Crosses:
    crosses = Crosses(*unpack(content, "parts", "members", "weights"))
    parts, members = crosses.parts, crosses.members
    require(is_array(parts, np.int32, (len(parts), MAX_ARITY)), "crosses")
    require(is_array(members, np.int32, (len(members), MAX_ARITY)), "crosses")
    require(is_array(crosses.weights, np.float32, (len(members), n_outputs)), "crosses")
    require(
        isinstance(encoder, TableEncoder) and parts.max() < len(encoder.column_encoders), "crosses"
    )
    require(parts.min() >= -1 and parts[:, :2].min() >= 0, "crosses")
    require(_are_combinations(members, encoder), "crosses")
    return crosses


def _are_combinations(members: np.ndarray, encoder: Encoder) -> bool:
    lowest = [column.min(initial=0) for column in members.T]
    return min(lowest[:2]) >= 0 and lowest[2] >= -1 and members.max(initial=0) < encoder.n_features


def _background_from(content: dict[str, Any], model: Model) -> Background:
    background = Background(*unpack(content, "n_rows", "means", "terms", "counts", "strays"))
    weights, subject = model.weights, "the background"
    n_slots = weights.n_features * slots_per_feature(model.encoder, weights)
    strays, n_weighted = background.strays, len(model.crosses.weights) if model.crosses else 0
    require(0 < background.n_rows < np.inf, subject)
    require(is_array(background.means, np.float32, (n_slots,)), subject)
    require(is_array(background.terms, np.float32, (n_slots, weights.n_outputs)), subject)
    require(is_array(strays, np.int32, (len(strays), MAX_ARITY)), subject)
    require(_are_combinations(strays, model.encoder), subject)
    require(is_array(background.counts, np.float32, (n_weighted + len(strays),)), subject)
    return background


def _spread_from(content: dict[str, Any], weights: Weights, crosses: Crosses | None) -> Spread:
    spread = Spread(*unpack(content, "noise", "base", "features", "crosses"))
    n_combinations = len(crosses.weights) if crosses else 0
    require(0 <= spread.noise < np.inf, "the noise")
    require(is_array(spread.base, np.float32, weights.intercept.shape), "the spread")
    require(is_array(spread.features, np.float32, weights.linear.shape), "the spread")
    require(is_array(spread.crosses, np.float32, (n_combinations, weights.n_outputs)), "the spread")
    return spread


def _part_from(content: dict[str, Any]) -> ColumnEncoder:
    kind, keys = _COLUMN_TYPES[content.pop("type")]
    part = kind(*unpack(content, "column", *keys))
    require(isinstance(part.column, str) and is_sound(part), f"column {part.column!r}")
    return part


def is_sound(part: ColumnEncoder) -> Any:
    if isinstance(part, NumericEncoder) and part.reading not in NUMBER_READERS:
        return False
    match part:
        case Vocabulary(ids=ids):
            return isinstance(ids, pa.Array) and part._index.n_keys == len(ids)
        case HashEncoder(n_buckets=n_buckets):
            return type(n_buckets) is int and n_buckets > 0
        case BinEncoder(edges=edges):
            return edges.ndim == 1 and edges.dtype == np.float64 and (edges[1:] > edges[:-1]).all()
        case ScaleEncoder():
            return part.low <= part.centre <= part.high and part.scale > 0
    return True


def _weights_from(content: dict[str, Any], encoder: Encoder, n_outputs: int) -> Weights:
    n_factors, n_fields = content["n_factors"], len(encoder.field_names)
    term = TERMS[content["kind"]](n_factors, n_fields)
    require(type(n_factors) is int and term.has_factors <= n_factors <= MAX_FACTORS, "n_factors")
    keys = content["pair_keys"]
    first, second = split_keys(keys)
    require(keys.dtype == np.int64 and keys.ndim == 1, "pair_keys")
    require(((first >= 0) & (first < second) & (second < encoder.n_features)).all(), "pair_keys")
    pairs = KeyIndex(keys)
    shapes = {
        "intercept": (n_outputs,),
        "shared": (n_outputs, len(term.initial_shared())),
        "linear": (encoder.n_features, n_outputs),
        "vectors": (encoder.n_features, n_outputs, term.stride),
        "pair_weights": (pairs.n_keys, n_outputs),
    }
    for name, shape in shapes.items():
        require(content[name].shape == shape and content[name].dtype == np.float32, name)
    # No copy, so that the arrays of a mapped file stay in the map.
    arrays = {name: np.require(content[name], requirements=["C", "A", "W"]) for name in shapes}
    if term.stride % LINE_FLOATS == 0 and arrays["vectors"].ctypes.data % (
        4 * LINE_FLOATS
    ):  # from a pickle
        arrays["vectors"] = aligned_copy(arrays["vectors"])
    intercept, shared, linear, vectors, pair_weights = arrays.values()
    weights = Weights(
        content["kind"],
        n_factors,
        n_fields,
        intercept,
        shared,
        linear,
        vectors,
        pairs,
        pair_weights,
    )
    require(weights.are_finite(), "a weight that is not finite")
    return weights
