"""Save a recommender to a model file, and restore it.

As for other models, each `dump_` function spells out its keys, so that renaming an attribute cannot
change the file format, and its `restore_` function validates all that a kernel will read. A pickle
holds the same content, and passes the same validation.
"""

import copyreg
from typing import Any

import numpy as np
from scipy import sparse

from fieldwise.archive import Content, FilePath, write_archive
from fieldwise.encoding.column_encoders import Vocabulary
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.model.weights import MAX_FACTORS
from fieldwise.persistence.model import (
    dump_column_encoders,
    dump_side_table,
    is_array,
    is_valid_column_encoder,
    require,
    restore_side_table,
    restore_table_encoder,
    unpack,
)
from fieldwise.recommend.als import Hyperparameters
from fieldwise.recommend.contexts import ContextModel
from fieldwise.recommend.interactions import Weighting
from fieldwise.recommend.model import TYPES_STORED_AS_TEXT, RecommenderFit, RecommenderModel, Tower

ESTIMATOR = "FMRecommender"
_MAX_FACTOR_VALUE = 1e12
"""So far from overflowing float32 that sums of products are too."""


def save_recommender(path: FilePath, params: dict[str, Any], fit: RecommenderFit) -> None:
    """`params` are the estimator's, as plain values."""
    record = {
        "weight": fit.weight_column,
        "unused": fit.unused_columns,
        "n_sweeps": fit.n_sweeps,
        "history": fit.history,
    }
    content = {"estimator": ESTIMATOR, "parameters": params, "fit": record}
    write_archive(path, content | _dump_model(fit.model))


def restore_recommender(content: Content) -> RecommenderFit:
    """Raises `ValueError`, `KeyError` or `TypeError` if the content is not a whole recommender."""
    model = _restore_model(content)
    weight, unused, n_sweeps, history = unpack(
        content["fit"], "weight", "unused", "n_sweeps", "history"
    )
    numbers = [n_sweeps, *(value for trial in history for value in trial.values())]
    require(all(isinstance(number, int | float) for number in numbers), "the history")
    names = unused if weight is None else [weight, *unused]
    require(all(isinstance(name, str) for name in names), "a column")
    return RecommenderFit(model, weight, unused, n_sweeps, history)


def _dump_model(model: RecommenderModel) -> Content:
    weighting = model.weighting
    return {
        "users": _dump_tower(model.users),
        "items": _dump_tower(model.items),
        "taken": _dump_matrix(model.user_items),
        "weighting": {"unit": weighting.unit, "power": weighting.power, "scale": weighting.scale},
        "settings": model.hyperparameters.to_dict(),
        "context": model.context and _dump_context(model.context),
    }


def _restore_model(content: Content) -> RecommenderModel:
    k = content["items"]["vectors"].shape[1]
    require(1 <= k <= MAX_FACTORS, "n_factors")
    users, items = _restore_tower(content["users"], k), _restore_tower(content["items"], k)
    n_users, n_items = len(users.factors), len(items.factors)
    user_items = _restore_matrix(content["taken"], (n_users, n_items), "the interaction matrix")
    weighting = Weighting(*unpack(content["weighting"], "unit", "power", "scale"))
    keys = ("confidence", "l2", "l2_power", "weight_power", "feature_trust", "context_l2")
    values = unpack(content["settings"], *keys)
    hyperparameters = Hyperparameters(*values)
    require(all(0 <= value < np.inf for value in [*weighting, *values]), "a setting")
    require(min(*weighting, hyperparameters.l2, user_items.nnz) > 0, "a setting")
    context = content["context"] and _restore_context(content["context"], n_users, k)
    return RecommenderModel(users, items, user_items, weighting, hyperparameters, context)


def _dump_tower(tower: Tower) -> Content:
    return {
        "column": tower.column,
        "ids": tower.vocabulary.ids,
        "vectors": tower.factors,
        "side": tower.side_table and dump_side_table(tower.side_table),
        "feature_vectors": tower.feature_factors,
        "id_type": tower.id_type,
    }


def _restore_tower(content: Content, k: int) -> Tower:
    column, factors, id_type = content["column"], content["vectors"], content["id_type"]
    vocabulary, subject = Vocabulary(column, False, content["ids"]), f"column {column!r}"
    require(isinstance(column, str) and is_valid_column_encoder(vocabulary), subject)
    require(_are_factors(factors, (len(vocabulary.ids), k)), subject)
    require(id_type in (None, *TYPES_STORED_AS_TEXT), subject)
    if content["side"] is None:
        return Tower(vocabulary, factors, id_type=id_type)
    side_table = restore_side_table(content["side"], TableEncoder([vocabulary]))
    feature_factors = content["feature_vectors"]
    require(_are_factors(feature_factors, (side_table.encoder.n_features + 1, k)), subject)
    return Tower(vocabulary, factors, side_table, feature_factors, id_type)


def _dump_context(context: ContextModel) -> Content:
    return {
        "parts": dump_column_encoders(context.encoder),
        "vectors": context.factors,
        "habits": _dump_matrix(context.user_frequencies),
    }


def _restore_context(content: Content, n_users: int, k: int) -> ContextModel:
    encoder, factors, subject = restore_table_encoder(content), content["vectors"], "the context"
    require(all(column_encoder.is_one_hot for column_encoder in encoder.column_encoders), subject)
    require(_are_factors(factors, (encoder.n_features, k)), subject)
    user_frequencies = _restore_matrix(content["habits"], (n_users, encoder.n_features), subject)
    return ContextModel(encoder, factors, user_frequencies)


def _dump_matrix(matrix: sparse.csr_array) -> Content:
    return {
        "starts": matrix.indptr.astype(np.int64),
        "columns": matrix.indices.astype(np.int32, copy=False),
        "values": None if (matrix.data == 1).all() else matrix.data,
    }


def _restore_matrix(content: Content, shape: tuple[int, int], subject: str) -> sparse.csr_array:
    indptr, indices, values = content["starts"], content["columns"], content["values"]
    require(is_array(indptr, np.int64, (shape[0] + 1,)) and (np.diff(indptr) >= 0).all(), subject)
    require(is_array(indices, np.int32, (indptr[-1],)), subject)
    values = np.ones(len(indices), np.float32) if values is None else values
    require(is_array(values, np.float32, indices.shape) and (values >= 0).all(), subject)
    if len(indices) < 2**31:
        indptr = indptr.astype(np.int32)  # or SciPy would widen `indices` to match
    matrix = sparse.csr_array((values, indices, indptr), shape)
    matrix.check_format(full_check=True)
    require(matrix.has_canonical_format, subject)
    return matrix


def _are_factors(array: Any, shape: tuple[int, int]) -> bool:
    if not is_array(array, np.float32, shape):
        return False
    return bool(max(array.max(), -array.min()) < _MAX_FACTOR_VALUE)


copyreg.pickle(RecommenderModel, lambda model: (_restore_model, (_dump_model(model),)))
