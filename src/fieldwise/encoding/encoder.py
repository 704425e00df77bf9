"""The `Encoder` protocol: what training, scoring, explaining and exporting ask of an encoder.

    TableEncoder     named columns, each a field, encoded by one or more column encoders
    JoinedEncoder    a table together with side tables
    MatrixEncoder    a NumPy or SciPy matrix, with one real feature per column
    SparseEncoder    the rows of libsvm and libffm files
    ImportedEncoder  such rows, as libFM, libffm or xLearn would read them

Encoders are immutable. A member that does not apply to a kind of input has a neutral value there,
so that callers need not know the kind.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.column_encoders import FIRST_ID, ColumnEncoder, Vocabulary
from fieldwise.encoding.matrix_encoder import MatrixEncoder
from fieldwise.encoding.roles import EncodingSettings
from fieldwise.encoding.side_tables import JoinedEncoder, SideTable
from fieldwise.encoding.sparse_encoder import SparseEncoder
from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.kernels.rows import Rows


class Encoder(Protocol):
    """Turns users' data into `Rows`: numbered features with values, each feature in one field."""

    # Encoding

    def prepare(self, data: Any) -> Any:
        """Check users' data, and convert it to the form that the methods below take."""

    def encode(self, data: Any, /, with_fields: bool, n_threads: int = 1) -> Rows:
        """Encode all rows. `with_fields` asks for each entry's field, as FFM and FwFM need."""

    def encode_span(self, data: Any, /, span: tuple[int, int], with_fields: bool) -> Rows:
        """Encode the rows from `span[0]` up to `span[1]`."""

    def chunk_rows(self, data: Any, /) -> int:
        """Return how many rows to encode at a time."""

    def to_matrix(self, data: Any, /) -> sparse.csr_array:
        """Return the rows as the features of the public weights, so before any scaling."""

    def grow(self, data: Any, /, settings: EncodingSettings) -> tuple[Encoder, np.ndarray]:
        """Return an encoder that also knows the new ids in `data`, and its `new_to_old` map."""

    def with_side_tables(self, side_tables: Any) -> Encoder:
        """Return an encoder of the same features, with some of its side tables replaced."""

    # Features and fields

    @property
    def n_features(self) -> int: ...

    @property
    def fields(self) -> np.ndarray:
        """Each feature's field, as a position in `field_names`."""

    @property
    def field_names(self) -> list[str]: ...

    def feature_names(self, features: np.ndarray | None = None) -> list[str]:
        """Name the given features, or all. Naming a few ids does not name a whole vocabulary."""

    def feature_labels(self, field: str) -> list[Any]:
        """Label each feature of a field: by its id, or by its name if it stands for no id."""

    def describe(self) -> dict[str, str]:
        """Say in words how each field is encoded."""

    # The input

    @property
    def input_columns(self) -> list[str] | None:
        """The columns that a table must have. None if the input is not a table."""

    @property
    def n_columns(self) -> int:
        """The number of input columns."""

    @property
    def file_width(self) -> int:
        """The number of columns that a CSV or Parquet file must supply."""

    @property
    def has_fixed_width(self) -> bool:
        """False for libsvm and libffm rows, in which any index may occur."""

    @property
    def has_fields(self) -> bool:
        """Whether an input entry's field is part of its key, as in a libffm file."""

    @property
    def is_imported(self) -> bool:
        """Whether another tool trained the model: then an index may occur in any field."""

    @property
    def field_sources(self) -> np.ndarray:
        """Each field's position in `input_columns`, or its own number if there are none.

        A side table's fields come from the column that it joins.
        """

    def feature_sources(self) -> tuple[list[str], np.ndarray]:
        """Return the input columns' names, and the position among them of each feature's source."""

    # Tables

    @property
    def inputs(self) -> Encoder:
        """The encoder of the input columns alone, without side tables."""

    @property
    def column_encoders(self) -> Sequence[ColumnEncoder]:
        """In the order of their features, those of side tables last. Empty for a matrix."""

    @property
    def offsets(self) -> np.ndarray:
        """Each column encoder's first feature, then the end of the last. `[0]` for a matrix."""

    @property
    def column_encoder_fields(self) -> np.ndarray:
        """Each column encoder's field."""

    @property
    def sides(self) -> Sequence[SideTable]:
        """The side tables, user histories included."""

    # Matrices: kernels see (value - centre) * multiplier

    @property
    def centres(self) -> np.ndarray:
        """One per feature. Zeros for a table."""

    @property
    def multipliers(self) -> np.ndarray:
        """One per feature. Ones for a table."""

    @property
    def centred(self) -> np.ndarray:
        """The features whose centre is not zero."""


def as_growable(encoder: Encoder) -> Encoder:
    """Return an encoder that can learn new features from files, which a matrix's cannot."""
    return SparseEncoder.from_matrix_encoder(encoder) if type(encoder) is MatrixEncoder else encoder


def convert_sparse_rows(encoder: Encoder, rows: SparseRows) -> SparseRows | sparse.csr_array:
    """Convert the rows of a libsvm or libffm file to the form that `encoder.prepare` takes."""
    growable = as_growable(encoder)
    return rows if growable is encoder else growable.to_matrix(rows)


def leave_out_sides(encoder: Encoder, names: tuple[str, ...]) -> Encoder:
    """Return an encoder that skips these side tables, for a solver that joins them itself."""
    return replace(encoder, left_out=names) if isinstance(encoder, JoinedEncoder) else encoder


def sum_by_id(
    encoder: Encoder, field: str, labels: list[Any], vectors: np.ndarray
) -> tuple[list[Any], np.ndarray]:
    """Reduce a label and a vector for each feature of a field to those of each of its ids.

    Where the ids are also a quantity, each gets the vectors of its number, and the missing and rare
    ids get those of a missing number. A field without a vocabulary keeps all its features.
    """
    encoders = [candidate for candidate in encoder.column_encoders if candidate.column == field]
    if len(encoders) < 2 or not isinstance(vocabulary := encoders[0], Vocabulary):
        return labels, vectors
    ids = pa.concat_arrays([pa.nulls(FIRST_ID, vocabulary.ids.type), vocabulary.ids])
    numbers = TableEncoder(encoders[1:]).to_matrix(pa.table({field: ids}))
    return labels[: len(ids)], vectors[: len(ids)] + numbers @ vectors[len(ids) :]


def find_key_encoder(encoder: Encoder, side: SideTable) -> tuple[int, ColumnEncoder]:
    """Find the column encoder of the ids that `side` joins: its position, and itself."""
    return next(
        (position, column_encoder)
        for position, column_encoder in enumerate(encoder.column_encoders)
        if column_encoder.column == side.key
    )


def join_side_by_id(encoder: Encoder, side: SideTable) -> sparse.csr_array:
    """Return a row of side features for each feature of the key, which must be a vocabulary."""
    vocabulary = find_key_encoder(encoder, side)[1]
    assert isinstance(vocabulary, Vocabulary)
    rows = side.rows.take(np.append([0] * FIRST_ID, side.find_rows(vocabulary.ids)))
    earlier = encoder.sides[: encoder.sides.index(side)]
    first = encoder.inputs.n_features + sum(other.encoder.n_features for other in earlier)
    return rows._replace(features=rows.features + first).to_matrix(encoder.n_features)
