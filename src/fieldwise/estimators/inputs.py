"""From what users pass to `fit` to an encoder and its data."""

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from fieldwise.encoding.column_encoders import EncodingSettings
from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.matrix_encoder import Matrix, MatrixEncoder, as_matrix
from fieldwise.encoding.side_tables import JoinedEncoder
from fieldwise.encoding.sparse_encoder import SparseEncoder
from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import as_table, is_list, is_table
from fieldwise.model.terms import TERMS

Data: TypeAlias = pa.Table | Matrix | SparseRows


def first_data(X: Any, settings: EncodingSettings) -> Data:
    """Encoding settings make a dense matrix a table, with columns x0, x1 and so on."""
    if isinstance(X, SparseRows):
        return X
    if is_table(X) or (settings != EncodingSettings() and not sparse.issparse(X)):
        return as_table(X)
    if settings != EncodingSettings():
        raise ValueError("a sparse matrix is encoded already: encoding settings are for tables")
    return as_matrix(X)


def new_encoder(
    data: Data,
    hints: np.ndarray,
    settings: EncodingSettings,
    parameters: dict[str, Any],
    n_threads: int,
    side_tables: Any = None,
) -> Encoder:
    """`hints` has a number per row that tells of its target."""
    fields = parameters["fields"]
    if side_tables is not None and not isinstance(data, pa.Table):
        raise ValueError("side_tables join a table by its columns' names, and X is a matrix")
    if isinstance(data, SparseRows):
        blank = blank_sparse_encoder(data, settings, parameters)
        return blank.fit_keys(data, settings, fields, parameters["fit_linear"], n_threads)[0]
    if isinstance(data, pa.Table):
        if fields is not None:
            raise ValueError("fields is for matrices; in a table each column is a field")
        if side_tables is not None:
            return JoinedEncoder.fit_joined(data, side_tables, hints, settings, n_threads)
        return TableEncoder.fit(data, hints, settings, n_threads)
    if parameters["model"] == "ffm" and fields is None and sparse.issparse(data):
        raise ValueError("model='ffm' on a sparse matrix needs fields=, the field of each column")
    return MatrixEncoder.fit(data, fields, centre=parameters["fit_linear"])


def blank_sparse_encoder(
    data: SparseRows, settings: EncodingSettings, parameters: dict[str, Any]
) -> SparseEncoder:
    if parameters["model"] == "ffm" and parameters["fields"] is None and not data.has_fields:
        raise ValueError("model='ffm' needs a libffm file, or fields=, the field of each index")
    return SparseEncoder.blank(data.has_fields, settings)


def n_entries(data: Data) -> int:
    """Roughly, the features in all rows together."""
    if isinstance(data, SparseRows):
        return sum(len(chunk.features) for chunk in data.chunks)
    if isinstance(data, pa.Table):
        lengths = [
            pc.sum(pc.list_value_length(cells)).as_py() or 0
            for cells in data.columns
            if is_list(cells.type)
        ]
        return data.num_rows * data.num_columns + sum(lengths)
    return data.size


def needs_fields(parameters: dict[str, Any]) -> bool:
    return parameters["model"] in TERMS and TERMS[parameters["model"]].uses_fields


def rows_of(data: Data, kept: np.ndarray) -> Data:
    return data.filter(kept) if isinstance(data, pa.Table | SparseRows) else data[kept]
