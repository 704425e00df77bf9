"""A network's plan: get an FM, keep rows from it to stop on, and train on its embeddings."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_random_state

from fieldwise.estimators.exchange import factor_model
from fieldwise.estimators.fm import FMEstimator
from fieldwise.interrupts import interruptible
from fieldwise.kernels.threads import resolve_n_jobs
from fieldwise.model.model import Model
from fieldwise.model.network import NETWORK_SOLVER
from fieldwise.model.terms import TERMS
from fieldwise.model.weights import Weights
from fieldwise.nn import network_rows
from fieldwise.nn.devices import checked_device
from fieldwise.nn.epochs import Epochs, default_batch_size, randomise
from fieldwise.nn.network_training import LEARNING_RATE, Plan, train_network
from fieldwise.progress import Progress, show_progress
from fieldwise.solvers.sgd import solver as gradient
from fieldwise.training.examples import Examples
from fieldwise.training.job import Fit, Job
from fieldwise.training.task import Task

_FACTOR_KINDS = ("fm", "ffm", "fwfm")
_RANDOM_SPREAD = 0.01
_MOST_DROPOUT = 0.3


class Fitted(NamedTuple):
    fit: Fit
    task: Task
    fm: FMEstimator


def fit_network(
    fm: FMEstimator,
    adds_fm: bool,
    parameters: dict[str, Any],
    X: Any,
    y: Any,
    sample_weight: Any,
    eval_set: Any,
    side_tables: Any,
) -> Fitted:
    """`fm` is fitted here unless it is already; `parameters` are the network estimator's."""
    parameters = parameters | {
        "device": checked_device(parameters["device"]),
        "random_state": int(check_random_state(parameters["random_state"]).randint(2**30)),
    }
    is_given, target = fm.__sklearn_is_fitted__(), y if isinstance(y, str) else None
    with show_progress(parameters["verbose"]) as progress:
        rows, eval_set = network_rows.loaded(
            fm, X, y, sample_weight, eval_set, side_tables, progress
        )
    rest = rows
    is_held = network_rows.held_out(fm, rows, parameters) if eval_set is None else None
    if is_held is not None:
        rest, eval_set = network_rows.part(rows, ~is_held), network_rows.part(rows, is_held)
    with network_rows.as_one_table(rows, is_held):
        if not is_given:
            fm.fit(rest.data, rest.y, rest.weights, eval_set, side_tables=side_tables)
            fm._task = replace(fm._task, target=target)
        start = _start(fm, adds_fm, parameters, side_tables if is_given else None)
        task = replace(fm._task, link=start.link, target=target or fm._task.target)
        encoding = network_rows.Encoding(fm, start, task, resolve_n_jobs(parameters["n_jobs"]))
        encoding = encoding.weighting_classes(parameters.get("class_weight"), rows)
        train = encoding.examples(rest)
        held = None if eval_set is None else encoding.of_eval_set(eval_set)

    with show_progress(parameters["verbose"]) as progress:
        # A given FM may have trained on the held-out rows, so a twin that has not stands in for it.
        has_twin = is_given and rest is not rows
        first = _twin(fm, start, task, train, held, parameters, progress) if has_twin else start
        plan, epochs = _settings(first, train, held, adds_fm, parameters, progress)
        if plan.is_random:
            first = _random_start(start, train, parameters["n_factors"], plan.seed)
        trained = train_network(first, train, held, plan, epochs)
        network = trained.network
        if has_twin:
            plan = replace(plan, calibration=trained.calibration)
            epochs = replace(epochs, max_iter=trained.best_iteration, stop_early=False)
            network = train_network(start, encoding.examples(rows), None, plan, epochs).network
    chosen = {"dropout": float(plan.dropout), "learning_rate": float(plan.learning_rate)}
    fit = Fit(network, NETWORK_SOLVER, trained.history, trained.best_iteration, chosen)  # type: ignore[arg-type]
    return Fitted(fit, task, fm)


def _settings(
    fm: Model,
    train: Examples,
    held: Examples | None,
    adds_fm: bool,
    parameters: dict[str, Any],
    progress: Progress,
) -> tuple[Plan, Epochs]:
    dropout = parameters["dropout"]
    plan = Plan(
        hidden_layers=tuple(map(int, parameters["hidden_layers"])),
        adds_fm=adds_fm,
        freeze_embeddings=parameters["freeze_embeddings"],
        is_random=not parameters["pretrain"],
        dropout=_default_dropout(fm, held or train) if dropout is None else dropout,
        learning_rate=parameters["learning_rate"] or LEARNING_RATE,
        device=parameters["device"],
        n_jobs=parameters["n_jobs"],
        seed=parameters["random_state"],
    )
    epochs = Epochs(
        link=fm.link,
        max_iter=parameters["max_iter"],
        batch_size=min(parameters["batch_size"] or default_batch_size(len(train)), len(train)),
        stop_early=held is not None and parameters["early_stopping"] is not False,
        eval_metric=parameters["eval_metric"],
        progress=progress,
        overfits_fast=True,
    )
    return plan, epochs


def _start(fm: FMEstimator, adds_fm: bool, parameters: dict[str, Any], side_tables: Any) -> Model:
    model = fm._get_model(side_tables)
    if parameters["pretrain"] and adds_fm:
        factor_model(fm, _FACTOR_KINDS)
    elif parameters["pretrain"] and model.weights.kind not in _FACTOR_KINDS:
        raise ValueError(f"fm is {fm.model_!r}, which has no factors: fit it with model='fm'")
    return Model(model.encoder, model.weights, model.link.as_trainable())


@interruptible
def _twin(
    fm: FMEstimator,
    model: Model,
    task: Task,
    train: Examples,
    held: Examples | None,
    parameters: dict[str, Any],
    progress: Progress,
) -> Model:
    """A model of the same shape, trained on `train` alone."""
    blank = type(fm)(
        model.weights.kind,
        solver="adagrad",
        n_factors=model.weights.n_factors,
        n_jobs=parameters["n_jobs"],
        random_state=parameters["random_state"],
    )
    job = Job.create(blank._get_settings(), task, model.encoder, train, progress)
    return gradient.fit(replace(job, validation=held)).model


def _random_start(like: Model, train: Examples, n_factors: int | None, seed: int) -> Model:
    old = like.weights
    n_factors = n_factors or TERMS["fm"].default_factors(old.n_fields)
    weights = Weights.zeros("fm", n_factors, old.n_fields, old.n_features, old.n_outputs)
    randomise(weights, train, _RANDOM_SPREAD, seed, with_linear=True)
    weights.intercept[:] = like.link.best_constant(train.targets, train.sample_weight)
    return Model(like.encoder, weights, like.link)


def _default_dropout(fm: Model, examples: Examples) -> float:
    """The more of the loss an FM leaves, the noisier the targets, and the more dropout helps."""
    sample = examples.take(np.arange(0, len(examples), 1 + len(examples) // 20_000))
    scores = fm.score_rows(sample.rows)
    constant = np.broadcast_to(
        fm.link.best_constant(sample.targets, sample.sample_weight), scores.shape
    )
    left, whole = (
        fm.link.row_losses(own, sample.targets) @ sample.sample_weight for own in (scores, constant)
    )
    rate = _MOST_DROPOUT * (left / whole if left < whole else 1) ** 2
    return round(float(rate), 2) if rate > 0.03 else 0.0
