"""Keep what explanations need of the training rows, at a small and bounded share of a fit."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse

from fieldwise.encoding.column_encoders import sample_evenly
from fieldwise.encoding.side_tables import JoinedEncoder, SideTable
from fieldwise.explaining.background import compute_background, get_slot_shape, merge_backgrounds
from fieldwise.kernels.rows import Rows
from fieldwise.kernels.threads import split_range
from fieldwise.solvers.gradient.rules import RULES
from fieldwise.solvers.job import Fit, Job

_FREE_COST = 8e5
"""A few milliseconds of `Weights.row_cost`."""
_SHARE_OF_EPOCH, _SHARE_OF_SWEEP = 0.003, 0.04
"""The share of the rows that each pass of training pays for. A sweep costs many epochs."""
_LEAST_ROWS = 1000
_CHUNK_ENTRIES = 1 << 18


def with_background(
    fit: Fit, job: Job, previous: Fit | None = None, new_to_old: np.ndarray | None = None
) -> Fit:
    model, n_passes = fit.model, len(fit.history) - (len(previous.history) if previous else 0)
    background = compute_background(model, _sample(fit, job, n_passes), len(job.spill or job.train))
    if previous and previous.model.background and new_to_old is not None:
        background = merge_backgrounds(model, background, previous.model, new_to_old)
    return replace(fit, model=replace(model, background=background))


def _sample(fit: Fit, job: Job, n_passes: int) -> Iterator[Rows]:
    """All of the job's rows if that is affordable, else as many as are, evenly spread."""
    rows, weights, encoder = job.train.rows, fit.model.weights, job.encoder
    by_id = None
    if isinstance(encoder, JoinedEncoder) and job.left_out:
        by_id = sum(_by_key(encoder, side) for side in encoder.sides if side.name in job.left_out)
    whole = rows if by_id is None else _joined(rows.take(sample_evenly(rows.n_rows, 200)), by_id)
    cost, length = weights.row_cost(whole), 1 + len(whole.features) / whole.n_rows
    share = n_passes * (_SHARE_OF_EPOCH if fit.solver in RULES else _SHARE_OF_SWEEP)
    paid = share * len(job.spill or job.train) * weights.row_cost(rows)
    chosen = sample_evenly(rows.n_rows, max(_LEAST_ROWS, int(max(_FREE_COST, paid) / cost)))
    lacks_fields = weights.term.uses_fields and get_slot_shape(fit.model)[1] == 1
    fields = encoder.fields if lacks_fields else None
    for start, stop in split_range(len(chosen), int(_CHUNK_ENTRIES / length)):
        chunk = _joined(rows.take(chosen[start:stop]), by_id)
        yield chunk if fields is None else chunk._replace(fields=fields[chunk.features])


def _by_key(encoder: JoinedEncoder, side: SideTable) -> sparse.csr_array:
    """(features, features): the side features that each of the key's features brings."""
    own, first = encoder.by_id(side).tocoo(), encoder.offsets[encoder.key_part(side)[0]]
    return sparse.csr_array((own.data, (own.row + first, own.col)), (encoder.n_features,) * 2)


def _joined(rows: Rows, by_id: sparse.csr_array | None) -> Rows:
    """The rows with the side features that the solver read by id."""
    if by_id is None:
        return rows
    own = rows.to_matrix(by_id.shape[1])
    whole = own + own @ by_id
    whole.sort_indices()
    return Rows.from_matrix(whole)
