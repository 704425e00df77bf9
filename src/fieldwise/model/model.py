"""A whole model: from users' data to scores."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fieldwise.encoding.matrix_encoder import MatrixEncoder
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.kernels.threads import run_all, spans
from fieldwise.model.losses import Link
from fieldwise.model.public_weights import PublicWeights, public_weights
from fieldwise.model.scoring import score
from fieldwise.model.weights import Weights

Encoder = TableEncoder | MatrixEncoder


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

    def scores(self, prepared: Any, n_threads: int) -> np.ndarray:
        """Kernel scores (rows, outputs) of what `encoder.prepare` gave, encoded chunk by chunk."""
        n_rows = prepared.shape[0]
        scores = np.empty((n_rows, self.weights.n_outputs), np.float32)

        def score_chunk(span: tuple[int, int]) -> None:
            rows = self.encoder.encode_span(prepared, span, self.weights.term.uses_fields)
            scores[slice(*span)] = score(self.weights, rows)

        chunk = min(self.encoder.chunk_rows(prepared), max(2048, -(-n_rows // n_threads)))
        run_all(score_chunk, spans(n_rows, chunk), n_threads)
        if not np.isfinite(scores).all():
            row = np.argmin(np.isfinite(scores).all(axis=1))
            raise ScoreError(int(row))
        return scores

    @cached_property
    def public(self) -> PublicWeights:
        return public_weights(self.encoder, self.weights, self.link)

    @cached_property
    def encoded_names(self) -> np.ndarray:
        return np.array(self.encoder.names(), dtype=object)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.encoder, self.weights, self.link)  # without the cached copies
