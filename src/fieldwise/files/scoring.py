"""Score files batch by batch, in the order of their rows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fieldwise.encoding.numbers import CellError
from fieldwise.files.batch import Batch
from fieldwise.files.reader import Labelled, Reader
from fieldwise.kernels.pipeline import in_order
from fieldwise.model.model import Model, ScoreError
from fieldwise.progress import Progress


class Scored(NamedTuple):
    batch: Batch
    rows: Labelled
    scores: np.ndarray
    """The kernels': (rows, outputs)."""
    variances: np.ndarray | None


def scored_batches(
    model: Model, reader: Reader, progress: Progress, n_threads: int, with_variances: bool = False
) -> Iterator[Scored]:
    def scored(item: tuple[Batch, Labelled]) -> Scored:
        batch, rows = item
        if not len(batch.data):
            nothing = np.zeros((0, model.link.n_outputs), np.float32)
            return Scored(batch, rows, nothing, nothing)
        try:
            scores = model.scores(rows.data, 1)
            variances = model.variances(rows.data, 1) if with_variances else None
            return Scored(batch, rows, scores, variances)
        except CellError as error:
            raise batch.error(error.row, error.problem, error.column) from None
        except ScoreError as error:
            raise batch.error(error.row, f"the row {error.problem}") from None

    # Cells are typed here and not in the threads, since the next batch may narrow the types.
    typed = ((batch, reader.labelled(batch)) for batch in reader.raw(progress, n_threads))
    return in_order(scored, typed, n_threads)
