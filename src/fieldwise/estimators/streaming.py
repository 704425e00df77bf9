"""Prepare a fit on rows that do not fit in memory.

The scan has parsed them into a temporary file. One pass over that counts ids and weights; a second
encodes the rows and deals them into windows, which a gradient solver reads in every epoch.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.sparse_encoder import SparseEncoder
from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.value_counts import SparseValueCounts, TableValueCounts
from fieldwise.estimators import inputs
from fieldwise.estimators.settings import encoding_settings
from fieldwise.estimators.targets import class_weights
from fieldwise.estimators.tasks import Task
from fieldwise.files.reader import LabelledRows
from fieldwise.files.scan import Scan
from fieldwise.kernels.threads import map_in_order, resolve_n_jobs
from fieldwise.progress import Progress
from fieldwise.solvers.examples import Examples
from fieldwise.solvers.job import Fit, Job
from fieldwise.solvers.spill import Spill
from fieldwise.solvers.table import chosen_solver, resolved
from fieldwise.solvers.validation import default_fraction

_LEAST_IDS = 1 << 20
_BYTES_PER_ID = 80
_WINDOWS_IN_MEMORY = 8
"""One trains and one is read, each in two copies, and the allocator keeps some more."""
_MOST_WINDOW_BYTES = 256 << 20


class Counted(NamedTuple):
    encoder: Encoder
    new_to_old: np.ndarray
    by_class: np.ndarray | None
    n_rows: int
    """Those whose weight is not zero."""
    mean_weight: float


def job(
    estimator: Any,
    scan: Scan,
    eval_set: Any,
    classes: Any,
    previous: Fit | None,
    parameters: dict[str, Any],
    progress: Progress,
) -> tuple[Job, Task, np.ndarray]:
    """As the estimator's own `_job`."""
    parameters = parameters | {"solver": chosen_solver(parameters)}
    if previous:
        task = estimator._task.continued(scan.rows.y, classes)
    else:
        labels = scan.targets if classes is None else classes
        task = estimator._new_task(scan.rows.y, np.ones(len(scan.rows.y)), labels)
    task = replace(task, target=scan.reader.request.target or task.target)
    found = counted(scan, task, previous.model.encoder if previous else None, parameters, progress)
    spill = _spilled(scan, task, found, parameters, progress)
    pa.default_memory_pool().release_unused()  # training does without Arrow
    sample = replace(spill.window(int(np.argmax(spill.sizes))), mean_weight=found.mean_weight)
    job = estimator._job_on(
        sample, eval_set, found.encoder, task, found.by_class, parameters, progress
    )
    return resolved(replace(job, spill=spill)), task, found.new_to_old


def counted(
    scan: Scan, task: Task, previous: Encoder | None, parameters: dict[str, Any], progress: Progress
) -> Counted:
    settings, n_threads = encoding_settings(parameters), resolve_n_jobs(parameters["n_jobs"])
    census = _census(scan, task, previous, parameters, n_threads)
    n_classes = 1 if task.classes is None else len(task.classes)
    counts, totals = np.zeros(n_classes), np.zeros(n_classes)
    progress.start("Counting ids", scan.n_rows)
    for batch in scan.batches():
        data, targets, weights = _weighted_rows(batch, task, None)
        census.add(data, n_threads)
        classes = targets.astype(np.intp) if n_classes > 1 else np.zeros(len(targets), np.intp)
        counts += np.bincount(classes, minlength=n_classes)
        totals += np.bincount(classes, weights, n_classes)
        progress.advance(len(batch.y))
    by_class = class_weights(
        parameters.get("class_weight"), task.classes, np.arange(n_classes), totals
    )
    totals *= 1 if by_class is None else by_class
    if not (n_rows := int(counts[totals > 0].sum())):
        raise ValueError("every row has a weight of zero")
    encoder, new_to_old = census.result(settings)
    return Counted(encoder, new_to_old, by_class, n_rows, totals.sum() / n_rows)


def _spilled(
    scan: Scan, task: Task, found: Counted, parameters: dict[str, Any], progress: Progress
) -> Spill:
    with_fields = inputs.needs_fields(parameters)

    def encoded(batch: LabelledRows) -> Examples:
        data, targets, weights = _weighted_rows(batch, task, found.by_class)
        progress.advance(len(batch.y))
        return Examples(
            found.encoder.encode(data, with_fields), targets, weights / found.mean_weight
        )

    def batches() -> Iterator[Examples]:
        progress.start("Encoding and shuffling", scan.n_rows)
        n_threads = resolve_n_jobs(parameters["n_jobs"])
        return map_in_order(encoded, scan.batches(free_room=True), n_threads, ahead=n_threads)

    data, y, _ = scan.take_rows()
    sample = found.encoder.encode_span(data, (0, min(2000, len(y))), with_fields)
    del data
    row_bytes = 40 + sum(array.nbytes for array in sample if array is not None) / sample.n_rows
    room = min(scan.reader.files.memory_bytes / _WINDOWS_IN_MEMORY, _MOST_WINDOW_BYTES)
    window_rows = max(1, int(room / row_bytes))
    fraction = parameters["validation_fraction"] or default_fraction(found.n_rows)
    n_held = min(int(fraction * found.n_rows), 2 * window_rows)
    return Spill(batches(), found.n_rows, n_held, window_rows)


def _census(
    scan: Scan, task: Task, previous: Encoder | None, parameters: dict[str, Any], n_threads: int
) -> TableValueCounts | SparseValueCounts:
    most_ids = max(_LEAST_IDS, scan.reader.files.memory_bytes // _BYTES_PER_ID)
    if isinstance(previous, TableEncoder):
        return TableValueCounts(previous, most_ids)
    if isinstance(previous, SparseEncoder):
        return SparseValueCounts(previous, most_ids, None, None)
    sample, settings = scan.rows.data, encoding_settings(parameters)
    if isinstance(sample, SparseRows):
        blank = inputs.blank_sparse_encoder(sample, settings, parameters)
        may_centre = parameters["fit_linear"] and sample.has_values
        return SparseValueCounts(
            blank, most_ids, parameters["fields"], sample if may_centre else None
        )
    hints = task.hints(task.targets(scan.rows.y))
    encoder = inputs.new_encoder(sample, hints, settings, parameters, n_threads)
    assert isinstance(encoder, TableEncoder)
    return TableValueCounts.from_sample(encoder, most_ids)


def _weighted_rows(
    batch: LabelledRows, task: Task, by_class: np.ndarray | None
) -> tuple[Any, np.ndarray, np.ndarray]:
    """The data, targets and weights of the rows that count."""
    targets = task.targets(batch.y)
    weights = np.ones(len(targets)) if batch.weights is None else batch.weights
    if by_class is not None:
        weights = weights * by_class[targets.astype(np.intp)]
    if (kept := weights > 0).all():
        return batch.data, targets, weights
    return inputs.rows_of(batch.data, kept), targets[kept], weights[kept]
