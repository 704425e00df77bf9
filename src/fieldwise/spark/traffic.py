"""Slices that stay on the executors, and the traffic of a round: features out, sums back."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from pyspark import RDD, Broadcast

from fieldwise.kernels.threads import split_range
from fieldwise.solvers.rounds.slices import Slice
from fieldwise.solvers.rounds.sums import Sparse, summed
from fieldwise.spark.transport import PIECE_BYTES, collected, job_bytes

Work = Callable[[Slice, int], tuple[Sparse, Any]]
"""Takes a slice and its number, and gives numbers for its features, and a small report."""


class Extract:
    """Some rows of the driver's arrays, broadcast in pieces."""

    def __init__(self, pieces: list[Broadcast]) -> None:
        self._pieces = pieces

    def rows(self, features: np.ndarray) -> list[np.ndarray]:
        """On an executor: each array's rows for the ascending `features`."""
        pieces = [piece.value for piece in self._pieces]
        found = [np.empty((len(features), *one.shape[1:]), one.dtype) for one in pieces[0][1]]
        for held, arrays in pieces:
            own = slice(*np.searchsorted(features, [held[0], held[-1] + 1]))
            places = np.searchsorted(held, features[own])
            for array, out in zip(arrays, found, strict=True):
                np.take(array, places, axis=0, out=out[own], mode="clip")
        return found


class _Shard(NamedTuple):
    number: int
    """Of the slice that sent it."""
    sums: Sparse
    report: Any


@dataclass(frozen=True)
class Traffic:
    """The slices that are worked on side by side."""

    slices: RDD
    n_rows: int
    touched: np.ndarray
    """Packed bits: whether a slice holds each feature."""
    n_sent: int
    """The slices' numbers of features, added up."""
    quantiles: np.ndarray
    """Features that cut those into equal runs."""

    @classmethod
    def counted(
        cls, slices: RDD, n_rows: int, n_sent: int, n_features: int, counts: np.ndarray | None
    ) -> Self:
        """Find the features that `slices` hold, and add their rows to `counts`."""

        def count(part: Slice, _: int) -> tuple[Sparse, None]:
            numbers = np.column_stack([part.counts(), np.ones(len(part.features), np.int64)])
            return Sparse(part.features, numbers), None

        n_slices = np.zeros(n_features, np.int64)
        even = cls(slices, n_rows, np.zeros(0), n_sent, np.linspace(0, n_features, 1025))
        for features, numbers in even.summed(count, 16)[0]:
            n_slices[features] = numbers[:, 1]
            if counts is not None:
                counts[features] += numbers[:, 0]
        quantiles = np.searchsorted(np.cumsum(n_slices), np.linspace(0, n_sent, 1025)[1:-1])
        quantiles = np.concatenate([[0], quantiles, [n_features]])
        return cls(slices, n_rows, np.packbits(n_slices > 0), n_sent, quantiles)

    @property
    def n_touched(self) -> int:
        return int(np.bitwise_count(self.touched).sum())

    @contextmanager
    def extract(self, arrays: Iterable[np.ndarray]) -> Iterator[Extract]:
        """The rows of `arrays` for the features that this round holds."""
        arrays = list(arrays)
        features = np.flatnonzero(np.unpackbits(self.touched)).astype(np.int32)
        pieces = []
        try:
            for span in split_range(
                len(features), PIECE_BYTES // sum(one[:1].nbytes for one in arrays)
            ):
                own = features[slice(*span)]
                rows = [array.take(own, axis=0) for array in arrays]
                pieces.append(self.slices.context.broadcast((own, rows)))
            yield Extract(pieces)
        finally:
            for piece in pieces:
                piece.destroy()

    def summed(self, work: Work, feature_bytes: int) -> tuple[list[Sparse], list[Any]]:
        """The shards of the sum over the slices, and the slices' reports."""
        n_bytes, most = self.n_sent * (4 + feature_bytes), job_bytes(self.slices.context)
        if n_bytes <= most / 2:  # a shuffle would take longer than it saves
            sent = self.slices.map(lambda item: _Shard(item[0], *work(item[1], item[0])))
            total, reports = _added(collected(sent, n_bytes / self.slices.getNumPartitions()))
            return [total], reports
        n_shards = math.ceil(n_bytes / min(PIECE_BYTES, most / 4))
        places = np.linspace(0, len(self.quantiles) - 1, n_shards + 1)
        edges = np.ceil(np.interp(places, np.arange(len(self.quantiles)), self.quantiles))

        def send(item: tuple[int, Slice]) -> Iterator[tuple[int, _Shard]]:
            sums, report = work(item[1], item[0])
            for key, shard in enumerate(sums.cut(edges)):
                yield key, _Shard(item[0], shard, None if key else report)

        shards = self.slices.flatMap(send).partitionBy(n_shards, int).values()
        sums = list(collected(shards.glom().map(_added), n_bytes / n_shards))
        return [total for total, _ in sums], sums[0][1]


def _added(shards: Iterable[_Shard]) -> tuple[Sparse, list[Any]]:
    """In the order of the slices, so that the result does not depend on timing."""
    ordered = sorted(shards, key=lambda shard: shard.number)
    return summed([shard.sums for shard in ordered]), [shard.report for shard in ordered]
