"""Encoded rows with their targets and weights: in memory, or on disk for out-of-core SGD."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from fieldwise.kernels.rows import Rows, concatenate_rows
from fieldwise.spool import Spool

_MAX_BUCKETS = 64
"""With more buckets in one pass, their pieces would be tiny and their number quadratic."""


@dataclass(frozen=True)
class Examples:
    rows: Rows
    targets: np.ndarray
    """float64: class numbers, or real targets as the `Link` standardises them."""
    sample_weight: np.ndarray
    """float64, with a mean of 1."""
    mean_weight: float = 1.0
    """What the user's weights were divided by, so that `partial_fit` can weigh calls together."""

    @classmethod
    def from_raw_weights(cls, rows: Rows, targets: np.ndarray, weights: np.ndarray) -> Self:
        mean = weights.max() * (weights / weights.max()).mean()  # a plain mean could overflow
        return cls(rows, targets, weights / mean, float(mean))

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, indices: np.ndarray) -> Examples:
        return Examples(self.rows.take(indices), self.targets[indices], self.sample_weight[indices])

    def take_targets(self, indices: np.ndarray) -> Examples:
        """As `take` but with no rows, for measuring scores that are known already."""
        return Examples(Rows.empty(), self.targets[indices], self.sample_weight[indices])

    def slice(self, start: int, stop: int) -> Examples:
        """A view of consecutive examples."""
        rows = self.rows.slice(start, stop)
        return Examples(rows, self.targets[start:stop], self.sample_weight[start:stop])


def concatenate_examples(batches: list[Examples]) -> Examples:
    batches = [batch for batch in batches if len(batch)] or batches[:1]
    return Examples(
        concatenate_rows((batch.rows for batch in batches), sum(map(len, batches))),
        np.concatenate([batch.targets for batch in batches]),
        np.concatenate([batch.sample_weight for batch in batches]),
    )


def rebatch(batches: Iterable[Examples], min_rows: int) -> Iterator[Examples]:
    """Concatenate batches until each but the last holds `min_rows`."""
    buffer: list[Examples] = []
    n_buffered = 0
    for batch in batches:
        buffer.append(batch)
        n_buffered += len(batch)
        if n_buffered >= min_rows:
            full, buffer, n_buffered = concatenate_examples(buffer), [], 0
            yield full
    if buffer:
        yield concatenate_examples(buffer)


class _Bucket(NamedTuple):
    pieces: range
    """Items of a spool."""
    n_rows: int


class ShuffledWindows:
    """An external shuffle: examples on disk, scattered into *windows* that each fit in memory.

    Rows are buffered, shuffled, and cut into one piece per window. So every window is a uniform
    sample of the whole file, however that was sorted. Window 0 has a size of its own: it is the
    holdout, if the solver wants one.
    """

    def __init__(
        self, batches: Iterable[Examples], n_rows: int, n_holdout: int, window_rows: int
    ) -> None:
        """`batches` hold `n_rows` in all."""
        n_windows = -(-(n_rows - n_holdout) // window_rows)
        edges = np.append(0, np.linspace(n_holdout / n_rows, 1, n_windows + 1))
        self._spool, self._window_rows = Spool(), window_rows
        self._rng = np.random.default_rng(0)  # each epoch shuffles again, by the fit's seed
        self._windows = self._scatter_in_passes(batches, edges)
        self.sizes = np.array([window.n_rows for window in self._windows])

    def __len__(self) -> int:
        return int(self.sizes.sum())

    def load(self, index: int) -> Examples:
        return concatenate_examples([self._spool[at] for at in self._windows[index].pieces])

    def _scatter_in_passes(self, batches: Iterable[Examples], edges: np.ndarray) -> list[_Bucket]:
        """Many buckets take several passes: first into groups of them, then within each group."""
        if (n_buckets := len(edges) - 1) <= _MAX_BUCKETS:
            return self._scatter(batches, edges, self._spool)
        n_groups = min(_MAX_BUCKETS, math.isqrt(n_buckets - 1) + 1)
        bounds, spool = np.arange(n_groups + 1) * n_buckets // n_groups, Spool()
        groups, buckets = self._scatter(batches, edges[bounds], spool), []
        for group, (first, last) in zip(groups, pairwise(bounds), strict=True):
            inner_edges = edges[first : last + 1] - edges[first]
            pieces = (spool[at] for at in group.pieces)
            buckets += self._scatter_in_passes(pieces, inner_edges / inner_edges[-1])
        return buckets

    def _scatter(
        self, batches: Iterable[Examples], edges: np.ndarray, spool: Spool
    ) -> list[_Bucket]:
        """Bucket i gets the share of the rows from `edges[i]` to `edges[i + 1]`, of 1 in all."""
        first, sizes = len(spool), np.zeros(len(edges) - 1, np.int64)
        for examples in rebatch(batches, self._window_rows):
            examples = examples.take(self._rng.permutation(len(examples)))
            # Rounding at random keeps the shares right when pieces are a row or two.
            cuts = (edges * len(examples) + self._rng.random()).astype(np.int64)
            sizes += np.diff(cuts)
            for start, stop in pairwise(cuts):
                spool.append(examples.slice(start, stop))
        return [
            _Bucket(range(first + at, len(spool), len(sizes)), int(size))
            for at, size in enumerate(sizes)
        ]
