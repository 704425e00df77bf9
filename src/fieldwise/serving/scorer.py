"""Predict one row at a time: a row encoder, a single call of compiled code, and the link."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fieldwise.kernels.compiling import Compiled, compile_entry_point, specialised
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import NO_FIELDS, Rows, unsigned
from fieldwise.kernels.vectors import prefetch
from fieldwise.model.crosses import (
    NO_COMBINATIONS,
    Crosses,
    combination_key,
    home_bucket,
    look_up_position,
    look_up_weight,
    scatter_row,
)
from fieldwise.model.model import Model, ScoreError
from fieldwise.model.scoring import build_row_scorer
from fieldwise.model.terms.base import NO_FLOATS, Span
from fieldwise.model.trees import NO_TREES, add_row_inputs, add_row_leaves
from fieldwise.serving.matrix_rows import MatrixRowEncoder
from fieldwise.serving.table_rows import TableRowEncoder


class Scorer:
    """Scores one row in microseconds. It opens no file, and any number of threads may share it.

    A row is a dict from column names to cells; None is a missing cell. For a model of matrices or
    of libsvm files it is `{index: value}` or a sequence of numbers, and for libffm files
    `{(field, index): value}`.
    """

    def __init__(self, model: Model, classes: np.ndarray | None) -> None:
        columns = model.encoder.input_columns
        row_encoder_type = MatrixRowEncoder if columns is None else TableRowEncoder
        row_encoder = row_encoder_type(model.encoder, model.weights.term.uses_fields)
        self.model, self.classes_ = model, classes
        self._encode = row_encoder.encode
        self._run_kernel = _RowKernel(model, row_encoder.has_values).score
        self._link = link = model.link
        # The fast paths below do not apply the probit or the bounds of an imported model's link.
        self._plain_loss = link.loss if link == link.as_trainable() else None
        self._score(dict.fromkeys(columns or ()))  # warm up, so that no request loads a kernel

    def __reduce__(self) -> tuple[Any, ...]:
        return Scorer, (self.model, self.classes_)

    def raw_score_one(self, row: Any) -> Any:
        """The score before the link: a float, or an array for more than two classes."""
        scores, link = self._score(row), self._link
        if len(scores) > 1:
            return link.raw_scores(np.array(scores))
        return link.offset + link.scale * scores[0]

    def predict_one(self, row: Any) -> Any:
        """The most probable label, or a regression's expected value."""
        if self.classes_ is not None:
            scores = self._score(row)
            return self.classes_[scores.index(max(scores)) if scores[1:] else int(scores[0] > 0)]
        if self._plain_loss == "squared":
            return self.raw_score_one(row)
        return self._link.predictions(np.array([self._score(row)])).item()

    def predict_proba_one(self, row: Any) -> np.ndarray:
        """The probability of each class, in the order of `classes_`."""
        if self._plain_loss == "logistic":  # NumPy would take longer than all the rest
            probability = 1 / (1 + math.exp(min(-self.raw_score_one(row), 700)))
            return np.array((1 - probability, probability))
        if self.classes_ is None:
            raise TypeError("a regression has no probabilities: use predict_one")
        return self._link.predictions(np.array([self._score(row)]))[0]

    def _score(self, row: Any) -> list[float]:
        scores = self._run_kernel(*self._encode(row))
        if not math.isfinite(sum(scores)):
            raise ScoreError(0)
        return scores


class _RowKernel:
    """The kernel, bound to a model. Calls take buffers from a pool, so threads may share it."""

    def __init__(self, model: Model, has_values: bool) -> None:
        weights, offsets = model.weights, model.encoder.offsets
        crosses = model.crosses or Crosses(NO_COMBINATIONS, NO_COMBINATIONS, weights.linear[:0])
        self._weights, self._cross_scratch_size = weights, max(len(offsets), len(crosses.columns))
        arrays = map(np.ascontiguousarray, (crosses.columns, crosses.weights, offsets))
        trees, self._n_inputs = model.trees or NO_TREES, len(offsets) - 1
        tree_arrays = as_readonly(trees.positions), *trees.get_arrays()
        self._constants = weights.to_parameters(), (crosses.index, *arrays), tree_arrays
        kernel = _build_kernel(weights.kind, weights.term.width)
        empty_row = np.zeros(0, np.int32), NO_FLOATS if has_values else None, NO_FIELDS
        self._kernel = compile_entry_point(kernel, *self._constants, *self._allocate(), *empty_row)
        self._pool: list[tuple[Compiled, np.ndarray]] = []

    def _allocate(self) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
        """Allocate the kernel's `scratch`, `cross_scratch`, `inputs` and `scores`."""
        n_outputs = self._weights.n_outputs
        # A cross of two columns is padded with column -1, so the last feature must stay -1.
        cross_scratch = np.full((3, self._cross_scratch_size), -1, np.int64)
        inputs, scores = np.empty(self._n_inputs), np.empty(n_outputs, np.float32)
        return self._weights.term.new_scratch(n_outputs), cross_scratch, inputs, scores

    def score(
        self, features: np.ndarray, values: np.ndarray | None, fields: np.ndarray
    ) -> list[float]:
        """Score contiguous int32 features, float32 values and int16 fields."""
        try:
            run, output = pooled = self._pool.pop()
        except IndexError:
            buffers = self._allocate()
            run, output = pooled = partial(self._kernel, *self._constants, *buffers), buffers[-1]
        run(features, values, fields)
        scores = output.tolist()
        self._pool.append(pooled)
        return scores


@specialised
def _build_kernel(kind: str, width: int) -> Callable[..., None]:
    """Build the kernel that writes one row's scores, those of its crosses and trees included."""
    score_row = build_row_scorer(kind, width, None)

    def run(
        params: Any,
        crosses: Any,
        trees: Any,
        scratch: Any,
        cross_scratch: Any,
        inputs: Any,
        scores: Any,
        features: Any,
        values: Any,
        fields: Any,
    ) -> None:
        index, cross_columns, cross_weights, offsets = crosses
        by_column, keys, buckets = cross_scratch[0], cross_scratch[1], cross_scratch[2]
        if len(cross_columns):
            scatter_row(features, 0, len(features), offsets, by_column)
        for cross in range(len(cross_columns)):  # the rest of the score hides their cache misses
            columns = cross_columns[cross]
            keys[cross] = combination_key(
                by_column[columns[0]], by_column[columns[1]], by_column[columns[2]]
            )
            buckets[cross] = home_bucket(index, keys[cross])
            prefetch(index.positions, buckets[cross])
        # `offsets` only fills the place of the row starts, which `span` makes unnecessary.
        rows, span = Rows(offsets, features, values, fields), Span(0, len(features), 0)
        for output in range(len(scores)):
            scores[output] = score_row(rows, span, params, output, scratch)
        positions, tree_columns, thresholds, leaves = trees
        if len(tree_columns):
            for column in range(len(inputs)):
                inputs[column] = 0
            add_row_inputs(features, values, 0, len(features), offsets, positions, inputs)
            add_row_leaves(tree_columns, thresholds, leaves, inputs, scores)
        for cross in range(len(cross_columns)):
            if len(scores) == 1:
                scores[0] += look_up_weight(index, keys[cross], buckets[cross])
            else:
                position = look_up_position(index, keys[cross], buckets[cross])
                for output in range(len(scores) if position >= 0 else 0):
                    scores[output] += cross_weights[unsigned(position), output]

    return run
