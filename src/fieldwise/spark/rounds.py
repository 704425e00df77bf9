"""A round on Spark: its shards stay on the executors, parameters go out, and sums come back."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from pyspark import RDD, Broadcast

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.explaining.background import compute_background
from fieldwise.kernels.threads import split_range
from fieldwise.model.crosses import NO_COMBINATIONS
from fieldwise.model.model import Background, Model
from fieldwise.model.scoring import score
from fieldwise.model.terms.base import NO_FLOATS, ParameterBlock
from fieldwise.model.weights import Weights, aligned_copy
from fieldwise.solvers.sgd.merging import FeatureSums, sum_by_feature
from fieldwise.solvers.sgd.rounds import LossSums, RoundTask, Shard, WorkerReport
from fieldwise.spark.transport import PIECE_BYTES, collect_bounded, get_result_limit
from fieldwise.training.job import Job

type ShardFunction = Callable[[Shard, int], tuple[FeatureSums, Any]]
"""Takes a shard and its number, and gives numbers for its features, and a small report."""

_N_QUANTILES = 1025
_BACKGROUND_ENTRIES = 2_000_000


class BroadcastParameters(NamedTuple):
    """The rows of the driver's arrays for one round's features."""

    pieces: list[Broadcast]
    """Each holds some ascending features, and each array's rows for those."""

    def take(self, features: np.ndarray) -> list[np.ndarray]:
        """On an executor: return each array's rows for the ascending `features`."""
        pieces = [piece.value for piece in self.pieces]
        taken = [np.empty((len(features), *array.shape[1:]), array.dtype) for array in pieces[0][1]]
        for piece_features, arrays in pieces:
            span = slice(*np.searchsorted(features, [piece_features[0], piece_features[-1] + 1]))
            positions = np.searchsorted(piece_features, features[span])
            for array, out in zip(arrays, taken, strict=True):
                np.take(array, positions, axis=0, out=out[span], mode="clip")
        return taken


class _Message(NamedTuple):
    """What one shard sends for one range of features."""

    shard: int
    sums: FeatureSums
    report: Any


@dataclass(frozen=True)
class SparkRound:
    """A `Round` whose shards are the partitions of an RDD."""

    shards: RDD
    """Of (number, `Shard`) pairs."""
    n_rows: int
    n_shard_features: int
    """The shards' numbers of features, added up."""
    active_bits: np.ndarray
    """Packed bits: whether any of the shards holds each feature."""
    quantiles: np.ndarray
    """Features that cut those of all shards into equally large ranges."""

    @classmethod
    def from_shards(
        cls,
        shards: RDD,
        n_rows: int,
        n_shard_features: int,
        n_features: int,
        counts: np.ndarray | None,
    ) -> Self:
        """Find the features that `shards` hold, and add the rows that hold them to `counts`."""

        def count(shard: Shard, _: int) -> tuple[FeatureSums, None]:
            is_held = np.ones(len(shard.features), np.int64)
            values = np.column_stack([shard.count_features(), is_held])
            return FeatureSums(shard.features, values), None

        even_quantiles = np.linspace(0, n_features, _N_QUANTILES)
        round_ = cls(shards, n_rows, n_shard_features, np.zeros(0), even_quantiles)
        shard_counts = np.zeros(n_features, np.int64)
        for features, values in round_.map_reduce(count, feature_bytes=16)[0]:
            shard_counts[features] = values[:, 1]
            if counts is not None:
                counts[features] += values[:, 0]
        levels = np.linspace(0, n_shard_features, _N_QUANTILES)[1:-1]
        inner_quantiles = np.searchsorted(np.cumsum(shard_counts), levels)
        quantiles = np.concatenate([[0], inner_quantiles, [n_features]])
        return replace(round_, active_bits=np.packbits(shard_counts > 0), quantiles=quantiles)

    @property
    def n_active_features(self) -> int:
        return int(np.bitwise_count(self.active_bits).sum())

    def train(
        self, task: RoundTask, features: ParameterBlock
    ) -> tuple[list[FeatureSums], list[WorkerReport]]:
        with self.broadcast(features) as parameters:

            def train_shard(shard: Shard, number: int) -> tuple[FeatureSums, WorkerReport]:
                return task.train(shard, ParameterBlock(*parameters.take(shard.features)), number)

            feature_bytes = features.cells[0].nbytes + features.vectors[0].nbytes
            return self.map_reduce(train_shard, feature_bytes)

    def sum_losses(self, job: Job, weights: Weights) -> list[LossSums]:
        shared, link, metric = _drop_features(weights), job.link, job.settings.eval_metric
        with self.broadcast([weights.linear, weights.vectors]) as parameters:

            def measure_shard(shard: Shard) -> LossSums:
                scores = score(_add_features(shared, parameters, shard), shard.examples.rows)
                return LossSums.from_scores(scores, shard.examples, link, metric)

            by_shard = self.shards.values().map(measure_shard)
            return list(collect_bounded(by_shard, LossSums.estimate_bytes(link, metric)))

    def compute_background(self, model: Model, n_rows: int) -> Background:
        """Compute what Shapley values compare a row with, from the first rows of each shard."""
        weights, link, shared = model.weights, model.link, _drop_features(model.weights)
        n_shards = self.shards.getNumPartitions()
        with self.broadcast([weights.linear, weights.vectors]) as parameters:

            def summarise_shard(shard: Shard, _: int) -> tuple[FeatureSums, None]:
                rows = shard.examples.rows
                n_used = int(np.searchsorted(rows.starts[:-1], _BACKGROUND_ENTRIES / n_shards))
                rows = rows.slice(0, n_used)
                if shared.term.uses_fields and not len(rows.fields):
                    fields = np.tile(np.arange(shared.n_fields, dtype=np.int16), n_used)
                    rows = rows._replace(fields=fields)
                local = Model(TableEncoder([]), _add_features(shared, parameters, shard), link)
                background = compute_background(local, [rows], n_rows)
                values = np.column_stack([background.means, background.terms])
                return FeatureSums(shard.features, values), None

            averages = np.zeros((weights.n_features, 1 + weights.n_outputs), np.float32)
            for features, values in self.map_reduce(summarise_shard, averages[0].nbytes)[0]:
                averages[features] = values / n_shards
        means, terms = averages[:, 0].copy(), averages[:, 1:].copy()
        return Background(float(n_rows), means, terms, NO_FLOATS, NO_COMBINATIONS)

    @contextmanager
    def broadcast(self, arrays: Sequence[np.ndarray]) -> Iterator[BroadcastParameters]:
        """Broadcast the rows of `arrays` for the features that this round holds."""
        features = np.flatnonzero(np.unpackbits(self.active_bits)).astype(np.int32)
        feature_bytes, pieces = sum(array[:1].nbytes for array in arrays), []
        try:
            for start, stop in split_range(len(features), PIECE_BYTES // feature_bytes):
                rows = [array.take(features[start:stop], axis=0) for array in arrays]
                pieces.append(self.shards.context.broadcast((features[start:stop], rows)))
            yield BroadcastParameters(pieces)
        finally:
            for piece in pieces:
                piece.destroy()

    def map_reduce(
        self, function: ShardFunction, feature_bytes: int
    ) -> tuple[list[FeatureSums], list[Any]]:
        """Run `function` on each shard. Returns the sum in feature ranges, and the reports."""
        n_bytes = self.n_shard_features * (4 + feature_bytes)
        limit = get_result_limit(self.shards.context)
        if n_bytes <= limit / 2:  # a shuffle would take longer than it saves
            messages = self.shards.map(lambda item: _Message(item[0], *function(item[1], item[0])))
            shard_bytes = n_bytes / self.shards.getNumPartitions()
            total, reports = _reduce(collect_bounded(messages, shard_bytes))
            return [total], reports
        n_ranges = math.ceil(n_bytes / min(PIECE_BYTES, limit / 4))
        levels = np.linspace(0, len(self.quantiles) - 1, n_ranges + 1)
        edges = np.ceil(np.interp(levels, np.arange(len(self.quantiles)), self.quantiles))

        def map_shard(item: tuple[int, Shard]) -> Iterator[tuple[int, _Message]]:
            number, shard = item
            sums, report = function(shard, number)
            for key, range_sums in enumerate(sums.split(edges)):
                yield key, _Message(number, range_sums, None if key else report)

        by_range = self.shards.flatMap(map_shard).partitionBy(n_ranges, int).values()
        totals = list(collect_bounded(by_range.glom().map(_reduce), n_bytes / n_ranges))
        return [total for total, _ in totals], totals[0][1]


def _reduce(messages: Iterable[_Message]) -> tuple[FeatureSums, list[Any]]:
    """Add up in the order of the shards, so that the result does not depend on timing."""
    _, sums, reports = zip(*sorted(messages, key=lambda message: message.shard), strict=True)
    return sum_by_feature(sums), list(reports)


def _drop_features(weights: Weights) -> Weights:
    return replace(weights, linear=weights.linear[:0], vectors=weights.vectors[:0])


def _add_features(shared: Weights, parameters: BroadcastParameters, shard: Shard) -> Weights:
    """On an executor: return the weights under the shard's own numbering of features."""
    linear, vectors = parameters.take(shard.features)
    return replace(shared, linear=linear, vectors=aligned_copy(vectors))
