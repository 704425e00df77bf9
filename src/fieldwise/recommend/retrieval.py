"""Top-N lists by a classifier's or a regressor's predictions, from users' tables."""

from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import as_contiguous, format_names
from fieldwise.files.tables import load_table
from fieldwise.kernels.threads import limit_blas_threads
from fieldwise.model.model import Model
from fieldwise.ranking.columns import (
    checked_ids,
    numbered,
    places_in,
    positive_count,
    require_columns,
    table_of,
)
from fieldwise.ranking.halves import Half
from fieldwise.ranking.pairs import pair_matrix
from fieldwise.ranking.unjoined import best_candidates


def rank_by_prediction(
    model: Model,
    classes: np.ndarray | None,
    users: Any,
    candidates: Any,
    n: int,
    exclude: Any,
    context: Any,
    label: Any,
    n_threads: int,
) -> dict[str, Any]:
    """The columns of `recommend`'s result."""
    n, output = positive_count(n, "n"), _output_of(label, classes)
    shared = table_of([context], "context") if context else pa.table({})
    if not isinstance(model.encoder, TableEncoder):
        raise ValueError("recommend needs a model that was fitted on a table, and not on a matrix")
    names, parts = model.encoder.inputs.field_names, model.encoder.inputs.column_encoders
    users = table_of(load_table(users, parts=parts), "users")
    candidates = table_of(load_table(candidates, parts=parts), "candidates")
    _check_columns(names, users, candidates, shared)
    queries = users
    for name in shared.column_names:
        queries = queries.append_column(name, pa.repeat(shared[name][0], users.num_rows))
    asking, offered = [
        Half.of(
            model, table.select([name for name in names if name in table.column_names]), n_threads
        )
        for table in (queries, candidates)
    ]
    excluded = (
        None if exclude is None else _excluded(load_table(exclude, parts=parts), users, candidates)
    )
    with limit_blas_threads():
        rows, places, scores = best_candidates(
            asking, offered, n, excluded, output, n_threads
        ).flattened()
    if model.link.n_outputs > 1:
        predictions = np.exp(scores, dtype=np.float64)
    else:
        predictions = model.link.predictions(scores[:, None])
    columns = {name: users[name].take(rows) for name in users.column_names}
    columns |= {name: candidates[name].take(places) for name in candidates.column_names}
    return columns | {"score": predictions if predictions.ndim == 1 else predictions[:, 1]}


def _output_of(label: Any, classes: np.ndarray | None) -> int:
    """As `best_candidates` takes it."""
    labels = [] if classes is None else classes.tolist()
    if label is None and len(labels) <= 2:
        return 0
    if classes is None:
        raise ValueError("label is for classifiers: a regressor ranks by its prediction")
    if label not in labels:
        raise ValueError(
            f"label must be the class to rank by, one of {format_names(labels)}, not {label!r}"
        )
    return labels.index(label) - (len(labels) == 2)


def _check_columns(names: list[str], *tables: pa.Table) -> None:
    given = [name for table in tables for name in table.column_names]
    if twice := sorted({name for name in given if given.count(name) > 1}):
        raise ValueError(
            f"{format_names(twice)} is in more than one of users, candidates and context"
        )
    if missing := [name for name in names if name not in given]:
        raise ValueError(f"the model needs {format_names(missing)} in users, candidates or context")
    if "score" in given:
        raise ValueError("a column is called 'score', as the result is: rename or drop it")
    for subject, table in zip(("users", "candidates"), tables, strict=False):
        if not set(table.column_names) & set(names):
            raise ValueError(f"{subject} has none of the model's columns, {format_names(names)}")


def _excluded(exclude: Any, users: pa.Table, candidates: pa.Table) -> sparse.csr_array:
    """(users, candidates). An id may be in several rows of either."""
    keys = [users.column_names[0], candidates.column_names[0]]
    pairs = table_of(exclude, "exclude")
    require_columns(pairs, keys, "exclude")
    (user_ids, rows), (item_ids, columns) = (
        numbered(checked_ids(table[key], key), key)
        for table, key in zip((users, candidates), keys, strict=True)
    )
    places = [places_in(ids, as_contiguous(pairs[ids.column])) for ids in (user_ids, item_ids)]
    by_id = pair_matrix(places[0], places[1], (len(user_ids.ids), len(item_ids.ids)))
    return by_id[rows][:, columns].sorted_indices()
