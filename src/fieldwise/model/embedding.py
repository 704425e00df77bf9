"""FM embeddings: for each field of a row, the sum of its features' (wᵢxᵢ, vᵢxᵢ).

A *table* has a row of numbers for each feature: for each output in turn, w and then v.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fieldwise.encoding.column_encoders import ColumnEncoder, Vocabulary
from fieldwise.encoding.matrix_encoder import MatrixEncoder
from fieldwise.encoding.tables import format_names
from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.memory import require_memory
from fieldwise.kernels.rows import Rows, feature_at, field_at, unsigned, value_at
from fieldwise.kernels.threads import run_all, split_range
from fieldwise.model.model import Model, ScoreError


def build_embedding_table(
    linear: np.ndarray, factors: np.ndarray, with_linear: bool = True
) -> np.ndarray:
    """(features, width), from weights that lead with (features, outputs)."""
    size = math.prod(factors.shape[2:])
    parts = [linear[..., None]] * with_linear + [factors.reshape(*linear.shape, size)]
    width = linear.shape[1] * (with_linear + size)
    return np.concatenate(parts, axis=2).reshape(len(linear), width)


def public_table(model: Model, with_linear: bool, chosen: Any = slice(None)) -> np.ndarray:
    """The table of the public weights, for the `chosen` features."""
    if not with_linear and not model.weights.n_factors:
        raise ValueError(
            f"a {model.weights.kind} model has no factors, so without the linear term its "
            "embeddings are empty: fit with model='fm'"
        )
    linear, factors = model.public.linear.T, np.moveaxis(model.public.factors, 0, 1)
    return build_embedding_table(linear[chosen], factors[chosen], with_linear)


def coordinate_names(
    model: Model, with_linear: bool, classes: np.ndarray | None, fields: list[str] | None = None
) -> list[str]:
    """Of one field's numbers: `w`, `v0`; FFM's `item__v0`; past two classes, `low__w`."""
    weights = model.weights
    names = [f"v{number}" for number in range(weights.n_factors)]
    if weights.kind == "ffm":
        others = fields or model.encoder.field_names
        names = [f"{other}__{name}" for other in others for name in names]
    names = ["w"] * with_linear + names
    if classes is None or weights.n_outputs == 1:
        return names
    return [f"{label}__{name}" for label in classes.tolist() for name in names]


def column_names(
    model: Model, with_linear: bool, classes: np.ndarray | None, fields: list[str] | None = None
) -> list[str]:
    """Of a row's numbers, such as `city__w` and `city__v0`. `fields` rename the model's."""
    names = coordinate_names(model, with_linear, classes, fields)
    return [f"{field}__{name}" for field in fields or model.encoder.field_names for name in names]


def field_embeddings(
    model: Model, field: str, with_linear: bool
) -> tuple[list[int | str], np.ndarray]:
    """The ids of one field's features, or the names of those that are no id, and their vectors."""
    encoder = model.encoder
    if field not in encoder.field_names:
        raise ValueError(
            f"the model has no field {field!r}; its fields are {format_names(encoder.field_names)}"
        )
    features = np.flatnonzero(encoder.fields == encoder.field_names.index(field))
    if isinstance(encoder, MatrixEncoder):
        labels = model.encoded_names[features].tolist()
    else:
        labels = [
            one for part in encoder.column_encoders if part.column == field for one in _labels(part)
        ]
    return labels, public_table(model, with_linear, features).astype(np.float32)


def _labels(part: ColumnEncoder) -> list[Any]:
    ids = []
    if isinstance(part, Vocabulary):
        part, ids = replace(part, ids=part.ids[:0]), part.ids.to_numpy(False).tolist()
    return [name.removeprefix(f"{part.column}=") for name in part.names()] + ids


def attach_fields(model: Model, rows: Rows) -> Rows:
    """The rows that `model` scores, with `fields` empty only if they have one entry per field."""
    if model.weights.term.uses_fields:
        return rows
    return rows._replace(fields=model.encoder.fields[rows.features])


def add_by_field(table: np.ndarray, rows: Rows, sums: np.ndarray) -> None:
    """Add each entry's value times its row of `table` to `sums`, which is (rows, fields, width)."""
    _add_by_field(table.reshape(-1), table.shape[1], rows, sums.shape[1], sums.reshape(-1))


@kernel
def _add_by_field(table: Any, width: int, rows: Any, n_fields: int, sums: Any) -> None:
    for row in range(len(rows.starts) - 1):
        start = rows.starts[row]
        for entry in range(start, rows.starts[row + 1]):
            source, value = feature_at(rows.features, entry) * width, value_at(rows.values, entry)
            target = (row * n_fields + field_at(rows.fields, entry, start)) * width
            for lane in range(width):
                sums[unsigned(target + lane)] += value * table[unsigned(source + lane)]


@dataclass(frozen=True, eq=False)
class Embedder:
    """Gives the embeddings of the public weights, from rows that are in the kernels' units."""

    model: Model
    table: np.ndarray
    at_centres: np.ndarray
    """(fields, width): what a matrix's centred columns give where the kernels see zero."""

    @classmethod
    def from_model(cls, model: Model, with_linear: bool) -> "Embedder":
        encoder, table = model.encoder, public_table(model, with_linear)
        at_centres = np.zeros((len(encoder.field_names), table.shape[1]))
        if isinstance(encoder, MatrixEncoder):
            used = encoder.centred
            np.add.at(at_centres, encoder.fields[used], table[used] * encoder.centres[used, None])
            table = table / encoder.multipliers[:, None]
        return cls(model, np.ascontiguousarray(table, np.float32), at_centres.astype(np.float32))

    @property
    def size(self) -> int:
        """Numbers for one row."""
        return self.at_centres.size

    def __call__(self, prepared: Any, n_threads: int) -> np.ndarray:
        """Float32 (rows, size), of what `encoder.prepare` gave."""
        n_rows = prepared.shape[0]
        purpose = f"Embedding {n_rows:,} rows in {self.size:,} numbers each"
        require_memory(4 * n_rows * self.size, purpose, "Transform fewer rows at a time.")
        out = np.empty((n_rows, self.size), np.float32)
        if n_rows:
            chunk = min(self.model.encoder.chunk_rows(prepared), max(2048, -(-n_rows // n_threads)))
            chunks = split_range(n_rows, chunk)
            run_all(lambda span: self.write(prepared, span, out[slice(*span)]), chunks, n_threads)
        return out

    def write(self, prepared: Any, span: tuple[int, int], out: np.ndarray) -> None:
        """Put the embeddings of the rows in `span` into `out`."""
        model, sums = self.model, out.reshape(len(out), *self.at_centres.shape)
        sums[:] = self.at_centres
        rows = model.encoder.encode_span(prepared, span, model.weights.term.uses_fields)
        add_by_field(self.table, attach_fields(model, rows), sums)
        if rows.values is not None and not np.isfinite(out).all():
            raise ScoreError(span[0] + int(np.argmin(np.isfinite(out).all(axis=1))))
