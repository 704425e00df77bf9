"""Train an FM, FFM or FwFM in PyTorch, with the learning rates and penalties of the SGD solver."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fieldwise.encoding.tables import format_names
from fieldwise.estimators.exchange import as_fm_estimator
from fieldwise.model.embedding import attach_fields
from fieldwise.model.model import Model
from fieldwise.nn.data import Batch, check_device
from fieldwise.nn.modules import TORCH_MODELS, FactorizationMachine
from fieldwise.nn.training_loop import (
    ActiveFeatures,
    Adam,
    DeviceExamples,
    Learner,
    RowAdaGrad,
    TrainingLoop,
    choose_batch_size,
    count_features,
    randomise_weights,
    refuse_out_of_core,
    use_threads,
)
from fieldwise.progress import show_progress
from fieldwise.solvers.sgd.epochs import split_dataset
from fieldwise.solvers.sgd.schedule import Hyperparameters, Schedule
from fieldwise.solvers.sgd.workspace import InitialState, fill_untrained, init_weights
from fieldwise.training.background import attach_background
from fieldwise.training.build import build_job
from fieldwise.training.examples import Examples
from fieldwise.training.holdout import can_hold_out, check_holdout
from fieldwise.training.inputs import FitArguments
from fieldwise.training.job import IMPORTED, Fit, Job
from fieldwise.training.settings import Settings, check_params

_ADAM_RATE = 0.01
"""For the dense parameters: the intercept and FwFM's field weights."""
_MAX_STEP = 0.3
"""A batch sums the steps of rows that cannot correct each other, so it could overshoot."""
_OBSERVE_EVERY = 8
"""Batches between updates of the `Schedule`, each of which waits for the device."""


def fit_on_device(
    estimator: Any,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    eval_set: Any = None,
    *,
    device: Any,
    batch_size: int | None = None,
    side_tables: Any = None,
) -> Any:
    """Fit an `FMClassifier` or `FMRegressor` by mini-batch AdaGrad, with the rows on `device`.

    The arguments are those of its `fit`. Returns the estimator, which is then like any other.
    """
    device, estimator = check_device(device), as_fm_estimator(estimator)
    settings = estimator._get_settings()
    batch_size = check_params({"batch_size": batch_size})["batch_size"]
    arguments = FitArguments(X, y, sample_weight, eval_set, side_tables)
    with show_progress(estimator.verbose) as progress:
        job = build_job(arguments, _adapt_settings(settings), progress)
        if job.windows is not None:
            refuse_out_of_core(job.n_rows)
        fit = _fit_job(job, batch_size, device)
    estimator._fit, estimator._task = attach_background(fit, job), job.task
    return estimator


def _adapt_settings(settings: Settings) -> Settings:
    """Resolve "auto" to an FM and AdaGrad, and refuse what PyTorch does not train."""
    model = "fm" if settings.model == "auto" else settings.model
    if model not in TORCH_MODELS:
        raise ValueError(f"PyTorch trains {format_names(TORCH_MODELS)}, not model={model!r}")
    if settings.solver not in ("auto", "adagrad") or settings.l1:
        raise ValueError("PyTorch trains by AdaGrad: leave solver and l1 unset")
    return replace(settings, model=model, solver="adagrad")


def _fit_job(job: Job, batch_size: int | None, device: torch.device) -> Fit:
    """Train with early stopping. After a holdout, refit on all rows for as many epochs."""
    settings, untrained = job.settings, Model(job.encoder, init_weights(job), job.link)

    def add_fields(examples: Examples) -> Examples:
        return replace(examples, rows=attach_fields(untrained, examples.rows))

    early_stopping = settings.early_stopping
    if early_stopping is None:
        early_stopping = job.validation is not None or can_hold_out(job.train.targets)
    has_holdout = early_stopping and not job.validation
    train, validation = job.train, job.validation
    if has_holdout:
        train, validation = (dataset.examples for dataset in split_dataset(job))
        check_holdout(len(train), len(validation))
    train, validation = add_fields(train), validation and add_fields(validation)
    loop = TrainingLoop(
        max_iter=settings.max_iter,
        batch_size=batch_size or choose_batch_size(len(train)),
        early_stopping=early_stopping,
        eval_metric=settings.eval_metric,
        progress=job.progress,
        overfits_fast=False,
    )
    step_cost = 300 * loop.batch_size * untrained.weights.row_cost(job.train.rows)
    with use_threads(settings.n_jobs, step_cost):
        fit = _train_fm(job, train, validation, loop, device)
        if not has_holdout:
            return fit
        loop = replace(loop, max_iter=fit.best_iteration, early_stopping=False)
        return replace(fit, model=_train_fm(job, add_fields(job.train), None, loop, device).model)


def _train_fm(
    job: Job, train: Examples, validation: Examples | None, loop: TrainingLoop, device: torch.device
) -> Fit:
    weights, hyperparameters = init_weights(job), Hyperparameters.from_settings(job.settings)
    schedule = InitialState.from_job(replace(job, train=train)).create_schedule(hyperparameters)
    randomise_weights(weights, train, schedule.init_std, job.seed, with_linear=False)
    model = Model(job.encoder, weights, job.link)
    learner = _FMLearner(model, train, validation, device, schedule, loop.batch_size)
    history, best_epoch = loop.run(learner, np.random.default_rng(job.seed))
    weights = learner.module.to_weights()
    fill_untrained(weights, job.encoder, count_features(train, weights))
    return Fit(Model(job.encoder, weights, job.link), IMPORTED, history, best_epoch)


class _FMLearner(Learner):
    """Row-wise AdaGrad with L2 on the linear weights and factors, and Adam on the rest."""

    module: FactorizationMachine

    def __init__(
        self,
        model: Model,
        train: Examples,
        validation: Examples | None,
        device: torch.device,
        schedule: Schedule,
        batch_size: int,
    ) -> None:
        super().__init__(model, train, validation, device)
        self.schedule, self.n_steps = schedule, 0
        self.module = module = FactorizationMachine.from_weights(model.weights).to(device)
        self.linear_adagrad = RowAdaGrad(module.linear.requires_grad_(False), 1, _MAX_STEP)
        self.factor_adagrad = RowAdaGrad(module.factors.requires_grad_(False), 1, _MAX_STEP)
        self.adam = Adam(module)

        # A feature is penalised once in each batch that holds it, for its expected rows there.
        counts = np.maximum(count_features(train, model.weights), 1)
        batch_share = min(1, batch_size / len(train))
        expected_rows = counts * batch_share / (1 - (1 - batch_share) ** counts)
        l2_shares = expected_rows * schedule.compute_penalty_shares(counts)
        self.l2_shares = self.train.targets.new_tensor(l2_shares)

    def step(self, indices: Tensor, batch: Batch, decay: float) -> Tensor:
        linear, factors = self.module.entries(batch.ids, batch.values)
        scores = self.module.score_entries(
            linear.requires_grad_(), factors.requires_grad_(), batch.lengths
        )
        loss = self.train.compute_loss(scores, indices)
        dloss, linear_gradients, factor_gradients, *dense_gradients = torch.autograd.grad(
            loss, [scores, linear, factors, *self.adam.parameters]
        )
        self.adam.step(dense_gradients, decay * _ADAM_RATE)

        active, schedule = ActiveFeatures.from_batch(batch), self.schedule
        shares = self.l2_shares.index_select(0, active.features)
        linear_rate, rate = schedule.compute_learning_rates()
        linear_l2, l2 = schedule.compute_penalties()
        if schedule.hyperparameters.fit_linear:
            self.linear_adagrad.step(
                active, linear_gradients, decay * linear_rate, linear_l2 * shares
            )
        self.factor_adagrad.step(active, factor_gradients, decay * rate, l2 * shares)

        self.n_steps += 1
        if self.n_steps % _OBSERVE_EVERY == 0:  # the defaults adapt to gradients and factor norms
            squared_gradients = float(dloss.square().sum())
            schedule.observe(_OBSERVE_EVERY * squared_gradients, _OBSERVE_EVERY * len(dloss))
            squared_factors = float(factors.detach().square().sum())
            schedule.mean_squared_norm = squared_factors / max(1, linear.numel())
        return scores

    def score_validation(self, validation: DeviceExamples) -> Tensor:
        return validation.rows.scores(self.module).view(len(validation.rows), -1)
