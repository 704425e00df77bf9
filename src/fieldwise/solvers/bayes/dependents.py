"""Find columns that an id determines, such as a user's age, and make them its side features.

A sweep then pays for them once per id, not once per row.
"""

import numpy as np
from scipy import sparse

from fieldwise.encoding.column_encoders import Vocabulary
from fieldwise.solvers.bayes.design import Column, Departures, Design
from fieldwise.training.job import MIN_ROWS_PER_KEY

_LEAST_KEYS = 20


def find_dependents(design: Design, part_fields: np.ndarray) -> dict[int, list[int]]:
    """The parts that depend on each id's part. A field depends whole or not at all."""
    signatures = _signatures(design)
    # Side tables that are read by id are in no row.
    open_fields = {part_fields[part] for part, signature in signatures.items() if signature.any()}
    open_fields -= {
        part_fields[column.part] for column in design.columns if column.side is not None
    }
    owners = {column.part for column in design.columns if column.side is not None}
    found = {}
    for column in sorted(design.columns, key=lambda column: -column.keys.n_keys):
        keys, own_field = column.keys, part_fields[column.part]
        is_free = own_field in open_fields or column.part in owners
        is_id = isinstance(design.parts[column.part], Vocabulary) and is_free
        if not is_id or not _LEAST_KEYS <= keys.n_keys <= design.n_rows / MIN_ROWS_PER_KEY:
            continue
        open_fields.discard(own_field)
        examples = _example_rows(column)
        parts = []
        for field in sorted(open_fields):
            candidates = np.flatnonzero(part_fields == field).tolist()
            if all(_determines(keys.codes, examples, signatures[part]) for part in candidates):
                open_fields.remove(field)
                parts += candidates
        if parts:
            found[column.part] = parts
    return found


def _signatures(design: Design) -> dict[int, np.ndarray]:
    """For each part, a number per row that is equal where the rows' features are."""
    signatures = {column.part: column.keys.codes for column in design.columns}
    hashes = np.random.default_rng(0).random(len(design.part_of))
    for part in set(range(len(design.parts))) - set(signatures):
        features = design.features_of(part)
        signatures[part] = design.loose[:, features] @ hashes[features]
    return signatures


def _example_rows(column: Column) -> np.ndarray:
    """A row of each key, or -1 for a key of earlier training only."""
    rows = np.full(column.keys.n_keys, -1)
    rows[column.keys.codes] = np.arange(len(column.keys.codes))
    return rows


def _determines(codes: np.ndarray, examples: np.ndarray, signature: np.ndarray) -> bool:
    return all((signature[examples[codes[:n]]] == signature[:n]).all() for n in (200, len(codes)))


def absorb(design: Design, dependents: dict[int, list[int]], varied: np.ndarray | None) -> None:
    """Move the `dependents` out of the rows and into their ids' side features.

    An id keeps the side features that it first had, and later rows may depart from them. `varied`
    has the features in which earlier rows did; it is None in a first fit, where no row does.
    """
    design.dependents |= dependents
    by_part = {column.part: column for column in design.columns}
    for owner, parts in dependents.items():
        column, is_moved = by_part[owner], np.isin(design.part_of, parts)
        moved = [by_part[part] for part in parts if part in by_part]
        loose = (design.loose @ _only(is_moved)).tocsr()
        design.loose = (design.loose @ _only(~is_moved)).tocsc()
        design.columns = [own for own in design.columns if own not in moved]
        design.absorbed += moved
        keys = column.keys
        is_new = np.bincount(keys.codes, minlength=keys.n_keys) == keys.counts
        add_side(column, _only(is_new) @ _features(loose, moved, _example_rows(column)))
        if varied is not None:
            usual = (column.side @ _only(is_moved)).tocsr()[keys.codes]
            changes = (_features(loose, moved, np.arange(design.n_rows)) - usual).tocsc()
            features = np.union1d(np.flatnonzero(np.diff(changes.indptr)), varied[is_moved[varied]])
            if len(features):
                column.departures = Departures(features, changes[:, features])


def _only(is_kept: np.ndarray) -> sparse.dia_array:
    return sparse.diags_array(is_kept.astype(np.float32))


def _features(loose: sparse.csr_array, columns: list[Column], rows: np.ndarray) -> sparse.csr_array:
    """(rows, all features): what `rows` have in `loose` and in the `columns`."""
    matrix = loose[rows]
    for column in columns:
        features = column.keys.members[column.keys.codes[rows], 0]
        entries = (np.ones(len(rows), np.float32), features, np.arange(len(rows) + 1))
        matrix += sparse.csr_array(entries, matrix.shape)
    return matrix


def add_side(column: Column, side: sparse.csr_array) -> None:
    column.side = sparse.csr_array(side if column.side is None else column.side + side)
