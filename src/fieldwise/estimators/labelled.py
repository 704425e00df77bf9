"""Rows with their targets and weights, as `fit`, `eval_set` and `evaluate` take them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fieldwise.encoding.tables import as_table, format_names, has_column_names
from fieldwise.estimators.targets import as_counts, as_vector
from fieldwise.files.reader import LabelledRows
from fieldwise.files.source import is_files


class EvalSetError(ValueError):
    """Its cause is what is wrong with the rows of `eval_set`."""


def with_columns_taken(X: Any, y: Any, weights: Any) -> LabelledRows:
    """Where `y` or `weights` names a column of `X`, take that column out of it."""
    roles = {"target": y, "weight": weights}
    if not (names := {role: name for role, name in roles.items() if isinstance(name, str)}):
        return LabelledRows(X, y, weights)
    for role, name in names.items():
        if not has_column_names(X):
            raise ValueError(f"the {role} is the name {name!r}, but X has no named columns")
        if name not in (X := as_table(X)).column_names:
            raise ValueError(
                f"there is no {role} column {name!r}; the columns are {format_names(X.column_names)}"
            )
    taken = roles | {role: X[name] for role, name in names.items()}
    return LabelledRows(X.drop_columns(list(set(names.values()))), *taken.values())


def checked(data: Any, y: Any, weights: Any) -> LabelledRows:
    """The rows with an array of targets and one of weights."""
    if (n_rows := data.shape[0]) == 0:
        raise ValueError("the table is empty: it has no rows")
    y = as_vector(y, n_rows, "y")
    if weights is None:
        return LabelledRows(data, y, np.ones(n_rows))
    weights = as_counts(as_vector(weights, n_rows, "sample_weight"), "sample_weight")
    if not weights.any():
        raise ValueError("every sample_weight is zero")
    return LabelledRows(data, y, weights)


def weighted(weights: Any, by_class: np.ndarray | None, targets: np.ndarray) -> np.ndarray:
    if by_class is not None and not (weights := weights * by_class[targets.astype(np.intp)]).any():
        raise ValueError("class_weight gives every row a weight of zero")
    return weights


def unpacked(eval_set: Any, target: str | None) -> LabelledRows:
    """Any form of `eval_set` as (X, y, weights). Without a y, it is the training `target`."""
    if isinstance(eval_set, list) and len(eval_set) == 1:  # as boosting libraries take it
        eval_set = eval_set[0]
    is_sequence = isinstance(eval_set, tuple | list)
    is_table = not is_sequence and target is not None and has_column_names(eval_set)
    if is_table or (is_files(eval_set) and not isinstance(eval_set, tuple)):
        eval_set = (eval_set,)
    elif not is_sequence or len(eval_set) not in (2, 3):
        raise ValueError(
            "eval_set must be (X, y) or (X, y, sample_weight); files alone will do, and so will a "
            "table if y names its column"
        )
    X, y, weights = (*eval_set, None, None)[:3]
    return LabelledRows(X, target if y is None else y, weights)


@contextmanager
def naming_eval_set() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise EvalSetError(f"eval_set: {error}") from error
