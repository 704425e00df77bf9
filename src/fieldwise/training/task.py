"""What is predicted: check users' targets and weights, and turn them into the kernels'."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa

from fieldwise.encoding.tables import format_names
from fieldwise.kernels.threads import split_range
from fieldwise.model.losses import Link

MAX_CLASSES = 10_000


@dataclass(frozen=True, eq=False)
class Task:
    """Classification among `classes`, or regression."""

    link: Link
    classes: np.ndarray | None = None
    target: str | None = None
    """The name of the target's column, if it had one."""

    @classmethod
    def from_targets(
        cls, loss: str | None, y: np.ndarray, weights: np.ndarray, classes: Any = None
    ) -> Self:
        """Regression under `loss`, or without one, classification among `classes` or `y`'s."""
        if loss:
            return cls.regression(loss, y, weights)
        return cls.classification(y if classes is None else np.asarray(classes))

    @classmethod
    def classification(cls, labels: np.ndarray) -> Self:
        classes = find_classes(labels)
        link = Link("logistic") if len(classes) == 2 else Link("softmax", len(classes))
        return cls(link, classes)

    @classmethod
    def regression(cls, loss: str, y: np.ndarray, weights: np.ndarray) -> Self:
        reals = as_regression_targets(loss, y)
        if loss == "poisson" and not reals[weights > 0].any():
            raise ValueError("loss='poisson' needs a count above zero, and y holds none")
        return cls(Link.for_targets(loss, reals, weights / weights.max()))

    def adapt_to(self, y: np.ndarray, classes: Any) -> Self:
        """The task for a further batch of `partial_fit`."""
        task = replace(self, link=self.link.as_trainable())
        if self.classes is not None:
            known = self.classes.tolist()
            if classes is not None and set(np.asarray(classes).tolist()) != set(known):
                raise ValueError(f"classes must stay {format_names(known)}")
            return task
        rms = float(np.sqrt(np.mean(task.encode_targets(y) ** 2)))
        if task.link.loss == "squared" and rms > 5:  # earlier rows understated the variance
            return replace(task, link=replace(task.link, scale=task.link.scale * rms))
        return task

    def encode_targets(self, y: np.ndarray) -> np.ndarray:
        """Class numbers, or real targets as the link standardises them."""
        if self.classes is not None:
            return encode_labels(y, self.classes)
        return self.link.scale_targets(as_regression_targets(self.link.loss, y))

    def to_scalar_targets(self, targets: np.ndarray) -> np.ndarray:
        """One ordered number per row, by which the encoder tells quantities from ids.

        Class numbers have no order, so more than two classes are split into two halves.
        """
        if self.link.loss != "softmax":
            return targets
        median = np.median(targets)
        return (targets < median + 0.5 * (median < targets.max())) * 1.0


def as_regression_targets(loss: str, y: np.ndarray) -> np.ndarray:
    return as_counts(y, "y") if loss == "poisson" else as_reals(y, "y")


def as_vector(values: Any, n_rows: int, name: str) -> np.ndarray:
    """A list, series or array of any library as a 1-D array of `n_rows`."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        values = values.to_numpy(zero_copy_only=False)
    elif isinstance(values, list) and any(isinstance(value, float) for value in values):
        has_text = np.asarray(values).dtype.kind == "U"
        values = np.array(values, dtype=object if has_text else None)  # or NaN would become "nan"
    elif isinstance(values, list) and values:
        values = np.concatenate([np.asarray(chunk) for chunk in _in_chunks(values)])
    else:
        series = nw.from_native(values, allow_series=True, pass_through=True)
        values = series.to_numpy() if isinstance(series, nw.Series) else values
    vector = np.asarray(values)
    if vector.ndim != 1:
        from sklearn.utils import column_or_1d  # slow to import, and files do without it

        vector = column_or_1d(vector, warn=True)
    if len(vector) != n_rows:
        raise ValueError(f"X has {n_rows:,} rows, but {name} has {len(vector):,}")
    return vector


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


def find_classes(labels: np.ndarray) -> np.ndarray:
    """The distinct labels, sorted."""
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


def encode_labels(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Each label's position in `classes`, as float64."""
    _refuse(_is_missing(labels), labels, "y", "every row needs a label")
    if (kinds := {labels.dtype.kind, classes.dtype.kind}) <= set("biuf") or kinds == {"U"}:
        numbers = np.minimum(np.searchsorted(classes, labels), len(classes) - 1)
        numbers[classes[numbers] != labels] = -1
    else:
        number_of = {label: number for number, label in enumerate(classes.tolist())}
        cells = chain.from_iterable(chunk.tolist() for chunk in _in_chunks(labels))
        numbers = np.fromiter((number_of.get(label, -1) for label in cells), np.intp, len(labels))
    _refuse(numbers < 0, labels, "y", f"the classes are {format_names(classes.tolist())}")
    return numbers.astype(np.float64)


def compute_class_weights(
    class_weight: Any, classes: np.ndarray | None, targets: np.ndarray, weights: np.ndarray
) -> np.ndarray | None:
    """The weight of each class, or None if the `class_weight` parameter sets none."""
    if class_weight is None or classes is None:
        return None
    if class_weight == "balanced":
        totals = np.bincount(targets.astype(np.intp), weights, minlength=len(classes))
        return totals.sum() / len(classes) / np.where(totals > 0, totals, 1)
    if unknown := [label for label in class_weight if label not in classes.tolist()]:
        known = format_names(classes.tolist())
        raise ValueError(f"class_weight names {format_names(unknown)}; the classes are {known}")
    return np.array([class_weight.get(label, 1) for label in classes.tolist()], np.float64)


def apply_class_weights(
    weights: np.ndarray, class_weights: np.ndarray | None, targets: np.ndarray
) -> np.ndarray:
    return weights if class_weights is None else weights * class_weights[targets.astype(np.intp)]


def _in_chunks(values: Any) -> Iterator[Any]:
    """Converting millions of Python objects in one call would hold the GIL, and Ctrl-C with it."""
    return (values[start:stop] for start, stop in split_range(len(values), 1 << 18))


def _refuse(is_bad: np.ndarray, vector: np.ndarray, name: str, rule: str) -> None:
    """Raise `ValueError` for the first bad value, if there is one."""
    if is_bad.any():
        row = int(np.argmax(is_bad))
        cell = vector[row : row + 1]
        shown = "a missing value (NaN or null)" if _is_missing(cell)[0] else repr(cell.tolist()[0])
        raise ValueError(f"{name} holds {shown} in row {row + 1:,} (counting from 1); {rule}")


def _is_missing(vector: np.ndarray) -> np.ndarray:
    if vector.dtype != object:
        return vector != vector
    try:
        return np.equal(vector, None) | (vector != vector)  # type: ignore[call-overload]
    except TypeError:  # pandas' NA has no truth value
        return np.array([str(value) in ("<NA>", "None", "nan") for value in vector], bool)
