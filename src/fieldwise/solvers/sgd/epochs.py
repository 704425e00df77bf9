"""The epoch loop: a *run* trains at fixed hyperparameters, with early stopping and checkpoints.

Its rows come from a `Dataset`: in memory, out-of-core, or on many workers (see `rounds`).
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fieldwise.archive import write_archive
from fieldwise.kernels.threads import map_in_order
from fieldwise.model.scoring import score
from fieldwise.model.weights import Weights, aligned_copy
from fieldwise.progress import Progress
from fieldwise.solvers.checkpoints import name_checkpoint, read_checkpoint
from fieldwise.solvers.sgd.kernel import shuffle
from fieldwise.solvers.sgd.schedule import Hyperparameters, Schedule
from fieldwise.solvers.sgd.workspace import InitialState, OptimiserState, Workspace
from fieldwise.training.examples import Examples, Windows
from fieldwise.training.job import Job
from fieldwise.training.validation import UNMEASURED, EarlyStopping, Measure

_PATIENCE = 3
_MIN_HOGWILD_COST = 4e6
"""An epoch of fewer SIMD operations runs on one thread."""


class DivergenceError(ValueError):
    """The training loss or the weights grew without bound."""


class Trainer(NamedTuple):
    """The mutable state of a run, which `Dataset.train_epoch` advances."""

    job: Job
    workspace: Workspace
    schedule: Schedule
    rng: np.random.Generator
    progress: Progress


@dataclass
class Run:
    """The result of a run: its best epoch under early stopping, else its last."""

    weights: Weights
    schedule: Schedule
    stopping: EarlyStopping
    optimiser_state: OptimiserState = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)

    @property
    def best_epoch(self) -> int:
        return self.stopping.best_epoch

    @property
    def measure(self) -> Measure:
        return self.stopping.best


# Datasets


class Dataset(ABC):
    """Rows to train on or to validate on."""

    is_eval_set = False
    """Whether the user gave these rows, which may then hold features that are not trained."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def train_epoch(self, trainer: Trainer) -> float:
        """Train on each row once, and return the mean training loss."""

    @abstractmethod
    def measure(self, job: Job, weights: Weights, n_threads: int) -> Measure:
        """Measure how well `weights` predict the rows."""


class LocalDataset(Dataset):
    """Rows on this machine, as windows that each fit in memory."""

    @abstractmethod
    def shuffle_windows(self, rng: np.random.Generator) -> Iterator[tuple[Examples, np.ndarray]]:
        """Yield each window's examples, and the shuffled indices of those in this dataset."""

    @property
    @abstractmethod
    def examples(self) -> Examples:
        """The rows of the first window. They are loaded on first use, and then kept."""

    def train_epoch(self, trainer: Trainer) -> float:
        job, workspace, schedule, rng, progress = trainer
        n_done, sums, loss = 0, np.zeros(2), job.link.code
        for examples, order in self.shuffle_windows(rng):
            if examples is not workspace.examples:
                workspace.load(examples)
            sums += workspace.train(order, n_done, len(self), loss, schedule, progress.advance)
            n_done += len(order)
            if not np.isfinite(sums[0]):
                break
        return float(sums[0] / sums[1])

    def measure(self, job: Job, weights: Weights, n_threads: int) -> Measure:
        return job.measure(score(weights, self.examples.rows, n_threads), self.examples)


@dataclass(frozen=True)
class InMemoryDataset(LocalDataset):
    source: Examples
    indices: np.ndarray
    """The rows of `source` that belong to the dataset, ascending."""
    is_eval_set: bool = False
    row_weights: np.ndarray | None = None
    """What each row counts for in a measure, beside its sample weight."""

    def __len__(self) -> int:
        return len(self.indices)

    def measure(self, job: Job, weights: Weights, n_threads: int) -> Measure:
        examples = self.examples
        if self.row_weights is not None:
            examples = replace(examples, sample_weight=examples.sample_weight * self.row_weights)
        return job.measure(score(weights, examples.rows, n_threads), examples)

    def shuffle_windows(self, rng: np.random.Generator) -> Iterator[tuple[Examples, np.ndarray]]:
        yield self.source, shuffle(self.indices, rng)

    @cached_property
    def examples(self) -> Examples:
        return self.source if len(self) == len(self.source) else self.source.take(self.indices)


@dataclass(frozen=True)
class OutOfCoreDataset(LocalDataset):
    windows: Windows

    def __len__(self) -> int:
        return len(self.windows)

    def shuffle_windows(self, rng: np.random.Generator) -> Iterator[tuple[Examples, np.ndarray]]:
        order = rng.permutation(len(self.windows.sizes))
        for examples in map_in_order(self.windows.load, order, 1, ahead=1):
            if len(examples):
                yield examples, shuffle(np.arange(len(examples)), rng)

    @cached_property
    def examples(self) -> Examples:
        return self.windows.load(0)


def get_dataset(job: Job) -> LocalDataset:
    """Return all of the job's training rows."""
    if job.windows is None:
        return InMemoryDataset(job.train, np.arange(len(job.train)))
    return OutOfCoreDataset(job.windows)


def split_dataset(job: Job) -> tuple[LocalDataset, LocalDataset]:
    """Split the job's training rows into rows to train on and a holdout."""
    if job.windows is not None:
        return OutOfCoreDataset(job.windows.train), OutOfCoreDataset(job.windows.holdout)
    train, holdout = job.holdout.train, job.holdout.rows
    return InMemoryDataset(job.train, train), InMemoryDataset(
        job.train, holdout, row_weights=job.holdout.weights
    )


def get_eval_set(job: Job) -> LocalDataset | None:
    if job.validation is None:
        return None
    return InMemoryDataset(job.validation, np.arange(len(job.validation)), is_eval_set=True)


# Runs


def run_epochs(
    initial: InitialState,
    hyperparameters: Hyperparameters,
    dataset: Dataset,
    n_epochs: int,
    validation: Dataset | None = None,
    stop_early: bool = False,
    is_trial: bool = False,
) -> Run:
    """Train for up to `n_epochs`. If the default learning rate diverges, restart at a lower one.

    A trial shows no progress, saves no checkpoint and uses one thread, so several can run at once.
    """
    while True:
        stopping = EarlyStopping(stop_early, n_epochs, _PATIENCE)
        try:
            return _try_run(initial, hyperparameters, dataset, validation, stopping, is_trial)
        except DivergenceError:
            multiplier = hyperparameters.rate_multiplier
            if hyperparameters.learning_rate is not None or multiplier < 1e-6:
                raise
            hyperparameters = replace(hyperparameters, rate_multiplier=multiplier / 5)


def _try_run(
    initial: InitialState,
    hyperparameters: Hyperparameters,
    dataset: Dataset,
    validation: Dataset | None,
    stopping: EarlyStopping,
    is_trial: bool,
) -> Run:
    job, schedule = initial.job, initial.create_schedule(hyperparameters)
    is_hogwild = job.hogwild and not is_trial and initial.epoch_cost > _MIN_HOGWILD_COST
    workspace = initial.create_workspace(schedule, job.n_threads if is_hogwild else 1)
    progress = Progress() if is_trial else job.progress
    trainer = Trainer(job, workspace, schedule, np.random.default_rng(job.seed), progress)
    run, checkpoint = Run(workspace.weights, schedule, stopping), None
    stage = "Choosing the epoch" if stopping.is_on else "Training"
    progress.start(stage, stopping.max_epochs * len(dataset))
    # Trials and warm starts are too short to be worth a checkpoint.
    if job.settings.checkpoint and not is_trial and not initial.is_warm_start:
        checkpoint = Checkpoint(initial, run, len(dataset))
        if checkpoint.restore(trainer, run):
            progress.advance(len(run.history) * len(dataset))

    while not stopping.should_stop(len(run.history)):
        if (epoch := len(run.history) + 1) > 1:
            relative_loss = run.history[0]["train_loss"] / job.constant_loss
            schedule.start_epoch(epoch, relative_loss, workspace.weights.vectors.size)
        began = time.perf_counter()
        loss = dataset.train_epoch(trainer)
        if not np.isfinite(loss):
            if run.best_epoch and hyperparameters.learning_rate is None:
                break
            raise _create_divergence_error(schedule, epoch)
        loss = job.link.to_user_loss(loss)
        if epoch == 1 and _should_restart(initial, hyperparameters, loss):
            raise _create_divergence_error(schedule, epoch)
        measure = UNMEASURED if validation is None else _validate(initial, workspace, validation)
        metrics = {"epoch": epoch, "train_loss": loss} | measure.metrics
        run.history.append(metrics | {"seconds": time.perf_counter() - began})
        progress.report(run.history[-1])
        _keep_if_best(run, workspace, measure)
        if checkpoint:
            checkpoint.save(trainer, run)

    best_loss = run.history[run.best_epoch - 1]["train_loss"]
    if not run.weights.are_finite() or best_loss > _compute_divergence_limit(job):
        raise _create_divergence_error(schedule, run.best_epoch)
    return run


def _validate(initial: InitialState, workspace: Workspace, validation: Dataset) -> Measure:
    weights = workspace.get_weights()
    if validation.is_eval_set:
        initial.fill_untrained(weights)
    return validation.measure(initial.job, weights, workspace.n_threads)


def _keep_if_best(run: Run, workspace: Workspace, measure: Measure) -> None:
    """Tell early stopping of the latest epoch, and take a snapshot if that is the one to keep."""
    epoch, old_snapshot = len(run.history), run.weights if run.best_epoch else None
    if run.stopping.update(epoch, measure):
        run.weights = workspace.get_weights()
        if epoch < run.stopping.max_epochs:
            run.weights = run.weights.copy(old_snapshot, workspace.n_threads)
        schedule_state = {"slope_square": np.array([run.schedule.mean_squared_gradient])}
        run.optimiser_state = workspace.get_state() | schedule_state


def _should_restart(initial: InitialState, hyperparameters: Hyperparameters, loss: float) -> bool:
    """Whether the first epoch's `loss` shows that the default learning rate is too high.

    It is compared with the loss of the best constant, which says little on few or nearly equal
    targets. A classifier's loss does not explode as a regressor's can.
    """
    job = initial.job
    can_lower = hyperparameters.learning_rate is None and hyperparameters.rate_multiplier > 0.01
    can_judge = not initial.is_warm_start and not job.link.is_classifier and initial.can_hold_out
    return can_lower and can_judge and loss > 2 * job.constant_loss


def _compute_divergence_limit(job: Job) -> float:
    """A loss far above that of any constant prediction."""
    targets, sample_weight = job.train.targets, job.train.sample_weight
    mean_square = 1 if job.link.is_classifier else np.average(targets**2, weights=sample_weight)
    return job.link.to_user_loss(100 * (1 + float(mean_square)))


def _create_divergence_error(schedule: Schedule, epoch: int) -> DivergenceError:
    remedy = "set a low learning_rate"
    if rate := schedule.hyperparameters.learning_rate:
        remedy = f"learning_rate={rate:g} is too large; lower it or leave it unset"
    return DivergenceError(f"training with {schedule.solver} diverged in epoch {epoch}: {remedy}")


# Checkpoints


class Checkpoint:
    """The file of a run's latest epoch, from which the same fit resumes after being killed.

    The digested text and the content's keys are spelled out, since they are a file format.
    """

    def __init__(self, initial: InitialState, run: Run, n_rows: int) -> None:
        job, settings, values = initial.job, initial.job.settings, run.schedule.hyperparameters
        model = (settings.model, settings.solver, settings.n_factors, job.link)
        description = (
            f"({(*model, job.seed, settings.eval_metric)!r}, (Tuning("
            f"learning_rate={values.learning_rate!r}, l1={values.l1!r}, l2={values.l2!r}, "
            f"fit_linear={values.fit_linear!r}, rate_multiplier={values.rate_multiplier!r}, "
            f"l2_multiplier={values.l2_multiplier!r}), "
            f"{n_rows}, {run.stopping.max_epochs}, {run.stopping.is_on}))"
        )
        self.path = name_checkpoint(job, description, [initial.counts])

    def save(self, trainer: Trainer, run: Run) -> None:
        # If the latest epoch is the best, its weights are the workspace's, and are written once.
        is_best_earlier, measure = 0 < run.best_epoch < len(run.history), run.measure
        content = {
            "workspace": trainer.workspace.get_arrays(),
            "slope_square": trainer.schedule.mean_squared_gradient,
            "rng": trainer.rng.bit_generator.state,
            "weights": run.weights.arrays() if is_best_earlier else None,
            "measure": {
                "row_losses": measure.row_losses,
                "figures": measure.metrics,
                "badness": measure.loss,
            },
            "run": {
                "state": run.optimiser_state,
                "epoch": run.best_epoch,
                "history": run.history,
                "last_gain": run.stopping.last_gain_epoch,
            },
        }
        write_archive(self.path, content)

    def restore(self, trainer: Trainer, run: Run) -> bool:
        """Bring a new trainer and run to the saved epoch, and return whether there is one."""
        if (content := read_checkpoint(self.path)) is None:
            return False
        for key, array in trainer.workspace.get_arrays().items():
            array[...] = content["workspace"][key]
        trainer.schedule.mean_squared_gradient = content["slope_square"]
        trainer.rng.bit_generator.state = content["rng"]
        saved, measure, stopping = content["run"], content["measure"], run.stopping
        run.optimiser_state, run.history = saved["state"], saved["history"]
        stopping.best_epoch, stopping.last_gain_epoch = saved["epoch"], saved["last_gain"]
        stopping.best = Measure(measure["row_losses"], measure["figures"], measure["badness"])
        run.weights = trainer.workspace.get_weights()
        if run.best_epoch:
            arrays = content["weights"] or run.weights.arrays()
            copies: dict[str, Any] = {key: aligned_copy(array) for key, array in arrays.items()}
            run.weights = replace(run.weights, **copies)
        return True
