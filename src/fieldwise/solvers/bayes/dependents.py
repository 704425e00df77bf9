"""Find columns that an id determines, such as a user's age, and make them its side features.

A sweep then pays for them once per id, not once per row.
"""

import numpy as np
from scipy import sparse

from fieldwise.encoding.parts import Vocabulary
from fieldwise.solvers.bayes.design import Column, Design

LEAST_ROWS_PER_KEY = 8
"""With fewer, side features are learned faster from the rows, at up to this times the cost."""
_LEAST_KEYS = 20


class ChangedFormError(ValueError):
    """Rows that do not have the form of the earlier ones."""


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
        if not is_id or not _LEAST_KEYS <= keys.n_keys <= design.n_rows / LEAST_ROWS_PER_KEY:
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


def require_dependent(design: Design, dependents: dict[int, list[int]]) -> None:
    """A few rows may differ from their id's last, as on a birthday."""
    signatures = _signatures(design) if dependents else {}
    for column in design.columns:
        for part in dependents.get(column.part, []):
            lasts = signatures[part][_example_rows(column)[column.keys.codes]]
            if np.count_nonzero(lasts != signatures[part]) > 2 + 0.02 * design.n_rows:
                owner, name = (design.parts[number].column for number in (column.part, part))
                raise ChangedFormError(
                    f"column {name!r} had one value for each {owner!r} in the earlier rows, but "
                    "not in these, so this solver cannot go on: fit on all rows, or use "
                    "solver='adagrad'"
                )


def _example_rows(column: Column) -> np.ndarray:
    """A row of each key, or -1 for a key of earlier training only."""
    rows = np.full(column.keys.n_keys, -1)
    rows[column.keys.codes] = np.arange(len(column.keys.codes))
    return rows


def _determines(codes: np.ndarray, examples: np.ndarray, signature: np.ndarray) -> bool:
    return all((signature[examples[codes[:n]]] == signature[:n]).all() for n in (200, len(codes)))


def absorb(design: Design, dependents: dict[int, list[int]]) -> None:
    """Move the `dependents` out of the rows and into their ids' side features."""
    design.dependents |= dependents
    by_part = {column.part: column for column in design.columns}
    for owner, parts in dependents.items():
        examples = _example_rows(by_part[owner])
        is_moved = np.isin(design.part_of, parts)
        moved = sparse.diags_array(is_moved.astype(np.float32))
        side = (design.loose @ moved).tocsr()[examples]
        design.loose = (design.loose @ sparse.diags_array((~is_moved).astype(np.float32))).tocsc()
        for column in (by_part[part] for part in parts if part in by_part):
            features = column.keys.members[column.keys.codes[examples], 0]
            entries = (np.ones(len(examples), np.float32), features, np.arange(len(examples) + 1))
            side += sparse.csr_array(entries, side.shape)
            design.columns.remove(column)
            design.absorbed.append(column)
        add_side(by_part[owner], sparse.diags_array((examples >= 0).astype(np.float32)) @ side)


def add_side(column: Column, side: sparse.csr_array) -> None:
    column.side = sparse.csr_array(side if column.side is None else column.side + side)
