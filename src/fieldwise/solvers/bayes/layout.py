"""From a job to the design that a chain works on."""

import numpy as np
from scipy import sparse

from fieldwise.encoding.side_tables import JoinedEncoder
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import require_memory
from fieldwise.kernels.rows import Rows
from fieldwise.model.terms.poly2 import pair_keys, split_keys
from fieldwise.solvers.bayes.dependents import absorb, add_side, find_dependents
from fieldwise.solvers.bayes.design import Design, one_hot_parts
from fieldwise.solvers.bayes.memory import Memory
from fieldwise.solvers.bayes.profiles import add_profiles
from fieldwise.training.job import Job

_ALL_DISTINCT = 0.95


def design_for(job: Job, memory: Memory | None, is_rich: bool) -> Design:
    """A rich design has structure that no named model has: dependent columns and profiles."""
    encoder = job.encoder
    rows = job.train.rows
    parts = encoder.column_encoders if isinstance(encoder, TableEncoder) else []
    if isinstance(encoder, TableEncoder):
        part_of = np.repeat(np.arange(len(parts), dtype=np.int32), np.diff(encoder.offsets))
    else:
        part_of = memory.part_of if memory else _matrix_parts(encoder.fields, rows)
    pairs = memory.pairs if memory else KeyIndex()
    if job.settings.model == "poly2":
        rows, part_of = _with_pairs(rows, part_of, pairs, job.settings.fit_linear)
    is_one_hot = one_hot_parts(rows, part_of)
    is_one_hot[: len(parts)] &= np.array([part.is_one_hot for part in parts], bool)
    earlier = {}
    if memory:
        memory.loosen(part_of, is_one_hot)
        earlier = memory.column_keys(part_of)
        is_one_hot = np.isin(np.arange(len(is_one_hot)), list(earlier))
    design = Design.of(rows, part_of, parts, is_one_hot, earlier)
    design.pairs = pairs
    if isinstance(encoder, JoinedEncoder):
        _attach_side_tables(design, encoder, job.unjoined_sides)
    if memory:
        memory.restore_columns(design)
        absorb(design, memory.dependents, memory.varied_features)
    elif is_rich:
        if isinstance(encoder, TableEncoder):
            absorb(design, find_dependents(design, encoder.column_encoder_fields), None)
        add_profiles(design)
    for column in design.columns if is_rich else ():
        # A row's own id would cost a vector for each row, and teach nothing about other rows.
        n_rows = column.keys.counts.sum()
        column.has_factors = column.side is not None or column.keys.n_keys < _ALL_DISTINCT * n_rows
    used = np.flatnonzero(np.diff(design.loose.indptr))
    if memory:
        design.keep_loose(np.union1d(used, memory.loose_features), memory.dense_features)
    else:
        design.keep_loose(used, design.dense_candidates())
    return design


def _attach_side_tables(design: Design, encoder: JoinedEncoder, names: tuple[str, ...]) -> None:
    by_part = {column.part: column for column in design.columns}
    for side in (side for side in encoder.sides if side.name in names):
        column = by_part[encoder.key_part(side)[0]]
        add_side(
            column, encoder.by_id(side)[column.keys.members[:, 0] - encoder.offsets[column.part]]
        )


def _matrix_parts(fields: np.ndarray, rows: Rows) -> np.ndarray:
    """A matrix's fields, with those of one column pooled, so that they learn one prior together."""
    lengths = np.diff(rows.starts)
    if not fields.any() and 1 < lengths.min() == lengths.max():
        # Without fields=, a one-hot matrix still shows its columns: they do not overlap.
        by_position = rows.features.reshape(rows.n_rows, -1)
        lows, highs = by_position.min(axis=0), by_position.max(axis=0)
        if (lows[1:] > highs[:-1]).all():
            fields = np.searchsorted(lows[1:], np.arange(len(fields)), "right")
    is_alone = np.bincount(fields)[fields] == 1
    return np.unique(np.where(is_alone, -1, fields), return_inverse=True)[1].astype(np.int32)


def _with_pairs(
    rows: Rows, part_of: np.ndarray, pairs: KeyIndex, keeps_singles: bool
) -> tuple[Rows, np.ndarray]:
    """Poly2 is a linear model with a feature for each pair, and a part for each pair of parts."""
    lengths = np.diff(rows.starts)
    starts = np.append(0, np.cumsum(lengths * (lengths - 1) // 2))
    require_memory(100 * int(starts[-1]), "Poly2 with this solver", "Use solver='adagrad'.")
    numbers = np.concatenate([pairs.insert(keys) for keys in pair_keys(rows)])
    values = np.ones(len(numbers), np.float32)
    if rows.values is not None:
        entries = rows._replace(features=np.arange(len(rows.features), dtype=np.int32))
        first, second = split_keys(np.concatenate(list(pair_keys(entries))))
        values = rows.values[first] * rows.values[second]
    products = sparse.csr_array((values, numbers, starts), (rows.n_rows, pairs.n_keys))
    shape = (rows.n_rows, len(part_of))
    singles = rows.to_matrix(shape[1]) if keeps_singles else sparse.csr_array(shape, dtype="f4")
    both = sparse.hstack([singles, products], format="csr")
    n_parts = int(part_of.max()) + 1
    first, second = (part_of[features] for features in split_keys(pairs.keys()))
    pair_parts = (1 + np.minimum(first, second)) * n_parts + np.maximum(first, second)
    return Rows.from_matrix(both), np.concatenate([part_of, pair_parts])
