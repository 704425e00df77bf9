"""One round: each worker's turn on its slice, and the merge that ends it."""

from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fieldwise.model.terms.base import Block
from fieldwise.model.weights import Weights
from fieldwise.solvers.rounds.merging import Columns, change_between, merge
from fieldwise.solvers.rounds.slices import Slice
from fieldwise.solvers.rounds.sums import Sparse
from fieldwise.solvers.sgd.kernel import Step
from fieldwise.solvers.sgd.schedule import Schedule
from fieldwise.solvers.sgd.workspace import Workspace

_ONE_ITEM = Columns(np.array([0, 1]), np.ones(1, np.float32))


class Report(NamedTuple):
    """What a worker has to say beside its features' changes."""

    shared_change: np.ndarray
    loss: float
    weight: float
    slope_square: float
    mean_squared_norm: float


@dataclass(frozen=True)
class Turn:
    """All that a worker needs but its slice and the slice's features. It never changes, so a
    turn that is taken again gives the same result."""

    shape: tuple[str, int, int]
    """The kind of model, and its numbers of factors and of fields."""
    shared: Block
    schedule: Schedule
    loss: int
    n_outputs: int
    seed: int
    epoch_done: float
    epoch_share: float
    """The shares of the epoch's rows that came before this round, and that it holds."""

    def take(self, part: Slice, features: Block, worker: int) -> tuple[Sparse, Report]:
        """Train on `part`, whose features stand at `features`."""
        blank = Weights.zeros(*self.shape, len(part.features), self.n_outputs)
        no_copies, schedule = np.zeros(0, np.int64), copy(self.schedule)
        workspace = Workspace(blank, schedule.solver, part.examples, no_copies, 1, is_blank=True)
        for name, block in [("features", features), ("shared", self.shared)]:
            for own, given in zip(workspace.blocks[name], block, strict=True):
                own[...] = given
        order = np.random.default_rng([self.seed, worker]).permutation(len(part.examples))
        schedule.n_rows = n_rows = round(len(order) / self.epoch_share)
        n_before = int(self.epoch_done * n_rows)
        sums = workspace.train(order, n_before, n_rows, self.loss, schedule, lambda _: None)
        blocks, (steps, shared_steps) = workspace.blocks, self._steps()
        with np.errstate(all="ignore"):  # divergence shows in the loss
            change = change_between(features, blocks["features"], part.counts(), steps)
            shared = change_between(self.shared, blocks["shared"], np.zeros(1), shared_steps)
        report = Report(shared, *sums, schedule.slope_square, schedule.mean_squared_norm)
        return Sparse(part.features, change), report

    def end(
        self,
        workspace: Workspace,
        schedule: Schedule,
        columns: Columns,
        shards: list[Sparse],
        reports: list[Report],
    ) -> np.ndarray:
        """Merge the turns. Returns the sums of the rows' weighted losses, and of their weights."""
        changes, losses, weights, slopes, factors = map(np.array, zip(*reports, strict=True))
        steps, shared_steps = self._steps()
        shared = Sparse(np.zeros(1, np.int32), changes.sum(axis=0))
        with np.errstate(all="ignore"):
            merge(workspace.blocks["features"], shards, len(reports), columns, steps)
            merge(workspace.blocks["shared"], [shared], len(reports), _ONE_ITEM, shared_steps)
        schedule.slope_square, schedule.mean_squared_norm = (
            float(slopes.mean()),
            float(factors.mean()),
        )
        return np.array([losses.sum(), weights.sum()])

    def _steps(self) -> tuple[tuple[Step, Step], tuple[Step, Step]]:
        """For the features and for the shared item, halfway through the round."""
        steps = self.schedule.steps(self.epoch_done + self.epoch_share / 2)
        return (steps.linear, steps.interactions), (steps.shared, steps.shared)
