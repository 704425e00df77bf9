"""The steps of a network's `fit`: read the rows, hold some out, pretrain an FM, train the network.

Embeddings leak the targets of the rows that they were fitted to. So the holdout is split off before
the FM trains. A fitted FM from the user may have seen any row: then a proxy FM, trained without the
holdout, chooses the epochs and the calibration, and the network is refitted from the user's FM.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fieldwise.encoding.tables import renumber_cell_errors
from fieldwise.estimators.base import is_fitted
from fieldwise.estimators.exchange import encode_with_fields, get_warm_start, require_model
from fieldwise.estimators.fm import FMEstimator
from fieldwise.files.reader import LabelledRows
from fieldwise.files.scan import Scan
from fieldwise.interrupts import interruptible
from fieldwise.kernels.threads import resolve_n_jobs
from fieldwise.model.model import Model
from fieldwise.model.network import NETWORK_SOLVER
from fieldwise.model.terms import TERMS
from fieldwise.model.weights import Weights
from fieldwise.nn.network_training import NetworkSettings, train_network
from fieldwise.nn.training_loop import (
    TrainingLoop,
    choose_batch_size,
    randomise_weights,
    refuse_out_of_core,
)
from fieldwise.progress import Progress, show_progress
from fieldwise.solvers.sgd import solver as sgd
from fieldwise.training.build import weigh_rows
from fieldwise.training.examples import Examples
from fieldwise.training.holdout import RowStructure, check_holdout
from fieldwise.training.inputs import (
    EvalSetError,
    FitArguments,
    filter_rows,
    open_eval_set,
    open_training_rows,
    unpack_eval_set,
)
from fieldwise.training.job import Fit, Job
from fieldwise.training.settings import Settings
from fieldwise.training.task import Task, compute_class_weights

_FACTOR_MODELS = ("fm", "ffm", "fwfm")
_MIN_ROWS_FOR_HOLDOUT = 20
"""Far fewer than for an FM: without early stopping, a network memorises any rows."""
_RANDOM_STD = 0.01
"""Of embeddings that are not pretrained."""
_MIN_DROPOUT, _MAX_DROPOUT = 0.03, 0.3
"""The range of the default rate. One that would be smaller is 0."""


def fit_network(
    fm: FMEstimator, arguments: FitArguments, settings: NetworkSettings
) -> tuple[Fit, Task]:
    """Fit a network on the embeddings of `fm`, which is fitted here unless it is already."""
    fm_settings, was_fitted = fm._get_settings(), is_fitted(fm)
    with show_progress(settings.verbose) as progress:
        rows, eval_set = _read_rows(fm, fm_settings, arguments, progress)
    train_rows = rows
    is_held_out = _select_holdout(rows, fm_settings, settings) if eval_set is None else None
    if is_held_out is not None:
        train_rows, eval_set = _take_rows(rows, ~is_held_out), _take_rows(rows, is_held_out)

    with _locate_errors(rows, is_held_out):
        if not was_fitted:
            fm.fit(*train_rows, eval_set, side_tables=arguments.side_tables)
            fm._task = replace(fm._task, target=arguments.target)
        model = _get_initial_model(fm, settings, arguments.side_tables if was_fitted else None)
        task = replace(fm._task, link=model.link, target=arguments.target or fm._task.target)
        class_weights = _weigh_classes(rows, task, settings, fm_settings)
        encoder = _ExampleEncoder(model, task, class_weights, resolve_n_jobs(settings.n_jobs))
        train = encoder.encode(train_rows)
        validation = None if eval_set is None else encoder.encode_eval_set(eval_set, fm_settings)

    with show_progress(settings.verbose) as progress:
        needs_proxy = was_fitted and is_held_out is not None
        start = model
        if needs_proxy:
            start = _fit_proxy_fm(model, task, train, validation, settings, progress)
        dropout = settings.dropout
        if dropout is None:
            dropout = _choose_dropout(start, validation or train)
        settings = replace(settings, dropout=dropout)
        if not settings.pretrain:
            start = _create_random_fm(model, train, settings)
        loop = _plan_loop(train, validation, settings, progress)
        trained = train_network(start, train, validation, settings, loop)
        network, history, best_epoch, calibration = trained
        if needs_proxy:
            loop = replace(loop, max_iter=best_epoch, early_stopping=False)
            all_rows = encoder.encode(rows)
            network = train_network(model, all_rows, None, settings, loop, calibration).network
    chosen = {"dropout": float(dropout), "learning_rate": float(settings.learning_rate)}
    return Fit(network, NETWORK_SOLVER, history, best_epoch, chosen), task  # type: ignore[arg-type]


@interruptible
def _read_rows(
    fm: FMEstimator, fm_settings: Settings, arguments: FitArguments, progress: Progress
) -> tuple[LabelledRows, Any]:
    """The checked rows, and any `eval_set`, which inherits their target name and file options."""
    if arguments.eval_set is not None:
        eval_set = unpack_eval_set(arguments.eval_set, arguments.target)
        arguments = arguments._replace(eval_set=eval_set)
    previous = get_warm_start(fm)
    with open_training_rows(arguments, fm_settings, previous, progress) as (rows, eval_set):
        if isinstance(rows, Scan):
            refuse_out_of_core(rows.n_rows)
        return rows, eval_set


@interruptible
def _select_holdout(
    rows: LabelledRows, fm_settings: Settings, settings: NetworkSettings
) -> np.ndarray | None:
    """A mask of the rows to hold out for early stopping, or None if there is to be none."""
    assert rows.weights is not None
    loss = fm_settings.loss
    task, weighted = Task.from_targets(loss, rows.y, rows.weights), np.flatnonzero(rows.weights)
    targets, early_stopping = task.encode_targets(rows.y)[weighted], settings.early_stopping
    if early_stopping is None:
        early_stopping = len(targets) >= _MIN_ROWS_FOR_HOLDOUT
    if not early_stopping:
        return None
    rng = np.random.default_rng(settings.seed)
    data = rows.data if rows.weights.all() else filter_rows(rows.data, rows.weights > 0)
    structure = RowStructure.find(data, targets, fm_settings.encoding, groups=None)
    strata = targets * (not loss)
    train, holdout, *_ = structure.split(strata, settings.validation_fraction, rng)
    if task.classes is not None:  # the FM must see every class
        holdout = holdout[np.isin(targets[holdout], targets[train])]
    check_holdout(len(targets) - len(holdout), len(holdout))
    is_held_out = np.zeros(len(rows.y), bool)
    is_held_out[weighted[holdout]] = True
    return is_held_out


@interruptible
def _take_rows(rows: LabelledRows, mask: np.ndarray) -> LabelledRows:
    assert rows.weights is not None
    return LabelledRows(filter_rows(rows.data, mask), rows.y[mask], rows.weights[mask])


@contextmanager
def _locate_errors(rows: LabelledRows, is_held_out: np.ndarray | None) -> Iterator[None]:
    """Make errors in the training part or the holdout name the row of the user's whole table."""
    try:
        with renumber_cell_errors(None if is_held_out is None else ~is_held_out, rows.data):
            yield
    except EvalSetError as error:
        if is_held_out is None or error.__cause__ is None:
            raise
        with renumber_cell_errors(is_held_out, rows.data):
            raise error.__cause__ from None


def _get_initial_model(fm: FMEstimator, settings: NetworkSettings, side_tables: Any) -> Model:
    """The encoder, weights and link of the fitted `fm`, if the network can start from them."""
    model = fm._get_model(side_tables)
    if settings.pretrain and settings.is_deepfm:
        require_model(fm, _FACTOR_MODELS)
    elif settings.pretrain and model.weights.kind not in _FACTOR_MODELS:
        raise ValueError(f"fm is {fm.model_!r}, which has no factors: fit it with model='fm'")
    return Model(model.encoder, model.weights, model.link.as_trainable())


def _weigh_classes(
    rows: LabelledRows, task: Task, settings: NetworkSettings, fm_settings: Settings
) -> np.ndarray | None:
    """The weight of each class, by the network's `class_weight` or else by its FM's."""
    assert rows.weights is not None
    class_weight = settings.class_weight
    if class_weight is None:
        class_weight = fm_settings.class_weight
    targets = task.encode_targets(rows.y)
    return compute_class_weights(class_weight, task.classes, targets, rows.weights)


@dataclass(frozen=True)
class _ExampleEncoder:
    """Encodes labelled rows as examples for a fitted `model`, without those of zero weight."""

    model: Model
    task: Task
    class_weights: np.ndarray | None
    n_threads: int

    @interruptible
    def encode(self, rows: LabelledRows) -> Examples:
        assert rows.weights is not None
        targets = self.task.encode_targets(rows.y)
        weights = weigh_rows(rows.weights / rows.weights.max(), self.class_weights, targets)
        data = self.model.encoder.prepare(rows.data)
        examples = Examples(encode_with_fields(self.model, data, self.n_threads), targets, weights)
        if not weights.all():
            examples = examples.take(np.flatnonzero(weights))
        weights = examples.sample_weight
        return replace(examples, sample_weight=weights / weights.mean())

    @interruptible
    def encode_eval_set(self, eval_set: Any, fm_settings: Settings) -> Examples:
        with open_eval_set(eval_set, self.model.encoder, self.task, fm_settings) as rows:
            return self.encode(rows)


@interruptible
def _fit_proxy_fm(
    like: Model,
    task: Task,
    train: Examples,
    validation: Examples | None,
    settings: NetworkSettings,
    progress: Progress,
) -> Model:
    """A model of the same shape as `like`, trained by AdaGrad on `train` alone."""
    proxy_settings = Settings(
        model=like.weights.kind,
        solver="adagrad",
        n_factors=like.weights.n_factors,
        n_jobs=settings.n_jobs,
        random_state=settings.seed,
    )
    job = Job.create(proxy_settings, task, like.encoder, train, progress)
    return sgd.fit(replace(job, validation=validation)).model


def _create_random_fm(like: Model, train: Examples, settings: NetworkSettings) -> Model:
    """An untrained FM for the encoder and link of `like`."""
    shape = like.weights
    n_factors = settings.n_factors or TERMS["fm"].default_factors(shape.n_fields)
    weights = Weights.zeros("fm", n_factors, shape.n_fields, shape.n_features, shape.n_outputs)
    randomise_weights(weights, train, _RANDOM_STD, settings.seed, with_linear=True)
    weights.intercept[:] = like.link.best_constant(train.targets, train.sample_weight)
    return Model(like.encoder, weights, like.link)


def _plan_loop(
    train: Examples, validation: Examples | None, settings: NetworkSettings, progress: Progress
) -> TrainingLoop:
    return TrainingLoop(
        max_iter=settings.max_iter,
        batch_size=min(settings.batch_size or choose_batch_size(len(train)), len(train)),
        early_stopping=validation is not None and settings.early_stopping is not False,
        eval_metric=settings.eval_metric,
        progress=progress,
        overfits_fast=True,
    )


def _choose_dropout(fm: Model, examples: Examples) -> float:
    """The default rate. It grows with the loss that the FM leaves, a sign of noisy targets."""
    sample = examples.take(np.arange(0, len(examples), 1 + len(examples) // 20_000))
    targets, weights, scores = sample.targets, sample.sample_weight, fm.score_rows(sample.rows)
    constant = np.broadcast_to(fm.link.best_constant(targets, weights), scores.shape)
    fm_loss = fm.link.row_losses(scores, targets) @ weights
    constant_loss = fm.link.row_losses(constant, targets) @ weights
    rate = _MAX_DROPOUT * (fm_loss / constant_loss if fm_loss < constant_loss else 1) ** 2
    return round(float(rate), 2) if rate > _MIN_DROPOUT else 0.0
