"""FM embeddings: for each field of a row, the sum of its features' (wᵢxᵢ, vᵢxᵢ).

An *embedding table* has a row for each feature: for each output in turn, w and then v.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fieldwise.encoding.tables import format_names
from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.memory import require_memory
from fieldwise.kernels.rows import Rows, feature_at, field_at, unsigned, value_at
from fieldwise.kernels.threads import run_all
from fieldwise.model.model import Model, check_finite


def build_embedding_table(
    linear: np.ndarray, factors: np.ndarray, with_linear: bool = True
) -> np.ndarray:
    """Join weights whose first axes are (features, outputs) into a (features, width) table."""
    size = math.prod(factors.shape[2:])
    blocks = [linear[..., None]] * with_linear + [factors.reshape(*linear.shape, size)]
    width = linear.shape[1] * (with_linear + size)
    return np.concatenate(blocks, axis=2).reshape(len(linear), width)


def _build_public_table(model: Model, with_linear: bool, features: Any = slice(None)) -> np.ndarray:
    """The embedding table of these features, in the user's units."""
    if not with_linear and not model.weights.n_factors:
        raise ValueError(
            f"a {model.weights.kind} model has no factors, so without the linear term its "
            "embeddings are empty: fit with model='fm'"
        )
    linear, factors = model.public.linear.T, np.moveaxis(model.public.factors, 0, 1)
    return build_embedding_table(linear[features], factors[features], with_linear)


def name_coordinates(
    model: Model, with_linear: bool, classes: np.ndarray | None, fields: list[str] | None = None
) -> list[str]:
    """Name the coordinates of a field: `w`, `v0`; FFM's `item__v0`; in multiclass, `low__w`."""
    weights = model.weights
    names = [f"v{number}" for number in range(weights.n_factors)]
    if weights.kind == "ffm":
        others = fields or model.encoder.field_names
        names = [f"{other}__{name}" for other in others for name in names]
    names = ["w"] * with_linear + names
    if classes is None or weights.n_outputs == 1:
        return names
    return [f"{label}__{name}" for label in classes.tolist() for name in names]


def name_columns(
    model: Model, with_linear: bool, classes: np.ndarray | None, fields: list[str] | None = None
) -> list[str]:
    """Name the columns of a row's embedding: `city__w`, `city__v0`. `fields` renames the fields."""
    names = name_coordinates(model, with_linear, classes, fields)
    return [f"{field}__{name}" for field in fields or model.encoder.field_names for name in names]


def get_field_embeddings(
    model: Model, field: str, with_linear: bool
) -> tuple[list[int | str], np.ndarray]:
    """Return the label (its id, or else its name) and the embedding of each feature of a field."""
    encoder = model.encoder
    if field not in encoder.field_names:
        raise ValueError(
            f"the model has no field {field!r}; its fields are {format_names(encoder.field_names)}"
        )
    features = np.flatnonzero(encoder.fields == encoder.field_names.index(field))
    table = _build_public_table(model, with_linear, features)
    return encoder.feature_labels(field), table.astype(np.float32)


def attach_fields(model: Model, rows: Rows) -> Rows:
    """Fill in `rows.fields`, unless the model's term uses fields: then the encoder has done so."""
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
    """Computes embeddings in the user's units from encoded rows, which are in kernel units."""

    model: Model
    table: np.ndarray
    at_centres: np.ndarray
    """(fields, width): the embedding of a row at the columns' centres, which encodes as zeros."""

    @classmethod
    def from_model(cls, model: Model, with_linear: bool) -> Self:
        encoder, table = model.encoder, _build_public_table(model, with_linear)
        at_centres = np.zeros((len(encoder.field_names), table.shape[1]))
        used = encoder.centred
        np.add.at(at_centres, encoder.fields[used], table[used] * encoder.centres[used, None])
        if (encoder.multipliers != 1).any():
            table = table / encoder.multipliers[:, None]
        return cls(model, np.ascontiguousarray(table, np.float32), at_centres.astype(np.float32))

    @property
    def size(self) -> int:
        """The length of one row's embedding."""
        return self.at_centres.size

    def __call__(self, prepared: Any, n_threads: int) -> np.ndarray:
        """The embeddings, float32 (rows, size), of data that `encoder.prepare` returned."""
        n_rows = prepared.shape[0]
        purpose = f"Embedding {n_rows:,} rows in {self.size:,} numbers each"
        require_memory(4 * n_rows * self.size, purpose, "Transform fewer rows at a time.")
        out = np.empty((n_rows, self.size), np.float32)
        if n_rows:
            chunks = self.model.split_into_chunks(prepared, n_threads)
            run_all(lambda span: self.write(prepared, span, out[slice(*span)]), chunks, n_threads)
        return out

    def write(self, prepared: Any, span: tuple[int, int], out: np.ndarray) -> None:
        """Put the embeddings of the rows in `span` into `out`."""
        model, sums = self.model, out.reshape(len(out), *self.at_centres.shape)
        sums[:] = self.at_centres
        rows = model.encoder.encode_span(prepared, span, model.weights.term.uses_fields)
        add_by_field(self.table, attach_fields(model, rows), sums)
        if rows.values is not None:  # one-hot rows cannot overflow
            check_finite(out, first_row=span[0])
