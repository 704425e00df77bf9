"""A network's rows: read, split before its FM sees them, and encoded as that FM does."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fieldwise.estimators import from_files, inputs
from fieldwise.estimators.base import FMEstimator, unpacked, weighted
from fieldwise.estimators.exchange import encoded_rows, no_rows
from fieldwise.estimators.settings import encoding_settings
from fieldwise.estimators.targets import class_weights
from fieldwise.estimators.tasks import Task
from fieldwise.files.reader import Labelled
from fieldwise.files.scan import Scan
from fieldwise.files.source import is_files
from fieldwise.model.model import Model
from fieldwise.progress import Progress
from fieldwise.solvers.examples import Examples
from fieldwise.solvers.validation import split_rows

_LEAST_ROWS_TO_HOLD_OUT = 20
"""Far fewer than for an FM: with nothing to stop it, a network learns any rows by heart."""


def require_in_memory(n_rows: int, are_in_memory: bool) -> None:
    if not are_in_memory:
        raise MemoryError(
            f"PyTorch trains on rows that are in memory, and these {n_rows:,} take more than the "
            "files' memory allows: raise it (--memory), or train on fewer rows"
        )


def loaded(
    fm: FMEstimator,
    X: Any,
    y: Any,
    weights: Any,
    eval_set: Any,
    side_tables: Any,
    progress: Progress,
) -> tuple[Labelled, Any]:
    """The checked rows, and `eval_set` with their target's name and the options of their files."""
    previous = fm._fit if fm.__sklearn_is_fitted__() else None
    items = eval_set if isinstance(eval_set, tuple) else (eval_set,)
    if items and is_files(items[0]) and isinstance(y, str):
        own_files, own_y, own_weights = (*items, None, None)[:3]
        eval_set = own_files, y if own_y is None else own_y, own_weights
    if is_files(X) or isinstance(X, Scan):
        with from_files.scanned(fm, X, y, weights, progress, previous, side_tables) as scan:
            require_in_memory(scan.n_rows, scan.fit_in_memory)
            eval_set = from_files.like_training_files(eval_set, scan.reader)
        X, y, weights = scan.take_rows()
    X, y = inputs.split_target(X, y)
    data = (
        fm._prepared(X, previous.model.encoder)
        if previous
        else inputs.first_data(X, encoding_settings(fm._checked_parameters()))
    )
    return Labelled(data, *fm._checked_targets(data, y, weights)), eval_set


def split(
    fm: FMEstimator, rows: Labelled, parameters: dict[str, Any]
) -> tuple[Labelled, Labelled | None]:
    """Rows to train on, and rows to stop early on if the parameters and the rows allow that."""
    data, y, weights = rows
    assert weights is not None
    task, counting = fm._new_task(y, weights, None), np.flatnonzero(weights)
    targets, stop_early = task.targets(y)[counting], parameters["early_stopping"]
    if not (len(targets) >= _LEAST_ROWS_TO_HOLD_OUT if stop_early is None else stop_early):
        return rows, None
    rest, held = split_rows(
        Examples(no_rows(), targets, weights[counting]),
        task.link,
        parameters["validation_fraction"],
        np.random.default_rng(parameters["random_state"]),
    )
    if task.classes is not None:  # the FM must meet every class
        held = held[np.isin(targets[held], targets[rest])]
    if len(held) == 0 or len(rest) == 0:
        raise ValueError(
            f"{len(counting):,} rows are too few to hold some out: change validation_fraction, or "
            "set early_stopping=False"
        )
    is_held = np.zeros(len(y), bool)
    is_held[counting[held]] = True
    first, second = (
        Labelled(inputs.rows_of(data, kept), y[kept], weights[kept]) for kept in (~is_held, is_held)
    )
    return first, second


@dataclass(frozen=True)
class Encoding:
    """Makes examples for a fitted `model`."""

    fm: FMEstimator
    model: Model
    task: Task
    n_threads: int
    by_class: np.ndarray | None = None

    def weighting_classes(self, class_weight: Any, rows: Labelled) -> "Encoding":
        assert rows.weights is not None
        targets = self.task.targets(rows.y)
        by_class = class_weights(class_weight, self.task.classes, targets, rows.weights)
        return replace(self, by_class=by_class)

    def examples(self, rows: Labelled) -> Examples:
        assert rows.weights is not None
        targets = self.task.targets(rows.y)
        weights = weighted(rows.weights / rows.weights.max(), self.by_class, targets)
        prepared = self.fm._prepared(rows.data, self.model.encoder)
        examples = Examples(encoded_rows(self.model, prepared, self.n_threads), targets, weights)
        if not weights.all():
            examples = examples.take(np.flatnonzero(weights))
        return replace(examples, importances=examples.importances / examples.importances.mean())

    def of_eval_set(self, eval_set: Any) -> Examples:
        encoder = self.model.encoder
        eval_set = from_files.loaded_eval_set(eval_set, encoder, self.task, self.n_threads)
        X, y, weights = unpacked(eval_set)
        try:
            data = self.fm._prepared(X, encoder)
            return self.examples(Labelled(data, *self.fm._checked_targets(data, y, weights)))
        except (TypeError, ValueError) as error:
            raise ValueError(f"eval_set: {error}") from None
