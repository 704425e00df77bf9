"""Encode rows for the modules, and train or score ordinary models through them on any device."""

from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.encoding.tables import format_names
from fieldwise.estimators.exchange import fm_estimator, rows_for
from fieldwise.model.embedding import attach_fields
from fieldwise.model.model import Model, ScoreError
from fieldwise.model.network import Network
from fieldwise.nn.data import DeviceRows
from fieldwise.nn.devices import checked_device, using_threads
from fieldwise.nn.epochs import Epochs, default_batch_size
from fieldwise.nn.fm_training import train_fm
from fieldwise.nn.modules import KINDS, as_array
from fieldwise.nn.network_rows import require_in_memory
from fieldwise.nn.networks import NetworkModule
from fieldwise.progress import show_progress
from fieldwise.solvers.sgd.epochs import split_dataset
from fieldwise.solvers.sgd.workspace import init_weights
from fieldwise.training.background import attach_background
from fieldwise.training.build import build_job
from fieldwise.training.examples import Examples
from fieldwise.training.inputs import FitArguments
from fieldwise.training.settings import check_params
from fieldwise.training.validation import can_hold_out


def encode(model: Any, X: Any, device: Any = "cpu", *, side_tables: Any = None) -> DeviceRows:
    """The rows of `X` as the fitted `model` reads them, copied to `device` once.

    Ids are positions in `model.encoded_names_`. A matrix's values are standardised as in training.
    """
    device = checked_device(device)
    return DeviceRows(rows_for(model, X, side_tables), len(model.field_names_), device)


def network_scores(network: Network, rows: DeviceRows) -> np.ndarray:
    """Kernel scores (rows, outputs)."""
    scores = as_array(rows.scores(NetworkModule.of(network).to(rows.device)))
    if not np.isfinite(scores).all():
        raise ScoreError(int(np.argmin(np.isfinite(scores).all(axis=1))))
    return scores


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
    """Fit an `FMClassifier` or `FMRegressor` by AdaGrad in batches, with the rows on `device`.

    The arguments are those of its `fit`. Returns the estimator, which is then like any other.
    """
    device, estimator = checked_device(device), fm_estimator(estimator)
    parameters = estimator._check_params() | check_params({"batch_size": batch_size})
    if parameters["model"] not in ("auto", *KINDS):
        raise ValueError(f"PyTorch trains {format_names(KINDS)}, not model={parameters['model']!r}")
    if parameters["solver"] not in ("auto", "adagrad") or parameters["l1"]:
        raise ValueError("PyTorch trains by AdaGrad: leave solver and l1 unset")
    model = "fm" if parameters["model"] == "auto" else parameters["model"]
    settings = replace(estimator._get_settings(), model=model, solver="adagrad")
    with show_progress(estimator.verbose) as progress:
        job = build_job(
            FitArguments(X, y, sample_weight, eval_set, side_tables), settings, progress
        )
        require_in_memory(len(job.spill or ()), job.spill is None)
        shape = Model(job.encoder, init_weights(job), job.link)

        def by_field(examples: Examples) -> Examples:
            return replace(examples, rows=attach_fields(shape, examples.rows))

        stop_early = job.settings.early_stopping
        if stop_early is None:
            stop_early = job.validation is not None or can_hold_out(job.train.targets)
        train = everything = by_field(job.train)
        held = job.validation and by_field(job.validation)
        if stop_early and not held:
            train, held = (by_field(feed.load()) for feed in split_dataset(job))
            if not (train and held):
                raise ValueError(f"{len(everything):,} rows are too few to hold some out")
        size = parameters["batch_size"] or default_batch_size(len(train))
        step_cost = 300 * size * shape.weights.row_cost(job.train.rows)
        epochs = Epochs(
            job.link,
            job.settings.max_iter,
            size,
            stop_early,
            job.settings.eval_metric,
            progress,
            False,
        )
        with using_threads(estimator.n_jobs, step_cost):
            fit = train_fm(job, train, held, epochs, device)
            if train is not everything:
                epochs = replace(epochs, max_iter=fit.best_iteration, stop_early=False)
                fit = replace(fit, model=train_fm(job, everything, None, epochs, device).model)
    estimator._fit, estimator._task = attach_background(fit, job), job.task
    return estimator
