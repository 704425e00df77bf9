"""Prepare out-of-core training, on files whose rows do not fit in memory.

The `Scan` has parsed them into a temporary file. A first pass over that counts ids and weights, and
samples whole groups. A second encodes the rows, tells the holdout from the others, and shuffles
them into windows, which SGD reads in every epoch.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.encoding.value_counts import SparseValueCounts, TableValueCounts, count_new_ids
from fieldwise.files.reader import LabelledRows, concatenate_labelled_rows
from fieldwise.files.scan import Scan
from fieldwise.kernels.threads import map_in_order
from fieldwise.progress import Progress
from fieldwise.spool import Spool
from fieldwise.training.examples import HOLDOUT_WINDOW_SCALE, Examples, ShuffledWindows
from fieldwise.training.groups import (
    GroupKey,
    GroupSampling,
    estimate_column_sizes,
    hash_columns,
    to_unit_interval,
)
from fieldwise.training.holdout import (
    FIRST_BATCH_SEED,
    HoldoutRule,
    RowStructure,
    choose_validation_fraction,
)
from fieldwise.training.inputs import create_sparse_encoder, filter_labelled_rows, fit_encoder
from fieldwise.training.outliers import Bounds
from fieldwise.training.settings import Settings
from fieldwise.training.task import Task, apply_class_weights, compute_class_weights

_MIN_COUNTED_IDS = 1 << 20
_BYTES_PER_ID = 80
_WINDOWS_IN_MEMORY = 8
"""One trains while one is read, each in two copies, and the allocator keeps some more."""
_MAX_WINDOW_BYTES = 256 << 20


class Stream(NamedTuple):
    """What both passes work with."""

    scan: Scan
    task: Task
    bounds: Bounds
    settings: Settings
    progress: Progress

    def prepare(self, batch: LabelledRows, class_weights: np.ndarray | None) -> LabelledRows:
        """The batch's rows whose weight is not zero, with their targets encoded."""
        data, y, weights = self.bounds.apply(batch)
        assert weights is not None
        targets = self.task.encode_targets(y)
        weights = apply_class_weights(weights, class_weights, targets)
        return filter_labelled_rows(LabelledRows(data, targets, weights), weights > 0)


class FirstPass(NamedTuple):
    """What the first pass finds."""

    encoder: Encoder
    new_to_old: np.ndarray
    class_weights: np.ndarray | None
    n_rows: int
    """Those whose weight is not zero."""
    mean_weight: float
    group_key: GroupKey | None


def run_first_pass(
    stream: Stream, previous: Encoder | None, groups: str | None, holds_out: bool
) -> FirstPass:
    """Build the vocabularies, or extend those of `previous`, sum weights, and look for groups."""
    scan, task, _, settings, progress = stream
    group_key = None if groups is None else GroupKey.from_name(scan.rows.data, groups)
    sampler = _GroupSampler(scan) if holds_out and groups is None else None
    counter = _create_counter(scan, task, previous, settings)
    n_classes = 1 if task.classes is None else len(task.classes)
    counts, totals = np.zeros(n_classes), np.zeros(n_classes)
    progress.start("Counting ids", scan.n_rows)
    for batch in scan.batches():
        data, targets, weights = rows = stream.prepare(batch, None)
        counter.add(data, settings.n_threads)
        if sampler:
            sampler.add(rows)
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
    group_key = sampler.find_key() if sampler else group_key
    return FirstPass(encoder, new_to_old, class_weights, n_rows, totals.sum() / n_rows, group_key)


class _GroupSampler:
    """Gathers the samples of a `GroupSampling`, none of them larger than the scan's own."""

    def __init__(self, scan: Scan) -> None:
        sizes, self._name = estimate_column_sizes(scan.rows.data, scan.n_rows), scan.reader.name
        self._sampling = GroupSampling.plan(sizes, scan.n_rows, len(scan.rows.y))
        self._samples = [Spool() for _ in self._sampling.keys]
        self._sizes = [0] * len(self._samples)

    def add(self, rows: LabelledRows) -> None:
        keys, rate, max_rows = self._sampling
        for at, names in enumerate(keys):
            if self._sizes[at] < max_rows:
                is_sampled = to_unit_interval(hash_columns(rows.data, names)) < rate
                self._samples[at].append(filter_labelled_rows(rows, is_sampled))
                self._sizes[at] += int(np.count_nonzero(is_sampled))

    def find_key(self) -> GroupKey | None:
        batches = ([spool[at] for at in range(len(spool))] for spool in self._samples)
        samples = (concatenate_labelled_rows(sample, self._name)[:2] for sample in batches)
        return self._sampling.find_key(samples)


def shuffle_into_windows(
    stream: Stream, first_pass: FirstPass, holds_out: bool
) -> tuple[ShuffledWindows, str]:
    """The second pass, which frees the scan's spool as it goes. The text describes the holdout."""
    scan, _, _, settings, progress = stream
    encoder, with_fields, n_threads = first_pass.encoder, settings.uses_fields, settings.n_threads
    window_rows, n_rows = _choose_window_rows(scan, encoder, with_fields), first_pass.n_rows
    fraction = settings.validation_fraction or choose_validation_fraction(n_rows)
    fraction = min(fraction, HOLDOUT_WINDOW_SCALE * window_rows / n_rows) * holds_out
    rule = _fit_holdout_rule(stream, first_pass, fraction)
    counts = []

    def encode_batch(numbered: tuple[int, LabelledRows]) -> tuple[Examples, Examples]:
        number, batch = numbered
        data, targets, weights = stream.prepare(batch, first_pass.class_weights)
        assert weights is not None
        examples = Examples(
            encoder.encode(data, with_fields), targets, weights / first_pass.mean_weight
        )
        hashes = rule.hash_rows(data, seed=number)
        is_random, is_latest = rule.select(data, hashes)
        counts.append(np.count_nonzero([is_random, is_latest], axis=1))
        progress.advance(len(batch.y))
        is_held_out = is_random | is_latest
        grouped = replace(examples, group_hashes=hashes if rule.key else None)
        train, holdout = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
        return examples.take(train), grouped.take(holdout)

    progress.start("Encoding and shuffling", scan.n_rows)
    batches = enumerate(scan.batches(is_last_pass=True), start=FIRST_BATCH_SEED)
    encoded = map_in_order(encode_batch, batches, n_threads, ahead=n_threads)
    windows = ShuffledWindows(encoded, n_rows, window_rows)
    description = rule.describe(*np.sum(counts, axis=0).tolist())
    if len(windows.holdout.sizes) > 1:
        description = f"a sample of {windows.holdout.sizes[0]:,} from {description}"
    return windows, description


def _fit_holdout_rule(stream: Stream, first_pass: FirstPass, fraction: float) -> HoldoutRule:
    """This takes the scan's sample, and so frees it."""
    scan, class_weights = stream.scan, first_pass.class_weights
    sample = stream.prepare(scan.take_rows(), class_weights).data
    if fraction == 0 or sample.shape[0] == 0:
        return HoldoutRule(threshold=fraction)

    def read_batches() -> Iterator[Any]:
        stream.progress.start("Finding the latest groups", scan.n_rows)
        for batch in scan.batches():
            yield stream.prepare(batch, class_weights).data
            stream.progress.advance(len(batch.y))

    encoding, key = stream.settings.encoding, first_pass.group_key
    return HoldoutRule.fit(sample, read_batches(), encoding, fraction, key)


def _choose_window_rows(scan: Scan, encoder: Encoder, with_fields: bool) -> int:
    """As many rows as the files' memory allows, judging by the scan's sample."""
    data, y, _ = scan.rows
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
    is_forecast = RowStructure.find_times(sample, settings.encoding).is_forecast
    encoding = replace(settings.encoding, n_rows=scan.n_rows, is_forecast=is_forecast)
    settings = replace(settings, encoding=encoding)
    return TableValueCounts.from_sample(fit_encoder(sample, scalar_targets, settings), max_ids)
