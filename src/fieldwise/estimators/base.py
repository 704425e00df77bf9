"""The base class of all classifiers and regressors, and what the recommender has in common."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.utils import TransformerTags
from sklearn.utils.metaestimators import available_if

from fieldwise.encoding.encoder import sum_by_id
from fieldwise.estimators.evaluation import compute_metrics, evaluate_files, score_files
from fieldwise.estimators.frames import to_frame_like
from fieldwise.files.scoring import as_columns
from fieldwise.files.source import as_files, is_files
from fieldwise.files.tables import load_side_tables
from fieldwise.kernels.threads import resolve_n_jobs
from fieldwise.model.embedding import Embedder, get_field_embeddings, name_columns, name_coordinates
from fieldwise.model.model import Model
from fieldwise.model.network import get_embedding_model
from fieldwise.persistence.estimator import EstimatorRecord, save_estimator
from fieldwise.progress import Progress
from fieldwise.training.inputs import Data, check_labelled_rows, prepare_rows, split_off_columns
from fieldwise.training.job import Fit
from fieldwise.training.settings import Settings, check_params
from fieldwise.training.task import Task

type Columns = Sequence[str] | str | None


def store_params(estimator: Any, arguments: dict[str, Any]) -> None:
    """The body of an `__init__`, given its `locals()`."""
    for name in estimator._get_param_names():
        setattr(estimator, name, arguments[name])


def is_fitted(estimator: Any) -> bool:
    return hasattr(estimator, "_fit")


def get_fit(estimator: Any) -> Any:
    """The fitted state, which each fit replaces as a whole."""
    if (fit := getattr(estimator, "_fit", None)) is None:
        raise NotFittedError(f"this {type(estimator).__name__} is not fitted yet: call fit first")
    return fit


def get_html_repr(estimator: Any) -> Any:
    """In a notebook, a fitted estimator shows its summary and not scikit-learn's diagram."""
    if is_fitted(estimator):
        return estimator.summary()._repr_html_
    return BaseEstimator._repr_html_.fget(estimator)


def get_mime_bundle(estimator: Any, **options: Any) -> dict[str, str]:
    if is_fitted(estimator):
        return {"text/plain": repr(estimator), "text/html": estimator._repr_html_()}
    return BaseEstimator._repr_mimebundle_(estimator, **options)


def select_classes(scores: np.ndarray) -> np.ndarray:
    """The number of each row's most probable class."""
    return (scores[:, 0] > 0).astype(np.intp) if scores.shape[1] == 1 else scores.argmax(axis=1)


class Predictor(TransformerMixin, BaseEstimator):
    """Scores, embeddings, saving and the fitted attributes, for FMs and networks alike.

    With more than two classes, the weights lead with an axis of classes.
    """

    _fit: Fit
    _task: Task
    embed_linear: bool
    n_jobs: int | None
    verbose: bool

    __sklearn_is_fitted__ = is_fitted
    _repr_html_ = property(get_html_repr)
    _repr_mimebundle_ = get_mime_bundle

    def predict(self, X: Any, *, side_tables: Any = None) -> Any:
        """The most probable label, or the expected value, of each row.

        `side_tables` replace the model's for this call.
        """
        scores, classes = self._score_rows(X, side_tables), self._task.classes
        if classes is None:
            return self._fit.model.link.predictions(scores)
        return classes[select_classes(scores)]

    @available_if(is_classifier)
    def predict_proba(self, X: Any, *, side_tables: Any = None) -> np.ndarray:
        """Probabilities of shape (rows, classes), in the order of `classes_`."""
        return self._fitted.model.link.predictions(self._score_rows(X, side_tables))

    @available_if(is_classifier)
    def decision_function(self, X: Any, *, side_tables: Any = None) -> np.ndarray:
        """The same as `raw_score`."""
        return self.raw_score(X, side_tables=side_tables)

    def raw_score(self, X: Any, *, side_tables: Any = None) -> np.ndarray:
        """The model's formula before the link, of shape (rows,), or (rows, classes) past two."""
        raw = self._fitted.model.link.raw_scores(self._score_rows(X, side_tables))
        return raw[:, 0] if raw.shape[1] == 1 else raw

    def evaluate(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, side_tables: Any = None
    ) -> dict[str, float]:
        """Measure the model on labelled rows, as `fieldwise evaluate` does.

        The arguments are those of `fit`, and `y` defaults to the column that was trained on. The
        result has `rows`, and then `log_loss`, `auc` and `accuracy`, or `rmse`, `mae`, `r2` and for
        counts `poisson_deviance`. A figure that the rows cannot give is NaN.
        """
        model, task, settings = self._get_model(side_tables), self._task, self._scoring_settings
        if is_files(X):
            files = as_files(X)
            return evaluate_files(model, task, files, y, sample_weight, Progress(), self._n_threads)
        y = task.target if y is None else y
        data, y, weights = check_labelled_rows(X, y, sample_weight, model.encoder, settings)
        return compute_metrics(task, self._score_rows(data, side_tables), y, weights)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The accuracy or R², for scikit-learn's model selection. It takes what `evaluate` does."""
        if not is_classifier(self):
            return self.evaluate(X, y, sample_weight)["r2"]
        if is_files(X) or y is None:
            return self.evaluate(X, y, sample_weight)["accuracy"]
        # A fold may hold a label that training lacked, which `evaluate` refuses.
        return ClassifierMixin.score(self, *split_off_columns(X, y, sample_weight))

    def encode(self, X: Any) -> sparse.csr_array:
        """The rows as the features that the public weights belong to, named in `encoded_names_`."""
        return self._fitted.model.encoder.to_matrix(self._prepare_rows(X))

    def transform(self, X: Any, *, side_tables: Any = None) -> Any:
        """FM embeddings: for each field, Σ wᵢxᵢ and then Σ vᵢxᵢ over the row's features.

        A float32 array (rows, fields * (k + 1)), or (rows, fields * k) if `embed_linear` is off.
        FFM has k numbers for each field that a field meets, and past two classes each class has
        its own numbers. `get_feature_names_out` names the columns.
        """
        model, with_linear = get_embedding_model(self._get_model(side_tables)), self.embed_linear
        embed = model.get_or_build(
            ("embedder", with_linear), lambda copy: Embedder.from_model(copy, with_linear)
        )
        return embed(self._prepare_rows(X), self._n_threads)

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
        return np.array(name_columns(model, self.embed_linear, self._task.classes, names), object)

    def embeddings(self, field: str) -> Any:
        """One field's vectors as a pandas frame, indexed by id, with columns `w`, `v0`, `v1`...

        Features that are no id go by their names, such as "(rare)" or "price~9.5". An id that
        is also read as a quantity has the sum of both. Without pandas it is an Arrow table, with
        the ids as text in its column `id`.
        """
        model = self._embedding_model
        labels, vectors = get_field_embeddings(model, str(field), self.embed_linear)
        labels, vectors = sum_by_id(model.encoder, str(field), labels, vectors)
        names = name_coordinates(model, self.embed_linear, self._task.classes)
        ids = np.array(labels, object) if find_spec("pandas") else list(map(str, labels))
        return to_frame_like(None, {"id": ids} | as_columns(vectors, names), index="id")

    def save(self, path: str | os.PathLike[str], *, training_state: bool = True) -> None:
        """Write the model, vocabulary and settings included, to one file for `fieldwise.load`.

        Without `training_state` the file is smaller, and does all but `partial_fit`. A network
        keeps none.
        """
        # A user's subclass loads as the class of ours that it extends.
        ours = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("fieldwise."))
        fit, params = self._fitted, self._check_params()
        record = EstimatorRecord(ours.__name__, params, fit, self._task)
        save_estimator(path, record, training_state)

    @property
    def classes_(self) -> np.ndarray:
        """A classifier's labels, sorted."""
        if not self._fitted.model.link.is_classifier:
            raise AttributeError("a regressor has no classes")
        return np.asarray(self._task.classes)

    @property
    def intercept_(self) -> Any:
        """w0, the score of an empty row."""
        return self._get_public_weights("intercept")

    @property
    def linear_weights_(self) -> np.ndarray:
        """The linear weights w, of shape (features,)."""
        return self._get_public_weights("linear")

    @property
    def factors_(self) -> np.ndarray:
        """The factors v, of shape (features, k), or (features, fields, k) for FFM; k may be 0."""
        return self._get_public_weights("factors")

    @property
    def pair_weights_(self) -> Any:
        """wᵢⱼ for i < j, as a sparse (features, features) matrix or a list of one per class."""
        return self._get_public_weights("pairs")

    @property
    def triples_(self) -> np.ndarray:
        """Features that have a weight when a row holds all three, of shape (triples, 3)."""
        return self._embedding_model.public.triples

    @property
    def triple_weights_(self) -> np.ndarray:
        """The weight of each of `triples_`."""
        return self._get_public_weights("triple_weights")

    @property
    def tree_inputs_(self) -> sparse.csr_array:
        """A sparse (features, inputs) matrix: the trees read `encode(X) @ tree_inputs_`."""
        return self._embedding_model.public.tree_inputs

    @property
    def tree_splits_(self) -> np.ndarray:
        """The input that each split of each oblivious tree reads, of shape (trees, 3)."""
        return self._embedding_model.public.tree_splits

    @property
    def tree_thresholds_(self) -> np.ndarray:
        """Of shape (trees, 3). A row's leaf is Σ 2ʲ over the splits j whose input is above this."""
        return self._embedding_model.public.tree_thresholds

    @property
    def tree_leaves_(self) -> np.ndarray:
        """What each leaf adds to the raw score, of shape (trees, 8)."""
        return self._get_public_weights("tree_leaves")

    @property
    def field_weights_(self) -> np.ndarray:
        """FwFM's symmetric r, of shape (fields, fields)."""
        if not self._embedding_model.weights.shared.size:
            raise AttributeError(f"a {self.model_} model has no field weights")
        return self._get_public_weights("field_weights")

    @property
    def encoded_names_(self) -> np.ndarray:
        """The name of each feature, such as `city=Oslo`."""
        return self._fitted.model.encoded_names

    @property
    def encoded_fields_(self) -> np.ndarray:
        """The field of each feature, as a position in `field_names_`."""
        return self._fitted.model.encoder.fields.astype(np.intp)

    @property
    def field_names_(self) -> list[str]:
        """The name of each field. In a table, a field is a column."""
        return list(self._fitted.model.encoder.field_names)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The columns that a table to predict must have."""
        if (columns := self._fitted.model.encoder.input_columns) is None:
            raise AttributeError("a model fitted on a matrix has no column names")
        return np.array(columns, dtype=object)

    @property
    def n_features_in_(self) -> int:
        """The number of input columns."""
        return self._fitted.model.encoder.n_columns

    @property
    def model_(self) -> str:
        """The formula's name, such as "fm", with "+crosses" and "+trees" if it has those terms."""
        return self._fitted.model.formula_name

    @property
    def solver_(self) -> str:
        """The solver that trained the model."""
        return self._fitted.solver

    @property
    def history_(self) -> list[dict[str, float]]:
        """Each epoch's `epoch`, `train_loss`, any validation figures, and `seconds`."""
        return self._fitted.history

    @property
    def n_iter_(self) -> int:
        """The number of epochs or sweeps."""
        return len(self.history_)

    @property
    def best_iteration_(self) -> int:
        """The epoch that the model stands at, counting from 1."""
        return self._fitted.best_iteration

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.positive_only = getattr(self, "loss", None) == "poisson"
        tags.transformer_tags = TransformerTags(preserves_dtype=["float32"])
        return tags

    @property
    def _fitted(self) -> Fit:
        return get_fit(self)

    @property
    def _n_threads(self) -> int:
        return resolve_n_jobs(self.n_jobs)

    @property
    def _scoring_settings(self) -> Settings:
        """The few settings that reading new rows takes, without the time that checking all does."""
        return Settings(type(self).__name__, n_jobs=self.n_jobs)

    @property
    def _embedding_model(self) -> Model:
        return get_embedding_model(self._fitted.model)

    def _check_params(self) -> dict[str, Any]:
        return check_params(self.get_params(deep=False))

    def _get_model(self, side_tables: Any) -> Model:
        """The fitted model, with any `side_tables` in the place of its own."""
        model = self._fitted.model
        return model.with_side_tables(load_side_tables(side_tables, model.encoder))

    def _get_public_weights(self, name: str) -> Any:
        by_output = getattr(self._embedding_model.public, name)
        return by_output[0] if len(by_output) == 1 else by_output

    def _prepare_rows(self, X: Any) -> Data:
        return prepare_rows(X, self._fitted.model.encoder, self._scoring_settings)

    def _score_rows(self, X: Any, side_tables: Any = None) -> np.ndarray:
        """Scores (rows, outputs) in the kernels' units."""
        model = self._get_model(side_tables)
        if is_files(X):
            return score_files(model, as_files(X), self._n_threads)
        return model.scores(self._prepare_rows(X), self._n_threads)
