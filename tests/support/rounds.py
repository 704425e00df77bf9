"""Training in rounds within one process, with no Spark."""

from dataclasses import dataclass

import numpy as np

from fieldwise.model.scoring import score
from fieldwise.model.terms.base import Block
from fieldwise.progress import Progress
from fieldwise.solvers.rounds.feed import RoundsFeed
from fieldwise.solvers.rounds.measuring import LossSums
from fieldwise.solvers.rounds.merging import Columns
from fieldwise.solvers.rounds.slices import Slice
from fieldwise.solvers.rounds.sums import summed
from fieldwise.solvers.sgd.solver import fit_from
from fieldwise.solvers.sgd.workspace import Start, init_weights
from fieldwise.training.build import build_job
from fieldwise.training.inputs import FitArguments


@dataclass
class LocalRound:
    examples: list

    def __post_init__(self):
        self.slices = [Slice.of(own) for own in self.examples]
        self.n_rows = sum(map(len, self.examples))

    def play(self, turn, features):
        turns = [
            turn.take(part, Block(*(array[part.features] for array in features)), number)
            for number, part in enumerate(self.slices)
        ]
        changes, reports = zip(*turns, strict=True)
        return [summed(changes)], list(reports)

    def loss_sums(self, job, weights):
        return [
            LossSums.of(score(weights, own.rows), own, job.link, job.settings.eval_metric)
            for own in self.examples
        ]


def fitted_in_rounds(estimator, table, y, n_workers, n_rounds=16):
    """A further round in each eight holds the rows that may be held out."""
    job = build_job(FitArguments(table, y), estimator._get_settings(), Progress())
    n_held = -(-n_rounds // 8)
    order = np.random.default_rng(job.seed).permutation(len(job.train))
    rounds = [
        LocalRound([job.train.take(own) for own in np.array_split(rows, n_workers)])
        for rows in np.array_split(order, n_rounds + n_held)
    ]
    start = Start.of(job, init_weights(job), {}, is_blank=True)
    columns = Columns(job.encoder.offsets, (start.counts / len(order)).astype(np.float32))
    split = RoundsFeed(rounds[n_held:], columns), RoundsFeed(rounds[:n_held], columns)
    estimator._fit = fit_from(start, RoundsFeed(rounds, columns), lambda: split, None)
    estimator._task = job.task
    return estimator
