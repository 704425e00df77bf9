"""The plan of a fit on Spark: check the frame, fit the encoder, shuffle into shards, and train.

With one worker, an executor runs the ordinary single-machine fit. With several, the driver runs the
solver, and the executors train in rounds.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from pyspark import RDD, StorageLevel
from pyspark.sql import DataFrame

from fieldwise.encoding.table_encoder import TableEncoder, check_column_count
from fieldwise.kernels.rows import Rows
from fieldwise.model.model import Model
from fieldwise.model.weights import require_weights_memory
from fieldwise.progress import Progress, show_progress
from fieldwise.solvers.sgd import solver
from fieldwise.solvers.sgd.merging import ColumnLayout
from fieldwise.solvers.sgd.rounds import DistributedDataset, Shard, ShardPiece, concatenate_pieces
from fieldwise.solvers.sgd.workspace import (
    InitialState,
    count_dense_features,
    create_term,
    init_weights,
)
from fieldwise.spark.encoding import (
    ShardLayout,
    choose_n_workers,
    find_group_key,
    fit_encoder,
    shuffle_into_shards,
)
from fieldwise.spark.frames import ColumnNames, read_labelled_frame
from fieldwise.spark.rounds import SparkRound
from fieldwise.spark.transport import (
    LargeBroadcast,
    collect_in_pieces,
    get_context,
    require_task_memory,
    select_partitions,
    tag_user_errors,
    unwrap_user_errors,
)
from fieldwise.training.background import attach_background
from fieldwise.training.examples import Examples
from fieldwise.training.groups import GroupKey, Groups
from fieldwise.training.holdout import RowStructure, describe_holdout, has_enough_for_holdout
from fieldwise.training.job import Fit, Job
from fieldwise.training.settings import Settings
from fieldwise.training.solver_choice import select_solver

_SIZE_REMEDY = "lower n_factors, raise min_frequency or set hash_size"


def fit_on_spark(
    estimator: Any,
    frame: DataFrame,
    names: ColumnNames,
    n_workers: int | None,
    n_rounds: int | None,
) -> None:
    """Fit `estimator`, an `FMClassifier` or an `FMRegressor`."""
    context, settings = get_context(frame), _resolve_settings(estimator._get_settings())
    check_column_count(len(names.inputs))
    settings.encoding.check_roles(names.inputs)
    with unwrap_user_errors(), show_progress(estimator.verbose) as progress:
        data = read_labelled_frame(frame, names, settings)
        encoder, task = fit_encoder(data, settings.encoding), data.label_encoder.task
        no_rows = Examples(Rows.empty(), np.zeros(0), np.zeros(0), data.label_encoder.mean_weight)
        job = Job.create(settings, task, encoder, no_rows, progress)
        job = replace(job, n_threads=1, hogwild=False)
        term, n_features, n_outputs = create_term(job), encoder.n_features, job.link.n_outputs
        require_weights_memory(term, n_features, n_outputs)
        may_hold_out = settings.early_stopping is not False and not data.n_validation_rows
        fraction = settings.validation_fraction if may_hold_out else 0
        n_workers = n_workers or choose_n_workers(data)
        layout = ShardLayout.plan(data, n_workers, n_rounds, fraction)
        group_key = find_group_key(data) if may_hold_out else None
        with LargeBroadcast(context, encoder) as broadcast:
            require_task_memory(context, 4 * broadcast.n_bytes, "The vocabulary", _SIZE_REMEDY)
            pieces = shuffle_into_shards(
                data, broadcast, settings.uses_fields, layout, group_key, job.seed
            )
            if n_workers == 1:
                model_bytes = 4 * n_features * n_outputs * (term.stride + 5)  # a cell, and a weight
                n_rows = data.n_rows + data.n_validation_rows
                n_bytes = 4 * model_bytes + int(n_rows * (80 + 16 * data.row_length))
                require_task_memory(context, n_bytes, "Training with n_workers=1", _SIZE_REMEDY)
                fit, holdout = _fit_on_one_worker(pieces, job, broadcast, group_key)
            else:
                fit, holdout = _fit_in_rounds(pieces, job, layout, group_key)
    if "validation_loss" in fit.history[fit.best_iteration - 1]:
        flagged = f"the {data.n_validation_rows:,} rows that {names.is_validation!r} marks"
        description = flagged if data.n_validation_rows else holdout
        fit = replace(fit, chosen=fit.chosen | {"validation": description})
    estimator._fit, estimator._task = fit, task


def _resolve_settings(settings: Settings) -> Settings:
    if settings.solver not in ("auto", "adagrad", "ftrl"):
        raise ValueError(f"on Spark, solver is 'adagrad' or 'ftrl', not {settings.solver!r}")
    if settings.model == "poly2":
        raise ValueError("on Spark, model is 'linear', 'fm', 'ffm' or 'fwfm', not 'poly2'")
    model = "fm" if settings.model == "auto" else settings.model
    return replace(settings, model=model, solver=select_solver(settings).solver)


def _fit_on_one_worker(
    pieces: RDD, job: Job, encoder: LargeBroadcast[TableEncoder], group_key: GroupKey | None
) -> tuple[Fit, str]:
    """Fit on one executor, and describe the holdout.

    The executor has the encoder, so that travels with neither the job nor the fit.
    """
    light_job = replace(job, encoder=TableEncoder([]), progress=Progress())

    def fit_shards(shards: Iterable[list[ShardPiece]]) -> Iterator[tuple[Any, ...]]:
        train, *validation = map(concatenate_pieces, shards)
        groups = None
        if group_key:
            groups = Groups.from_labels(pa.array(train.group_hashes), None, train.targets)
            groups = replace(groups, description=group_key.description)
        local_job = replace(
            light_job,
            encoder=encoder.value,
            train=replace(train, mean_weight=light_job.train.mean_weight),
            validation=validation[0] if validation else None,
            structure=RowStructure(groups),
        )
        with tag_user_errors():
            fit = attach_background(solver.fit(local_job), local_job)
        record = fit.solver, fit.history, fit.best_iteration, fit.chosen, fit.state
        yield fit.model.weights, fit.model.background, record, local_job.describe_validation()

    job.progress.start("Training on one worker", 1)
    result = pieces.glom().coalesce(1).mapPartitions(fit_shards)
    [(weights, background, record, holdout)] = collect_in_pieces(result)
    fit = Fit(Model(job.encoder, weights, job.link, background=background), *record)
    for metrics in fit.history:
        job.progress.report(metrics)
    return fit, holdout


class _ShardSummary(NamedTuple):
    """What the driver needs to know of a shard, for the solver's defaults and memory checks."""

    n_rows: int
    n_features: int
    n_entries: int
    sum_of_squares: float
    targets: np.ndarray
    """The distinct targets, rounded."""
    target_counts: np.ndarray
    target_weights: np.ndarray

    @classmethod
    def from_shard(cls, shard: Shard) -> Self:
        examples, rows = shard.examples, shard.examples.rows
        targets, bins = np.unique(np.round(16 * examples.targets) / 16, return_inverse=True)
        sizes = len(examples), len(shard.features), len(rows.features)
        counts, weights = np.bincount(bins), np.bincount(bins, examples.sample_weight)
        return cls(*sizes, rows.sum_of_squares(), targets, counts, weights)


def _fit_in_rounds(
    pieces: RDD, job: Job, layout: ShardLayout, group_key: GroupKey | None
) -> tuple[Fit, str]:
    """Fit on several executors, and describe the holdout."""
    shards = pieces.mapPartitionsWithIndex(_assemble_shard).persist(StorageLevel.MEMORY_AND_DISK)
    try:
        summaries = dict(collect_in_pieces(shards.mapValues(_ShardSummary.from_shard)))
        n_features = job.encoder.n_features
        counts = np.zeros(n_features, np.int64)

        def create_rounds(spans: list[range], counts: np.ndarray | None) -> list[SparkRound]:
            rounds = []
            for span in spans:
                if numbers := [number for number in span if number in summaries]:  # not empty
                    n_rows = sum(summaries[number].n_rows for number in numbers)
                    n_held = sum(summaries[number].n_features for number in numbers)
                    rdd = select_partitions(shards, numbers)
                    rounds.append(SparkRound.from_shards(rdd, n_rows, n_held, n_features, counts))
            return rounds

        train = create_rounds(layout.training, counts)
        holdout = create_rounds(layout.holdout, counts)
        validation = create_rounds(layout.validation, None)
        trained = [summaries[at] for at in summaries if at < layout.first_validation_shard]
        initial = _create_initial_state(job, trained, counts)
        _require_round_memory(initial, [*train, *holdout, *validation], list(summaries.values()))
        columns = ColumnLayout(job.encoder.offsets, (counts / initial.n_rows).astype(np.float32))
        fit = solver.fit_dataset(
            initial,
            DistributedDataset(train + holdout, columns),
            lambda: (DistributedDataset(train, columns), DistributedDataset(holdout, columns)),
            DistributedDataset(validation, columns, is_eval_set=True) if validation else None,
        )
        background = (train + holdout)[0].compute_background(fit.model, initial.n_rows)
        description = describe_holdout(sum(round_.n_rows for round_ in holdout), group_key)
        return replace(fit, model=replace(fit.model, background=background)), description
    finally:
        shards.unpersist()


def _assemble_shard(number: int, pieces: Iterable[ShardPiece]) -> Iterator[tuple[int, Shard]]:
    if pieces := list(pieces):
        yield number, Shard.from_examples(concatenate_pieces(pieces))


def _create_initial_state(
    job: Job, summaries: list[_ShardSummary], counts: np.ndarray
) -> InitialState:
    """The driver has no rows, so a weighted histogram of the targets stands in for `job.train`."""
    shard_rows, _, _, squares, *histograms = zip(*summaries, strict=True)
    shard_targets, target_counts, target_weights = map(np.concatenate, histograms)
    targets, bins = np.unique(shard_targets, return_inverse=True)
    train = replace(job.train, targets=targets, sample_weight=np.bincount(bins, target_weights))
    job, n_rows = replace(job, train=train), sum(shard_rows)
    n_minority_rows = n_rows - int(np.bincount(bins, target_counts).max())
    return InitialState(
        job,
        init_weights(job),
        optimiser_state={},
        is_warm_start=False,
        counts=counts,
        pair_counts=np.zeros(0, np.int64),
        new_features=np.flatnonzero(counts),
        n_rows=n_rows,
        row_size=float(sum(squares)) / n_rows,
        n_dense_features=count_dense_features(counts, n_rows),
        epoch_cost=math.inf,  # too slow for a hyperparameter search
        can_hold_out=has_enough_for_holdout(n_rows, n_minority_rows),
    )


def _require_round_memory(
    initial: InitialState, rounds: list[SparkRound], summaries: list[_ShardSummary]
) -> None:
    """A task holds its round's features once, and its shard's a few times."""
    weights, has_duals = initial.weights, initial.job.settings.solver == "ftrl"
    feature_bytes = (weights.vectors[0].nbytes + 4 * weights.linear[0].nbytes) * (1 + has_duals)
    n_features = max(round_.n_active_features for round_ in rounds)
    n_features += 4 * max(summary.n_features for summary in summaries)
    n_bytes = n_features * feature_bytes + 12 * max(summary.n_entries for summary in summaries)
    remedy = "lower n_factors, or raise min_frequency or rounds_per_epoch"
    require_task_memory(rounds[0].shards.context, n_bytes, "A round of training", remedy)
