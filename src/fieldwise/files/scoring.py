"""Score files batch by batch, in the order of their rows.

Embed files piece by piece, in the order of their rows."""

from collections.abc import Iterator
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


class ScoredBatch(NamedTuple):
    batch: Batch
    rows: LabelledRows
    scores: np.ndarray
    """The kernels': (rows, outputs)."""
    variances: np.ndarray | None


def score_batches(
    model: Model, reader: Reader, progress: Progress, n_threads: int, with_variances: bool = False
) -> Iterator[ScoredBatch]:
    def scored(item: tuple[Batch, LabelledRows]) -> ScoredBatch:
        batch, rows = item
        if not len(batch.data):
            nothing = np.zeros((0, model.link.n_outputs), np.float32)
            return ScoredBatch(batch, rows, nothing, nothing)
        try:
            scores = model.scores(rows.data, 1)
            variances = model.variances(rows.data, 1) if with_variances else None
            return ScoredBatch(batch, rows, scores, variances)
        except CellError as error:
            raise batch.error(error.row, error.problem, error.column) from None
        except ScoreError as error:
            raise batch.error(error.row, f"the row {error.problem}") from None

    # Cells are typed here and not in the threads, since the next batch may narrow the types.
    typed = (
        (batch, reader.to_labelled_rows(batch))
        for batch in reader.read_batches(progress, n_threads)
    )
    return map_in_order(scored, typed, n_threads)


_NUMBERS_AT_A_TIME = 1 << 22
"""Embeddings are many times the size of their rows, so a batch is cut further."""


def as_columns(vectors: np.ndarray, names: list[str]) -> dict[str, np.ndarray]:
    return dict(zip(names, np.ascontiguousarray(vectors.T), strict=True))


def embed_batches(
    embedder: Embedder, names: list[str], reader: Reader, progress: Progress, n_threads: int
) -> Iterator[pa.Table]:
    """The reader's kept columns, and then the embeddings under `names`."""
    kept = reader.request.kept
    if clashes := [name for name in kept if name in names]:
        raise ValueError(f"cannot keep the column {clashes[0]!r}: a result has that name")

    def pieces() -> Iterator[tuple[Batch, Any, tuple[int, int]]]:
        for batch in reader.read_batches(progress, n_threads):
            data = reader.to_labelled_rows(batch).data
            for span in split_range(len(batch.data), _NUMBERS_AT_A_TIME // embedder.size) or [
                (0, 0)
            ]:
                yield batch, data, span

    def table(piece: tuple[Batch, Any, tuple[int, int]]) -> pa.Table:
        batch, data, (start, stop) = piece
        vectors = np.empty((stop - start, embedder.size), np.float32)
        try:
            if len(vectors):
                embedder.write(data, (start, stop), vectors)
        except CellError as error:
            raise batch.error(error.row, error.problem, error.column) from None
        except ScoreError as error:
            raise batch.error(error.row, f"the row {error.problem}") from None
        own = {name: batch.data[name][start:stop] for name in kept}
        return pa.table(own | as_columns(vectors, names))

    return map_in_order(table, pieces(), n_threads)
