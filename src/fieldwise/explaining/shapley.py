"""Exact interventional Shapley values of rows against a background.

Who gets the credit for a feature: the input column that it came from, or its field."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fieldwise.encoding.side_tables import JoinedEncoder
from fieldwise.encoding.sparse_encoder import ImportedEncoder, SparseEncoder
from fieldwise.encoding.sparse_rows import MAX_INDEX
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.explaining.attribution import Probes, add_split, n_sums
from fieldwise.explaining.background import (
    compute_background,
    empty_row,
    get_slot_shape,
    pair_matrices,
    slot_fields,
)
from fieldwise.explaining.crosses import CrossTerms, shapley_rule
from fieldwise.kernels.memory import require_memory
from fieldwise.kernels.rows import NO_FIELDS, Rows
from fieldwise.kernels.threads import run_all, split_range
from fieldwise.model.model import Background, Model, ScoreError

_CHUNK_ROWS = 1 << 14
_NO_ENTRIES = Rows(np.zeros(2, np.int64), np.zeros(0, np.int32), None, NO_FIELDS)


def encoded_chunks(model: Model, prepared: Any, most_rows: int = _CHUNK_ROWS) -> Iterator[Rows]:
    for span in split_range(prepared.shape[0], min(most_rows, model.encoder.chunk_rows(prepared))):
        yield model.encoder.encode_span(prepared, span, model.weights.term.uses_fields)


def chosen_background(model: Model, prepared: Any | None) -> Background:
    """That of the `prepared` rows, or else of the training rows."""
    if prepared is not None:
        if prepared.shape[0] == 0:
            raise ValueError("background has no rows")
        background = compute_background(model, encoded_chunks(model, prepared), prepared.shape[0])
        if not np.isfinite(background.terms).all():
            raise ValueError(f"a row of background {ScoreError.problem}")
        return background
    if model.background is None and not isinstance(model.encoder, ImportedEncoder):
        raise ValueError("this model knows nothing of its training rows: pass some as background")
    return model.background or empty_row(model)


@dataclass(frozen=True)
class Explainer:
    """All that does not depend on the rows to explain. Safe to share among threads."""

    model: Model
    groups: "Players"
    baseline: np.ndarray
    """(outputs,): the background's mean raw score."""
    constants: np.ndarray
    """(players * outputs,), in raw scores."""
    probes: Probes
    against_means: sparse.csr_array | None
    """For Poly2, (features, players * outputs): what pairs with the mean row add."""
    crosses: CrossTerms | None

    @classmethod
    def of(cls, model: Model, background: Background, players: "Players") -> "Explainer":
        weights, n_players, owners = model.weights, len(players.names), players.owners
        terms = background.terms.T.astype(np.float64)
        mean = weights.intercept + terms.sum(axis=1)
        constants = -np.column_stack([np.bincount(owners.ravel(), own, n_players) for own in terms])
        # Shapley values average to zero over the background, which fixes their constants.
        probes = _probes(model, background.means, owners.ravel())
        add_split(weights, _NO_ENTRIES, owners, probes, constants.reshape(-1, 1), 0, scale=-1)
        against_means = None
        if weights.term.has_pairs:
            against_means = _against_means(model, background.means, players)
        crosses = None
        if model.crosses:
            crosses = CrossTerms.of(model, background, owners, shapley_rule, apart=False)
            mean += crosses.mean
            for player, constant in crosses.constants.items():
                constants[player] += constant
        baseline, raw = model.link.raw_scores(mean), model.link.scale * constants.ravel()
        return cls(model, players, baseline, raw, probes, against_means, crosses)

    @property
    def chunk_rows(self) -> int:
        return max(1, min(_CHUNK_ROWS, (1 << 22) // len(self.constants)))

    def explain_rows(self, rows: Rows) -> np.ndarray:
        """As `values`."""
        out = np.empty((len(self.constants), rows.n_rows))
        self._write(rows, out, 0)
        return out.reshape(len(self.groups.names), self.model.weights.n_outputs, rows.n_rows)

    def explain(self, prepared: Any, n_threads: int) -> np.ndarray:
        """float64 (players, outputs, rows), in raw scores."""
        model, n_rows = self.model, prepared.shape[0]
        require_memory(
            8 * len(self.constants) * n_rows,
            f"Explaining {n_rows:,} rows by {len(self.groups.names):,} columns",
            "Explain fewer rows at a time, or by='field'.",
        )
        out = np.empty((len(self.constants), n_rows))

        def explain_chunk(span: tuple[int, int]) -> None:
            rows = model.encoder.encode_span(prepared, span, model.weights.term.uses_fields)
            self._write(rows, out, span[0])

        most = min(self.chunk_rows, model.encoder.chunk_rows(prepared))
        run_all(
            explain_chunk,
            split_range(n_rows, min(most, max(2048, -(-n_rows // n_threads)))),
            n_threads,
        )
        return out.reshape(len(self.groups.names), model.weights.n_outputs, n_rows)

    def _write(self, rows: Rows, out: np.ndarray, first: int) -> None:
        weights, scale = self.model.weights, self.model.link.scale
        own = out[:, first : first + rows.n_rows]
        own[:] = self.constants[:, None]
        add_split(weights, rows, self.groups.owners, self.probes, out, first, scale)
        if self.against_means is not None:
            own += (rows.to_matrix(weights.n_features) @ self.against_means).toarray().T
        if self.crosses:
            self.crosses.add_to(out, first, rows, scale)
        if rows.values is not None and not (is_finite := np.isfinite(own).all(axis=0)).all():
            raise ScoreError(first + int(np.argmin(is_finite)))


def _probes(model: Model, means: np.ndarray, owners: np.ndarray) -> Probes:
    weights, none = model.weights, Probes.none(model.weights)
    if not weights.term.has_factors:
        return none
    slots, n_fields = np.flatnonzero(means), n_sums(weights)
    fields = slot_fields(model)[slots] * weights.term.uses_fields
    keys, groups = np.unique(
        owners[slots].astype(np.int64) * n_fields + fields, return_inverse=True
    )
    features = slots // (len(means) // weights.n_features)
    summing = sparse.csr_array((means[slots], (groups, features)), (len(keys), weights.n_features))
    vectors = summing @ weights.vectors.reshape(weights.n_features, -1)
    vectors = vectors.reshape(len(keys), *weights.vectors.shape[1:])
    probe_owners, probe_fields = (array.astype(np.int32) for array in np.divmod(keys, n_fields))
    by_field = np.zeros((n_fields, *vectors.shape[1:]))
    np.add.at(by_field, probe_fields, vectors)
    none.by_field[:] = by_field.swapaxes(0, 1)
    return Probes(vectors, probe_fields, probe_owners, none.by_field)


def _against_means(model: Model, means: np.ndarray, players: "Players") -> sparse.csr_array:
    """A pair of xᵢ with mⱼ adds half to the owner of i, and takes half from that of j."""
    owners, n_outputs = players.owners.ravel(), model.weights.n_outputs
    values, features, units = [], [], []
    for output, pairs in enumerate(pair_matrices(model.weights)):
        entries = pairs.tocoo()
        halves = entries.data * means[entries.col] * np.float64(model.link.scale / 2)
        values += [halves, -halves]
        features += [entries.row] * 2
        units += [owners[side] * n_outputs + output for side in (entries.row, entries.col)]
    places = np.concatenate(features), np.concatenate(units)
    shape = (len(owners), len(players.names) * n_outputs)
    return sparse.csr_array((np.concatenate(values), places), shape)


class Players(NamedTuple):
    names: list[str]
    owners: np.ndarray
    """int32 (features, slots per feature): positions in `names`."""


def get_default_grouping(model: Model) -> str:
    """A libffm file's fields are the columns of the table that it was made from."""
    has_fields = isinstance(model.encoder, SparseEncoder) and model.encoder.has_fields
    return "field" if has_fields or get_slot_shape(model)[1] > 1 else "column"


def players_of(model: Model, by: str) -> Players:
    encoder, shape = model.encoder, get_slot_shape(model)
    if by == "field":
        names, owners = encoder.field_names, slot_fields(model)
    elif by != "column":
        raise ValueError(f"by must be 'column' or 'field', not {by!r}")
    elif isinstance(encoder, TableEncoder):
        names, owners = encoder.inputs.field_names, source_columns(encoder)[encoder.fields]
    elif isinstance(encoder, ImportedEncoder):
        indices, owners = np.unique(encoder.keys & MAX_INDEX, return_inverse=True)
        names, owners = [f"x{index}" for index in indices.tolist()], np.repeat(owners, shape[1])
    else:
        names, owners = encoder.names(), np.arange(encoder.n_features)
    return Players(names, owners.astype(np.int32).reshape(shape))


def source_columns(encoder: TableEncoder) -> np.ndarray:
    """For each field, its input column: a side table's fields go to the column that it joins."""
    sides = encoder.sides if isinstance(encoder, JoinedEncoder) else []
    keys = {name: side.key for side in sides for name in side.encoder.field_names}
    positions = {name: position for position, name in enumerate(encoder.inputs.field_names)}
    return np.array([positions[keys.get(name, name)] for name in encoder.field_names], np.int32)
