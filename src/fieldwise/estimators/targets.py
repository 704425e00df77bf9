"""Check users' targets and weights."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa

from fieldwise.encoding.tables import format_names
from fieldwise.kernels.threads import split_range

MAX_CLASSES = 10_000


def as_vector(values: Any, n_rows: int, name: str) -> np.ndarray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        values = values.to_numpy(zero_copy_only=False)
    elif isinstance(values, list) and any(isinstance(value, float) for value in values):
        mixed = np.asarray(values).dtype.kind == "U"
        values = np.array(values, dtype=object if mixed else None)  # or NaN would become "nan"
    elif isinstance(values, list) and values:
        values = np.concatenate([np.asarray(piece) for piece in _pieces(values)])
    elif isinstance(
        native := nw.from_native(values, allow_series=True, pass_through=True), nw.Series
    ):
        values = native.to_numpy()
    vector = np.asarray(values)
    if vector.ndim != 1:
        from sklearn.utils import column_or_1d  # slow to import, and files do without it

        vector = column_or_1d(vector, warn=True)
    if len(vector) != n_rows:
        raise ValueError(f"X has {n_rows:,} rows, but {name} has {len(vector):,}")
    return vector


def _pieces(values: Any) -> Iterator[Any]:
    """Converting millions of Python objects in one call would hold the GIL, and Ctrl-C with it."""
    return (values[start:stop] for start, stop in split_range(len(values), 1 << 18))


def _refuse(bad: np.ndarray, vector: np.ndarray, name: str, rule: str) -> None:
    if bad.any():
        row = int(np.argmax(bad))
        value = vector[row : row + 1].tolist()[0]
        shown = (
            "a missing value (NaN or null)"
            if _is_missing(vector[row : row + 1])[0]
            else repr(value)
        )
        raise ValueError(f"{name} holds {shown} in row {row + 1:,} (counting from 1); {rule}")


def _is_missing(vector: np.ndarray) -> np.ndarray:
    if vector.dtype != object:
        return vector != vector
    try:
        return np.equal(vector, None) | (vector != vector)  # type: ignore[call-overload]
    except TypeError:  # pandas' NA has no truth value
        return np.array([str(value) in ("<NA>", "None", "nan") for value in vector], bool)


def as_reals(vector: np.ndarray, name: str) -> np.ndarray:
    if vector.dtype.kind in "cMm":
        raise ValueError(f"{name} must hold real numbers; Complex data and dates are not supported")
    _refuse(_is_missing(vector), vector, name, "it must be a finite number")
    try:
        reals = vector.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from None
    _refuse(~np.isfinite(reals), vector, name, "it must be a finite number, not infinity")
    return reals


def as_counts(vector: np.ndarray, name: str) -> np.ndarray:
    counts = as_reals(vector, name)
    _refuse(counts < 0, vector, name, "it must not be negative")
    return counts


def classes_of(labels: np.ndarray) -> np.ndarray:
    _refuse(_is_missing(labels), labels, "y", "every row needs a label")
    try:
        classes = (
            np.unique(labels) if labels.dtype != object else np.array(sorted(set(labels)), object)
        )
    except TypeError:
        kinds = sorted({type(label).__name__ for label in labels})
        raise ValueError(f"Unknown label type: y mixes {' and '.join(kinds)}") from None
    if classes.dtype == object and all(isinstance(label, int | float) for label in classes):
        classes = np.array(classes.tolist())
    if classes.dtype.kind in "fc":
        _refuse(~np.isfinite(labels.astype(classes.dtype)), labels, "y", "infinity is no label")
        if len(classes) > 2 and (classes != np.round(classes)).any():
            raise ValueError("Unknown label type: y is continuous; FMRegressor predicts numbers")
    if len(classes) < 2:
        raise ValueError(
            f"y holds only one class, {format_names(classes.tolist())}; a classifier needs two"
        )
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"y holds {len(classes):,} classes, and the limit is {MAX_CLASSES:,}")
    return classes


def class_numbers(labels: np.ndarray, classes: np.ndarray, name: str) -> np.ndarray:
    _refuse(_is_missing(labels), labels, name, "every row needs a label")
    if (kinds := {labels.dtype.kind, classes.dtype.kind}) <= set("biuf") or kinds == {"U"}:
        numbers = np.minimum(np.searchsorted(classes, labels), len(classes) - 1)
        numbers[classes[numbers] != labels] = -1
    else:
        number_of = {label: number for number, label in enumerate(classes.tolist())}
        cells = chain.from_iterable(piece.tolist() for piece in _pieces(labels))
        numbers = np.fromiter((number_of.get(label, -1) for label in cells), np.intp, len(labels))
    _refuse(numbers < 0, labels, name, f"the classes are {format_names(classes.tolist())}")
    return numbers.astype(np.float64)


def class_weights(
    class_weight: Any, classes: np.ndarray | None, numbers: np.ndarray, weights: np.ndarray
) -> np.ndarray | None:
    """The weight of each class, if they differ."""
    if class_weight is None or classes is None:
        return None
    if class_weight == "balanced":
        totals = np.bincount(numbers.astype(np.intp), weights, minlength=len(classes))
        return totals.sum() / len(classes) / np.where(totals > 0, totals, 1)
    if unknown := [label for label in class_weight if label not in classes.tolist()]:
        raise ValueError(
            f"class_weight names {format_names(unknown)}; the classes are {format_names(classes.tolist())}"
        )
    return np.array([class_weight.get(label, 1) for label in classes.tolist()], np.float64)
