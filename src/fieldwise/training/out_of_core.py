"""Prepare out-of-core training, on files whose rows do not fit in memory.

The `Scan` has parsed them into a temporary file. A first pass over that counts ids and weights. A
second encodes the rows and shuffles them into windows, which SGD reads in every epoch.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.encoding.value_counts import SparseValueCounts, TableValueCounts, count_new_ids
from fieldwise.files.reader import LabelledRows
from fieldwise.files.scan import Scan
from fieldwise.kernels.threads import map_in_order
from fieldwise.progress import Progress
from fieldwise.training.examples import Examples, ShuffledWindows
from fieldwise.training.holdout import choose_validation_fraction
from fieldwise.training.inputs import create_sparse_encoder, filter_rows, fit_encoder
from fieldwise.training.settings import Settings
from fieldwise.training.task import Task, apply_class_weights, compute_class_weights

_MIN_COUNTED_IDS = 1 << 20
_BYTES_PER_ID = 80
_WINDOWS_IN_MEMORY = 8
"""One trains while one is read, each in two copies, and the allocator keeps some more."""
_MAX_WINDOW_BYTES = 256 << 20


class FirstPass(NamedTuple):
    """What the first pass finds."""

    encoder: Encoder
    new_to_old: np.ndarray
    class_weights: np.ndarray | None
    n_rows: int
    """Those whose weight is not zero."""
    mean_weight: float


def run_first_pass(
    scan: Scan, task: Task, previous: Encoder | None, settings: Settings, progress: Progress
) -> FirstPass:
    """Build the vocabularies, or extend those of `previous`, and sum weights."""
    counter = _create_counter(scan, task, previous, settings)
    n_classes = 1 if task.classes is None else len(task.classes)
    counts, totals = np.zeros(n_classes), np.zeros(n_classes)
    progress.start("Counting ids", scan.n_rows)
    for batch in scan.batches():
        data, targets, weights = _drop_weightless_rows(batch, task, None)
        counter.add(data, settings.n_threads)
        classes = targets.astype(np.intp) if n_classes > 1 else np.zeros(len(targets), np.intp)
        counts += np.bincount(classes, minlength=n_classes)
        totals += np.bincount(classes, weights, n_classes)
        progress.advance(len(batch.y))
    classes = np.arange(n_classes)
    class_weights = compute_class_weights(settings.class_weight, task.classes, classes, totals)
    totals = apply_class_weights(totals, class_weights, classes)
    if not (n_rows := int(counts[totals > 0].sum())):
        raise ValueError("every row has a weight of zero")
    encoder, new_to_old = counter.build_encoder(settings.encoding)
    return FirstPass(encoder, new_to_old, class_weights, n_rows, totals.sum() / n_rows)


def shuffle_into_windows(
    scan: Scan, task: Task, first_pass: FirstPass, settings: Settings, progress: Progress
) -> ShuffledWindows:
    """The second pass: encode and shuffle the rows. It frees the scan's spool as it goes."""
    encoder, with_fields, n_threads = first_pass.encoder, settings.uses_fields, settings.n_threads

    def encode_batch(batch: LabelledRows) -> Examples:
        data, targets, weights = _drop_weightless_rows(batch, task, first_pass.class_weights)
        progress.advance(len(batch.y))
        rows = encoder.encode(data, with_fields)
        return Examples(rows, targets, weights / first_pass.mean_weight)

    window_rows = _choose_window_rows(scan, encoder, with_fields)
    fraction = settings.validation_fraction or choose_validation_fraction(first_pass.n_rows)
    n_holdout = min(int(fraction * first_pass.n_rows), 2 * window_rows)
    progress.start("Encoding and shuffling", scan.n_rows)
    batches = map_in_order(
        encode_batch, scan.batches(is_last_pass=True), n_threads, ahead=n_threads
    )
    return ShuffledWindows(batches, first_pass.n_rows, n_holdout, window_rows)


def _choose_window_rows(scan: Scan, encoder: Encoder, with_fields: bool) -> int:
    """As many rows as the files' memory allows, judging by the scan's sample, which it frees."""
    data, y, _ = scan.take_rows()
    sample = encoder.encode_span(data, (0, min(2000, len(y))), with_fields)
    row_bytes = 40 + sum(array.nbytes for array in sample if array is not None) / sample.n_rows
    window_bytes = min(scan.reader.files.memory_bytes / _WINDOWS_IN_MEMORY, _MAX_WINDOW_BYTES)
    return max(1, int(window_bytes / row_bytes))


def _create_counter(
    scan: Scan, task: Task, previous: Encoder | None, settings: Settings
) -> TableValueCounts | SparseValueCounts:
    max_ids = max(_MIN_COUNTED_IDS, scan.reader.files.memory_bytes // _BYTES_PER_ID)
    if previous:
        return count_new_ids(previous, max_ids)
    sample = scan.rows.data
    if isinstance(sample, SparseRows):
        empty = create_sparse_encoder(sample, settings)
        may_centre = settings.fit_linear and sample.has_values
        return SparseValueCounts(empty, max_ids, settings.fields, sample if may_centre else None)
    scalar_targets = task.to_scalar_targets(task.encode_targets(scan.rows.y))
    settings = replace(settings, encoding=replace(settings.encoding, n_rows=scan.n_rows))
    return TableValueCounts.from_sample(fit_encoder(sample, scalar_targets, settings), max_ids)


def _drop_weightless_rows(
    batch: LabelledRows, task: Task, class_weights: np.ndarray | None
) -> tuple[Any, np.ndarray, np.ndarray]:
    """The data, targets and weights of the batch's rows whose weight is not zero."""
    targets = task.encode_targets(batch.y)
    weights = np.ones(len(targets)) if batch.weights is None else batch.weights
    weights = apply_class_weights(weights, class_weights, targets)
    if (is_used := weights > 0).all():
        return batch.data, targets, weights
    return filter_rows(batch.data, is_used), targets[is_used], weights[is_used]
