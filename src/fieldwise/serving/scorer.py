"""A model's prediction for one row."""

import math
from typing import Any

import numpy as np

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.model.model import Model, ScoreError
from fieldwise.serving.kernel import RowKernel
from fieldwise.serving.matrix_rows import MatrixRowEncoder
from fieldwise.serving.table_rows import TableRowEncoder


class Scorer:
    """Scores one row in microseconds. It opens no file, and any number of threads may share it.

    A row is a dict from column names to cells; None is a missing cell. For a model of matrices or
    of libsvm files it is `{index: value}` or a sequence of numbers, and for libffm files
    `{(field, index): value}`.
    """

    def __init__(self, model: Model, classes: np.ndarray | None) -> None:
        encoder, with_fields = model.encoder, model.weights.term.uses_fields
        row_encoder = (
            TableRowEncoder(encoder, with_fields)
            if isinstance(encoder, TableEncoder)
            else MatrixRowEncoder(encoder, with_fields)
        )
        self.model, self.classes_ = model, classes
        self._encode = row_encoder.encode
        self._kernel_scores = RowKernel(model, row_encoder.has_values).scores
        self._link = link = model.link
        self._plain_loss = link.loss if link == link.as_trainable() else None
        # Now, and not in the first request, is the time to read kernels from disk.
        self._scores(
            dict.fromkeys(encoder.field_names) if isinstance(encoder, TableEncoder) else {}
        )

    def _scores(self, row: Any) -> list[float]:
        scores = self._kernel_scores(*self._encode(row))
        if not math.isfinite(sum(scores)):
            raise ScoreError(0)
        return scores

    def raw_score_one(self, row: Any) -> Any:
        """The score before the link: a float, or an array past two classes."""
        scores, link = self._scores(row), self._link
        if len(scores) > 1:
            return link.raw_scores(np.array(scores))
        return link.offset + link.scale * scores[0]

    def predict_one(self, row: Any) -> Any:
        """The most probable label, or a regression's expected value."""
        if self.classes_ is not None:
            scores = self._scores(row)
            return self.classes_[scores.index(max(scores)) if scores[1:] else int(scores[0] > 0)]
        if self._plain_loss == "squared":
            return self.raw_score_one(row)
        return self._link.predictions(np.array([self._scores(row)])).item()

    def predict_proba_one(self, row: Any) -> np.ndarray:
        """The probability of each class, in the order of `classes_`."""
        if self._plain_loss == "logistic":  # NumPy would take longer than all the rest
            chance = 1 / (1 + math.exp(min(-self.raw_score_one(row), 700)))
            return np.array((1 - chance, chance))
        if self.classes_ is None:
            raise TypeError("a regression has no probabilities: use predict_one")
        return self._link.predictions(np.array([self._scores(row)]))[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Scorer, (self.model, self.classes_)
