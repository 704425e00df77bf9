"""Where the rows of an epoch come from: memory, a disk or, in `spark`, other machines."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fieldwise.kernels.threads import map_in_order
from fieldwise.model.scoring import score
from fieldwise.model.weights import Weights
from fieldwise.progress import Progress
from fieldwise.solvers.gradient.schedule import Schedule
from fieldwise.solvers.gradient.shuffling import shuffled
from fieldwise.solvers.gradient.start import fill_untrained
from fieldwise.solvers.gradient.workspace import Workspace
from fieldwise.training.examples import Examples, Spill
from fieldwise.training.job import Job
from fieldwise.training.validation import Measure, split_holdout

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
    def loaded(self) -> Examples: ...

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
        return MemoryValidation(self.loaded())


@dataclass(frozen=True)
class MemoryFeed(LocalFeed):
    examples: Examples
    chosen: np.ndarray

    def __len__(self) -> int:
        return len(self.chosen)

    def windows(self, rng: np.random.Generator) -> Iterator[Window]:
        yield self.examples, shuffled(self.chosen, rng)

    def loaded(self) -> Examples:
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

    def loaded(self) -> Examples:
        return self.spill.window(self.chosen.item())


def all_rows(job: Job) -> LocalFeed:
    if job.spill is None:
        return MemoryFeed(job.train, np.arange(len(job.train)))
    return DiskFeed(job.spill, np.arange(len(job.spill.sizes)))


def split(job: Job) -> tuple[LocalFeed, LocalFeed]:
    """Rows to train on, and rows to hold out."""
    if job.spill is not None:
        windows = np.arange(len(job.spill.sizes))
        return DiskFeed(job.spill, windows[1:]), DiskFeed(job.spill, windows[:1])
    rng = np.random.default_rng(job.seed)
    chosen, held = split_holdout(job.train.targets, job.link, job.settings.validation_fraction, rng)
    return MemoryFeed(job.train, chosen), MemoryFeed(job.train, held)


def given_validation(job: Job) -> Validation | None:
    return None if job.validation is None else MemoryValidation(job.validation)
