"""Encoded rows with their targets and weights: in memory, or on disk for out-of-core SGD."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from fieldwise.kernels.rows import Rows, concatenate_rows
from fieldwise.spool import Spool

HOLDOUT_WINDOW_SCALE = 2
"""The holdout's windows may be this many times as large as the others."""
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
    group_hashes: np.ndarray | None = None
    """int64: each row's group, where rows are shuffled before they can be compared."""

    @classmethod
    def from_raw_weights(cls, rows: Rows, targets: np.ndarray, weights: np.ndarray) -> Self:
        mean = weights.max() * (weights / weights.max()).mean()  # a plain mean could overflow
        return cls(rows, targets, weights / mean, float(mean))

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, indices: np.ndarray) -> Examples:
        return self._select(self.rows.take(indices), indices)

    def take_targets(self, indices: np.ndarray) -> Examples:
        """As `take` but with no rows, for measuring scores that are known already."""
        return self._select(Rows.empty(), indices)

    def slice(self, start: int, stop: int) -> Examples:
        """A view of consecutive examples."""
        return self._select(self.rows.slice(start, stop), np.s_[start:stop])

    def _select(self, rows: Rows, index: Any) -> Examples:
        hashes = None if self.group_hashes is None else self.group_hashes[index]
        return Examples(rows, self.targets[index], self.sample_weight[index], group_hashes=hashes)


def concatenate_examples(batches: list[Examples]) -> Examples:
    batches = [batch for batch in batches if len(batch)] or batches[:1]
    hashes = [batch.group_hashes for batch in batches if batch.group_hashes is not None]
    return Examples(
        concatenate_rows((batch.rows for batch in batches), sum(map(len, batches))),
        np.concatenate([batch.targets for batch in batches]),
        np.concatenate([batch.sample_weight for batch in batches]),
        group_hashes=np.concatenate(hashes) if len(hashes) == len(batches) else None,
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


class Windows:
    """Examples on disk, in *windows* that each fit in memory and are a uniform sample of all."""

    def __init__(self, spool: Spool, windows: list[Sequence[_Bucket]]) -> None:
        self._spool, self._windows = spool, windows
        self.sizes = np.array([sum(bucket.n_rows for bucket in window) for window in windows])

    def __len__(self) -> int:
        return int(self.sizes.sum())

    def load(self, index: int) -> Examples:
        pieces = [self._spool[at] for bucket in self._windows[index] for at in bucket.pieces]
        return concatenate_examples(pieces)


class ShuffledWindows(Windows):
    """An external shuffle. Rows are buffered, shuffled, and cut into one piece per window.

    So it does not matter how the file was sorted. The two sides are cut on their own, which gives
    windows of `train`, of `holdout`, and of all rows. A fit validates on the holdout's first.
    """

    def __init__(
        self, batches: Iterable[tuple[Examples, Examples]], n_rows: int, window_rows: int
    ) -> None:
        """Each of `batches` has rows to train on and rows to hold out, `n_rows` in all."""
        self._spool, self._window_rows, set_aside = Spool(), window_rows, Spool()
        self._rng = np.random.default_rng(0)  # each epoch shuffles again, by the fit's seed
        edges = np.linspace(0, 1, math.ceil(n_rows / window_rows) + 1)

        def set_holdout_aside() -> Iterator[Examples]:
            for train, holdout in batches:
                set_aside.append(holdout)
                yield train

        train = self._scatter_in_passes(set_holdout_aside(), edges)
        holdout = self._scatter_in_passes((set_aside.pop() for _ in range(len(set_aside))), edges)
        super().__init__(self._spool, list(zip(train, holdout, strict=True)))
        n_holdout = max(1, sum(bucket.n_rows for bucket in holdout))
        n_joined = HOLDOUT_WINDOW_SCALE * window_rows * len(holdout) // n_holdout
        self.train = Windows(self._spool, [[bucket] for bucket in train])
        self.holdout = Windows(self._spool, list(batched(holdout, n_joined, strict=False)))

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
