"""The rows of an epoch, as windows that each fit in memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fieldwise.kernels.pipeline import in_order
from fieldwise.solvers.examples import Examples
from fieldwise.solvers.gradient.shuffling import shuffled
from fieldwise.solvers.job import Job
from fieldwise.solvers.spill import Spill
from fieldwise.solvers.validation import split_rows

Window = tuple[Examples, np.ndarray]
"""Examples, and the order in which to train on those that count."""


@dataclass(frozen=True)
class MemoryFeed:
    examples: Examples
    chosen: np.ndarray

    def __len__(self) -> int:
        return len(self.chosen)

    def windows(self, rng: np.random.Generator) -> Iterator[Window]:
        yield self.examples, shuffled(self.chosen, rng)

    def loaded(self) -> Examples:
        return self.examples.take(self.chosen)


@dataclass(frozen=True)
class DiskFeed:
    spill: Spill
    chosen: np.ndarray
    """Windows of the spill."""

    def __len__(self) -> int:
        return int(self.spill.sizes[self.chosen].sum())

    def windows(self, rng: np.random.Generator) -> Iterator[Window]:
        for examples in in_order(self.spill.window, rng.permutation(self.chosen), 1, ahead=1):
            if len(examples):
                yield examples, shuffled(np.arange(len(examples)), rng)

    def loaded(self) -> Examples:
        return self.spill.window(self.chosen.item())


Feed = MemoryFeed | DiskFeed


def all_rows(job: Job) -> Feed:
    if job.spill is None:
        return MemoryFeed(job.train, np.arange(len(job.train)))
    return DiskFeed(job.spill, np.arange(len(job.spill.sizes)))


def split(job: Job) -> tuple[Feed, Feed]:
    """Rows to train on, and rows to hold out."""
    if job.spill is not None:
        windows = np.arange(len(job.spill.sizes))
        return DiskFeed(job.spill, windows[1:]), DiskFeed(job.spill, windows[:1])
    rng = np.random.default_rng(job.seed)
    chosen, held = split_rows(job.train, job.link, job.validation_fraction, rng)
    return MemoryFeed(job.train, chosen), MemoryFeed(job.train, held)
