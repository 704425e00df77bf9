"""One run of epochs at given settings, which keeps its best epoch."""

import time
from dataclasses import dataclass, field

import numpy as np

from fieldwise.model.scoring import score
from fieldwise.model.weights import Weights
from fieldwise.progress import Progress
from fieldwise.solvers.examples import Examples
from fieldwise.solvers.gradient.schedule import Schedule
from fieldwise.solvers.gradient.shuffling import shuffled
from fieldwise.solvers.gradient.workspace import Workspace
from fieldwise.solvers.job import Job
from fieldwise.solvers.validation import UNMEASURED, Measure

_PATIENCE = 3
_LEAST_GAIN = 2e-4
"""Of the metric; smaller gains are kept, but do not earn further epochs."""


class DivergenceError(ValueError):
    """Training ran away."""


@dataclass
class Run:
    """What is kept of a run: its best epoch if it stops early, else its last."""

    weights: Weights
    state: dict[str, np.ndarray]
    schedule: Schedule
    epoch: int = 0
    measure: Measure = UNMEASURED
    history: list[dict[str, float]] = field(default_factory=list)


def run_epochs(
    job: Job,
    workspace: Workspace,
    schedule: Schedule,
    chosen: np.ndarray,
    n_epochs: int,
    validation: Examples | None,
    stop_early: bool,
    progress: Progress,
) -> Run:
    """Train on the rows `chosen` of the job's."""
    rng = np.random.default_rng(job.seed)
    run = Run(workspace.weights, {}, schedule)
    last_gain = 0
    for epoch in range(1, n_epochs + 1):
        began = time.perf_counter()
        loss = workspace.epoch(shuffled(chosen, rng), job.link.code, schedule, progress.advance)
        if not np.isfinite(loss):
            if run.epoch and schedule.tuning.learning_rate is None:
                break
            raise _diverged(schedule, epoch)
        figures = {"epoch": epoch, "train_loss": job.link.reported(loss)}
        measure = UNMEASURED
        if validation is not None:
            scores = score(workspace.current(), validation.rows, workspace.n_threads)
            measure = Measure.of(scores, validation, job.link, job.eval_metric)
            figures |= measure.figures
        run.history.append(figures | {"seconds": time.perf_counter() - began})
        progress.report(run.history[-1])
        if stop_early and run.epoch:
            gain = run.measure.badness - measure.badness
            last_gain = epoch if gain > _LEAST_GAIN * abs(measure.badness) else last_gain
            is_kept = gain > 0
        else:
            is_kept, last_gain = stop_early or epoch == n_epochs, epoch
        if is_kept:
            spare = run.weights if run.epoch else None
            run.weights = (
                workspace.current().copy(spare) if epoch < n_epochs else workspace.current()
            )
            run.state = workspace.state() | {"slope_square": np.array([schedule.slope_square])}
            run.epoch, run.measure = epoch, measure
        if epoch - last_gain >= _PATIENCE:
            break
    kept_loss = run.history[run.epoch - 1]["train_loss"]
    if not run.weights.are_finite() or kept_loss > _hopeless_loss(job):
        raise _diverged(schedule, run.epoch)
    return run


def _hopeless_loss(job: Job) -> float:
    """Far above what any constant prediction gives."""
    size = 1 if job.link.is_classifier else np.mean(job.train.targets**2 * job.train.importances)
    return job.link.reported(100 * (1 + float(size)))


def _diverged(schedule: Schedule, epoch: int) -> DivergenceError:
    rate = schedule.tuning.learning_rate
    remedy = (
        f"learning_rate={rate:g} is too large; lower it or leave it unset"
        if rate
        else "set a low learning_rate"
    )
    return DivergenceError(f"training with {schedule.solver} diverged in epoch {epoch}: {remedy}")
