"""From a data frame to a fitted estimator: encode on the executors, then train there."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from pyspark import RDD
from pyspark.sql import DataFrame

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.kernels.rows import MAX_FIELDS, NO_FIELDS, Rows
from fieldwise.model.model import Model
from fieldwise.progress import Progress, show_progress
from fieldwise.solvers.rounds.slices import Hand, in_lot_order
from fieldwise.solvers.sgd import solver
from fieldwise.solvers.sgd.workspace import init_weights
from fieldwise.spark.capacity import require_task_memory
from fieldwise.spark.census import fitted_encoder
from fieldwise.spark.dealing import Layout, dealt, default_workers
from fieldwise.spark.errors import marking_refusals, plain_refusals
from fieldwise.spark.labelled import Names, labelled
from fieldwise.spark.many_workers import fit_in_rounds
from fieldwise.spark.transport import Shipment, context_of, fetched
from fieldwise.training.background import attach_background
from fieldwise.training.examples import Examples
from fieldwise.training.job import Fit, Job
from fieldwise.training.settings import Settings
from fieldwise.training.solver_choice import select_solver

_NO_ROWS = Rows(np.zeros(1, np.int64), np.zeros(0, np.int32), None, NO_FIELDS)
_SMALLER = "lower n_factors, raise min_frequency or set hash_size"


def fit_on_spark(
    estimator: Any, frame: DataFrame, names: Names, n_workers: int | None, n_rounds: int | None
) -> None:
    """Fit `estimator`, an `FMClassifier` or an `FMRegressor`."""
    context, settings = context_of(frame), _get_settings(estimator)
    if not 0 < len(names.inputs) <= MAX_FIELDS:
        raise ValueError(f"there are {len(names.inputs):,} input columns, not 1 to {MAX_FIELDS:,}")
    settings.encoding.check_roles(names.inputs)
    with plain_refusals(), show_progress(estimator.verbose) as progress:
        data = labelled(frame, names, settings)
        encoder, task = fitted_encoder(data, settings.encoding), data.targets.task
        no_examples = Examples(_NO_ROWS, np.zeros(0), np.zeros(0), data.targets.mean_weight)
        job = Job.create(settings, task, encoder, no_examples, progress)
        job = replace(job, n_threads=1, hogwild=False)
        may_hold_out = settings.early_stopping is not False and not data.n_validation_rows
        n_workers = n_workers or default_workers(data)
        layout = Layout.of(
            data, n_workers, n_rounds, job.settings.validation_fraction if may_hold_out else 0
        )
        model_bytes = _model_bytes(job)
        with Shipment(context, encoder) as shipped:
            require_task_memory(context, 4 * shipped.n_bytes, "The vocabulary", _SMALLER)
            hands = dealt(data, shipped, settings.uses_fields, layout, job.seed)
            if n_workers == 1:
                n_rows = data.n_rows + data.n_validation_rows
                n_bytes = 4 * model_bytes + int(n_rows * (80 + 16 * data.row_length))
                require_task_memory(context, n_bytes, "Training with n_workers=1", _SMALLER)
                fit = _fit_on_one_worker(hands, job, shipped)
            else:
                fit = fit_in_rounds(hands, layout, job)
    estimator._fit, estimator._task = fit, task


def _get_settings(estimator: Any) -> Settings:
    settings = estimator._get_settings()
    if settings.solver not in ("auto", "adagrad", "ftrl"):
        raise ValueError(f"on Spark, solver is 'adagrad' or 'ftrl', not {settings.solver!r}")
    if settings.model == "poly2":
        raise ValueError("on Spark, model is 'linear', 'fm', 'ffm' or 'fwfm', not 'poly2'")
    model = "fm" if settings.model == "auto" else settings.model
    return replace(settings, model=model, solver=select_solver(settings).solver)


def _model_bytes(job: Job) -> int:
    """Raises `MemoryError` if the driver cannot hold the weights."""
    weights = init_weights(replace(job, train=Examples(_NO_ROWS, np.zeros(1), np.ones(1))))
    return weights.vectors.nbytes + 5 * weights.linear.nbytes


def _fit_on_one_worker(hands: RDD, job: Job, encoder: Shipment) -> Fit:
    """The fit that one machine makes, on an executor. The encoder does not travel again."""
    bare = replace(job, encoder=TableEncoder([]), progress=Progress())

    def fit(slices: Iterable[list[Hand]]) -> Iterator[Any]:
        train, *given = map(in_lot_order, slices)
        train = replace(train, mean_weight=bare.train.mean_weight)
        own = replace(bare, encoder=encoder.item, train=train, validation=next(iter(given), None))
        with marking_refusals():
            done = attach_background(solver.fit(own), own)
        yield done.model.weights, done.model.background, vars(done) | {"model": None}

    job.progress.start("Training on one worker", 1)
    [(weights, background, facts)] = fetched(hands.glom().coalesce(1).mapPartitions(fit))
    for figures in facts["history"]:
        job.progress.report(figures)
    return Fit(**facts | {"model": Model(job.encoder, weights, job.link, background=background)})
