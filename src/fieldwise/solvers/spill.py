"""Examples on disk, dealt at random into windows that each fit in memory.

Rows are gathered until they fill a window's room, shuffled, and cut into one slice per window. So
every window is an even sample of the whole file, however that was sorted. Window 0 has a size of
its own: it holds the rows that a solver may hold out.
"""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from fieldwise.encoding.gathering import gathered
from fieldwise.encoding.sparse_rows import sliced
from fieldwise.solvers.examples import Examples
from fieldwise.spool import Spool


class Spill:
    def __init__(
        self, batches: Iterable[Examples], n_rows: int, n_held: int, window_rows: int
    ) -> None:
        """`batches` hold `n_rows` in all."""
        n_windows = -(-(n_rows - n_held) // window_rows)
        self._shares = np.append(0, np.linspace(n_held / n_rows, 1, n_windows + 1))
        self._spool, self.sizes = Spool(), np.zeros(n_windows + 1, np.int64)
        rng = np.random.default_rng(0)  # each epoch shuffles again, by the fit's seed
        waiting: list[Examples] = []
        for batch in batches:
            waiting.append(batch)
            if sum(map(len, waiting)) >= window_rows:
                self._deal(waiting, rng)
        if waiting:
            self._deal(waiting, rng)

    def __len__(self) -> int:
        return int(self.sizes.sum())

    def window(self, index: int) -> Examples:
        slices = range(index, len(self._spool), len(self.sizes))
        return _joined([self._spool[at] for at in slices])

    def _deal(self, waiting: list[Examples], rng: np.random.Generator) -> None:
        examples = _joined(waiting)
        waiting.clear()
        examples = examples.take(rng.permutation(len(examples)))
        # Rounding at random keeps the shares right when slices are a row or two.
        cuts = (self._shares * len(examples) + rng.random()).astype(np.int64)
        self.sizes += np.diff(cuts)
        for start, stop in pairwise(cuts):
            rows = sliced(examples.rows, start, stop)
            self._spool.append(
                Examples(rows, examples.targets[start:stop], examples.importances[start:stop])
            )


def _joined(parts: list[Examples]) -> Examples:
    parts = [part for part in parts if len(part)] or parts[:1]
    return Examples(
        gathered((part.rows for part in parts), sum(map(len, parts))),
        np.concatenate([part.targets for part in parts]),
        np.concatenate([part.importances for part in parts]),
    )
