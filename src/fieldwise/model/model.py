"""A whole model: from users' data to scores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.side_tables import JoinedEncoder
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.kernels.rows import Rows
from fieldwise.kernels.threads import run_all, split_range
from fieldwise.model.background import Background
from fieldwise.model.crosses import Crosses
from fieldwise.model.losses import Link
from fieldwise.model.public_weights import PublicWeights, public_weights
from fieldwise.model.scoring import score
from fieldwise.model.spread import Spread
from fieldwise.model.weights import Weights

Derived = TypeVar("Derived")


class ScoreError(ValueError):
    problem = (
        "has no finite score: its values are far larger than those that the model was trained on"
    )

    def __init__(self, row: int) -> None:
        super().__init__(row)
        self.row = row

    def __str__(self) -> str:
        return f"row {self.row + 1:,} (counting from 1) {self.problem}"


@dataclass(frozen=True, eq=False)
class Model:
    encoder: Encoder
    weights: Weights
    link: Link
    crosses: Crosses | None = None
    spread: Spread | None = None
    background: Background | None = None
    """Of the training rows."""

    def score_rows(self, rows: Rows) -> np.ndarray:
        scores = score(self.weights, rows)
        if self.crosses and isinstance(self.encoder, TableEncoder):
            self.crosses.add_to(scores, rows, self.encoder.offsets, self.crosses.weights)
        return scores

    def variance_rows(self, rows: Rows) -> np.ndarray:
        """The predictive variance (rows, outputs) in the kernels' units."""
        assert self.spread
        squares = rows if rows.values is None else rows._replace(values=rows.values**2)
        variances = (
            squares.to_matrix(self.encoder.n_features) @ self.spread.features + self.spread.base
        )
        if self.crosses and isinstance(self.encoder, TableEncoder):
            self.crosses.add_to(variances, rows, self.encoder.offsets, self.spread.crosses)
        return np.maximum(variances, 0) + np.float32(self.spread.noise)

    def scores(self, prepared: Any, n_threads: int) -> np.ndarray:
        """Kernel scores (rows, outputs) of what `encoder.prepare` gave."""
        return self._by_chunk(self.score_rows, prepared, n_threads)

    def variances(self, prepared: Any, n_threads: int) -> np.ndarray:
        return self._by_chunk(self.variance_rows, prepared, n_threads)

    def with_side_tables(self, side_tables: Any) -> "Model":
        if side_tables is None:
            return self
        if not isinstance(self.encoder, JoinedEncoder):
            raise ValueError("side_tables can only replace those that the model was fitted with")
        return replace(self, encoder=self.encoder.with_side_tables(side_tables))

    def _by_chunk(
        self, compute: Callable[[Rows], np.ndarray], prepared: Any, n_threads: int
    ) -> np.ndarray:
        n_rows = prepared.shape[0]
        scores = np.empty((n_rows, self.weights.n_outputs), np.float32)

        def score_chunk(span: tuple[int, int]) -> None:
            rows = self.encoder.encode_span(prepared, span, self.weights.term.uses_fields)
            scores[slice(*span)] = compute(rows)

        chunk = min(self.encoder.chunk_rows(prepared), max(2048, -(-n_rows // n_threads)))
        run_all(score_chunk, split_range(n_rows, chunk), n_threads)
        if not np.isfinite(scores).all():
            row = np.argmin(np.isfinite(scores).all(axis=1))
            raise ScoreError(int(row))
        return scores

    def derived(self, name: Any, make: Callable[["Model"], Derived]) -> Derived:
        """What `make` builds of this model, once. It gets a twin, so that no cycle holds memory."""
        if name not in self._derived:
            self._derived[name] = make(replace(self))
        return self._derived[name]

    @cached_property
    def _derived(self) -> dict[Any, Any]:
        return {}

    @cached_property
    def public(self) -> PublicWeights:
        return public_weights(self.encoder, self.weights, self.link, self.crosses)

    @cached_property
    def encoded_names(self) -> np.ndarray:
        return np.array(self.encoder.names(), dtype=object)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds what a model file does, and passes the same checks."""
        from fieldwise.model.storage import model_content, model_from  # it imports this module

        return model_from, (model_content(self),)
