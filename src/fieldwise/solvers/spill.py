"""Examples on disk, dealt at random into windows that each fit in memory.

Rows are gathered until they fill a window's room, shuffled, and cut into one slice per window. So
every window is an even sample of the whole file, however that was sorted. Window 0 has a size of
its own: it holds the rows that a solver may hold out. Many windows are dealt in rounds: first
into groups, then within each.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fieldwise.kernels.rows import concatenate_rows
from fieldwise.solvers.examples import Examples
from fieldwise.spool import Spool

_MOST_PILES = 64
"""Dealing to all windows at once would make slices tiny, and their number quadratic."""


class _Pile(NamedTuple):
    slices: range
    """Items of a spool."""
    size: int


class Spill:
    def __init__(
        self, batches: Iterable[Examples], n_rows: int, n_held: int, window_rows: int
    ) -> None:
        """`batches` hold `n_rows` in all."""
        n_windows = -(-(n_rows - n_held) // window_rows)
        shares = np.append(0, np.linspace(n_held / n_rows, 1, n_windows + 1))
        self._spool, self._window_rows = Spool(), window_rows
        self._rng = np.random.default_rng(0)  # each epoch shuffles again, by the fit's seed
        self._windows = self._dealt_in_rounds(batches, shares)
        self.sizes = np.array([window.size for window in self._windows])

    def __len__(self) -> int:
        return int(self.sizes.sum())

    def window(self, index: int) -> Examples:
        return joined([self._spool[at] for at in self._windows[index].slices])

    def _dealt_in_rounds(self, batches: Iterable[Examples], shares: np.ndarray) -> list[_Pile]:
        """Pile i gets the rows from `shares[i]` up to `shares[i + 1]`, which run from 0 to 1."""
        if (n_piles := len(shares) - 1) <= _MOST_PILES:
            return self._dealt(batches, shares, self._spool)
        n_groups = min(_MOST_PILES, math.isqrt(n_piles - 1) + 1)
        edges, spool = np.arange(n_groups + 1) * n_piles // n_groups, Spool()
        piles = []
        groups = self._dealt(batches, shares[edges], spool)
        for group, (first, last) in zip(groups, pairwise(edges), strict=True):
            own = shares[first : last + 1] - shares[first]
            piles += self._dealt_in_rounds((spool[at] for at in group.slices), own / own[-1])
        return piles

    def _dealt(self, batches: Iterable[Examples], shares: np.ndarray, spool: Spool) -> list[_Pile]:
        first, sizes = len(spool), np.zeros(len(shares) - 1, np.int64)
        for examples in _in_hands(batches, self._window_rows):
            examples = examples.take(self._rng.permutation(len(examples)))
            # Rounding at random keeps the shares right when slices are a row or two.
            cuts = (shares * len(examples) + self._rng.random()).astype(np.int64)
            sizes += np.diff(cuts)
            for start, stop in pairwise(cuts):
                rows = examples.rows.slice(start, stop)
                spool.append(
                    Examples(rows, examples.targets[start:stop], examples.sample_weight[start:stop])
                )
        return [
            _Pile(range(first + at, len(spool), len(sizes)), int(size))
            for at, size in enumerate(sizes)
        ]


def _in_hands(batches: Iterable[Examples], n_rows: int) -> Iterator[Examples]:
    """The batches joined until they hold `n_rows`."""
    waiting: list[Examples] = []
    n_waiting = 0
    for batch in batches:
        waiting.append(batch)
        if (n_waiting := n_waiting + len(batch)) >= n_rows:
            hand, waiting, n_waiting = joined(waiting), [], 0
            yield hand
    if waiting:
        yield joined(waiting)


def joined(parts: list[Examples]) -> Examples:
    parts = [part for part in parts if len(part)] or parts[:1]
    return Examples(
        concatenate_rows((part.rows for part in parts), sum(map(len, parts))),
        np.concatenate([part.targets for part in parts]),
        np.concatenate([part.sample_weight for part in parts]),
    )
