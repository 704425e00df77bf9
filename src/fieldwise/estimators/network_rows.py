"""A network's rows: read, split before its FM sees them, and encoded as that FM does."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fieldwise.encoding.tables import renumber_cell_errors
from fieldwise.estimators import from_files, inputs
from fieldwise.estimators.base import FMEstimator
from fieldwise.estimators.exchange import encoded_rows, no_rows
from fieldwise.estimators.labelled import EvalSetError, naming_eval_set, unpacked, weighted
from fieldwise.estimators.targets import class_weights
from fieldwise.estimators.tasks import Task
from fieldwise.files.reader import LabelledRows
from fieldwise.files.scan import Scan
from fieldwise.files.source import is_files
from fieldwise.interrupts import interruptible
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


@interruptible
def loaded(
    fm: FMEstimator,
    X: Any,
    y: Any,
    weights: Any,
    eval_set: Any,
    side_tables: Any,
    progress: Progress,
) -> tuple[LabelledRows, Any]:
    """The checked rows, and `eval_set` with their target's name and the options of their files."""
    previous = fm._fit if fm.__sklearn_is_fitted__() else None
    if eval_set is not None:
        eval_set = unpacked(eval_set, y if isinstance(y, str) else None)
    if is_files(X) or isinstance(X, Scan):
        with from_files.scanned(fm, X, y, weights, progress, previous, side_tables) as scan:
            require_in_memory(scan.n_rows, scan.fits_in_memory)
            eval_set = from_files.like_training_files(eval_set, scan.reader)
        X, y, weights = scan.take_rows()
    return fm._labelled(X, y, weights, previous.model.encoder if previous else None), eval_set


@interruptible
def held_out(fm: FMEstimator, rows: LabelledRows, parameters: dict[str, Any]) -> np.ndarray | None:
    """Which rows to stop early on, if the parameters and the rows allow that."""
    _, y, weights = rows
    assert weights is not None
    task, counting = fm._new_task(y, weights, None), np.flatnonzero(weights)
    targets, stop_early = task.targets(y)[counting], parameters["early_stopping"]
    if not (len(targets) >= _LEAST_ROWS_TO_HOLD_OUT if stop_early is None else stop_early):
        return None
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
    return is_held


@interruptible
def part(rows: LabelledRows, kept: np.ndarray) -> LabelledRows:
    assert rows.weights is not None
    return LabelledRows(inputs.rows_of(rows.data, kept), rows.y[kept], rows.weights[kept])


@contextmanager
def as_one_table(rows: LabelledRows, is_held: np.ndarray | None) -> Iterator[None]:
    """While rows that were held out serve as an `eval_set`, errors speak of the user's table."""
    try:
        with renumber_cell_errors(None if is_held is None else ~is_held, rows.data):
            yield
    except EvalSetError as error:
        if is_held is None or error.__cause__ is None:
            raise
        with renumber_cell_errors(is_held, rows.data):
            raise error.__cause__ from None


@dataclass(frozen=True)
class Encoding:
    """Makes examples for a fitted `model`."""

    fm: FMEstimator
    model: Model
    task: Task
    n_threads: int
    by_class: np.ndarray | None = None

    def weighting_classes(self, class_weight: Any, rows: LabelledRows) -> "Encoding":
        assert rows.weights is not None
        targets = self.task.targets(rows.y)
        by_class = class_weights(class_weight, self.task.classes, targets, rows.weights)
        return replace(self, by_class=by_class)

    @interruptible
    def examples(self, rows: LabelledRows) -> Examples:
        assert rows.weights is not None
        targets = self.task.targets(rows.y)
        weights = weighted(rows.weights / rows.weights.max(), self.by_class, targets)
        prepared = self.fm._prepared(rows.data, self.model.encoder)
        examples = Examples(encoded_rows(self.model, prepared, self.n_threads), targets, weights)
        if not weights.all():
            examples = examples.take(np.flatnonzero(weights))
        return replace(
            examples, sample_weight=examples.sample_weight / examples.sample_weight.mean()
        )

    @interruptible
    def of_eval_set(self, eval_set: Any) -> Examples:
        encoder = self.model.encoder
        given = from_files.loaded_eval_set(eval_set, encoder, self.task, self.n_threads)
        with naming_eval_set():
            return self.examples(self.fm._labelled(*given, encoder))
