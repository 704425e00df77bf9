"""One run of epochs at given settings, which keeps its best epoch."""

import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from fieldwise.model.weights import Weights, aligned_copy
from fieldwise.progress import Progress
from fieldwise.solvers.gradient.checkpoint import Checkpoint
from fieldwise.solvers.gradient.feeds import Feed, Validation
from fieldwise.solvers.gradient.schedule import Schedule
from fieldwise.solvers.gradient.workspace import Workspace
from fieldwise.training.job import Job
from fieldwise.training.validation import UNMEASURED, Measure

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
    last_gain: int = 0
    """The last epoch that earned further ones."""


def run_epochs(
    job: Job,
    workspace: Workspace,
    schedule: Schedule,
    feed: Feed,
    n_epochs: int,
    validation: Validation | None,
    stop_early: bool,
    progress: Progress,
    checkpoint: Checkpoint | None,
    may_restart: bool,
) -> Run:
    """`may_restart` says that a smaller step will be tried if the first epoch goes badly."""
    rng = np.random.default_rng(job.seed)
    run = Run(workspace.weights, {}, schedule)
    if checkpoint and (saved := checkpoint.read()):
        run = _resumed(saved, workspace, schedule, rng)
        progress.advance(len(run.history) * len(feed))
    for epoch in range(len(run.history) + 1, n_epochs + 1):
        if len(run.history) - run.last_gain >= _PATIENCE:
            break
        if run.history:
            unexplained = run.history[0]["train_loss"] / job.constant_loss
            schedule.start_epoch(epoch, unexplained, workspace.weights.vectors.size)
        began = time.perf_counter()
        loss = feed.train(job, workspace, schedule, rng, progress)
        if not np.isfinite(loss):
            if run.epoch and schedule.tuning.learning_rate is None:
                break
            raise _diverged(schedule, epoch)
        figures = {"epoch": epoch, "train_loss": job.link.to_user_loss(loss)}
        if epoch == 1 and may_restart and figures["train_loss"] > 2 * job.constant_loss:
            raise _diverged(schedule, epoch)
        measure = UNMEASURED
        if validation is not None:
            measure = validation.measure(job, workspace.current(), workspace.n_threads)
            figures |= measure.metrics
        run.history.append(figures | {"seconds": time.perf_counter() - began})
        progress.report(run.history[-1])
        if stop_early and run.epoch:
            gain = run.measure.loss - measure.loss
            run.last_gain = epoch if gain > _LEAST_GAIN * abs(measure.loss) else run.last_gain
            is_kept = gain > 0
        else:
            is_kept, run.last_gain = stop_early or epoch == n_epochs, epoch
        if is_kept:
            spare = run.weights if run.epoch else None
            run.weights = workspace.current()
            if epoch < n_epochs:
                run.weights = run.weights.copy(spare, workspace.n_threads)
            run.state = workspace.state() | {"slope_square": np.array([schedule.slope_square])}
            run.epoch, run.measure = epoch, measure
        if checkpoint:
            checkpoint.write(_saved(run, workspace, rng))
    kept_loss = run.history[run.epoch - 1]["train_loss"]
    if not run.weights.are_finite() or kept_loss > _hopeless_loss(job):
        raise _diverged(schedule, run.epoch)
    return run


def _saved(run: Run, workspace: Workspace, rng: np.random.Generator) -> dict[str, Any]:
    # An epoch that is kept has the workspace's weights, which need not be written twice.
    has_earlier = 0 < run.epoch < len(run.history)
    return {
        "workspace": workspace.arrays(),
        "slope_square": run.schedule.slope_square,
        "rng": rng.bit_generator.state,
        "weights": run.weights.arrays() if has_earlier else None,
        "measure": asdict(run.measure),
        "run": {name: getattr(run, name) for name in ("state", "epoch", "history", "last_gain")},
    }


def _resumed(
    saved: dict[str, Any], workspace: Workspace, schedule: Schedule, rng: np.random.Generator
) -> Run:
    for name, array in workspace.arrays().items():
        array[...] = saved["workspace"][name]
    schedule.slope_square, rng.bit_generator.state = saved["slope_square"], saved["rng"]
    weights = workspace.current()
    if saved["run"]["epoch"]:
        arrays = saved["weights"] or weights.arrays()
        weights = replace(weights, **{name: aligned_copy(arrays[name]) for name in arrays})  # type: ignore[arg-type]
    return Run(weights, schedule=schedule, measure=Measure(**saved["measure"]), **saved["run"])


def _hopeless_loss(job: Job) -> float:
    """Far above what any constant prediction gives."""
    targets, weights = job.train.targets, job.train.sample_weight
    size = 1 if job.link.is_classifier else np.average(targets**2, weights=weights)
    return job.link.to_user_loss(100 * (1 + float(size)))


def _diverged(schedule: Schedule, epoch: int) -> DivergenceError:
    rate = schedule.tuning.learning_rate
    remedy = (
        f"learning_rate={rate:g} is too large; lower it or leave it unset"
        if rate
        else "set a low learning_rate"
    )
    return DivergenceError(f"training with {schedule.solver} diverged in epoch {epoch}: {remedy}")
