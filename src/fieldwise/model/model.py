"""A fitted model: an encoder, weights and a link, which together turn a user's data into scores.

Everything here is in *kernel units*, in which targets and columns are standardised. The `Link`
converts scores to the user's units, and `public_weights.py` converts the weights.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np

from fieldwise.encoding.encoder import Encoder
from fieldwise.kernels.rows import Rows
from fieldwise.kernels.threads import run_all, split_range
from fieldwise.model.crosses import Crosses
from fieldwise.model.losses import Link
from fieldwise.model.public_weights import PublicWeights, compute_public_weights
from fieldwise.model.scoring import score
from fieldwise.model.trees import Trees
from fieldwise.model.variance import PredictiveVariance
from fieldwise.model.weights import Weights

_MIN_ROWS_PER_THREAD = 2048


class ScoreError(ValueError):
    """A row whose score overflows."""

    problem = (
        "has no finite score: its values are far larger than those that the model was trained on"
    )

    def __init__(self, row: int) -> None:
        super().__init__(row)
        self.row = row

    def __str__(self) -> str:
        return f"row {self.row + 1:,} (counting from 1) {self.problem}"


@dataclass(frozen=True, eq=False)
class Background:
    """Sufficient statistics of the background rows that Shapley values compare a row with.

    It holds none of the rows themselves. A *slot* is normally a feature: see `count_feature_slots`.
    """

    n_rows: float
    means: np.ndarray
    """float32 (slots,): the mean of xᵢ."""
    terms: np.ndarray
    """float32 (slots, outputs): the mean of wᵢxᵢ plus half of each interaction that involves i."""
    counts: np.ndarray
    """float32: the rows with each combination of the model's crosses, then of `unweighted`."""
    unweighted: np.ndarray
    """int32 (combinations, 3): those that occur in the model's crosses, but have no weight."""
    leaf_counts: np.ndarray | None = None
    """float32 (trees, 8): the rows in each leaf, if the model has trees."""


def count_feature_slots(encoder: Encoder, weights: Weights) -> int:
    """1, or the number of fields for an imported FFM, whose rows may put an index in any field."""
    has_any_field = encoder.is_imported and weights.term.uses_fields
    return weights.n_fields if has_any_field else 1


@dataclass(frozen=True, eq=False)
class Model:
    """score = intercept + linear terms + one interaction term + the crosses' weights + the trees"""

    encoder: Encoder
    weights: Weights
    link: Link
    crosses: Crosses | None = None
    variance: PredictiveVariance | None = None
    background: Background | None = None
    """Statistics of the training rows."""
    trees: Trees | None = None

    @property
    def formula_name(self) -> str:
        """Such as "fm" or "linear+crosses+trees"."""
        return self.weights.kind + "+crosses" * bool(self.crosses) + "+trees" * bool(self.trees)

    @property
    def n_combinations(self) -> int:
        """How many combinations of features have a weight in the crosses."""
        return len(self.crosses.weights) if self.crosses else 0

    @cached_property
    def public(self) -> PublicWeights:
        """The weights in the user's units."""
        return compute_public_weights(
            self.encoder, self.weights, self.link, self.crosses, self.trees
        )

    @cached_property
    def encoded_names(self) -> np.ndarray:
        """The name of each feature."""
        return np.array(self.encoder.feature_names(), dtype=object)

    def scores(self, prepared: Any, n_threads: int) -> np.ndarray:
        """The scores (rows, outputs) of data that `encoder.prepare` returned."""
        return self.map_chunks(self.score_rows, prepared, n_threads)

    def variances(self, prepared: Any, n_threads: int) -> np.ndarray:
        """The predictive variances (rows, outputs) of such data, noise included."""
        return self.map_chunks(self.variance_rows, prepared, n_threads)

    def score_rows(self, rows: Rows) -> np.ndarray:
        scores = score(self.weights, rows)
        if self.crosses:
            self.crosses.add_to(scores, rows, self.encoder.offsets, self.crosses.weights)
        if self.trees:
            self.trees.add_to(scores, rows, self.encoder.offsets)
        return scores

    def variance_rows(self, rows: Rows) -> np.ndarray:
        variance = self.variance
        assert variance
        squares = rows if rows.values is None else rows._replace(values=rows.values**2)
        variances = squares.to_matrix(self.encoder.n_features) @ variance.features + variance.base
        if self.crosses:
            self.crosses.add_to(variances, rows, self.encoder.offsets, variance.crosses)
        return np.maximum(variances, 0) + np.float32(variance.noise)

    def map_chunks(
        self, compute: Callable[[Rows], np.ndarray], prepared: Any, n_threads: int
    ) -> np.ndarray:
        """Encode `prepared` in parallel chunks, and gather `compute`'s (rows, outputs) of each."""
        results = np.empty((prepared.shape[0], self.weights.n_outputs), np.float32)

        def compute_chunk(span: tuple[int, int]) -> None:
            rows = self.encoder.encode_span(prepared, span, self.weights.term.uses_fields)
            results[slice(*span)] = compute(rows)

        run_all(compute_chunk, self.split_into_chunks(prepared, n_threads), n_threads)
        check_finite(results)
        return results

    def split_into_chunks(self, prepared: Any, n_threads: int) -> list[tuple[int, int]]:
        """Spans of rows that keep all threads busy, and that the encoder can take at once."""
        n_rows = prepared.shape[0]
        rows_per_thread = max(_MIN_ROWS_PER_THREAD, -(-n_rows // n_threads))
        return split_range(n_rows, min(self.encoder.chunk_rows(prepared), rows_per_thread))

    def with_side_tables(self, side_tables: Any) -> Self:
        """The same model, with `side_tables` in the place of those that it was fitted with."""
        if side_tables is None:
            return self
        return replace(self, encoder=self.encoder.with_side_tables(side_tables))

    def get_or_build[T](self, key: Hashable, build: Callable[[Model], T]) -> T:
        """Cache `build(model)`. It gets a shallow copy, so that no reference cycle holds memory."""
        if key not in self._cache:
            self._cache[key] = build(replace(self))
        return self._cache[key]

    @cached_property
    def _cache(self) -> dict[Hashable, Any]:
        return {}

    def __reduce__(self) -> NoReturn:
        """Never reached once `persistence.model` has registered its validating reducer."""
        raise TypeError("import fieldwise.persistence.model before pickling a model")


def create_linear_model(encoder: Encoder, link: Link) -> Model:
    """A model whose score is 0."""
    n_fields = len(encoder.field_names)
    return Model(
        encoder, Weights.zeros("linear", 0, n_fields, encoder.n_features, link.n_outputs), link
    )


def scale_model(model: Model, factor: float) -> Model:
    """A copy whose scores are `factor` times as large, without variance or background."""
    crosses, trees, scale = model.crosses, model.trees, np.float32(factor)
    return Model(
        model.encoder,
        model.weights.rescale(factor),
        model.link,
        crosses and replace(crosses, weights=crosses.weights * scale),
        trees=trees and replace(trees, leaves=trees.leaves * scale),
    )


def add_models(first: Model, second: Model) -> Model:
    """The model of the summed scores. Only `first` may have factors, and only one of them trees.

    The combinations of `first` keep their positions.
    """
    assert second.weights.kind == "linear" and not (first.trees and second.trees)
    weights = replace(
        first.weights,
        intercept=first.weights.intercept + second.weights.intercept,
        linear=first.weights.linear + second.weights.linear,
    )
    crosses = first.crosses or second.crosses
    if first.crosses and second.crosses:
        crosses = first.crosses.add(second.crosses)
    return Model(first.encoder, weights, first.link, crosses, trees=first.trees or second.trees)


def check_finite(results: np.ndarray, first_row: int = 0) -> None:
    """Raise `ScoreError` for the first row of `results` that holds an infinity or NaN."""
    if not np.isfinite(results).all():
        raise ScoreError(first_row + int(np.argmin(np.isfinite(results).all(axis=1))))
