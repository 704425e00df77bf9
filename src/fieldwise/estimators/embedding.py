"""The estimators' methods for FM embeddings."""

from importlib.util import find_spec
from typing import Any

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils import TransformerTags

from fieldwise.estimators.frames import frame_like
from fieldwise.estimators.scoring import RowScorer
from fieldwise.files.scoring import as_columns
from fieldwise.kernels.threads import resolve_n_jobs
from fieldwise.model.embedding import Embedder, column_names, coordinate_names, field_embeddings
from fieldwise.model.model import Model
from fieldwise.model.network import embedding_model


class EmbeddingMethods(TransformerMixin, RowScorer):
    embed_linear: bool

    @property
    def _embedding_model(self) -> Model:
        return embedding_model(self._fitted.model)

    def transform(self, X: Any, *, side_tables: Any = None) -> Any:
        """FM embeddings: for each field, Σ wᵢxᵢ and then Σ vᵢxᵢ over the row's features.

        A float32 array (rows, fields * (k + 1)), or (rows, fields * k) if `embed_linear` is off.
        FFM has k numbers for each field that a field meets, and past two classes each class has
        its own numbers. `get_feature_names_out` names the columns.
        """
        model, with_linear = embedding_model(self._model_with(side_tables)), self.embed_linear
        embed = model.get_or_build(
            ("embedder", with_linear), lambda own: Embedder.from_model(own, with_linear)
        )
        return embed(self._prepared(X, model.encoder), resolve_n_jobs(self.n_jobs))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of `transform`'s columns, such as `city__w` and `city__v0`.

        `input_features` name the fields of a matrix that has a field for each column.
        """
        model, names = self._embedding_model, None
        if input_features is not None:
            names = list(map(str, input_features))
            if len(names) != self.n_features_in_:
                raise ValueError(
                    "input_features should have length equal to the number of features "
                    f"({self.n_features_in_}), got {len(names)}"
                )
            if names != list(getattr(self, "feature_names_in_", names)):
                raise ValueError("input_features is not equal to feature_names_in_")
            if model.encoder.field_names != [f"x{column}" for column in range(len(names))]:
                names = None
        return np.array(column_names(model, self.embed_linear, self._task.classes, names), object)

    def embeddings(self, field: str) -> Any:
        """One field's vectors as a pandas frame, indexed by id, with columns `w`, `v0`, `v1`...

        Features that are no id go by their names, such as "(rare)" or "[10, 20)". Without
        pandas it is an Arrow table, with the ids as text in its column `id`.
        """
        model = self._embedding_model
        labels, vectors = field_embeddings(model, str(field), self.embed_linear)
        names = coordinate_names(model, self.embed_linear, self._task.classes)
        ids = np.array(labels, object) if find_spec("pandas") else list(map(str, labels))
        return frame_like(None, {"id": ids} | as_columns(vectors, names), index="id")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags = TransformerTags(preserves_dtype=["float32"])
        return tags
