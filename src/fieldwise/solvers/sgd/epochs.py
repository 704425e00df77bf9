"""One run of epochs at given settings, which keeps its best epoch.

Where the rows of an epoch come from: memory, a disk or, in `spark`, other machines.

Save a run after each epoch, so that the same fit goes on from there after being killed.

A file's name is a digest of the rows and the settings: a fit never takes up another's work.
"""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fieldwise.archive import read_archive, write_archive
from fieldwise.kernels.threads import map_in_order
from fieldwise.model.scoring import score
from fieldwise.model.weights import Weights, aligned_copy
from fieldwise.progress import Progress
from fieldwise.solvers.gradient.shuffling import shuffled
from fieldwise.solvers.sgd.schedule import Schedule
from fieldwise.solvers.sgd.workspace import Workspace, fill_untrained
from fieldwise.training.examples import Examples, Spill
from fieldwise.training.job import Job
from fieldwise.training.validation import UNMEASURED, Measure, split_holdout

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
            if run.epoch and schedule.hyperparameters.learning_rate is None:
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
    rate = schedule.hyperparameters.learning_rate
    remedy = (
        f"learning_rate={rate:g} is too large; lower it or leave it unset"
        if rate
        else "set a low learning_rate"
    )
    return DivergenceError(f"training with {schedule.solver} diverged in epoch {epoch}: {remedy}")


Window = tuple[Examples, np.ndarray]
"""Examples, and the order in which to train on those that count."""


class Validation(ABC):
    @abstractmethod
    def measure(self, job: Job, weights: Weights, n_threads: int) -> Measure: ...


class Feed(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def train(
        self,
        job: Job,
        workspace: Workspace,
        schedule: Schedule,
        rng: np.random.Generator,
        progress: Progress,
    ) -> float:
        """Train for one epoch, and return the mean loss on the way."""

    @abstractmethod
    def as_validation(self) -> Validation: ...


@dataclass(frozen=True)
class MemoryValidation(Validation):
    examples: Examples

    def measure(self, job: Job, weights: Weights, n_threads: int) -> Measure:
        scores = score(weights, self.examples.rows, n_threads)
        return Measure.from_scores(scores, self.examples, job.link, job.settings.eval_metric)


@dataclass(frozen=True)
class WithUnseenFeatures(Validation):
    """Rows that took no part in fitting the encoder, and so may hold untrained features."""

    rows: Validation
    counts: np.ndarray

    def measure(self, job: Job, weights: Weights, n_threads: int) -> Measure:
        if job.settings.l1 == 0:
            fill_untrained(weights, job.encoder, self.counts)  # training never reads them
        return self.rows.measure(job, weights, n_threads)


class LocalFeed(Feed):
    """Rows on this machine, as windows that each fit in memory."""

    @abstractmethod
    def windows(self, rng: np.random.Generator) -> Iterator[Window]: ...

    @abstractmethod
    def load(self) -> Examples: ...

    def train(
        self,
        job: Job,
        workspace: Workspace,
        schedule: Schedule,
        rng: np.random.Generator,
        progress: Progress,
    ) -> float:
        n_done, sums, loss = 0, np.zeros(2), job.link.code
        for examples, order in self.windows(rng):
            if examples is not workspace.examples:
                workspace.load(examples)
            sums += workspace.train(order, n_done, len(self), loss, schedule, progress.advance)
            n_done += len(order)
            if not np.isfinite(sums[0]):
                break
        return float(sums[0] / sums[1])

    def as_validation(self) -> Validation:
        return MemoryValidation(self.load())


@dataclass(frozen=True)
class MemoryFeed(LocalFeed):
    examples: Examples
    chosen: np.ndarray

    def __len__(self) -> int:
        return len(self.chosen)

    def windows(self, rng: np.random.Generator) -> Iterator[Window]:
        yield self.examples, shuffled(self.chosen, rng)

    def load(self) -> Examples:
        return self.examples.take(self.chosen)


@dataclass(frozen=True)
class DiskFeed(LocalFeed):
    spill: Spill
    chosen: np.ndarray
    """Windows of the spill."""

    def __len__(self) -> int:
        return int(self.spill.sizes[self.chosen].sum())

    def windows(self, rng: np.random.Generator) -> Iterator[Window]:
        for examples in map_in_order(self.spill.window, rng.permutation(self.chosen), 1, ahead=1):
            if len(examples):
                yield examples, shuffled(np.arange(len(examples)), rng)

    def load(self) -> Examples:
        return self.spill.window(self.chosen.item())


def all_rows(job: Job) -> LocalFeed:
    if job.spill is None:
        return MemoryFeed(job.train, np.arange(len(job.train)))
    return DiskFeed(job.spill, np.arange(len(job.spill.sizes)))


def split_dataset(job: Job) -> tuple[LocalFeed, LocalFeed]:
    """Rows to train on, and rows to hold out."""
    if job.spill is not None:
        windows = np.arange(len(job.spill.sizes))
        return DiskFeed(job.spill, windows[1:]), DiskFeed(job.spill, windows[:1])
    rng = np.random.default_rng(job.seed)
    chosen, held = split_holdout(job.train.targets, job.link, job.settings.validation_fraction, rng)
    return MemoryFeed(job.train, chosen), MemoryFeed(job.train, held)


def given_validation(job: Job) -> Validation | None:
    return None if job.validation is None else MemoryValidation(job.validation)


_PATTERN = "*run-*.checkpoint"
"""Also matches the draft that a kill in mid-write leaves."""


class Checkpoint:
    def __init__(self, job: Job, counts: np.ndarray, settings: Any) -> None:
        """`counts` are of the features in all rows, and `settings` are the run's own."""
        assert job.settings.checkpoint is not None
        shape = (
            job.settings.model,
            job.settings.solver,
            job.settings.n_factors,
            job.link,
            job.seed,
            job.settings.eval_metric,
        )
        digest = hashlib.sha256(repr((shape, settings)).encode())
        digest.update(counts.data)
        for examples in filter(None, (job.train, job.validation)):
            for array in (*examples.rows, examples.targets, examples.sample_weight):
                digest.update(b"" if array is None else np.ascontiguousarray(array).data)
        self.path = job.settings.checkpoint / f"run-{digest.hexdigest()[:20]}.checkpoint"

    def read(self) -> dict[str, Any] | None:
        return read_archive(self.path) if self.path.exists() else None

    def write(self, content: dict[str, Any]) -> None:
        write_archive(self.path, content)


def clear_checkpoints(folder: Path) -> None:
    for path in folder.glob(_PATTERN):
        path.unlink()
    with suppress(OSError):  # it holds other files
        folder.rmdir()
