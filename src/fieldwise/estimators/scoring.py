"""What FM and network estimators share: reading new rows, and scoring them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.sparse_encoder import SparseEncoder
from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.estimators import from_files, inputs, labelled
from fieldwise.estimators.fitted import FittedAttributes
from fieldwise.estimators.metrics import file_metrics, metrics
from fieldwise.estimators.settings import encoding_settings
from fieldwise.estimators.tasks import Task
from fieldwise.files.reader import LabelledRows, ReadRequest
from fieldwise.files.source import as_files, is_files
from fieldwise.files.tables import load_side_tables
from fieldwise.kernels.threads import resolve_n_jobs
from fieldwise.model.model import Model
from fieldwise.progress import Progress


class RowScorer(FittedAttributes):
    _task: Task
    _checked_parameters: Callable[[], dict[str, Any]]

    def _prepared(self, X: Any, encoder: Encoder) -> inputs.Data:
        if is_files(X):
            X = from_files.whole(X, ReadRequest(encoder), resolve_n_jobs(self.n_jobs)).data
        data = encoder.prepare(X)
        if data.shape[1] not in (encoder.n_columns, None):
            raise ValueError(
                f"X has {data.shape[1]} features, but {type(self).__name__} is expecting "
                f"{encoder.n_columns} features as input"
            )
        return data

    def _labelled(self, X: Any, y: Any, weights: Any, encoder: Encoder | None) -> LabelledRows:
        """Checked rows in memory, as `encoder` takes them or a first one will."""
        X, y, weights = labelled.with_columns_taken(X, y, weights)
        if encoder is None:
            data = inputs.first_data(X, encoding_settings(self._checked_parameters()))
        else:
            data = self._prepared(X, encoder)
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        return labelled.checked(data, y, weights)

    def _model_with(self, side_tables: Any) -> Model:
        model = self._fitted.model
        return model.with_side_tables(load_side_tables(side_tables, model.encoder))

    def _scores(self, X: Any, side_tables: Any = None) -> np.ndarray:
        model = self._model_with(side_tables)
        if is_files(X):
            return from_files.file_scores(model, X, resolve_n_jobs(self.n_jobs))
        return model.scores(self._prepared(X, model.encoder), resolve_n_jobs(self.n_jobs))

    def raw_score(self, X: Any, *, side_tables: Any = None) -> np.ndarray:
        """The model's formula before the link, of shape (rows,), or (rows, classes) past two."""
        raw = self._fitted.model.link.raw_scores(self._scores(X, side_tables))
        return raw[:, 0] if raw.shape[1] == 1 else raw

    def evaluate(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, side_tables: Any = None
    ) -> dict[str, float]:
        """Measure the model on labelled rows, as `fieldwise evaluate` does.

        The arguments are those of `fit`, and `y` defaults to the column that was trained on. The
        result has `rows`, and then `log_loss`, `auc` and `accuracy`, or `rmse`, `mae`, `r2` and for
        counts `poisson_deviance`. A figure that the rows cannot give is NaN.
        """
        model, task = self._model_with(side_tables), self._task
        if is_files(X):
            n_threads = resolve_n_jobs(self.n_jobs)
            return file_metrics(model, task, as_files(X), y, sample_weight, Progress(), n_threads)
        rows = self._labelled(X, task.target if y is None else y, sample_weight, model.encoder)
        return metrics(task, self._scores(rows.data, side_tables), rows.y, rows.weights)

    def encode(self, X: Any) -> sparse.csr_array:
        """The rows as the features that the public weights belong to, named in `encoded_names_`."""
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
