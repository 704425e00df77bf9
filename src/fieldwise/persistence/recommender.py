"""A `Ranker` as the content of an archive, and back, checked before any kernel sees it."""

from dataclasses import asdict
from typing import Any

import numpy as np
from scipy import sparse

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
)
from fieldwise.recommending.context import Context
from fieldwise.recommending.facts import Fit
from fieldwise.recommending.interactions import Weighting
from fieldwise.recommending.ranker import Ranker
from fieldwise.recommending.tower import NUMBERS_AS_TEXT, Tower
from fieldwise.solvers.implicit.problem import Settings

ESTIMATOR = "FMRecommender"


def ranker_content(ranker: Ranker) -> dict[str, Any]:
    context = ranker.context
    return {
        "users": _tower_content(ranker.users),
        "items": _tower_content(ranker.items),
        "taken": _matrix_content(ranker.taken),
        "weighting": ranker.weighting._asdict(),
        "settings": asdict(ranker.settings),
        "context": context
        and {
            "parts": dump_column_encoders(context.encoder),
            "vectors": context.vectors,
            "habits": _matrix_content(context.habits),
        },
    }


def _tower_content(tower: Tower) -> dict[str, Any]:
    return {
        "column": tower.column,
        "ids": tower.ids.ids,
        "vectors": tower.vectors,
        "side": tower.side and dump_side_table(tower.side),
        "feature_vectors": tower.feature_vectors,
        "id_type": tower.id_type,
    }


def _matrix_content(matrix: sparse.csr_array) -> dict[str, Any]:
    return {
        "starts": matrix.indptr.astype(np.int64),
        "columns": matrix.indices.astype(np.int32, copy=False),
        "values": None if (matrix.data == 1).all() else matrix.data,
    }


def restore_recommender(content: dict[str, Any]) -> Fit:
    fit = Fit(ranker_from(content), **content["fit"])
    figures = [fit.n_sweeps, *(figure for trial in fit.history for figure in trial.values())]
    require(all(isinstance(figure, int | float) for figure in figures), "the history")
    names = fit.unused if fit.weight is None else [fit.weight, *fit.unused]
    require(all(isinstance(name, str) for name in names), "a column")
    return fit


def ranker_from(content: dict[str, Any]) -> Ranker:
    """Raises `ValueError`, `KeyError` or `TypeError` if the content is not a whole recommender."""
    k = content["items"]["vectors"].shape[1]
    require(1 <= k <= MAX_FACTORS, "n_factors")
    users, items = (_tower_from(content[name], k) for name in ("users", "items"))
    taken = _matrix_from(
        content["taken"], (len(users.vectors), len(items.vectors)), "what was taken"
    )
    weighting, settings = Weighting(**content["weighting"]), Settings(**content["settings"])
    require(
        all(0 <= value < np.inf for value in [*weighting, *vars(settings).values()]), "a setting"
    )
    require(min(*weighting, settings.l2, taken.nnz) > 0, "a setting")
    context = content["context"] and _context_from(content["context"], taken.shape[0], k)
    return Ranker(users, items, taken, weighting, settings, context)


def _are_vectors(array: Any, shape: tuple[int, int]) -> bool:
    """So far from overflowing that sums of their products are too."""
    return is_array(array, np.float32, shape) and bool(max(array.max(), -array.min()) < 1e12)


def _tower_from(content: dict[str, Any], k: int) -> Tower:
    ids, vectors = Vocabulary(content["column"], False, content["ids"]), content["vectors"]
    subject = f"column {ids.column!r}"
    require(isinstance(ids.column, str) and is_valid_column_encoder(ids), subject)
    require(_are_vectors(vectors, (len(ids.ids), k)), subject)
    require(content["id_type"] in (None, *NUMBERS_AS_TEXT), subject)
    if content["side"] is None:
        return Tower(ids, vectors, id_type=content["id_type"])
    side = restore_side_table(content["side"], TableEncoder([ids]))
    require(_are_vectors(content["feature_vectors"], (side.encoder.n_features + 1, k)), subject)
    return Tower(ids, vectors, side, content["feature_vectors"], content["id_type"])


def _matrix_from(content: dict[str, Any], shape: tuple[int, int], subject: str) -> sparse.csr_array:
    starts, columns, values = content["starts"], content["columns"], content["values"]
    require(is_array(starts, np.int64, (shape[0] + 1,)) and (np.diff(starts) >= 0).all(), subject)
    require(is_array(columns, np.int32, (starts[-1],)), subject)
    values = np.ones(len(columns), np.float32) if values is None else values
    require(is_array(values, np.float32, columns.shape) and (values >= 0).all(), subject)
    starts = (
        starts.astype(np.int32) if len(columns) < 2**31 else starts
    )  # or SciPy widens `columns`
    matrix = sparse.csr_array((values, columns, starts), shape)
    matrix.check_format(full_check=True)
    require(matrix.has_canonical_format, subject)
    return matrix


def _context_from(content: dict[str, Any], n_users: int, k: int) -> Context:
    encoder, subject = restore_table_encoder(content), "the context"
    require(all(part.is_one_hot for part in encoder.column_encoders), subject)
    require(_are_vectors(content["vectors"], (encoder.n_features, k)), subject)
    habits = _matrix_from(content["habits"], (n_users, encoder.n_features), subject)
    return Context(encoder, content["vectors"], habits)
