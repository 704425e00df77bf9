"""The scoring kernel: intercept, linear terms and one interaction term, for encoded rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fieldwise.kernels.compiling import Compiled, piece, specialised
from fieldwise.kernels.rows import Rows, unsigned, value_at
from fieldwise.kernels.threads import run_all, split_range
from fieldwise.kernels.vectors import prefetch
from fieldwise.model.terms import TERMS
from fieldwise.model.terms.base import Span, UpdateRule, cell_size, unit_ahead, unit_at
from fieldwise.model.weights import Weights

_CHUNK_COST = 2_000_000
"""A few milliseconds of work: long enough to amortise a call, and short enough for Ctrl-C."""


def build_row_scorer(kind: str, width: int, rule: UpdateRule | None) -> Compiled:
    """Build the piece that scores one row for one output. `rule` is None outside training."""
    interactions, cell = TERMS[kind].forward(width, rule), cell_size(rule)

    @piece
    def score_row(rows: Any, span: Any, params: Any, output: int, scratch: Any) -> Any:
        cells = params.features.cells
        score = params.shared.cells[unsigned(output * cell)]
        for entry in range(span.start, span.stop):
            prefetch(cells, unit_ahead(rows, entry, span, params, output) * cell)
            weight = cells[unsigned(unit_at(rows, entry, params, output) * cell)]
            score += weight * value_at(rows.values, entry)
        return score + interactions(rows, span, params, output, scratch)

    return score_row


@specialised
def build_scoring_kernel(kind: str, width: int) -> Callable[..., None]:
    score_row = build_row_scorer(kind, width, None)

    def run(rows: Any, first: int, stop: int, params: Any, scratch: Any, scores: Any) -> None:
        for row in range(first, stop):
            start, end = rows.starts[row], rows.starts[row + 1]
            span = Span(start, end, end - start)
            for output in range(params.n_outputs):
                scores[row, output] = score_row(rows, span, params, output, scratch)

    return run


def choose_chunk_rows(weights: Weights, rows: Rows) -> int:
    return max(1, int(_CHUNK_COST / weights.row_cost(rows)))


def score(weights: Weights, rows: Rows, n_threads: int = 1) -> np.ndarray:
    """Score encoded rows, in kernel units: float32 (rows, outputs)."""
    term, params = weights.term, weights.to_parameters()
    run = build_scoring_kernel(weights.kind, term.width)
    scores = np.empty((rows.n_rows, weights.n_outputs), np.float32)

    def score_span(span: tuple[int, int]) -> None:
        run(rows, *span, params, term.new_scratch(weights.n_outputs), scores)

    run_all(score_span, split_range(rows.n_rows, choose_chunk_rows(weights, rows)), n_threads)
    return scores
