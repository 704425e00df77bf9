"""An epoch as rounds, whatever runs the workers."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from fieldwise.model.terms.base import Block
from fieldwise.model.weights import Weights
from fieldwise.progress import Progress
from fieldwise.solvers.rounds.measuring import LossSums, measure_of
from fieldwise.solvers.rounds.merging import Columns
from fieldwise.solvers.rounds.sums import Sparse
from fieldwise.solvers.rounds.turns import Report, Turn
from fieldwise.solvers.sgd.epochs import Feed, Validation
from fieldwise.solvers.sgd.schedule import Schedule
from fieldwise.solvers.sgd.workspace import Workspace
from fieldwise.training.job import Job
from fieldwise.training.validation import Measure

_RATE_GAIN, _PENALTY_GAIN = 1.5, 1.2
"""Merging averages noise away, which allows longer default steps and had held weights back."""


class Round(Protocol):
    """Slices that are worked on side by side."""

    @property
    def n_rows(self) -> int: ...

    def play(self, turn: Turn, features: Block) -> tuple[list[Sparse], list[Report]]:
        """Take `turn` on each slice. Returns the shards of the summed changes, and the reports."""

    def loss_sums(self, job: Job, weights: Weights) -> list[LossSums]: ...


@dataclass(frozen=True)
class RoundsFeed(Feed, Validation):
    rounds: Sequence[Round]
    columns: Columns

    def __len__(self) -> int:
        return sum(round_.n_rows for round_ in self.rounds)

    def train(
        self,
        job: Job,
        workspace: Workspace,
        schedule: Schedule,
        rng: np.random.Generator,
        progress: Progress,
    ) -> float:
        weights, n_done, sums = workspace.weights, 0, np.zeros(2)
        for index in rng.permutation(len(self.rounds)):
            round_ = self.rounds[index]
            turn = Turn(
                shape=(weights.kind, weights.n_factors, weights.n_fields),
                shared=workspace.blocks["shared"],
                schedule=_for_workers(schedule),
                loss=job.link.code,
                n_outputs=weights.n_outputs,
                seed=int(rng.integers(2**62)),
                epoch_done=n_done / len(self),
                epoch_share=round_.n_rows / len(self),
            )
            played = round_.play(turn, workspace.blocks["features"])
            sums += turn.end(workspace, schedule, self.columns, *played)
            n_done += round_.n_rows
            progress.advance(round_.n_rows)
            if not np.isfinite(sums[0]):
                break
        return float(sums[0] / sums[1])

    def as_validation(self) -> Validation:
        return self

    def measure(self, job: Job, weights: Weights, n_threads: int) -> Measure:
        parts = [part for round_ in self.rounds for part in round_.loss_sums(job, weights)]
        return measure_of(parts, job.link)


def _for_workers(schedule: Schedule) -> Schedule:
    own, tuning = copy(schedule), schedule.hyperparameters
    rate, l2 = _RATE_GAIN * tuning.rate_multiplier, _PENALTY_GAIN * tuning.l2_multiplier
    own.hyperparameters = replace(tuning, rate_multiplier=rate, l2_multiplier=l2)
    return own
