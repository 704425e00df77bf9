"""Temper skewed sample weights, where that lowers the weighted loss.

Weights correct a bias at the price of variance: skewed ones leave few rows that count. Raising them
to a power below 1 trades the two (Shimodaira 2000). Quick AdaGrad fits choose the power, by the
validation loss under the user's own weights. The classes keep their total weights.
"""

from dataclasses import replace

import numpy as np

from fieldwise.kernels.threads import run_all
from fieldwise.progress import Progress
from fieldwise.solvers.sgd.epochs import InMemoryDataset, run_epochs
from fieldwise.solvers.sgd.schedule import Hyperparameters
from fieldwise.solvers.sgd.workspace import InitialState
from fieldwise.training.examples import Examples
from fieldwise.training.job import Job
from fieldwise.training.settings import Settings

_POWERS = (1.0, 0.5, 0.0)
_MIN_DESIGN_EFFECT = 1.5
"""Rows over effective rows. Below it, weights cost too little to question them."""
_MIN_ROWS, _MAX_TRIAL_ROWS = 2000, 200_000
_MAX_TRIAL_EPOCHS = 20


def choose_weight_power(job: Job) -> float:
    """1 keeps the weights, as it must where a penalty or a later batch gives them a meaning."""
    train, is_fixed = job.train, job.is_incremental or job.settings.l2 is not None
    if is_fixed or job.windows or len(train) < _MIN_ROWS or np.ptp(train.sample_weight) == 0:
        return 1
    flat = temper_weights(job, 0).sample_weight
    if np.mean(train.sample_weight**2 / flat) < _MIN_DESIGN_EFFECT:
        return 1
    if (validation := job.take_validation_set()) is None:
        return 1
    rows = validation.list_training_rows(len(train))
    rows = np.sort(np.random.default_rng(job.seed).permutation(rows)[:_MAX_TRIAL_ROWS])
    valid = InMemoryDataset(validation.examples, np.arange(len(validation.examples)))
    settings = Settings(model="fm", solver="adagrad", n_factors=8)
    trial = replace(job, settings=settings, progress=Progress())

    def validate(power: float) -> float:
        examples = temper_weights(job, power)
        initial = InitialState.from_job(replace(trial, train=examples))
        hyperparameters, dataset = (
            Hyperparameters.from_settings(settings),
            InMemoryDataset(examples, rows),
        )
        run = run_epochs(
            initial,
            hyperparameters,
            dataset,
            _MAX_TRIAL_EPOCHS,
            valid,
            stop_early=True,
            is_trial=True,
        )
        return run.measure.loss

    return _POWERS[np.argmin(run_all(validate, _POWERS, job.n_threads))]


def temper_weights(job: Job, power: float) -> Examples:
    """The training rows with their weights raised to `power`."""
    weights, tempered = job.train.sample_weight, job.train.sample_weight**power
    classes = (job.train.targets * job.link.is_classifier).astype(np.intp)
    ratios = np.bincount(classes, weights)[classes] / np.bincount(classes, tempered)[classes]
    return replace(job.train, sample_weight=tempered * ratios)
