"""Score or embed files batch by batch, on several threads and in the order of their rows."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fieldwise.encoding.tables import CellError
from fieldwise.files.formats import Batch
from fieldwise.files.reader import LabelledRows, Reader
from fieldwise.kernels.threads import map_in_order, split_range
from fieldwise.model.embedding import Embedder
from fieldwise.model.model import Model, ScoreError
from fieldwise.progress import Progress

_CHUNK_FLOATS = 1 << 22
"""Embeddings are many times the size of their rows, so a batch is embedded in chunks."""


class ScoredBatch(NamedTuple):
    batch: Batch
    rows: LabelledRows
    scores: np.ndarray
    """(rows, outputs), in the kernels' units."""
    variances: np.ndarray | None


def score_batches(
    model: Model, reader: Reader, progress: Progress, n_threads: int, with_variances: bool = False
) -> Iterator[ScoredBatch]:
    """Yield each batch with its scores. An error in a row names its file and line."""

    def score(item: tuple[Batch, LabelledRows]) -> ScoredBatch:
        batch, rows = item
        if not len(batch.data):
            empty = np.zeros((0, model.link.n_outputs), np.float32)
            return ScoredBatch(batch, rows, empty, empty)
        with _locate_errors(batch):
            scores = model.scores(rows.data, 1)
            variances = model.variances(rows.data, 1) if with_variances else None
        return ScoredBatch(batch, rows, scores, variances)

    return map_in_order(score, _read_converted(reader, progress, n_threads), n_threads)


def embed_batches(
    embedder: Embedder, names: list[str], reader: Reader, progress: Progress, n_threads: int
) -> Iterator[pa.Table]:
    """Yield tables of the request's kept columns, and then the embeddings under `names`."""
    kept = reader.request.kept
    check_kept_columns(kept, names)

    def split_batches() -> Iterator[tuple[Batch, Any, tuple[int, int]]]:
        for batch, rows in _read_converted(reader, progress, n_threads):
            spans = split_range(len(batch.data), _CHUNK_FLOATS // embedder.size)
            for span in spans or [(0, 0)]:  # an empty batch still gives the header
                yield batch, rows.data, span

    def embed(chunk: tuple[Batch, Any, tuple[int, int]]) -> pa.Table:
        batch, data, (start, stop) = chunk
        vectors = np.empty((stop - start, embedder.size), np.float32)
        if len(vectors):
            with _locate_errors(batch):
                embedder.write(data, (start, stop), vectors)
        kept_columns = {name: batch.data[name][start:stop] for name in kept}
        return pa.table(kept_columns | as_columns(vectors, names))

    return map_in_order(embed, split_batches(), n_threads)


def check_kept_columns(kept: Iterable[str], result_names: Collection[str]) -> None:
    """Refuse to copy an input column to the output under the name of a result."""
    if clashes := [name for name in kept if name in result_names]:
        raise ValueError(f"cannot keep the column {clashes[0]!r}: a result has that name")


def as_columns(vectors: np.ndarray, names: list[str]) -> dict[str, np.ndarray]:
    return dict(zip(names, np.ascontiguousarray(vectors.T), strict=True))


def _read_converted(
    reader: Reader, progress: Progress, n_threads: int
) -> Iterator[tuple[Batch, LabelledRows]]:
    """Convert here and not in the worker threads, since the next batch may narrow the types."""
    for batch in reader.read_batches(progress, n_threads):
        yield batch, reader.to_labelled_rows(batch)


@contextmanager
def _locate_errors(batch: Batch) -> Iterator[None]:
    """Re-raise an error about a row of `batch` with its file and line."""
    try:
        yield
    except CellError as error:
        raise batch.make_error(error.row, error.problem, error.column) from None
    except ScoreError as error:
        raise batch.make_error(error.row, f"the row {error.problem}") from None
