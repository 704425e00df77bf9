"""Compute the Shapley background from the training rows, in a small share of the time of a fit."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse

from fieldwise.encoding.encoder import Encoder, find_key_encoder, join_side_by_id
from fieldwise.encoding.roles import sample_evenly
from fieldwise.encoding.side_tables import SideTable
from fieldwise.explaining.background import compute_background, get_slot_shape, merge_backgrounds
from fieldwise.kernels.rows import Rows
from fieldwise.kernels.threads import split_range
from fieldwise.training.job import Fit, Job
from fieldwise.training.settings import GRADIENT_SOLVERS

_FREE_COST = 8e5
"""A few milliseconds of `Weights.row_cost`."""
_SHARE_OF_EPOCH, _SHARE_OF_SWEEP = 0.003, 0.04
"""The share of the rows that each pass of training pays for. A Gibbs sweep costs many epochs."""
_MIN_ROWS = 1000
_CHUNK_ENTRIES = 1 << 18


def attach_background(fit: Fit, job: Job) -> Fit:
    """The fit with statistics of the job's rows, added to those of the fit that it continues."""
    model, previous = fit.model, job.previous
    n_passes = len(fit.history) - (len(previous.history) if previous else 0)
    background = compute_background(model, _sample_rows(fit, job, n_passes), job.n_rows)
    if previous and previous.model.background:
        background = merge_backgrounds(model, background, previous.model, job.new_to_old)
    return replace(fit, model=replace(model, background=background))


def _sample_rows(fit: Fit, job: Job, n_passes: int) -> Iterator[Rows]:
    """All of the job's rows if that is affordable, else an even sample, in chunks."""
    rows, weights, encoder = job.train.rows, fit.model.weights, job.encoder
    side_features = map_unjoined_sides(job)
    probe = rows
    if side_features is not None:
        probe = _join_sides(rows.take(sample_evenly(rows.n_rows, 200)), side_features)
    row_cost, row_length = weights.row_cost(probe), 1 + len(probe.features) / probe.n_rows
    share = n_passes * (_SHARE_OF_EPOCH if fit.solver in GRADIENT_SOLVERS else _SHARE_OF_SWEEP)
    budget = max(_FREE_COST, share * job.n_rows * weights.row_cost(rows))
    indices = sample_evenly(rows.n_rows, max(_MIN_ROWS, int(budget / row_cost)))
    lacks_fields = weights.term.uses_fields and get_slot_shape(fit.model)[1] == 1
    fields = encoder.fields if lacks_fields else None
    for start, stop in split_range(len(indices), int(_CHUNK_ENTRIES / row_length)):
        chunk = _join_sides(rows.take(indices[start:stop]), side_features)
        yield chunk if fields is None else chunk._replace(fields=fields[chunk.features])


def take_joined_rows(job: Job, indices: np.ndarray) -> Rows:
    """Some training rows as the model scores them, but without their fields."""
    return _join_sides(job.train.rows.take(indices), map_unjoined_sides(job))


def map_unjoined_sides(job: Job) -> sparse.csr_array | None:
    """(features, features): the side features that each id brings and the job's rows lack."""
    sides = [side for side in job.encoder.sides if side.name in job.unjoined_sides]
    return sum(_map_keys_to_features(job.encoder, side) for side in sides) if sides else None


def _map_keys_to_features(encoder: Encoder, side: SideTable) -> sparse.csr_array:
    """(features, features): the side features that each id of the side table's key brings."""
    by_id = join_side_by_id(encoder, side).tocoo()
    first = encoder.offsets[find_key_encoder(encoder, side)[0]]
    return sparse.csr_array((by_id.data, (by_id.row + first, by_id.col)), (encoder.n_features,) * 2)


def _join_sides(rows: Rows, side_features: sparse.csr_array | None) -> Rows:
    """The rows with the side features that the solver read by id."""
    if side_features is None:
        return rows
    matrix = rows.to_matrix(side_features.shape[1])
    joined = matrix + matrix @ side_features
    joined.sort_indices()
    return Rows.from_matrix(joined)
