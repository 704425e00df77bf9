"""Training in rounds within one process, with no Spark."""

import numpy as np

from fieldwise.model.scoring import score
from fieldwise.model.terms.base import ParameterBlock
from fieldwise.progress import Progress
from fieldwise.solvers.sgd.merging import ColumnLayout, sum_by_feature
from fieldwise.solvers.sgd.rounds import DistributedDataset, LossSums, Shard
from fieldwise.solvers.sgd.solver import fit_dataset
from fieldwise.solvers.sgd.workspace import InitialState
from fieldwise.training.build import build_job
from fieldwise.training.inputs import FitArguments


class LocalRound:
    def __init__(self, examples_by_worker):
        self.examples_by_worker = examples_by_worker
        self.shards = list(map(Shard.from_examples, examples_by_worker))
        self.n_rows = sum(map(len, examples_by_worker))

    def train(self, task, features):
        results = [
            task.train(
                shard, ParameterBlock(*(array[shard.features] for array in features)), worker
            )
            for worker, shard in enumerate(self.shards)
        ]
        updates, reports = zip(*results, strict=True)
        return [sum_by_feature(updates)], list(reports)

    def sum_losses(self, job, weights):
        metric = job.settings.eval_metric
        return [
            LossSums.from_scores(score(weights, examples.rows), examples, job.link, metric)
            for examples in self.examples_by_worker
        ]


def fit_in_rounds(estimator, table, y, n_workers, n_rounds=16):
    """For each eight rounds, a further one has the rows that may be held out."""
    job = build_job(FitArguments(table, y), estimator._get_settings(), Progress())
    n_holdout = -(-n_rounds // 8)
    order = np.random.default_rng(job.seed).permutation(len(job.train))
    rounds = [
        LocalRound([job.train.take(indices) for indices in np.array_split(rows, n_workers)])
        for rows in np.array_split(order, n_rounds + n_holdout)
    ]
    initial = InitialState.from_job(job)
    columns = ColumnLayout(job.encoder.offsets, (initial.counts / len(order)).astype(np.float32))
    dataset, train, holdout = (
        DistributedDataset(subset, columns)
        for subset in (rounds, rounds[n_holdout:], rounds[:n_holdout])
    )
    estimator._fit = fit_dataset(initial, dataset, lambda: (train, holdout), None)
    estimator._task = job.task
    return estimator
