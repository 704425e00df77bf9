"""Parse files once: into memory if they fit, and otherwise into a temporary file.

What is kept in memory of rows that go to a temporary file."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.encoding.tables import as_contiguous
from fieldwise.files.formats import Batch
from fieldwise.files.reader import LabelledRows, Reader, concatenate_rows
from fieldwise.files.source import DataFileError
from fieldwise.kernels import rows as encoded
from fieldwise.kernels.threads import map_in_order, run_all
from fieldwise.progress import Progress
from fieldwise.spool import Spool

_COPIES_IN_FIT = 4
"""A fit in memory takes up to about this many times the room of the rows as they are read."""


class Scan:
    """`rows` are all the rows if they `fits_in_memory`, and else an even sample of them."""

    def __init__(self, reader: Reader, progress: Progress, n_threads: int, memory: float) -> None:
        self.reader, self.n_rows = reader, 0
        self._spool: Spool | None = None
        self._distinct = DistinctTargets(reader.request.target)
        sample = UniformSample(reader.files.memory_bytes // 8)
        held: list[Batch] = []
        n_held_bytes, n_file_bytes = 0, sum(file.path.stat().st_size for file in reader.found)
        for batch in reader.read_batches(progress, n_threads):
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
        reader.type_inference.warn_of_odd_cells()
        self.rows = concatenate_rows(
            run_all(reader.to_labelled_rows, held or sample.batches, n_threads), reader.name
        )

    @property
    def fits_in_memory(self) -> bool:
        return self._spool is None

    @property
    def targets(self) -> np.ndarray:
        """Values of the target: all of the distinct ones, unless those are very many."""
        if self.fits_in_memory:
            return self.rows.y
        parts = map(self.reader.targets, self._distinct.batches)
        return np.concatenate([part.to_numpy(zero_copy_only=False) for part in parts])

    def take_rows(self) -> LabelledRows:
        """The rows, which are then freed as soon as the caller is done with them."""
        return vars(self).pop("rows")

    def batches(self, free_room: bool = False) -> Iterator[LabelledRows]:
        """All rows in order; or backwards and for the last time, to `free_room` on the disk."""
        if (spool := self._spool) is None:
            return iter([self.rows])

        def read(index: int) -> LabelledRows:
            return self.reader.to_labelled_rows(spool.pop() if free_room else spool[index])

        batches = map_in_order(read, range(len(spool)), n_threads=1, ahead=1)
        return (batch for batch in batches if len(batch.y))


_MOST_ROWS = 200_000
_LEAST_ROWS = 1000
_MOST_PIECES = 16
"""A piece of a row or two costs far more than its cells, so pieces are merged."""
_MOST_TARGETS = 10_001
"""One more than a classifier takes."""


class UniformSample:
    """Gives every row the same chance, and halves that chance whenever the sample is full."""

    def __init__(self, most_bytes: int) -> None:
        self.batches: list[Batch] = []
        self._most_bytes, self._chance = most_bytes, 1.0
        self._n_rows = self._n_bytes = self._n_merged = 0
        self._rng = np.random.default_rng(0)

    def add(self, batch: Batch) -> None:
        self._keep(batch, self._chance)
        if len(self.batches) > self._n_merged + _MOST_PIECES:
            self.batches = [_merged(list(alike)) for _, alike in groupby(self.batches, _form)]
            self._n_merged = len(self.batches)
        while self._n_rows > (_LEAST_ROWS if self._n_bytes > self._most_bytes else _MOST_ROWS):
            earlier, self.batches, self._n_rows, self._n_bytes = self.batches, [], 0, 0
            self._chance /= 2
            while earlier:
                self._keep(earlier.pop(0), 0.5)

    def _keep(self, batch: Batch, chance: float) -> None:
        if (kept := self._rng.random(len(batch.data)) < chance).any():
            self.batches.append(batch.filter(kept))
            self._n_rows += len(self.batches[-1].data)
            self._n_bytes += self.batches[-1].data.nbytes


def _form(batch: Batch) -> tuple[Any, ...]:
    return batch.separator, getattr(batch.data, "schema", None)


def _merged(batches: list[Batch]) -> Batch:
    """Of batches that have one `_form`."""
    first = batches[0]
    if isinstance(first.data, SparseRows):
        chunks = [chunk for batch in batches for chunk in batch.data.chunks]
        whole = encoded.concatenate_rows(chunks)
        data = replace(first.data, chunks=[whole])
    else:
        data = pa.concat_tables(batch.data for batch in batches).combine_chunks()
    labels, weights = (
        None
        if getattr(first, name) is None
        else np.concatenate([getattr(one, name) for one in batches])
        for name in ("labels", "weights")
    )
    return replace(first, data=data, labels=labels, weights=weights)


class DistinctTargets:
    """A row for each value of the target: an even sample could miss a rare class."""

    def __init__(self, name: str | None) -> None:
        self.batches: list[Batch] = []
        self._name, self._seen = name, pa.array([], pa.string())

    def add(self, batch: Batch) -> None:
        if len(self._seen) >= _MOST_TARGETS:
            return
        bare = batch.data.select([self._name]) if self._name else pa.table({"": batch.labels})
        cells = as_contiguous(bare.column(0))
        distinct = pc.unique(cells)
        is_new = pc.invert(pc.is_in(distinct.cast(pa.string()), self._seen))
        if len(new := distinct.filter(is_new)):
            self._seen = pa.concat_arrays([self._seen, new.cast(pa.string())])
            kept = np.zeros(len(cells), bool)
            kept[pc.index_in(new, cells).to_numpy()] = True
            self.batches.append(replace(batch, data=bare).filter(kept))
