"""The estimators' methods for serving: one row at a time, and ONNX."""

import os
from typing import Any

import numpy as np

from fieldwise.estimators.scoring import RowScorer
from fieldwise.serving.scorer import Scorer
from fieldwise.solvers.job import IMPORTED, Fit


def require_training_state(fit: Fit) -> None:
    if not fit.state and fit.solver != IMPORTED:
        raise ValueError(
            "the model was saved without its training state, so partial_fit cannot go on from it"
        )


class ServingMethods(RowScorer):
    def _scorer(self) -> Scorer:
        return self._fitted.model.get_or_build(
            "scorer", lambda model: Scorer(model, self._task.classes)
        )

    def predict_one(self, row: Any) -> Any:
        """What `predict` gives for one row, in microseconds. Threads may share the estimator.

        `row` is a dict from column names to cells, with None for a missing cell. For a model of
        matrices or libsvm files it is `{index: value}` or a sequence of numbers, and for libffm
        files `{(field, index): value}`.
        """
        return self._scorer().predict_one(row)

    def raw_score_one(self, row: Any) -> Any:
        """What `raw_score` gives for one row, which is as `predict_one` takes it."""
        return self._scorer().raw_score_one(row)

    def to_onnx(self, path: str | os.PathLike[str], *, sparse: bool = False) -> None:
        """Write an ONNX graph from raw columns to predictions. It needs the extra `onnx`.

        A model of matrices takes a dense one, or with `sparse`, lists of indices and values.
        """
        from fieldwise.exporting.export import write_onnx

        write_onnx(self._fitted.model, self._task.classes, path, sparse)

    def onnx_inputs(self, X: Any, *, sparse: bool = False) -> dict[str, np.ndarray]:
        """The rows as the arrays that the graph of `to_onnx` takes, by input name."""
        from fieldwise.exporting.inputs import build_feeds

        model = self._fitted.model
        return build_feeds(model, self._prepared(X, model.encoder), sparse)
