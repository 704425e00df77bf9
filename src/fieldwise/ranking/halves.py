"""Half of a model's columns: those of the queries, or those of the candidates."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.side_tables import JoinedEncoder
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.rows import Rows
from fieldwise.model.crosses import Crosses
from fieldwise.model.model import Model
from fieldwise.model.terms.poly2 import split_keys
from fieldwise.ranking.pairs import entries_where


@dataclass(frozen=True, eq=False)
class Half:
    """Queries or candidates, encoded."""

    model: Model
    encoder: TableEncoder
    is_own: np.ndarray
    """Whether each of the model's fields belongs to this half."""
    matrix: sparse.csr_array

    @classmethod
    def of(cls, model: Model, table: pa.Table, n_threads: int) -> "Half":
        """`table` has some of the model's columns, and no others."""
        encoder = model.encoder
        assert isinstance(encoder, TableEncoder)
        sides = encoder.sides if isinstance(encoder, JoinedEncoder) else []
        keys = {name: side.key for side in sides for name in side.encoder.field_names}
        is_own = np.isin([keys.get(name, name) for name in encoder.field_names], table.column_names)
        blanks = dict.fromkeys(encoder.inputs.field_names, pa.nulls(table.num_rows, pa.int64()))
        whole = pa.table(blanks | {name: table[name] for name in table.column_names})
        matrix = encoder.encode(whole, False, n_threads).to_matrix(encoder.n_features)
        return cls(
            model, encoder, is_own, entries_where(matrix, is_own[encoder.fields][matrix.indices])
        )

    @cached_property
    def fields(self) -> np.ndarray:
        """Of each of the model's features."""
        return self.encoder.fields

    def alone(self) -> np.ndarray:
        """(rows, outputs): the intercept, and all terms that lie within this half."""
        rows, crosses = Rows.from_matrix(self.matrix, self.fields), self.model.crosses
        if crosses:  # those with a part in the other half would find no feature for it
            has_part = np.append(self.is_own[self.encoder.column_encoder_fields], True)
            parts = crosses.columns[has_part[crosses.columns].all(axis=1)]
            kept = np.append(self.is_own[self.fields], True)[crosses.members].all(axis=1)
            crosses = (
                Crosses(parts, crosses.members[kept], crosses.weights[kept]) if kept.any() else None
            )
        return replace(self.model, crosses=crosses).score_rows(rows)

    def summed(self, span: slice, vectors: np.ndarray, field: Any = None) -> np.ndarray:
        """Σ xᵢ vectors[i] over some rows' features, in one field or in all."""
        rows = self.matrix[span]
        if field is not None:
            rows = entries_where(rows, self.fields[rows.indices] == field)
        # Only the vectors in use are copied: those of an output are not contiguous.
        used, places = np.unique(rows.indices, return_inverse=True)
        rows = sparse.csr_array((rows.data, places, rows.indptr), (rows.shape[0], len(used)))
        gathered = vectors[used]
        return (rows @ gathered.reshape(len(used), vectors[0].size)).reshape(-1, *vectors.shape[1:])

    def terms(self, members: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
        """The term that each combination has in this half, and the (rows, terms) matrix."""
        is_own = (members >= 0) & self.is_own[self.fields[members]]
        own = np.sort(np.where(is_own, members, -1), axis=1)[:, -2:].astype(np.int64)
        is_pair, index = own[:, 0] >= 0, KeyIndex()
        terms, n_features = own[:, 1].copy(), self.encoder.n_features
        terms[is_pair] = n_features + index.insert(own[is_pair, 0] << 32 | own[is_pair, 1])
        parts = np.searchsorted(self.encoder.offsets, own[is_pair], side="right") - 1
        pairs = sparse.csr_array((self.matrix.shape[0], index.n_keys), dtype=np.float32)
        for first, second in zip(
            *split_keys(np.unique(parts[:, 0] << 32 | parts[:, 1])), strict=True
        ):
            found = index.find(self._feature_in(first) << 32 | self._feature_in(second))
            rows = np.flatnonzero(found >= 0)
            pairs += sparse.csr_array((np.ones(len(rows), "f4"), (rows, found[rows])), pairs.shape)
        return terms, sparse.hstack([self.matrix, pairs], format="csr")

    def _feature_in(self, part: int) -> np.ndarray:
        """Of each row, in a part that is one-hot."""
        features, offsets = self.matrix.indices, self.encoder.offsets
        return features[(features >= offsets[part]) & (features < offsets[part + 1])].astype("i8")
