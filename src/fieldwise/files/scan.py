"""Parse files once: into memory if the rows fit, and else into a spool for out-of-core training."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.encoding.tables import as_contiguous
from fieldwise.files.formats import Batch
from fieldwise.files.reader import (
    LabelledRows,
    Reader,
    concatenate_labelled_rows,
    concatenate_optional,
)
from fieldwise.files.source import DataFileError
from fieldwise.kernels.rows import concatenate_rows
from fieldwise.kernels.threads import map_in_order, run_all
from fieldwise.progress import Progress
from fieldwise.spool import Spool

_COPIES_IN_FIT = 4
"""A fit in memory takes up to about this many times the memory of the parsed rows."""
_MAX_SAMPLE_ROWS = 200_000
_MAX_SAMPLE_ROWS_OVER_BUDGET = 1000
"""A sample may keep this many rows, however many bytes they take."""
_MAX_UNMERGED_BATCHES = 16
"""A batch of a row or two costs far more than its cells, so a sample merges its batches."""
_MAX_DISTINCT_TARGETS = 10_001
"""One more than the number of classes that a classifier accepts."""
_MAX_EXPONENT = 1075
"""The binary exponent of any float64 is nearer to 0."""


class Scan:
    """One pass over a reader's files. It spools them if a fit in memory would exceed `memory`.

    If the data `fits_in_memory`, `rows` holds all of it. Otherwise the batches go to a temporary
    file, from which `batches` reads them back, and `rows` is a uniform sample in their order.
    """

    def __init__(self, reader: Reader, progress: Progress, n_threads: int, memory: float) -> None:
        self.reader, self.n_rows = reader, 0
        self._spool: Spool | None = None
        self._distinct_targets = _DistinctTargets(reader.request.target)
        self.weight_histogram = WeightHistogram()
        sample = UniformSample(reader.files.memory_bytes // 8)
        in_memory: list[Batch] = []
        n_parsed_bytes = 0
        for batch in reader.read_batches(progress, n_threads):
            in_memory.append(batch)
            self.n_rows += len(batch.data)
            n_parsed_bytes += batch.data.nbytes
            if _COPIES_IN_FIT * max(n_parsed_bytes, reader.n_file_bytes) > memory:
                self._move_to_spool(in_memory, sample)
        if self.n_rows == 0:
            raise DataFileError(f"{reader.name} has no rows")
        reader.type_inference.warn_of_suspicious_cells()
        typed = run_all(reader.to_labelled_rows, in_memory or sample.batches, n_threads)
        self.rows = concatenate_labelled_rows(typed, reader.name)

    def _move_to_spool(self, batches: list[Batch], sample: UniformSample) -> None:
        """Move `batches` to the spool, and free each one as it goes."""
        if self._spool is None:
            self._spool = Spool()
        while batches:
            batch = batches.pop(0)
            self._spool.append(batch)
            sample.add(batch)
            self._distinct_targets.add(batch)
            if (weights := self.reader.extract_sample_weight(batch)) is not None:
                self.weight_histogram.add(weights)

    @property
    def fits_in_memory(self) -> bool:
        return self._spool is None

    @property
    def targets(self) -> np.ndarray:
        """Values of the target that include every distinct one, unless those are very many."""
        if self.fits_in_memory:
            return self.rows.y
        arrays = map(self.reader.extract_targets, self._distinct_targets.batches)
        return np.concatenate([array.to_numpy(zero_copy_only=False) for array in arrays])

    def take_rows(self) -> LabelledRows:
        """Return `rows` and drop the reference, so that they are freed when the caller is done."""
        return vars(self).pop("rows")

    def batches(self, is_last_pass: bool = False) -> Iterator[LabelledRows]:
        """Iterate over all rows in order.

        The last pass runs backwards and truncates the spool, which frees its disk space.
        """
        if (spool := self._spool) is None:
            return iter([self.rows])

        def read(index: int) -> LabelledRows:
            return self.reader.to_labelled_rows(spool.pop() if is_last_pass else spool[index])

        batches = map_in_order(read, range(len(spool)), n_threads=1, ahead=1)
        return (batch for batch in batches if len(batch.y))


class UniformSample:
    """A Bernoulli sample of a stream of rows, whose rate halves whenever the sample is full."""

    def __init__(self, max_bytes: int) -> None:
        self.batches: list[Batch] = []
        self._max_bytes, self._rate = max_bytes, 1.0
        self._n_rows = self._n_bytes = self._n_merged = 0
        self._rng = np.random.default_rng(0)

    def add(self, batch: Batch) -> None:
        self._subsample(batch, self._rate)
        if len(self.batches) > self._n_merged + _MAX_UNMERGED_BATCHES:
            runs = groupby(self.batches, _get_schema)
            self.batches = [_merge_batches(list(run)) for _, run in runs]
            self._n_merged = len(self.batches)
        while self._is_full():
            earlier, self.batches, self._n_rows, self._n_bytes = self.batches, [], 0, 0
            self._rate /= 2
            while earlier:
                self._subsample(earlier.pop(0), 0.5)

    def _is_full(self) -> bool:
        is_over_budget = self._n_bytes > self._max_bytes
        return self._n_rows > (_MAX_SAMPLE_ROWS_OVER_BUDGET if is_over_budget else _MAX_SAMPLE_ROWS)

    def _subsample(self, batch: Batch, rate: float) -> None:
        if (mask := self._rng.random(len(batch.data)) < rate).any():
            self.batches.append(batch.filter(mask))
            self._n_rows += len(self.batches[-1].data)
            self._n_bytes += self.batches[-1].data.nbytes


def _get_schema(batch: Batch) -> tuple[str | None, pa.Schema | None]:
    """Return what batches must share to be merged."""
    return batch.separator, getattr(batch.data, "schema", None)


def _merge_batches(batches: list[Batch]) -> Batch:
    first = batches[0]
    if isinstance(first.data, SparseRows):
        chunks = [chunk for batch in batches for chunk in batch.data.chunks]
        data = replace(first.data, chunks=[concatenate_rows(chunks)])
    else:
        data = pa.concat_tables(batch.data for batch in batches).combine_chunks()
    labels = concatenate_optional([batch.labels for batch in batches])
    sample_weight = concatenate_optional([batch.sample_weight for batch in batches])
    return replace(first, data=data, labels=labels, sample_weight=sample_weight)


class WeightHistogram:
    """Counts positive sample weights in a bin for each power of two."""

    def __init__(self) -> None:
        self._counts, self._mantissa_sums = np.zeros((2, 2 * _MAX_EXPONENT))

    def add(self, weights: np.ndarray) -> None:
        mantissas, exponents = np.frexp(weights[weights > 0])
        self._counts += np.bincount(exponents + _MAX_EXPONENT, minlength=len(self._counts))
        self._mantissa_sums += np.bincount(exponents + _MAX_EXPONENT, mantissas, len(self._counts))

    def summarise(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean weight and the count of each bin that has any, ascending."""
        bins = np.flatnonzero(self._counts)
        counts = self._counts[bins]
        return np.ldexp(self._mantissa_sums[bins] / counts, bins - _MAX_EXPONENT), counts


class _DistinctTargets:
    """One row for each value of the target, since a uniform sample could miss a rare class."""

    def __init__(self, column: str | None) -> None:
        self.batches: list[Batch] = []
        self._column, self._seen = column, pa.array([], pa.string())

    def add(self, batch: Batch) -> None:
        if len(self._seen) >= _MAX_DISTINCT_TARGETS:
            return
        table = batch.data.select([self._column]) if self._column else pa.table({"": batch.labels})
        cells = as_contiguous(table.column(0))
        distinct = pc.unique(cells)
        is_new = pc.invert(pc.is_in(distinct.cast(pa.string()), self._seen))
        if len(new := distinct.filter(is_new)):
            self._seen = pa.concat_arrays([self._seen, new.cast(pa.string())])
            mask = np.zeros(len(cells), bool)
            mask[pc.index_in(new, cells).to_numpy()] = True
            self.batches.append(replace(batch, data=table).filter(mask))
