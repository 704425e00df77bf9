"""Parse files once: into memory if they fit, and otherwise into a temporary file."""

from collections.abc import Iterator

import numpy as np

from fieldwise.files.batch import Batch
from fieldwise.files.reader import Labelled, Reader, joined
from fieldwise.files.sample import DistinctTargets, EvenSample
from fieldwise.files.source import DataFileError
from fieldwise.kernels.pipeline import in_order
from fieldwise.kernels.threads import run_all
from fieldwise.progress import Progress
from fieldwise.spool import Spool

_COPIES_IN_FIT = 4
"""A fit in memory takes up to about this many times the room of the rows as they are read."""


class Scan:
    """`rows` are all the rows if they `fit_in_memory`, and else an even sample of them."""

    def __init__(self, reader: Reader, progress: Progress, n_threads: int, memory: float) -> None:
        self.reader, self.n_rows = reader, 0
        self._spool: Spool | None = None
        self._distinct = DistinctTargets(reader.request.target)
        sample = EvenSample(reader.files.memory_bytes // 8)
        held: list[Batch] = []
        n_held_bytes, n_file_bytes = 0, sum(file.path.stat().st_size for file in reader.found)
        for batch in reader.raw(progress, n_threads):
            held.append(batch)
            self.n_rows += len(batch.data)
            n_held_bytes += batch.data.nbytes
            if _COPIES_IN_FIT * max(n_held_bytes, n_file_bytes) > memory:
                self._spool = Spool() if self._spool is None else self._spool
                while held:
                    for keeper in (self._spool.append, sample.add, self._distinct.add):
                        keeper(held[0])
                    del held[0]
        if self.n_rows == 0:
            raise DataFileError(f"{reader.name} has no rows")
        reader.typing.warn_of_odd_cells()
        self.rows = joined(run_all(reader.labelled, held or sample.batches, n_threads), reader.name)

    @property
    def fit_in_memory(self) -> bool:
        return self._spool is None

    @property
    def targets(self) -> np.ndarray:
        """Values of the target: all of the distinct ones, unless those are very many."""
        if self.fit_in_memory:
            return self.rows.y
        parts = map(self.reader.targets, self._distinct.batches)
        return np.concatenate([part.to_numpy(zero_copy_only=False) for part in parts])

    def take_rows(self) -> Labelled:
        """The rows, which are then freed as soon as the caller is done with them."""
        return vars(self).pop("rows")

    def batches(self, free_room: bool = False) -> Iterator[Labelled]:
        """All rows in order; or backwards and for the last time, to `free_room` on the disk."""
        if (spool := self._spool) is None:
            return iter([self.rows])

        def read(index: int) -> Labelled:
            return self.reader.labelled(spool.pop() if free_room else spool[index])

        batches = in_order(read, range(len(spool)), n_threads=1, ahead=1)
        return (batch for batch in batches if len(batch.y))
