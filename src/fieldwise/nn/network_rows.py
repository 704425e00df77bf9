"""A network's rows: read, split before its FM sees them, and encoded as that FM does."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fieldwise.encoding.tables import renumber_cell_errors
from fieldwise.estimators.exchange import encoded_rows
from fieldwise.estimators.fm import FMEstimator
from fieldwise.files.reader import LabelledRows
from fieldwise.files.scan import Scan
from fieldwise.interrupts import interruptible
from fieldwise.model.model import Model
from fieldwise.progress import Progress
from fieldwise.training import inputs
from fieldwise.training.build import weigh_rows
from fieldwise.training.examples import Examples
from fieldwise.training.inputs import (
    EvalSetError,
    FitArguments,
    open_eval_set,
    open_training_rows,
    unpack_eval_set,
)
from fieldwise.training.job import WarmStart
from fieldwise.training.task import Task, compute_class_weights
from fieldwise.training.validation import split_holdout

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
    previous = WarmStart(fm._fit, fm._task) if fm.__sklearn_is_fitted__() else None
    if eval_set is not None:
        eval_set = unpack_eval_set(eval_set, y if isinstance(y, str) else None)
    arguments = FitArguments(X, y, weights, eval_set, side_tables)
    with open_training_rows(arguments, fm._get_settings(), previous, progress) as (rows, eval_set):
        if isinstance(rows, Scan):
            require_in_memory(rows.n_rows, False)
        return rows, eval_set


@interruptible
def held_out(fm: FMEstimator, rows: LabelledRows, parameters: dict[str, Any]) -> np.ndarray | None:
    """Which rows to stop early on, if the parameters and the rows allow that."""
    _, y, weights = rows
    assert weights is not None
    task, counting = Task.from_targets(fm._get_settings().loss, y, weights), np.flatnonzero(weights)
    targets, stop_early = task.encode_targets(y)[counting], parameters["early_stopping"]
    if not (len(targets) >= _LEAST_ROWS_TO_HOLD_OUT if stop_early is None else stop_early):
        return None
    rest, held = split_holdout(
        targets,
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
    return LabelledRows(inputs.filter_rows(rows.data, kept), rows.y[kept], rows.weights[kept])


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
        targets = self.task.encode_targets(rows.y)
        by_class = compute_class_weights(class_weight, self.task.classes, targets, rows.weights)
        return replace(self, by_class=by_class)

    @interruptible
    def examples(self, rows: LabelledRows) -> Examples:
        assert rows.weights is not None
        targets = self.task.encode_targets(rows.y)
        weights = weigh_rows(rows.weights / rows.weights.max(), self.by_class, targets)
        prepared = self.model.encoder.prepare(rows.data)
        examples = Examples(encoded_rows(self.model, prepared, self.n_threads), targets, weights)
        if not weights.all():
            examples = examples.take(np.flatnonzero(weights))
        return replace(
            examples, sample_weight=examples.sample_weight / examples.sample_weight.mean()
        )

    @interruptible
    def of_eval_set(self, eval_set: Any) -> Examples:
        with open_eval_set(
            eval_set, self.model.encoder, self.task, self.fm._get_settings()
        ) as rows:
            return self.examples(rows)
