"""Train in rounds: survey the slices, then give the gradient solver a feed of them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pyspark import RDD, StorageLevel

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.solvers.rounds.feed import RoundsFeed
from fieldwise.solvers.rounds.merging import Columns
from fieldwise.solvers.rounds.slices import Hand, Slice, in_lot_order
from fieldwise.solvers.sgd.epochs import WithUnseenFeatures
from fieldwise.solvers.sgd.solver import fit_from
from fieldwise.solvers.sgd.workspace import Start, init_weights
from fieldwise.spark.capacity import require_task_memory
from fieldwise.spark.dealing import Layout
from fieldwise.spark.rounds import SparkRound
from fieldwise.spark.transport import fetched, only
from fieldwise.training.job import Fit, Job
from fieldwise.training.validation import has_enough_for_holdout


class _Survey(NamedTuple):
    """What the solver's defaults need to know of a slice."""

    n_rows: int
    n_features: int
    n_entries: int
    squares: float
    targets: np.ndarray
    """The distinct targets, rounded."""
    counts: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, part: Slice) -> "_Survey":
        examples, rows = part.examples, part.examples.rows
        squares = len(rows.features) if rows.values is None else np.vdot(rows.values, rows.values)
        targets, which = np.unique(np.round(16 * examples.targets) / 16, return_inverse=True)
        sums = np.bincount(which), np.bincount(which, examples.sample_weight)
        return cls(len(examples), len(part.features), len(rows.features), squares, targets, *sums)


def fit_in_rounds(hands: RDD, layout: Layout, job: Job) -> Fit:
    slices = hands.mapPartitionsWithIndex(_as_slice).persist(StorageLevel.MEMORY_AND_DISK)
    try:
        surveys = dict(fetched(slices.mapValues(_Survey.of)))
        counts = np.zeros(job.encoder.n_features, np.int64)

        def rounds(ranges: list[range], counts: np.ndarray | None) -> list[SparkRound]:
            filled = [[number for number in numbers if number in surveys] for numbers in ranges]
            return [
                SparkRound.counted(
                    only(slices, numbers),
                    sum(surveys[number].n_rows for number in numbers),
                    sum(surveys[number].n_features for number in numbers),
                    job.encoder.n_features,
                    counts,
                )
                for numbers in filled
                if numbers
            ]

        training, held = rounds(layout.training, counts), rounds(layout.held, counts)
        given = rounds(layout.validation, None)
        n_trained = [*layout.training, *layout.held][-1].stop
        start = _start(job, [one for number, one in surveys.items() if number < n_trained], counts)
        _require_memory(start, [*training, *held, *given], list(surveys.values()))
        assert isinstance(job.encoder, TableEncoder)
        columns = Columns(job.encoder.offsets, (counts / start.n_rows).astype(np.float32))
        everything, chosen, held_out, validation = (
            RoundsFeed(own, columns) for own in (training + held, training, held, given)
        )
        measured = WithUnseenFeatures(validation, counts) if given else None
        fit = fit_from(start, everything, lambda: (chosen, held_out), measured)
        background = (training + held)[0].background(fit.model, start.n_rows)
        return replace(fit, model=replace(fit.model, background=background))
    finally:
        slices.unpersist()


def _as_slice(number: int, hands: Iterable[Hand]) -> Iterator[tuple[int, Slice]]:
    if hands := list(hands):
        yield number, Slice.of(in_lot_order(hands))


def _start(job: Job, surveys: list[_Survey], counts: np.ndarray) -> Start:
    """Its job's examples are no rows, but a histogram of the targets."""
    n_rows, _, _, squares, *histograms = zip(*surveys, strict=True)
    rounded, row_counts, weights = map(np.concatenate, histograms)
    targets, which = np.unique(rounded, return_inverse=True)
    job = replace(
        job, train=replace(job.train, targets=targets, sample_weight=np.bincount(which, weights))
    )
    blank, n = init_weights(job), sum(n_rows)
    n_unusual = n - int(np.bincount(which, row_counts).max())
    return Start(
        job,
        blank,
        state={},
        counts=counts,
        pair_counts=np.zeros(0, np.int64),
        fresh=np.flatnonzero(counts),
        is_blank=True,
        row_size=float(sum(squares)) / n,
        n_rows=n,
        epoch_cost=math.inf,  # too slow for a search of settings
        can_hold_out=has_enough_for_holdout(n, n_unusual),
    )


def _require_memory(start: Start, rounds: list[SparkRound], surveys: list[_Survey]) -> None:
    """A task holds its round's features once, and its own a few times."""
    weights, has_duals = start.weights, start.job.settings.solver == "ftrl"
    feature_bytes = (weights.vectors[0].nbytes + 4 * weights.linear[0].nbytes) * (1 + has_duals)
    n_features = max(round_.n_touched for round_ in rounds)
    n_features += 4 * max(survey.n_features for survey in surveys)
    n_bytes = n_features * feature_bytes + 12 * max(survey.n_entries for survey in surveys)
    remedy = "lower n_factors, or raise min_frequency or rounds_per_epoch"
    require_task_memory(rounds[0].slices.context, n_bytes, "A round of training", remedy)
