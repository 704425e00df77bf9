"""Data-parallel SGD on many workers. Nothing here knows what moves the data between them.

The rows are shuffled once into *shards*. An epoch is a sequence of *rounds*. In a round, each
worker trains on one shard from the same parameters, and the driver merges their updates (see
`merging`). Validation rows stay on the workers too, which send back only sums of their losses.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from scipy.special import logit

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.key_index import KeyIndex, mix64
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import count_features, unsigned
from fieldwise.model.losses import Link
from fieldwise.model.terms.base import ParameterBlock
from fieldwise.model.weights import Weights
from fieldwise.solvers.sgd.epochs import Dataset, Trainer
from fieldwise.solvers.sgd.kernel import Step
from fieldwise.solvers.sgd.merging import ColumnLayout, FeatureSums, compute_update, merge_updates
from fieldwise.solvers.sgd.schedule import Schedule
from fieldwise.solvers.sgd.workspace import Workspace
from fieldwise.training.examples import Examples, concatenate_examples
from fieldwise.training.job import Job
from fieldwise.training.validation import Measure, compute_auc

_RATE_GAIN, _L2_GAIN = 1.5, 1.2
"""Workers multiply the default learning rates and penalties by these. Merging averages noise away,
which allows longer steps but also takes away the regularisation that the noise gave."""
_SHARED_LAYOUT = ColumnLayout(np.array([0, 1]), np.ones(1, np.float32))
_N_LOSS_GROUPS = 256
_N_AUC_BINS, _MAX_LOGIT = 8192, 20


# Shuffling rows into shards


def hash_rows(examples: Examples) -> np.ndarray:
    """Return an int64 hash of each row's features, values, target and sample weight."""
    rows = examples.rows
    # Both were scaled by sums over workers, whose last bits vary. Rounding to float32 hides that.
    pairs = np.column_stack([examples.targets, examples.sample_weight]).astype(np.float32)
    hashes = pairs.view(np.int64).ravel()
    _hash_entries(rows.starts, rows.features, hashes)
    if rows.values is not None:
        _hash_entries(rows.starts, rows.values.view(np.int32), hashes)
    return hashes


@kernel
def _hash_entries(starts: Any, entries: Any, hashes: Any) -> None:
    for row in range(len(hashes)):
        row_hash = mix64(hashes[row])
        for entry in range(starts[row], starts[row + 1]):
            row_hash = mix64(row_hash ^ unsigned(entries[unsigned(entry)]))
        hashes[row] = row_hash


class ShuffleKeyGenerator:
    """Draws a random sort key for each row of one partition, from its content and not its position.

    A partition that is read again may come in another order, and must be shuffled as before. Equal
    rows are told apart by how many of them came earlier.
    """

    def __init__(self, seed: int, partition: int) -> None:
        self._salt = seed << 32 | partition
        self._index, self._counts = KeyIndex(), np.zeros(0, np.int64)

    def draw(self, hashes: np.ndarray) -> np.ndarray:
        """Return a key from 0 to below 1 for each of the rows with these int64 `hashes`."""
        positions = self._index.insert(hashes)
        if self._index.n_keys > len(self._counts):
            self._counts = np.pad(self._counts, (0, 2 * self._index.n_keys - len(self._counts)))
        keys = hashes.astype(np.uint64)
        _draw_keys(positions, self._counts, self._salt, keys)
        return (keys >> 11) * 2.0**-53


@kernel
def _draw_keys(positions: Any, counts: Any, salt: int, keys: Any) -> None:
    for row in range(len(keys)):
        position = unsigned(positions[row])
        counts[position] += 1
        keys[row] = mix64(keys[row] ^ mix64(mix64(salt) + unsigned(counts[position])))


class ShardPiece(NamedTuple):
    """Some rows on their way to a shard."""

    examples: Examples
    shuffle_keys: np.ndarray


def concatenate_pieces(pieces: list[ShardPiece]) -> Examples:
    """Return the rows in the order of their shuffle keys, however the pieces arrived."""
    keys = np.concatenate([piece.shuffle_keys for piece in pieces])
    return concatenate_examples([piece.examples for piece in pieces]).take(np.argsort(keys))


@dataclass(frozen=True)
class Shard:
    """One worker's rows for one round. Features are renumbered, so that it holds only its own."""

    features: np.ndarray
    """The model's number of each of the shard's features, ascending."""
    examples: Examples

    @classmethod
    def from_examples(cls, examples: Examples) -> Self:
        index = KeyIndex()
        positions = index.insert(examples.rows.features.astype(np.int64))
        order = np.argsort(features := index.keys())
        ranks = np.empty(len(order), np.int32)
        ranks[order] = np.arange(len(order))
        rows = examples.rows._replace(features=ranks[positions])
        return cls(features[order].astype(np.int32), replace(examples, rows=rows))

    def count_features(self) -> np.ndarray:
        counts = np.zeros(len(self.features), np.int64)
        count_features(as_readonly(self.examples.rows.features), counts)
        return counts


# Training


class Round(Protocol):
    """Shards that are worked on in parallel."""

    @property
    def n_rows(self) -> int: ...

    def train(
        self, task: RoundTask, features: ParameterBlock
    ) -> tuple[list[FeatureSums], list[WorkerReport]]:
        """Run `task` on each shard. Returns the summed updates in feature ranges, and reports."""

    def sum_losses(self, job: Job, weights: Weights) -> list[LossSums]: ...


@dataclass(frozen=True)
class DistributedDataset(Dataset):
    """Rows on many workers."""

    rounds: Sequence[Round]
    columns: ColumnLayout
    is_eval_set: bool = False

    def __len__(self) -> int:
        return sum(round_.n_rows for round_ in self.rounds)

    def train_epoch(self, trainer: Trainer) -> float:
        job, workspace, schedule, rng, progress = trainer
        weights, n_done, sums = workspace.weights, 0, np.zeros(2)
        for index in rng.permutation(len(self.rounds)):
            round_ = self.rounds[index]
            task = RoundTask(
                shape=(weights.kind, weights.n_factors, weights.n_fields),
                shared=workspace.blocks["shared"],
                schedule=_adapt_to_workers(schedule),
                loss=job.link.code,
                n_outputs=weights.n_outputs,
                seed=int(rng.integers(2**62)),
                epoch_done=n_done / len(self),
                epoch_share=round_.n_rows / len(self),
            )
            updates, reports = round_.train(task, workspace.blocks["features"])
            sums += task.merge(workspace, schedule, self.columns, updates, reports)
            n_done += round_.n_rows
            progress.advance(round_.n_rows)
            if not np.isfinite(sums[0]):
                break
        return float(sums[0] / sums[1])

    def measure(self, job: Job, weights: Weights, n_threads: int) -> Measure:
        by_shard = [sums for round_ in self.rounds for sums in round_.sum_losses(job, weights)]
        return combine_loss_sums(by_shard, job.link)


def _adapt_to_workers(schedule: Schedule) -> Schedule:
    adapted, hyperparameters = copy(schedule), schedule.hyperparameters
    adapted.hyperparameters = replace(
        hyperparameters,
        rate_multiplier=_RATE_GAIN * hyperparameters.rate_multiplier,
        l2_multiplier=_L2_GAIN * hyperparameters.l2_multiplier,
    )
    return adapted


class WorkerReport(NamedTuple):
    """What a worker sends beside its features' updates."""

    shared_update: np.ndarray
    loss_sum: float
    weight_sum: float
    mean_squared_gradient: float
    mean_squared_norm: float


@dataclass(frozen=True)
class RoundTask:
    """All that a worker needs in a round, but for its shard and that shard's parameters.

    It never changes, so a task that is retried gives the same result.
    """

    shape: tuple[str, int, int]
    """The kind of model, and its numbers of factors and of fields."""
    shared: ParameterBlock
    schedule: Schedule
    loss: int
    n_outputs: int
    seed: int
    epoch_done: float
    epoch_share: float
    """The shares of the epoch's rows that came before this round, and that it holds."""

    def train(
        self, shard: Shard, features: ParameterBlock, worker: int
    ) -> tuple[FeatureSums, WorkerReport]:
        """On a worker: train on `shard`, starting from the parameters of its `features`."""
        zeros = Weights.zeros(*self.shape, len(shard.features), self.n_outputs)
        schedule = copy(self.schedule)
        workspace = Workspace(zeros, schedule.solver, shard.examples, is_warm_start=False)
        for name, block in [("features", features), ("shared", self.shared)]:
            for array, start in zip(workspace.blocks[name], block, strict=True):
                array[...] = start
        order = np.random.default_rng([self.seed, worker]).permutation(len(shard.examples))
        schedule.n_rows = n_rows = round(len(order) / self.epoch_share)  # this worker's epoch
        n_before = int(self.epoch_done * n_rows)
        sums = workspace.train(order, n_before, n_rows, self.loss, schedule, lambda _: None)
        blocks, (steps, shared_steps) = workspace.blocks, self._get_steps()
        with np.errstate(all="ignore"):  # divergence shows in the loss
            update = compute_update(features, blocks["features"], shard.count_features(), steps)
            shared_update = compute_update(self.shared, blocks["shared"], np.zeros(1), shared_steps)
        observed = schedule.mean_squared_gradient, schedule.mean_squared_norm
        return FeatureSums(shard.features, update), WorkerReport(shared_update, *sums, *observed)

    def merge(
        self,
        workspace: Workspace,
        schedule: Schedule,
        columns: ColumnLayout,
        updates: list[FeatureSums],
        reports: list[WorkerReport],
    ) -> np.ndarray:
        """On the driver: apply the workers' results. Returns what `Workspace.train` does."""
        shared_updates, losses, weights, gradients, norms = map(
            np.array, zip(*reports, strict=True)
        )
        blocks, n_workers, (steps, shared_steps) = workspace.blocks, len(reports), self._get_steps()
        shared = FeatureSums(np.zeros(1, np.int32), shared_updates.sum(axis=0))
        with np.errstate(all="ignore"):
            merge_updates(blocks["features"], updates, n_workers, columns, steps)
            merge_updates(blocks["shared"], [shared], n_workers, _SHARED_LAYOUT, shared_steps)
        schedule.mean_squared_gradient = float(gradients.mean())
        schedule.mean_squared_norm = float(norms.mean())
        return np.array([losses.sum(), weights.sum()])

    def _get_steps(self) -> tuple[tuple[Step, Step], tuple[Step, Step]]:
        """For the features and for the shared item, halfway through the round."""
        steps = self.schedule.compute_steps(self.epoch_done + self.epoch_share / 2)
        return (steps.linear, steps.interactions), (steps.shared, steps.shared)


# Validation


class LossSums(NamedTuple):
    """One shard's contribution to a `Measure`."""

    losses: np.ndarray
    """The weighted losses of fixed groups of rows: enough for a paired test."""
    weight_sum: float
    histograms: np.ndarray | None
    """For the AUC, (classes, 2, bins): the weights of the rest and of a class, by its logit."""

    @classmethod
    def from_scores(cls, scores: np.ndarray, examples: Examples, link: Link, metric: str) -> Self:
        targets, weights = examples.targets, examples.sample_weight
        groups = np.arange(len(targets)) % _N_LOSS_GROUPS
        losses = np.bincount(groups, link.row_losses(scores, targets) * weights, _N_LOSS_GROUPS)
        if metric != "auc":
            return cls(losses, weights.sum(), None)
        logits = np.nan_to_num(logit(link.predictions(scores))).clip(-_MAX_LOGIT, _MAX_LOGIT)
        bins = np.rint((logits / _MAX_LOGIT + 1) / 2 * (_N_AUC_BINS - 1)).astype(np.intp)
        histograms = [
            np.bincount(bins[:, label] + _N_AUC_BINS * (targets == label), weights, 2 * _N_AUC_BINS)
            for label in ([1] if link.n_outputs == 1 else range(link.n_outputs))
        ]
        return cls(losses, weights.sum(), np.reshape(histograms, (-1, 2, _N_AUC_BINS)))

    @staticmethod
    def estimate_bytes(link: Link, metric: str) -> int:
        return 8 * (_N_LOSS_GROUPS + (metric == "auc") * link.n_outputs * 2 * _N_AUC_BINS)


def combine_loss_sums(by_shard: list[LossSums], link: Link) -> Measure:
    losses, weight_sums, histograms = zip(*by_shard, strict=True)
    group_losses = np.sum(losses, axis=0) * (_N_LOSS_GROUPS / sum(weight_sums))
    loss = float(group_losses.mean())
    metrics = {"validation_loss": link.to_user_loss(loss)}
    if histograms[0] is not None:
        auc = _compute_binned_auc(np.sum(histograms, 0)) if np.isfinite(loss) else 0.0
        metrics["validation_auc"], loss = auc, -auc
    return Measure(group_losses, metrics, loss if np.isfinite(loss) else np.inf)


def _compute_binned_auc(histograms: np.ndarray) -> float:
    """Each bin counts as one weighted positive row and one weighted negative row."""
    with_both_labels = [histogram for histogram in histograms if histogram.any(axis=1).all()]
    areas = []
    for histogram in with_both_labels or histograms[:1]:  # with none, `compute_auc` refuses
        labels, bins = np.nonzero(histogram)
        areas.append(compute_auc(np.column_stack([-bins, bins]), labels, histogram[labels, bins]))
    return float(np.mean(areas))
