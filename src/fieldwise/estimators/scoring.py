"""What FM and network estimators share: reading new rows, and scoring them."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator

from fieldwise.encoding.sparse_encoder import SparseEncoder
from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.estimators import from_files, inputs
from fieldwise.estimators.fitted import FittedAttributes
from fieldwise.estimators.tasks import Task
from fieldwise.files.reader import Request
from fieldwise.files.sides import loaded_sides
from fieldwise.files.source import is_files
from fieldwise.kernels.threads import thread_count
from fieldwise.model.model import Encoder, Model


class RowScorer(FittedAttributes, BaseEstimator):
    _task: Task
    n_jobs: int | None

    def _keep_parameters(self, arguments: dict[str, Any]) -> None:
        for name in self._get_param_names():
            setattr(self, name, arguments[name])

    def _prepared(self, X: Any, encoder: Encoder) -> inputs.Data:
        if is_files(X):
            X = from_files.whole(X, Request(encoder), thread_count(self.n_jobs)).data
        data = encoder.prepare(X)
        if data.shape[1] not in (encoder.n_columns, None):
            raise ValueError(
                f"X has {data.shape[1]} features, but {type(self).__name__} is expecting "
                f"{encoder.n_columns} features as input"
            )
        return data

    def _model_with(self, side_tables: Any) -> Model:
        model = self._fitted.model
        return model.with_side_tables(loaded_sides(side_tables, model.encoder))

    def _scores(self, X: Any, side_tables: Any = None) -> np.ndarray:
        model = self._model_with(side_tables)
        if is_files(X):
            return from_files.file_scores(model, X, thread_count(self.n_jobs))
        return model.scores(self._prepared(X, model.encoder), thread_count(self.n_jobs))

    def raw_score(self, X: Any, *, side_tables: Any = None) -> np.ndarray:
        """The model's formula before the link: (rows,), or (rows, classes) past two classes."""
        raw = self._fitted.model.link.raw_scores(self._scores(X, side_tables))
        return raw[:, 0] if raw.shape[1] == 1 else raw

    def encode(self, X: Any) -> sparse.csr_array:
        """The rows as the features that the public weights belong to: see `encoded_names_`."""
        encoder = self._fitted.model.encoder
        data = self._prepared(X, encoder)
        if isinstance(encoder, TableEncoder):
            return encoder.encode(data, with_fields=False).to_matrix(encoder.n_features)
        if isinstance(encoder, SparseEncoder) and isinstance(data, SparseRows):
            return encoder.matrix(data)
        return sparse.csr_array(data)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
